// The list of chats and the timeline. They stand beside the chat where there is room, and else in its place.

import { changed } from "../changes.js";
import { byId } from "../dom.js";
import { browserShelf } from "../shelves.js";

const PANELS = ["chats", "timeline"];
// styles/frame.css has the same width.
const narrow = matchMedia("(max-width: 999px)");

const closedWhenWide = new Set(browserShelf.read("closed-panels"));
let openWhenNarrow = null;

export function returnToChat() {
  openWhenNarrow = null;
  changed();
}

export function panels() {
  for (const name of PANELS) byId(`${name}-switch`).onclick = () => toggle(name);
  narrow.onchange = returnToChat;

  return function show() {
    for (const name of PANELS) {
      const isOpen = narrow.matches ? name === openWhenNarrow : !closedWhenWide.has(name);
      byId(name).hidden = !isOpen;
      byId(`${name}-switch`).ariaExpanded = isOpen;
    }
    document.querySelector("main").hidden = openWhenNarrow !== null;
  };
}

function toggle(name) {
  if (narrow.matches) {
    openWhenNarrow = openWhenNarrow === name ? null : name;
  } else {
    if (!closedWhenWide.delete(name)) closedWhenWide.add(name);
    browserShelf.write("closed-panels", [...closedWhenWide]);
  }
  changed();
}
