// The chats in the browser's IndexedDB, which all tabs share. docs/page.md describes a record.

const DATABASE = "midspan";
const VERSION = 1;

let opening = null;

function database() {
  opening ??= new Promise((resolve, reject) => {
    const request = indexedDB.open(DATABASE, VERSION);
    request.onupgradeneeded = () => {
      const chats = request.result.createObjectStore("chats", { keyPath: "id" });
      // The list is read from this index alone, without loading any chat's documents.
      chats.createIndex("listing", ["updated", "title"]);
    };
    request.onerror = () => reject(request.error);
    request.onsuccess = () => {
      const connection = request.result;
      // A later release, in another tab, can upgrade the database only once this tab lets go of it.
      connection.onversionchange = () => {
        connection.close();
        opening = null;
      };
      connection.onclose = () => {
        opening = null;
      };
      resolve(connection);
    };
  });
  return opening;
}

/** Resolves only when the transaction has committed, since a full quota shows no earlier. */
async function transact(mode, work) {
  const transaction = (await database()).transaction("chats", mode);
  work(transaction.objectStore("chats"));
  await new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
}

/** Gives each chat's id and title, the latest first. */
export async function list() {
  const entries = [];
  await transact("readonly", (chats) => {
    chats.index("listing").openKeyCursor(null, "prev").onsuccess = ({ target: { result: cursor } }) => {
      if (!cursor) return;
      entries.push({ id: cursor.primaryKey, title: cursor.key[1] });
      cursor.continue();
    };
  });
  return entries;
}

export async function read(id) {
  let request;
  await transact("readonly", (chats) => {
    request = chats.get(id);
  });
  return request.result;
}

/** Writes only over the revision that this tab has seen. Gives "saved", or else "changed" or "deleted". */
export async function write(chat) {
  let outcome;
  await transact("readwrite", (chats) => {
    chats.get(chat.id).onsuccess = ({ target: { result: stored } }) => {
      if ((stored?.revision ?? 0) === chat.revision) {
        chats.put({ ...chat, revision: chat.revision + 1 });
        outcome = "saved";
      } else {
        outcome = stored ? "changed" : "deleted";
      }
    };
  });
  if (outcome === "saved") chat.revision += 1;
  // Without this, a browser that is short of disk space may drop the chats by itself.
  if (chat.revision === 1) navigator.storage?.persist();
  return outcome;
}

export function remove(id) {
  return transact("readwrite", (chats) => chats.delete(id));
}

export function removeAll() {
  return transact("readwrite", (chats) => chats.clear());
}

export function explain(error) {
  if (error?.name === "QuotaExceededError") return "The browser's storage is full. Delete some chats to make room.";
  if (error?.name === "VersionError") return "A later release of Midspan keeps its chats here. They are left alone.";
  return "The browser does not let this page use its storage.";
}
