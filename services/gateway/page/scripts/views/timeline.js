// The latest answer's steps on the edge, the link and the cloud, and the cluster's figures.

import { changedSoon } from "../changes.js";
import { byId, fill, make, setText } from "../dom.js";
import { server } from "../server.js";

const LANES = { edge: ["head", "tail"], link: ["uplink", "downlink"], cloud: ["cloud"] };
const LATEST_STEPS = 8;
const LABEL_WIDTH = 44;
const AXIS_HEIGHT = 20;
const LANE_GAP = 6;
const UNKNOWN = "–";

export function timeline(library) {
  // A canvas keeps its pixels when its size or the colours change.
  addEventListener("resize", changedSoon);
  matchMedia("(prefers-color-scheme: dark)").onchange = changedSoon;

  return function show() {
    if (byId("timeline").hidden) return;
    const { steps = [], tokenTimes = [], stats = null } = library.current.exchange ?? {};
    const end = steps.at(-1)?.tail[1] ?? 0;
    const latest = steps.slice(-LATEST_STEPS);
    draw(byId("latest"), latest, latest[0]?.head[0] ?? 0, end);
    draw(byId("whole"), steps, 0, end);
    showSpeed(tokenTimes);
    showShares(stats);
    showCluster(server.failure ? null : server.status);
    byId("trace").hidden = !stats?.trace_id;
    if (stats?.trace_id) byId("trace").href = `${server.status.jaeger_url}/trace/${stats.trace_id}`;
  };
}

function time(ms) {
  if (ms >= 1000) return `${(ms / 1000).toFixed(2)} s`;
  return `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
}

function showSpeed(tokenTimes) {
  const decodeMs = tokenTimes.at(-1) - tokenTimes[0];
  setText(byId("first"), tokenTimes.length ? time(tokenTimes[0]) : UNKNOWN);
  setText(byId("speed"), decodeMs > 0 ? ((1000 * (tokenTimes.length - 1)) / decodeMs).toFixed(1) : UNKNOWN);
}

function showCluster(status) {
  const rtt = status?.pipeline?.measured.rtt_ms ?? null;
  const capacity = status?.kv_cache_tokens;
  const used = capacity - status?.kv_free_tokens;
  setText(byId("rtt"), rtt === null ? UNKNOWN : time(rtt));
  setText(byId("kv"), capacity ? `${((100 * used) / capacity).toFixed(1)}%` : UNKNOWN);
  byId("kv").title = capacity ? `${used} of ${capacity} tokens` : "";
  const split = status?.edge_layers ? `${status.edge_layers.join("\u00a0+\u00a0")} layers on the edge` : "unsplit";
  setText(byId("split"), status ? `${status.model}, ${split}` : "");
}

function showShares(stats) {
  const places = stats ? [...Object.keys(LANES), "waiting"] : [];
  const segment = (place) => {
    const element = make("span", { className: `place-${place}` });
    element.style.flexGrow = stats[`${place}_ms`];
    return element;
  };
  const legend = (place) => {
    const ms = stats[`${place}_ms`];
    const percent = Math.round((100 * ms) / stats.total_ms);
    return make("li", {}, make("i", { className: `place-${place}` }), `${place} ${time(ms)} (${percent}%)`);
  };
  fill(byId("bar"), [stats], () => places.map(segment));
  fill(byId("shares"), [stats], () => places.map(legend));
}

function draw(canvas, steps, from, to) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  const style = getComputedStyle(canvas);
  const pitch = (height - AXIS_HEIGHT) / Object.keys(LANES).length;
  const laneHeight = pitch - LANE_GAP;
  const x = (ms) => LABEL_WIDTH + ((ms - from) * (width - LABEL_WIDTH)) / (to - from);

  Object.entries(LANES).forEach(([lane, parts], index) => {
    const top = index * pitch;
    pen.fillStyle = style.color;
    pen.fillText(lane, 0, top + laneHeight / 2);
    pen.fillStyle = getComputedStyle(document.body).backgroundColor;
    pen.fillRect(LABEL_WIDTH, top, width - LABEL_WIDTH, laneHeight);
    pen.fillStyle = style.getPropertyValue(`--${lane}`);
    for (const [began, ended] of steps.flatMap((step) => parts.map((part) => step[part]))) {
      if (ended > began) pen.fillRect(x(began), top, x(ended) - x(began), laneHeight);
    }
  });

  if (!steps.length) return;
  pen.fillStyle = style.color;
  for (const [share, alignment] of [[0, "left"], [0.5, "center"], [1, "right"]]) {
    const ms = from + share * (to - from);
    pen.textAlign = alignment;
    pen.fillText(time(ms), x(ms), height - AXIS_HEIGHT / 2);
  }
}
