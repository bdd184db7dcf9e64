// The list of chats, and the address bar, which names the chat that is shown so that Back and a reload find it.

import { download } from "../copying.js";
import { button, byId, fill, make, setText } from "../dom.js";
import { returnToChat } from "./panels.js";

export function showAddressedChat(library) {
  const id = location.hash.slice(1);
  return /^[0-9a-f]{24}$/.test(id) ? library.show(id) : library.showBlank();
}

export function chatList(library) {
  let addressedId = null;
  addEventListener("hashchange", () => showAddressedChat(library));

  byId("new-chat").onclick = async () => {
    if (library.current.turns.length) history.pushState(null, "", location.href);
    returnToChat();
    await library.showBlank();
    byId("message").focus();
  };
  byId("download").onclick = () => download(library.current.chat);
  byId("delete-all").onclick = () => {
    if (!confirm("Delete all chats from this browser? This cannot be undone.")) return;
    library.deleteAll();
    byId("new-chat").focus();
  };

  function item({ id, title }) {
    const link = make("a", { href: `#${id}`, title, dir: "auto", onclick: returnToChat }, title);
    if (id === library.current.chat.id) link.ariaCurrent = "page";
    if (library.isUnsaved(id)) link.prepend(make("span", { className: "fault" }, "Not saved: "));
    const remove = () => {
      if (!confirm(`Delete “${title}”? This cannot be undone.`)) return;
      library.delete(id);
      byId("new-chat").focus();
    };
    return make("li", {}, link, button("×", remove, { className: "quiet", title: "Delete", ariaLabel: `Delete ${title}` }));
  }

  return function show() {
    const { chat } = library.current;
    if (chat.id !== addressedId) history.replaceState(null, "", `#${chat.id}`);
    addressedId = chat.id;
    const { entries } = library;
    const inputs = entries.flatMap(({ id, title }) => [id, title, library.isUnsaved(id)]);
    fill(byId("chat-list"), [chat.id, ...inputs], () => entries.map(item));
    byId("download").hidden = !chat.turns.length;
    byId("delete-all").hidden = !entries.length;
    byId("store-problem").hidden = !library.problem;
    setText(byId("store-problem"), library.problem ?? "");
  };
}
