// Attaching files. The gateway turns each into text, and only that text is kept and sent.

import { call } from "./api.js";
import { changed } from "./changes.js";
import { Failure } from "./failures.js";
import { server } from "./server.js";

const PATIENCE_MS = 180_000;

export async function attach(conversation, files) {
  conversation.reading = [...conversation.reading, ...files];
  conversation.tell(null);
  const refusals = [];
  for (const file of files) {
    try {
      const { filename, prompt, pages, notes } = await read(file);
      const { draft } = conversation;
      draft.revise({ attachments: [...draft.message.attachments, { filename, prompt, pages, notes }] });
    } catch (error) {
      const namesTheFile = error.message.includes(file.name);
      refusals.push(namesTheFile ? error.message : `${file.name} is not attached. ${error.message}`);
    }
    conversation.reading = conversation.reading.filter((other) => other !== file);
    changed();
  }
  conversation.tell(refusals.length ? { text: refusals.join("\n") } : null);
}

async function read(file) {
  // A server that refuses a body halfway looks to a browser like one that has gone. Base64 adds a third.
  const limitMb = 0.75 * (server.status?.max_body_mb ?? Infinity);
  if (file.size > limitMb * 2 ** 20) throw new Failure("too_large", `It is over the limit of ${limitMb} MiB.`);
  const body = { filename: file.name, file_data: await base64Of(file) };
  return call("v1/documents", { body, patienceMs: PATIENCE_MS });
}

function base64Of(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(";base64,")[1] ?? "");
    reader.onerror = () => reject(new Failure("unreadable", "The browser cannot read it."));
    reader.readAsDataURL(file);
  });
}
