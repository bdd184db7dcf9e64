// Asking for the API key, and saying what the server made of it.

import { changed } from "../changes.js";
import { byId, setText } from "../dom.js";
import { forgetKey, hasKey, setKey } from "../key.js";
import { poll, server } from "../server.js";

export function keyForm(library) {
  const form = byId("key-form");
  const input = byId("key");
  let isChecking = false;

  form.onsubmit = async (event) => {
    event.preventDefault();
    setKey(input.value, byId("remember-key").checked);
    isChecking = true;
    changed();
    await poll();
    isChecking = false;
    changed();
    if (server.wantsKey) return input.select();
    input.value = "";
    if (library.current.notice?.code === "invalid_api_key") library.current.tell(null);
    byId("message").focus();
  };

  byId("forget-key").onclick = () => {
    forgetKey();
    poll();
  };

  return function show() {
    const appears = form.hidden && server.wantsKey;
    form.hidden = !server.wantsKey;
    byId("forget-key").hidden = !hasKey();
    if (!server.wantsKey) return;
    const verdict = byId("key-verdict");
    setText(verdict, isChecking ? "Checking the key…" : server.failure.message);
    verdict.classList.toggle("fault", hasKey() && !isChecking);
    // The focus is not taken from someone who is writing, or the rest of the message would go in as a key.
    if (appears && library.current.draft.isEmpty) input.focus();
  };
}
