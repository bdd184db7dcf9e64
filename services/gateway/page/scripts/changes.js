// Whatever changes the page's state says so here, and the whole page is then shown again from that state.

let show = () => {};
let isFrameAsked = false;

export function onChange(listener) {
  show = listener;
}

export function changed() {
  queueMicrotask(show);
}

/** For a stream, which changes more often than the screen does. */
export function changedSoon() {
  if (isFrameAsked) return;
  isFrameAsked = true;
  requestAnimationFrame(() => {
    isFrameAsked = false;
    show();
  });
}
