// Making and filling elements. Text only ever goes in as text.

export function byId(id) {
  return document.getElementById(id);
}

export function make(tag, properties, ...content) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...content);
  return element;
}

export function button(label, onclick, properties = {}) {
  return make("button", { type: "button", onclick, ...properties }, label);
}

/** A screen reader repeats a live region whenever it is written, even with the same text. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

const filledFrom = new WeakMap();

/** Rebuilds the children only when `inputs` have changed, so that the focus and a selection last. */
export function fill(element, inputs, build) {
  const earlier = filledFrom.get(element);
  if (earlier?.length === inputs.length && earlier.every((input, at) => input === inputs[at])) return;
  filledFrom.set(element, inputs);
  element.replaceChildren(...build());
}

export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}
