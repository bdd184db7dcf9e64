// The API key. It lasts as long as the tab, unless the user asks for it to be remembered.

import { browserShelf, tabShelf } from "./shelves.js";

// Mail and word processors put these around a key.
const WRAPPING = /^[\s\u200b\u2018-\u201f«»]+|[\s\u200b\u2018-\u201f«»]+$/g;
const UNFIT_FOR_A_HEADER = /[^\x20-\x7e\xa0-\xff]/gu;

let key = tabShelf.read("key") ?? browserShelf.read("key") ?? "";

export function hasKey() {
  return key !== "";
}

export function setKey(typed, isRemembered) {
  forgetKey();
  key = typed.replace(WRAPPING, "");
  const shelf = isRemembered ? browserShelf : tabShelf;
  shelf.write("key", key);
}

export function forgetKey() {
  key = "";
  tabShelf.remove("key");
  browserShelf.remove("key");
}

/** `fetch` throws on a character that a header cannot hold. Escaped, the key reaches the server, which judges it. */
export function keyHeaders() {
  if (!key) return {};
  return { authorization: `Bearer ${key.toWellFormed().replace(UNFIT_FOR_A_HEADER, encodeURIComponent)}` };
}
