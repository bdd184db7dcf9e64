// One question on its way to the model, and its answer as that comes.

import { streamChat } from "./api.js";
import { messagesOf } from "./chat.js";

export class Exchange {
  isRunning = true;
  /** How much of the prompt has been read: `processed` and `total`. */
  progress = null;
  failure = null;
  // Times are in ms since the request arrived.
  steps = [];
  tokenTimes = [];
  stats = null;

  #controller = new AbortController();
  #finishReason = null;
  #totalTokens = 0;

  constructor(earlierTurns, question, model, hidden) {
    // The answer is "incomplete" until it ends, so that a copy which is saved meanwhile says so.
    this.answer = { text: "", thinking: "", model: model.name, ending: "incomplete", cause: "" };
    this.turns = [...earlierTurns, { question, answer: this.answer }];
    this.model = model;
    this.hidden = hidden;
  }

  get hasBegun() {
    return Boolean(this.answer.text || this.answer.thinking || this.#finishReason);
  }

  stop() {
    this.#controller.abort();
  }

  /** The request goes once the promise `earlierWork` has settled, if there is one. */
  async run(earlierWork, onChunk) {
    const { signal } = this.#controller;
    await Promise.race([earlierWork, new Promise((resolve) => signal.addEventListener("abort", resolve))]);
    try {
      for await (const chunk of streamChat(this.#request(), signal)) {
        this.#take(chunk);
        onChunk();
      }
      this.answer.ending = this.#ending();
    } catch (error) {
      if (signal.aborted) {
        this.answer.ending = "stopped";
      } else {
        this.failure = error;
        this.answer.cause = error.message;
      }
    }
    this.isRunning = false;
  }

  #request() {
    const request = {
      model: this.model.name,
      messages: messagesOf(this.turns),
      stream: true,
      stream_options: { include_usage: true },
      // `probs` has an entry for each token, which text does not.
      include: ["steps", "probs", "progress"],
    };
    // The page has promised pseudonyms. If the server has lost them since, it then refuses, and sends nothing bare.
    if (this.model.pseudonyms) {
      request.pseudonyms = true;
      if (this.hidden.length) request.hide = this.hidden;
    }
    return request;
  }

  #take(chunk) {
    this.progress = chunk.prompt_progress ?? this.progress;
    this.#totalTokens = chunk.usage?.total_tokens ?? this.#totalTokens;
    for (const { delta, finish_reason: finishReason, midspan = {} } of chunk.choices) {
      this.answer.thinking += delta.reasoning_content ?? "";
      this.answer.text += delta.content ?? "";
      this.#finishReason = finishReason ?? this.#finishReason;
      this.steps.push(...(midspan.steps ?? []));
      const now = this.steps.at(-1)?.tail[1] ?? 0;
      this.tokenTimes.push(...(midspan.probs ?? []).map(() => now));
      this.stats = midspan.stats ?? this.stats;
    }
  }

  #ending() {
    if (this.#finishReason !== "length") return "finished";
    return this.#totalTokens >= this.model.max_tokens ? "context" : "length";
  }
}
