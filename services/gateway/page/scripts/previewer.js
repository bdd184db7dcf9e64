// Asks the gateway how the cloud would read a text, once the typing has paused.

import { call } from "./api.js";
import { changed } from "./changes.js";

const PAUSE_MS = 500;
const PATIENCE_MS = 180_000;

class Previewer {
  /** The latest: its `text` and `hide`, with `replacements` or a `failure`. */
  result = null;
  /** The request in flight. There is one at a time, since each counts toward a key's limit. */
  asking = null;

  #wanted = null;
  #timer;

  get isCurrent() {
    return isSame(this.result, this.#wanted);
  }

  /** `request` has `text` and `hide`, or is null when no preview is wanted. */
  want(request) {
    if (isSame(request, this.#wanted)) return;
    const isTyping = request?.text !== this.#wanted?.text;
    this.#wanted = request;
    clearTimeout(this.#timer);
    if (request) this.#timer = setTimeout(() => this.#ask(), isTyping ? PAUSE_MS : 0);
    else this.result = null;
  }

  async #ask() {
    while (this.asking) await this.asking;
    if (this.isCurrent) return;
    this.asking = this.#fetch(this.#wanted);
  }

  async #fetch(request) {
    let result;
    try {
      const { replacements } = await call("v1/preview", { body: request, patienceMs: PATIENCE_MS });
      result = { ...request, replacements };
    } catch (failure) {
      result = { ...request, failure };
    }
    if (this.#wanted) this.result = result;
    this.asking = null;
    changed();
  }
}

export const previewer = new Previewer();

function isSame(one, other) {
  return one?.text === other?.text && JSON.stringify(one?.hide) === JSON.stringify(other?.hide);
}
