// What is known of the server, kept fresh by polling.

import { call } from "./api.js";
import { changed } from "./changes.js";

const POLL_MS = 1000;
const HIDDEN_POLL_MS = 10_000;
const PATIENCE_MS = 5000;

export const server = {
  /** The last status that came. It stays through an outage. */
  status: null,
  /** Why the latest poll failed. */
  failure: null,

  get models() {
    return this.status?.chat_models ?? [];
  },

  get wantsKey() {
    return this.failure?.code === "invalid_api_key";
  },
};

let timer;
let latestPoll = 0;

/** Asks now, and then goes on asking. */
export async function poll() {
  clearTimeout(timer);
  latestPoll += 1;
  const thisPoll = latestPoll;
  let status = server.status;
  let failure = null;
  try {
    status = await call("page/status", { patienceMs: PATIENCE_MS });
  } catch (error) {
    failure = error;
  }
  // A slow reply about the previous key must not be taken for a verdict on this one.
  if (thisPoll !== latestPoll) return;
  server.status = status;
  server.failure = failure;
  changed();
  // Each refusal is a line in the access log, so a refused key is not tried again and again.
  if (!server.wantsKey) timer = setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
}
