// A chat as plain data, and the forms that it takes for the model and in a file.

const TITLE_CHARACTERS = 60;

/** `crypto.randomUUID` is missing on plain HTTP. */
export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(12));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function emptyChat(id) {
  return { id, revision: 0, title: "", updated: 0, model: null, runsOn: null, hidden: [], turns: [] };
}

export function titleOf(question) {
  const text = question.text.trim().replace(/\s+/g, " ") || question.attachments[0].filename;
  return [...text].slice(0, TITLE_CHARACTERS).join("");
}

/** The one text that is both previewed and sent. */
export function contentOf(question) {
  const parts = [...question.attachments.map((attachment) => attachment.prompt), question.text];
  return parts.filter(Boolean).join("\n\n");
}

/** Every question and answer on the screen is in the context, an incomplete answer too. */
export function messagesOf(turns) {
  const messages = [];
  for (const { question, answer } of turns) {
    messages.push({ role: "user", content: contentOf(question) });
    if (answer.text) messages.push({ role: "assistant", content: answer.text });
  }
  return messages;
}

export function markdownOf(chat) {
  const parts = [`# ${chat.title}`];
  for (const { question, answer } of chat.turns) {
    const mark = answer.ending === "finished" ? "" : " (incomplete)";
    parts.push("## You", contentOf(question), `## ${answer.model}${mark}`, answer.text);
  }
  return `${parts.join("\n\n")}\n`;
}
