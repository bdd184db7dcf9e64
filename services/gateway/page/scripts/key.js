// The API key. It lasts as long as the tab, unless the user asks for it to be remembered.

import { browserShelf, tabShelf } from "./shelves.js";

// Mail and word processors put these around a key.
const WRAPPING = /^[\s\u200b\u2018-\u201f«»]+|[\s\u200b\u2018-\u201f«»]+$/g;
const UNFIT_FOR_A_HEADER = /[^\x20-\x7e\xa0-\xff]/gu;

// For a browser that stores nothing.
let unstoredKey = "";

/** It is read each time, so a remembered key that one tab forgets is gone from all of them. */
function currentKey() {
  return tabShelf.read("key") ?? browserShelf.read("key") ?? unstoredKey;
}

export function hasKey() {
  return currentKey() !== "";
}

export function setKey(typed, isRemembered) {
  forgetKey();
  const key = typed.replace(WRAPPING, "");
  const shelf = isRemembered ? browserShelf : tabShelf;
  if (!shelf.write("key", key)) unstoredKey = key;
}

export function forgetKey() {
  unstoredKey = "";
  tabShelf.remove("key");
  browserShelf.remove("key");
}

/** `fetch` throws on a character that a header cannot hold. Escaped, the key reaches the server, which judges it. */
export function keyHeaders() {
  const key = currentKey();
  if (!key) return {};
  return { authorization: `Bearer ${key.toWellFormed().replace(UNFIT_FOR_A_HEADER, encodeURIComponent)}` };
}
