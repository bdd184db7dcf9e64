// What the user has prepared for one chat and not yet had answered. It outlives a reload of its tab.

import { changed } from "./changes.js";
import { tabShelf } from "./shelves.js";

/** `editing` is the place of the turn that the message replaces. */
const emptyMessage = () => ({ text: "", attachments: [], editing: null });

export function removeAllDrafts() {
  tabShelf.remove("draft.");
}

export class Draft {
  message = emptyMessage();
  /** What was in the box before an edit began. */
  setAside = null;
  /** A message that has left the box, until its answer begins. */
  inFlight = null;
  /** Words to hide, which pass to the chat with the next answer. */
  hidden = [];
  model = null;

  #name;
  #isKept = true;
  #isRemoved = false;

  constructor(chatId) {
    this.#name = `draft.${chatId}`;
    Object.assign(this, tabShelf.read(this.#name));
    if (this.inFlight) this.takeBack();
  }

  get isKept() {
    return this.#isKept;
  }

  /** The first line's indentation stays, as pasted code needs it. */
  get question() {
    const text = this.message.text.replace(/^\s*\n/, "").trimEnd();
    return { text, attachments: this.message.attachments };
  }

  get isEmpty() {
    const { text, attachments } = this.question;
    return !text && !attachments.length;
  }

  update(fields) {
    Object.assign(this, fields);
    if (!this.#isRemoved) this.#isKept = tabShelf.write(this.#name, this);
    changed();
  }

  revise(fields) {
    this.update({ message: { ...this.message, ...fields } });
  }

  beginEdit(place, question) {
    this.update({ setAside: this.setAside ?? this.message, message: { ...question, editing: place } });
  }

  endEdit() {
    this.update({ message: this.setAside ?? emptyMessage(), setAside: null });
  }

  dispatch() {
    this.update({ inFlight: this.message, message: emptyMessage() });
  }

  settle() {
    const { setAside, message } = this;
    this.update({ inFlight: null, setAside: null, message: setAside ? joined(setAside, message) : message });
  }

  /** Puts the message back in the box, ahead of anything that was typed meanwhile. */
  takeBack() {
    this.update({ message: joined(this.inFlight, this.message), inFlight: null });
  }

  moveTo(chatId) {
    tabShelf.remove(this.#name);
    this.#name = `draft.${chatId}`;
    this.update({});
  }

  /** Work that ends later, such as the reading of a file, does not bring it back. */
  remove() {
    this.#isRemoved = true;
    tabShelf.remove(this.#name);
  }
}

function joined(first, second) {
  return {
    text: [first.text, second.text].filter(Boolean).join("\n\n"),
    attachments: [...first.attachments, ...second.attachments],
    editing: first.editing,
  };
}
