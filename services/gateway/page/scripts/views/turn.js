// One question with its answer, the mark on an answer that did not finish, and their buttons.

import { copyButton } from "../copying.js";
import { button, byId, fill, make, setText } from "../dom.js";
import { showMarkdown } from "../markdown.js";
import { server } from "../server.js";
import { describeAttachment } from "./composer.js";

const MARKS = {
  incomplete: "This answer is incomplete.",
  stopped: "You stopped this answer.",
  context:
    "This answer is cut off: the chat has filled the model's context. " +
    "Start a new chat, or edit a message to make it shorter.",
  length: "This answer is cut off at the server's limit on an answer's length. Ask the model to go on.",
};

export class TurnView {
  #conversation;
  #place;
  #shownText = null;
  #question = make("div", { className: "question" });
  #thinking = make("p", { className: "thinking", dir: "auto" });
  #fold = make("details", { className: "fold" }, make("summary", {}, "Thinking"), this.#thinking);
  #answer = make("div", { className: "answer" });
  #waitingText = make("span", {});
  #progress = make("progress", { ariaLabel: "Progress through the prompt" });
  #waiting = make("p", { className: "waiting aside" }, this.#waitingText, this.#progress);
  #mark = make("div", { className: "notice mark" });
  #actions = make("div", { className: "row actions" });

  constructor(conversation, place) {
    this.#conversation = conversation;
    this.#place = place;
    const heading = make("h2", { className: "unseen" }, "Answer");
    const parts = [this.#question, heading, this.#fold, this.#answer, this.#waiting, this.#mark, this.#actions];
    this.element = make("article", {}, ...parts);
  }

  get spoken() {
    return `${this.#answer.innerText}\n${this.#mark.firstChild?.textContent ?? ""}`;
  }

  show({ question, answer }) {
    const { isAnswering, turns, draft } = this.#conversation;
    const isLast = this.#place === turns.length - 1;
    const isRunning = isLast && isAnswering;
    const { editing } = draft.message;
    this.element.classList.toggle("replaced", editing !== null && this.#place >= editing);
    this.element.classList.toggle("busy", isAnswering);

    fill(this.#question, [question], () => this.#questionParts(question));
    this.#fold.hidden = !answer.thinking;
    setText(this.#thinking, answer.thinking);
    this.#showAnswer(answer, isRunning);
    this.#showWaiting(isRunning);
    fill(this.#mark, [answer, isRunning, isLast], () => (isRunning ? [] : this.#markParts(answer, isLast)));
    fill(this.#actions, [answer, isRunning, isLast], () => (isRunning ? [] : this.#actionParts(answer, isLast)));
  }

  #questionParts(question) {
    const parts = [make("h2", { className: "unseen" }, "You")];
    for (const attachment of question.attachments) {
      const text = make("p", { tabIndex: 0, dir: "auto" }, attachment.prompt);
      parts.push(make("details", { className: "document" }, make("summary", {}, describeAttachment(attachment)), text));
    }
    if (question.text) parts.push(make("p", { className: "user", dir: "auto" }, question.text));
    const edit = () => {
      this.#conversation.draft.beginEdit(this.#place, question);
      byId("message").focus();
    };
    return [...parts, button("Edit", edit, { className: "quiet edit" })];
  }

  #showAnswer(answer, isRunning) {
    // The fold is open while the thinking is all there is to watch. Otherwise it is the user's to open.
    const isThinking = isRunning && !answer.text;
    if (this.#fold.classList.contains("live") !== isThinking) this.#fold.open = isThinking;
    this.#fold.classList.toggle("live", isThinking);
    this.#answer.ariaBusy = isRunning;
    if (answer.text !== this.#shownText) showMarkdown(this.#answer, answer.text);
    this.#shownText = answer.text;
  }

  #showWaiting(isRunning) {
    const { exchange } = this.#conversation;
    const isStalled = Boolean(server.failure);
    this.#waiting.hidden = !isRunning || (exchange.hasBegun && !isStalled);
    if (this.#waiting.hidden) return;
    const { progress } = exchange;
    this.#progress.hidden = isStalled || !progress;
    if (isStalled) {
      setText(this.#waitingText, `${server.failure.message} Still waiting…`);
    } else if (progress) {
      const [processed, total] = [progress.processed, progress.total].map((tokens) => tokens.toLocaleString("en"));
      setText(this.#waitingText, `Reading the prompt: ${processed} of ${total} tokens`);
      this.#progress.value = progress.processed / progress.total;
    } else {
      setText(this.#waitingText, "Waiting for the model…");
    }
  }

  #markParts(answer, isLast) {
    if (answer.ending === "finished") return [];
    const parts = [make("p", {}, `${MARKS[answer.ending]} ${answer.cause}`.trim())];
    if (isLast && answer.ending === "incomplete") parts.push(button("Retry", () => this.#regenerate()));
    if (isLast && answer.ending === "context") parts.push(button("Start a new chat", () => byId("new-chat").click()));
    return parts;
  }

  #actionParts(answer, isLast) {
    const parts = [];
    if (answer.text) parts.push(copyButton("Copy", () => answer.text));
    if (isLast) parts.push(button("Regenerate", () => this.#regenerate(), { className: "quiet" }));
    return [...parts, make("span", { className: "aside" }, answer.model)];
  }

  #regenerate() {
    this.#conversation.regenerate();
    // The button that was pressed goes away, and the focus must not go with it.
    byId("scroller").focus();
  }
}
