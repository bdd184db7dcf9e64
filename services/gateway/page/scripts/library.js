// All the chats: which one is shown, and keeping this tab, the store and the other tabs in step.

import { changed } from "./changes.js";
import { emptyChat, newId } from "./chat.js";
import { Conversation } from "./conversation.js";
import { Draft, removeAllDrafts } from "./draft.js";
import { tabShelf } from "./shelves.js";
import * as store from "./store.js";

const EVERY_CHAT = "*";
const KEPT_BOTH = "Another tab changed this chat at the same time. Both are kept, and this one is now a copy.";

export class Library {
  current = null;
  /** Why the store cannot be used. */
  problem = null;

  #stored = [];
  /** They stay open when another is shown, so that an answer goes on and an unsaved chat is not lost. */
  #open = new Set();
  #awaitingSave = new Set();
  #otherTabs = new BroadcastChannel("midspan.v1.chats");
  #queue = Promise.resolve();

  constructor() {
    this.#otherTabs.onmessage = ({ data }) => {
      if (data.deleted) this.#close(data.deleted);
      this.refresh();
    };
  }

  /** The id and title of each chat, with those that are only in this tab first. */
  get entries() {
    const storedIds = new Set(this.#stored.map((entry) => entry.id));
    const blankId = tabShelf.read("blank");
    // A first message that fails after the user has gone to another chat is a draft, and must still be found.
    const hasText = (one) => one.turns.length || (!one.draft.isEmpty && one.chat.id !== blankId);
    const others = [...this.#open].filter((one) => hasText(one) && !storedIds.has(one.chat.id));
    return [...others.map(({ chat }) => ({ id: chat.id, title: chat.title || "New chat" })), ...this.#stored];
  }

  get hasUnsavedWork() {
    return [...this.#open].some((one) => one.unsaved || (!one.draft.isKept && !one.draft.isEmpty));
  }

  isUnsaved(id) {
    return Boolean(this.#find(id)?.unsaved);
  }

  show(id) {
    return this.#inTurn(() => this.#show(id));
  }

  /** The tab's unused chat is used again, so that a draft in it is found again. */
  showBlank() {
    return this.#inTurn(async () => {
      let id = tabShelf.read("blank");
      if (!id || this.entries.some((entry) => entry.id === id)) id = newId();
      tabShelf.write("blank", id);
      await this.#show(id);
    });
  }

  refresh() {
    return this.#inTurn(async () => {
      await this.#list();
      for (const conversation of this.#open) await this.#reread(conversation);
    });
  }

  delete(id) {
    return this.#inTurn(async () => {
      try {
        await (id === EVERY_CHAT ? store.removeAll() : store.remove(id));
      } catch (error) {
        this.current.tell({ text: `Nothing was deleted from the browser's storage. ${store.explain(error)}` });
        return;
      }
      this.#close(id);
      this.#otherTabs.postMessage({ deleted: id });
      await this.#list();
      // There may be room now.
      for (const conversation of this.#open) {
        if (conversation.unsaved) await this.#write(conversation);
      }
    });
  }

  deleteAll() {
    return this.delete(EVERY_CHAT);
  }

  /** One piece of work at a time, so that a save never meets this tab's own earlier save as a conflict. */
  #inTurn(work) {
    this.#queue = this.#queue.then(work).catch(reportError).then(changed);
    return this.#queue;
  }

  #find(id) {
    return [...this.#open].find((one) => one.chat.id === id);
  }

  #add(chat) {
    const conversation = new Conversation(chat, (one) => this.#save(one));
    this.#open.add(conversation);
    return conversation;
  }

  #save(conversation) {
    if (this.#awaitingSave.has(conversation)) return;
    this.#awaitingSave.add(conversation);
    this.#inTurn(() => {
      this.#awaitingSave.delete(conversation);
      return this.#write(conversation);
    });
  }

  async #show(id) {
    this.current = this.#find(id) ?? this.#add((await this.#read(id)) ?? emptyChat(id));
  }

  #close(id) {
    for (const conversation of this.#open) {
      if (id !== EVERY_CHAT && id !== conversation.chat.id) continue;
      conversation.draft.remove();
      conversation.stop();
      this.#open.delete(conversation);
    }
    if (id === EVERY_CHAT) removeAllDrafts();
    else new Draft(id).remove();
    if (this.current && !this.#open.has(this.current)) {
      this.current = this.#add(emptyChat(newId()));
      tabShelf.write("blank", this.current.chat.id);
    }
  }

  async #list() {
    try {
      this.#stored = await store.list();
      this.problem = null;
    } catch (error) {
      this.problem = store.explain(error);
    }
  }

  /** Gives undefined if there is no such chat, and null if the store cannot say. */
  async #read(id) {
    try {
      return await store.read(id);
    } catch (error) {
      this.problem = store.explain(error);
      return null;
    }
  }

  async #reread(conversation) {
    const { id, revision } = conversation.chat;
    const stored = await this.#read(id);
    if (stored === undefined && revision > 0) return this.#close(id);
    // Work that the store lacks is never replaced. Its next save finds the conflict, and keeps both.
    if (conversation.isAnswering || conversation.unsaved || this.#awaitingSave.has(conversation)) return;
    if (stored && stored.revision !== revision) conversation.chat = stored;
  }

  async #write(conversation) {
    if (!this.#open.has(conversation)) return;
    const { chat } = conversation;
    try {
      let outcome = await store.write(chat);
      if (outcome === "changed") {
        Object.assign(chat, { id: newId(), revision: 0, title: `${chat.title} (copy)` });
        conversation.draft.moveTo(chat.id);
        conversation.tell({ text: KEPT_BOTH });
        outcome = await store.write(chat);
      }
      if (outcome === "deleted") {
        conversation.unsaved = "It has been deleted from the browser's storage.";
        return;
      }
    } catch (error) {
      conversation.unsaved = store.explain(error);
      return;
    }
    conversation.unsaved = null;
    this.#otherTabs.postMessage({});
    await this.#list();
  }
}
