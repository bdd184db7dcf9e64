// The box for a message, with its documents and its keys.

import { attach } from "../documents.js";
import { button, byId, count, fill, make, setText } from "../dom.js";

// An on-screen keyboard has no Shift+Enter, so there Enter starts a new line.
const touch = matchMedia("(pointer: coarse)");

export function describeAttachment({ filename, pages }) {
  return pages ? `${filename}, ${count(pages, "page")}` : filename;
}

export function composer(library) {
  const box = byId("message");
  const picker = byId("files");

  // On a slow line, the box takes text before this script has loaded.
  if (box.value) library.current.draft.revise({ text: library.current.draft.message.text + box.value });
  box.oninput = () => library.current.draft.revise({ text: box.value });
  box.onkeydown = (event) => {
    // Safari marks the Enter that ends an input method's word only by this key code.
    const isComposing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || isComposing || touch.matches) return;
    event.preventDefault();
    library.current.send();
  };
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    library.current.send();
    if (!touch.matches) box.focus();
  };
  byId("stop").onclick = () => {
    library.current.stop();
    box.focus();
  };
  byId("cancel-edit").onclick = () => {
    library.current.draft.endEdit();
    box.focus();
  };
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) library.current.stop();
  });

  byId("attach").onclick = () => picker.click();
  picker.onchange = () => {
    attach(library.current, [...picker.files]);
    picker.value = "";
  };
  addEventListener("dragover", (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
  addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach(library.current, [...event.dataTransfer.files]);
  });

  return function show() {
    const { draft, reading, isAnswering, chat } = library.current;
    const { text, attachments, editing } = draft.message;
    if (box.value !== text) box.value = text;
    byId("send").ariaDisabled = isAnswering;
    byId("stop").hidden = !isAnswering;
    byId("editing").hidden = editing === null;
    if (editing !== null) setText(byId("editing-note"), editingNote(chat.turns.length - editing - 1));
    fill(byId("attachments"), [attachments, reading], () => [
      ...attachments.map((attachment) => chip(draft, attachment)),
      ...reading.map((file) => make("li", { className: "aside" }, `Reading ${file.name}…`)),
    ]);
  };
}

function editingNote(laterTurns) {
  if (laterTurns < 1) return "Sending replaces that message and its answer.";
  return `Sending replaces that message and its answer, and removes ${count(laterTurns, "later question")}.`;
}

function chip(draft, attachment) {
  const remove = () => {
    draft.revise({ attachments: draft.message.attachments.filter((other) => other !== attachment) });
    byId("message").focus();
  };
  const notes = attachment.notes.map((note) => make("small", {}, note));
  const label = make("span", {}, describeAttachment(attachment), ...notes);
  return make("li", {}, label, button("×", remove, { className: "quiet", ariaLabel: `Remove ${attachment.filename}` }));
}
