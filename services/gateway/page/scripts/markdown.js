// An answer's Markdown as elements. A document can steer the model, so an answer is treated as a stranger's text.

import MarkdownIt from "../vendor/markdown-it.esm.min.mjs";
import DOMPurify from "../vendor/purify.es.mjs";
import { copyButton } from "./copying.js";
import { make } from "./dom.js";

const LINKS = /^(https?:\/\/|mailto:)/i;
const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "href", "start"],
  ALLOW_DATA_ATTR: false,
  ALLOW_ARIA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const parser = new MarkdownIt({ html: false });
parser.validateLink = (address) => LINKS.test(address);

// A model may write code with no fence, so a paragraph keeps its line breaks and their indentation.
parser.disable("newline");
parser.renderer.rules.text = (tokens, at) => parser.utils.escapeHtml(tokens[at].content).replaceAll("\n", "<br>");
parser.renderer.rules.hardbreak = () => "<br>";

// Fetching an image would send its address out, with whatever the model had put in it.
parser.renderer.rules.image = (tokens, at) => {
  const image = tokens[at];
  return parser.utils.escapeHtml(`[Image not loaded: ${image.content} ${image.attrGet("src")}]`);
};

// The page's policy forbids the `style` attribute, with which markdown-it aligns a column.
parser.core.ruler.push("align", ({ tokens }) => {
  for (const token of tokens) {
    const style = token.attrGet("style");
    if (style) token.attrs = [["align", style.replace("text-align:", "")]];
  }
});

const sources = new WeakMap();

/** Blocks that have not changed stay as they are, so one can be selected or copied while the answer grows. */
export function showMarkdown(container, text) {
  const blocks = [...DOMPurify.sanitize(parser.render(text), ALLOWED).children];
  blocks.forEach((block, at) => {
    const shown = container.children[at];
    const source = block.outerHTML;
    if (shown && sources.get(shown) === source) return;
    const dressed = dress(block);
    sources.set(dressed, source);
    if (shown) shown.replaceWith(dressed);
    else container.append(dressed);
  });
  while (container.children.length > blocks.length) container.lastElementChild.remove();
}

function dress(block) {
  const holder = make("div", { dir: "auto" }, block);
  for (const link of holder.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const code of holder.querySelectorAll("pre")) {
    frame(code, copyButton("Copy code", () => code.textContent));
  }
  for (const table of holder.querySelectorAll("table")) {
    frame(table, copyButton("Copy table", () => tabSeparated(table)));
  }
  return holder;
}

function frame(element, copier) {
  const scroller = make("div", { className: "sideways", tabIndex: 0 });
  element.replaceWith(make("div", { className: "framed" }, copier, scroller));
  scroller.append(element);
}

/** As a spreadsheet takes it. */
function tabSeparated(table) {
  const rows = [...table.rows].map((row) => [...row.cells].map((cell) => inert(cell.textContent)));
  return rows.map((cells) => cells.join("\t")).join("\n");
}

/** A spreadsheet would run a cell that looks like a formula, quoted or not, and a formula can call out. */
function inert(cell) {
  const text = cell.replace(/\s+/g, " ").trim();
  return /^"*([=@]|[+-].*[(|!])/.test(text) ? `'${text}` : text;
}
