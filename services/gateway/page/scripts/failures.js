// What went wrong, in words for the person at the page.

import { hasKey } from "./key.js";

export class Failure extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

export const unreachable = () => new Failure("unreachable", "The server cannot be reached.");
export const silent = () => new Failure("silent", "The server is not answering.");
export const brokenOff = () => new Failure("broken_off", "The connection to the server was lost.");

/** For a reply that is not the gateway's, such as a proxy's error or its sign-in page. */
export function foreign(status) {
  if (status === 413) return new Failure("too_large", "This is too large for a proxy in front of the server.");
  return new Failure("foreign", `The server cannot be reached: something else answered in its place (HTTP ${status}).`);
}

/** `error` has OpenAI's shape. */
export function refusal(error) {
  if (error.code === "invalid_api_key") {
    const message = hasKey() ? "The server checked this key and refused it." : "This server needs an API key.";
    return new Failure(error.code, message);
  }
  if (error.code === "context_length_exceeded") {
    const advice = "Shorten the message, remove a document, or start a new chat.";
    return new Failure(error.code, `This is too long for the model. ${advice} ${sentence(error.message)}`);
  }
  return new Failure(error.code, sentence(error.message));
}

/** The server's messages have no capital and no full stop. One that opens with a file's name keeps its case. */
export function sentence(message) {
  const opened = message.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase());
  return /[.?!]$/.test(opened) ? opened : `${opened}.`;
}
