// What has gone wrong, shown above the box, where no scrolling can hide it.

import { download } from "../copying.js";
import { button, byId, fill, make } from "../dom.js";

export function notices(library) {
  addEventListener("beforeunload", (event) => {
    if (library.hasUnsavedWork) event.preventDefault();
  });

  return function show() {
    const conversation = library.current;
    const { notice, unsaved, draft } = conversation;
    byId("notice").hidden = !notice;
    fill(byId("notice"), [notice], () => (notice ? noticeParts(conversation) : []));
    const isDraftAtRisk = !draft.isKept && !draft.isEmpty;
    byId("unsaved").hidden = !unsaved && !isDraftAtRisk;
    fill(byId("unsaved"), [conversation, unsaved, isDraftAtRisk], () => unsavedParts(conversation));
  };
}

function noticeParts(conversation) {
  const { text, retry } = conversation.notice;
  const act = (action) => () => {
    action();
    byId("message").focus();
  };
  const parts = [make("p", {}, text)];
  if (retry) parts.push(button("Retry", act(retry)));
  const dismiss = act(() => conversation.tell(null));
  return [...parts, button("×", dismiss, { className: "quiet", ariaLabel: "Dismiss" })];
}

function unsavedParts(conversation) {
  if (!conversation.unsaved) return [make("p", {}, "The browser cannot store this draft, so a reload would lose it.")];
  const warning = `This chat is not saved, and will be lost with this tab. ${conversation.unsaved}`;
  return [make("p", {}, warning), button("Download", () => download(conversation.chat))];
}
