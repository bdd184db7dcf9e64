// Starts the page. Each view wires its own controls, and gives a function that shows the current state.

import { changed, onChange } from "./changes.js";
import { Library } from "./library.js";
import { poll } from "./server.js";
import { chatList, showAddressedChat } from "./views/chat-list.js";
import { cloudView } from "./views/cloud.js";
import { composer } from "./views/composer.js";
import { header } from "./views/header.js";
import { keyForm } from "./views/key-form.js";
import { notices } from "./views/notices.js";
import { panels } from "./views/panels.js";
import { timeline } from "./views/timeline.js";
import { transcript } from "./views/transcript.js";

const library = new Library();
await library.refresh();
await showAddressedChat(library);

const views = [
  panels(),
  header(library),
  keyForm(library),
  chatList(library),
  notices(library),
  composer(library),
  cloudView(library),
  transcript(library),
  timeline(library),
];
onChange(() => views.forEach((show) => show()));
changed();
poll();

// A tab that was asleep, or in the Back cache, has missed what happened meanwhile.
document.addEventListener("visibilitychange", () => {
  if (document.hidden) return;
  library.refresh();
  poll();
});
