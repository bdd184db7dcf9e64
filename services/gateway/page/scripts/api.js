// Calls to the gateway. Each one ends in a result or a Failure, however the server or the network behaves.

import { Failure, brokenOff, foreign, refusal, silent, unreachable } from "./failures.js";
import { keyHeaders } from "./key.js";

// The gateway sends a keep-alive at least every four seconds.
const STREAM_SILENCE_MS = 30_000;

/** Aborts a request once the server has been silent for too long. */
class Watchdog {
  #controller = new AbortController();
  #timer;
  #ms;

  constructor(ms) {
    this.#ms = ms;
    this.signal = this.#controller.signal;
    this.feed();
  }

  feed() {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#controller.abort(), this.#ms);
  }

  /** This also closes the request, if it is still open. */
  end() {
    clearTimeout(this.#timer);
    this.#controller.abort();
  }

  explain(error, otherwise) {
    if (error instanceof Failure) return error;
    return this.signal.aborted ? silent() : otherwise();
  }
}

async function open(path, body, signal) {
  const options = { headers: keyHeaders(), cache: "no-store", signal };
  if (body) {
    options.method = "POST";
    options.headers["content-type"] = "application/json";
    // Half of a surrogate pair, as a careless paste may leave, is not valid in the server's JSON.
    options.body = JSON.stringify(body, (_, value) => (typeof value === "string" ? value.toWellFormed() : value));
  }
  const response = await fetch(path, options);
  if (response.ok) return response;
  const { error } = await jsonOf(response);
  throw typeof error?.message === "string" ? refusal(error) : foreign(response.status);
}

async function jsonOf(response) {
  if (!response.headers.get("content-type")?.includes("json")) throw foreign(response.status);
  return response.json();
}

/** A GET, or with a `body` a POST. */
export async function call(path, { body, patienceMs }) {
  const watchdog = new Watchdog(patienceMs);
  try {
    return await jsonOf(await open(path, body, watchdog.signal));
  } catch (error) {
    throw watchdog.explain(error, unreachable);
  } finally {
    watchdog.end();
  }
}

/** Yields a chat completion's chunks. */
export async function* streamChat(body, signal) {
  const watchdog = new Watchdog(STREAM_SILENCE_MS);
  let response;
  try {
    response = await open("v1/chat/completions", body, AbortSignal.any([signal, watchdog.signal]));
    if (!response.headers.get("content-type")?.includes("event-stream")) throw foreign(response.status);
    for await (const line of linesOf(response)) {
      watchdog.feed();
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw refusal(chunk.error);
      yield chunk;
    }
    throw brokenOff();
  } catch (error) {
    throw watchdog.explain(error, response ? brokenOff : unreachable);
  } finally {
    watchdog.end();
  }
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}
