// Keeps the end of the conversation in view, unless the user has scrolled up.

import { byId } from "../dom.js";

const SLACK_PIXELS = 8;

/** Gives a function that goes to the end, and follows from there. */
export function followEnd(scroller, content) {
  let isFollowing = true;
  let lastTop = 0;

  // Only a move upward counts as leaving. The distance to the end also grows whenever text arrives.
  function noteScroll() {
    const distance = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
    if (distance <= SLACK_PIXELS) isFollowing = true;
    else if (scroller.scrollTop < lastTop) isFollowing = false;
    lastTop = scroller.scrollTop;
    byId("to-end").hidden = isFollowing;
  }

  function goToEnd() {
    scroller.scrollTop = scroller.scrollHeight;
    noteScroll();
  }

  const sizes = new ResizeObserver(() => {
    noteScroll();
    if (isFollowing) goToEnd();
  });
  sizes.observe(scroller);
  sizes.observe(content);
  scroller.addEventListener("scroll", noteScroll);
  // A fold that is opened to be read must not be scrolled past.
  content.addEventListener("click", ({ target }) => {
    if (target.closest("details:not([open]) > summary")) isFollowing = false;
  });
  byId("to-end").onclick = () => {
    goToEnd();
    byId("message").focus();
  };
  return goToEnd;
}
