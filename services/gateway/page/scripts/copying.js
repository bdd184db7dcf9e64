// Taking text out of the page: to the clipboard, or to a file.

import { markdownOf } from "./chat.js";
import { button, make } from "./dom.js";

const CONFIRMATION_MS = 1500;

/** `textOf` is asked at the click, since an answer may have grown. */
export function copyButton(label, textOf) {
  const copier = button(label, copyAndConfirm, { className: "quiet copy", ariaLive: "polite" });

  async function copyAndConfirm() {
    copier.textContent = (await copy(textOf())) ? "Copied" : "Not copied";
    setTimeout(() => copier.replaceChildren(label), CONFIRMATION_MS);
  }

  return copier;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // On plain HTTP there is only the older way.
    const supply = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", supply);
    const isCopied = document.execCommand("copy");
    document.removeEventListener("copy", supply);
    return isCopied;
  }
}

export function download(chat) {
  const href = URL.createObjectURL(new Blob([markdownOf(chat)], { type: "text/markdown" }));
  make("a", { href, download: `${chat.title}.md` }).click();
  URL.revokeObjectURL(href);
}
