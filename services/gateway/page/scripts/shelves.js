// Small values in the browser's Web Storage, which may be full, or blocked altogether.

const PREFIX = "midspan.v1.";

class Shelf {
  #storage;

  /** `storage` is a function, since merely naming a blocked storage throws. */
  constructor(storage) {
    this.#storage = storage;
  }

  read(name) {
    try {
      return JSON.parse(this.#storage().getItem(PREFIX + name));
    } catch {
      return null;
    }
  }

  /** Gives whether the value was kept. */
  write(name, value) {
    try {
      this.#storage().setItem(PREFIX + name, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  }

  /** Removes every value whose name starts so. */
  remove(start) {
    try {
      const storage = this.#storage();
      const names = Object.keys(storage).filter((name) => name.startsWith(PREFIX + start));
      for (const name of names) storage.removeItem(name);
    } catch {
      // A blocked storage holds nothing.
    }
  }
}

export const tabShelf = new Shelf(() => sessionStorage);
export const browserShelf = new Shelf(() => localStorage);
