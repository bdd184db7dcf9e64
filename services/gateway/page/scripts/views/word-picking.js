// Clicking a word in a text. Words get no elements of their own, since a document may have a hundred thousand.

const segmenter = new Intl.Segmenter(undefined, { granularity: "word" });

export function pickWords(element, onPick) {
  element.onclick = (event) => {
    const word = wordAt(element, event);
    // A drag that selects text ends in a click too.
    if (word && getSelection().isCollapsed) onPick(word.toString());
  };
  element.onpointermove = (event) => highlight(element, wordAt(element, event));
  element.onpointerleave = () => highlight(element, null);
}

function highlight(element, word) {
  element.classList.toggle("on-word", Boolean(word));
  if (word) CSS.highlights?.set("word", new Highlight(word));
  else CSS.highlights?.delete("word");
}

/** Gives the Range of the word under the pointer, if that is the element's own text. */
function wordAt(element, { clientX: x, clientY: y }) {
  const { node, offset } = caretAt(x, y);
  if (node?.nodeType !== Node.TEXT_NODE || node.parentNode !== element) return null;
  const segments = segmenter.segment(node.data);
  // The caret is between two characters, and the pointer may be on either.
  for (const segment of [segments.containing(offset), segments.containing(offset - 1)]) {
    if (!segment?.isWordLike) continue;
    const range = new Range();
    range.setStart(node, segment.index);
    // Hiding "Heron's" would leave "Heron" in the open, while hiding "Heron" covers both.
    range.setEnd(node, segment.index + segment.segment.replace(/['’]s$/i, "").length);
    const holdsPointer = (box) => box.left <= x && x <= box.right && box.top <= y && y <= box.bottom;
    if ([...range.getClientRects()].some(holdsPointer)) return range;
  }
  return null;
}

function caretAt(x, y) {
  if (document.caretPositionFromPoint) {
    const position = document.caretPositionFromPoint(x, y);
    return { node: position?.offsetNode, offset: position?.offset };
  }
  const range = document.caretRangeFromPoint(x, y);
  return { node: range?.startContainer, offset: range?.startOffset };
}
