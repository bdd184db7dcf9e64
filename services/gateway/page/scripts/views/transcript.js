// The conversation's questions and answers.

import { byId, setText } from "../dom.js";
import { followEnd } from "./following.js";
import { TurnView } from "./turn.js";

export function transcript(library) {
  const log = byId("log");
  const goToEnd = followEnd(byId("scroller"), log);
  const views = [];
  let shown = null;
  let running = null;

  return function show() {
    const conversation = library.current;
    const { turns } = conversation;
    const isAnotherChat = conversation !== shown;
    shown = conversation;

    const keptViews = isAnotherChat ? 0 : turns.length;
    for (const view of views.splice(keptViews)) view.element.remove();
    turns.forEach((turn, place) => {
      if (!views[place]) {
        views[place] = new TurnView(conversation, place);
        log.append(views[place].element);
      }
      views[place].show(turn);
    });
    byId("welcome").hidden = turns.length > 0;

    const earlier = running;
    running = conversation.isAnswering ? conversation.exchange : null;
    const hasJustAsked = running && running !== earlier;
    if (isAnotherChat || hasJustAsked) goToEnd();
    // A screen reader hears an answer once, when it ends, and not token by token.
    if (isAnotherChat) setText(byId("announcement"), "");
    else if (hasJustAsked) setText(byId("announcement"), "Answering");
    else if (earlier && !running) setText(byId("announcement"), earlier.hasBegun ? views.at(-1).spoken : "");
  };
}
