// A chat that is open in this tab: its draft, its answer in progress, and what the user can do to it.

import { changed, changedSoon } from "./changes.js";
import { titleOf } from "./chat.js";
import { Draft } from "./draft.js";
import { Exchange } from "./exchange.js";
import { previewer } from "./previewer.js";
import { poll, server } from "./server.js";
import { browserShelf } from "./shelves.js";

const SAVE_EVERY_MS = 1000;
const LEAVES_THE_PREMISES =
  "This chat has been on a model that stays on the premises. Send all of it through the cloud now?";
const CANNOT_HIDE = "Pseudonyms are off, so the words that you hid would reach the cloud. Send them all the same?";
const HIDEABLE = /\p{L}|(\d\D*){4}/u;
const PATTERN = /^\/.+\/i?$/;
const MAX_TERM_CHARACTERS = 300;
const UNHIDEABLE = {
  text: `That cannot be hidden. Give a word or a phrase with a letter or four digits, up to ${MAX_TERM_CHARACTERS} characters.`,
};

export class Conversation {
  /** The latest, which the timeline shows. */
  exchange = null;
  /** Its `text`, and perhaps a `retry` function and a `code`. */
  notice = null;
  /** Why the chat, as it stands, is not in the store. */
  unsaved = null;
  /** The files that the server is reading. */
  reading = [];

  #save;
  #isPreparing = false;

  constructor(chat, save) {
    this.chat = chat;
    this.draft = new Draft(chat.id);
    // It is fixed now, so that a choice in another tab cannot send this tab's draft somewhere else.
    this.draft.model ??= chat.model ?? browserShelf.read("model");
    this.#save = () => save(this);
  }

  get isAnswering() {
    return this.exchange?.isRunning ?? false;
  }

  get turns() {
    return this.isAnswering ? this.exchange.turns : this.chat.turns;
  }

  /** A model that has gone keeps its place here: falling back could send a private chat to the cloud. */
  get modelName() {
    return this.draft.model ?? this.chat.model ?? server.models[0]?.name;
  }

  get model() {
    return server.models.find((model) => model.name === this.modelName);
  }

  get hidden() {
    return [...new Set([...this.chat.hidden, ...this.draft.hidden])];
  }

  chooseModel(name) {
    browserShelf.write("model", name);
    this.draft.update({ model: name });
  }

  /** A term that the server refuses is turned away here, since it would fail every later request of the chat. */
  hide(term) {
    if (!HIDEABLE.test(term) || term.length > MAX_TERM_CHARACTERS || PATTERN.test(term)) return this.tell(UNHIDEABLE);
    if (this.notice === UNHIDEABLE) this.tell(null);
    this.draft.update({ hidden: [...this.draft.hidden, term] });
  }

  unhide(term) {
    this.draft.update({ hidden: this.draft.hidden.filter((other) => other !== term) });
    if (!this.chat.hidden.includes(term)) return;
    this.chat.hidden = this.chat.hidden.filter((other) => other !== term);
    this.#save();
  }

  tell(notice) {
    this.notice = notice;
    changed();
  }

  stop() {
    this.exchange?.stop();
  }

  async send() {
    const retry = () => this.send();
    if (this.reading.length) return this.tell({ text: "A document is still being read. Send when it is ready." });
    if (this.draft.isEmpty || !(await this.#prepare(retry))) return;
    const { question, message, isEmpty } = this.draft;
    if (isEmpty) return; // The box was emptied while the server was asked for its models.
    this.draft.dispatch();
    await this.#ask(message.editing ?? this.chat.turns.length, question, retry);
  }

  async regenerate() {
    const retry = () => this.regenerate();
    if (!(await this.#prepare(retry))) return;
    await this.#ask(this.chat.turns.length - 1, this.chat.turns.at(-1).question, retry);
  }

  /** Gives whether a question may go now. */
  async #prepare(retry) {
    if (this.isAnswering || this.#isPreparing) return false;
    if (!this.model) {
      this.#isPreparing = true;
      await poll();
      this.#isPreparing = false;
    }
    if (!this.model) {
      const text = server.failure?.message ?? "This chat's model is not available. Choose another at the top.";
      this.tell({ text, retry, code: server.failure?.code });
      return false;
    }
    if (this.model.runs_on === "premises") return true;
    if (this.chat.runsOn === "premises" && !confirm(LEAVES_THE_PREMISES)) return false;
    return this.model.pseudonyms || !this.hidden.length || confirm(CANNOT_HIDE);
  }

  /** The chat changes only once the answer begins, so a request that fails before then costs nothing. */
  async #ask(place, question, retry) {
    const exchange = new Exchange(this.chat.turns.slice(0, place), question, this.model, this.hidden);
    this.exchange = exchange;
    this.tell(null);
    let savedAt = -Infinity;
    // A key may be limited to one request at a time, and a preview counts as one.
    await exchange.run(previewer.asking, () => {
      changedSoon();
      if (!exchange.hasBegun || performance.now() - savedAt < SAVE_EVERY_MS) return;
      if (this.chat.turns !== exchange.turns) this.#adopt(exchange);
      savedAt = performance.now();
      this.#save();
    });
    if (exchange.hasBegun) {
      this.#save();
    } else {
      if (this.draft.inFlight) this.draft.takeBack();
      if (exchange.failure) this.tell({ text: exchange.failure.message, code: exchange.failure.code, retry });
    }
    if (exchange.failure) poll();
    changed();
  }

  #adopt(exchange) {
    const { chat, draft } = this;
    if (chat.turns[0]?.question !== exchange.turns[0].question) chat.title = titleOf(exchange.turns[0].question);
    chat.turns = exchange.turns;
    chat.updated = Date.now();
    chat.model = exchange.model.name;
    chat.runsOn = exchange.model.runs_on;
    chat.hidden = this.hidden;
    draft.update({ hidden: [], model: draft.model ?? chat.model });
    if (draft.inFlight) draft.settle();
  }
}
