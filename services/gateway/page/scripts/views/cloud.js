// "What the cloud sees": the message with its pseudonyms marked, and the words that the user hides besides.

import { changed } from "../changes.js";
import { contentOf } from "../chat.js";
import { button, byId, count, fill, make, setText } from "../dom.js";
import { previewer } from "../previewer.js";
import { server } from "../server.js";
import { browserShelf } from "../shelves.js";
import { pickWords } from "./word-picking.js";

const WORDING = {
  unknown: {
    summary: "Not known yet",
    note: "The server has not said where this chat's model runs.",
  },
  premises: {
    summary: "Nothing: this model runs on the premises",
    note: "No part of this chat goes to the cloud while you use this model.",
  },
  bare: {
    summary: "Everything: pseudonyms are off",
    note: "The cloud gets hidden states, and can turn them back into the whole chat, with every name. No word can be hidden.",
  },
  replaced: {
    summary: "The chat, with stand-ins for the names found",
    note: "The cloud can read all that is not marked, and the answer. Click a word to hide it too.",
  },
};

export function cloudView(library) {
  const fold = byId("cloud");
  const text = byId("cloud-text");
  const term = byId("hide-term");

  fold.open = browserShelf.read("preview") ?? false;
  fold.ontoggle = () => {
    browserShelf.write("preview", fold.open);
    changed();
  };
  pickWords(text, (word) => {
    if (exposureOf(library.current.model) === "replaced") library.current.hide(word);
  });
  byId("hide-form").onsubmit = (event) => {
    event.preventDefault();
    if (term.value.trim()) library.current.hide(term.value.trim());
    term.value = "";
  };

  let shown = null;

  return function show() {
    const conversation = library.current;
    const { hidden } = conversation;
    const exposure = exposureOf(conversation.model);
    const content = fold.open ? contentOf(conversation.draft.question) : "";
    const wantsPreview = exposure === "replaced" && content !== "";
    // Dropping the request also drops its result: another chat's text, or a failure that an outage caused.
    if (conversation !== shown || server.failure) previewer.want(null);
    if (!server.failure) previewer.want(wantsPreview ? { text: content, hide: hidden } : null);
    shown = conversation;

    const { result, isCurrent } = previewer;
    const failure = wantsPreview ? (server.failure ?? (isCurrent ? result?.failure : null)) : null;
    let { summary, note } = WORDING[exposure];
    if (failure) note = `There is no preview. ${failure.message}`;
    else if (wantsPreview && !isCurrent) summary = "Checking…";
    else if (wantsPreview) summary = `This text, with ${count(result.replacements.length, "stand-in")}`;
    else if (exposure === "replaced") note = "Write a message or attach a document, to see it as the cloud would.";

    fold.dataset.exposure = exposure;
    setText(byId("cloud-summary"), summary);
    setText(byId("cloud-note"), note);
    byId("cloud-note").classList.toggle("fault", Boolean(failure));
    text.ariaBusy = wantsPreview && !isCurrent;
    if (exposure === "bare") fill(text, [content], () => (content ? [content] : []));
    else fill(text, [result], () => (result?.replacements ? marked(result) : []));
    byId("hide-form").hidden = exposure !== "replaced";
    fill(byId("hidden-terms"), [conversation, ...hidden], () => hidden.map((one) => chip(conversation, one)));
  };
}

function exposureOf(model) {
  if (!model) return "unknown";
  if (model.runs_on === "premises") return "premises";
  return model.pseudonyms ? "replaced" : "bare";
}

function marked({ text, replacements }) {
  // The server counts code points, where a string's own indices count UTF-16 units.
  const characters = [...text];
  const between = (start, end) => characters.slice(start, end).join("");
  const parts = [];
  let at = 0;
  for (const { start, end, kind, pseudonym } of replacements) {
    parts.push(between(at, start), make("mark", { title: `${between(start, end)} (${kind})` }, pseudonym));
    at = end;
  }
  return [...parts, between(at)];
}

function chip(conversation, term) {
  const unhide = () => {
    conversation.unhide(term);
    byId("hide-term").focus();
  };
  return make("li", {}, make("span", {}, term), button("×", unhide, { className: "quiet", ariaLabel: `Stop hiding ${term}` }));
}
