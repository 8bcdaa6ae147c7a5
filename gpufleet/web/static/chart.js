// Lines over time.

import { h } from "./dom.js";
import { note } from "./parts.js";
import { clock } from "./words.js";

const WIDTH = 600;
const HEIGHT = 100;
const HOVER_COLUMNS = 40;
const COLOURS = 8;

// Each line is {name, points: [[Unix seconds, value or null], ...]}. The top stands for at least `full`.
export function chart(title, allLines, write, full = 0) {
  const lines = allLines
    .map((line, at) => ({ ...line, colour: `c${at % COLOURS}`, known: line.points.filter(([, v]) => v != null) }))
    .filter((line) => line.known.length);
  const caption = title && h("figcaption", title);
  if (!lines.length) return h("figure.chart", caption, note("No readings yet."));
  const from = Math.min(...lines.map((line) => line.known[0][0]));
  const span = Math.max(...lines.map((line) => line.points.at(-1)[0] - from), 1);
  const highest = Math.max(...lines.map((line) => line.known.reduce((most, [, v]) => Math.max(most, v), 0)));
  const top = highest <= full ? full || 1 : roundUp(highest);
  const x = (time) => (((time - from) / span) * WIDTH).toFixed(1);
  const y = (value) => (HEIGHT - (value / top) * HEIGHT).toFixed(1);
  const draw = (line) => runs(line.points).map((run) => {
    const path = `M${run.map(([time, value]) => `${x(time)},${y(value)}`).join("L")}h0`;
    const area = lines.length <= 2 && h("path.area", { class: line.colour, d: `${path}V${HEIGHT}H${x(run[0][0])}Z` });
    return [area, h("path.line", { class: line.colour, d: path })];
  });
  return h("figure.chart", caption,
    h("div.plot",
      h("div.scale", [top, top / 2, 0].map((value) => h("span", write(value)))),
      h("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": title },
        [0, HEIGHT / 2, HEIGHT].map((at) => h("line", { x1: 0, x2: WIDTH, y1: at, y2: at })),
        lines.map(draw),
        readouts(lines, from, span, write),
      ),
      h("div.times", [0, 0.5, 1].map((part) => h("span", clock(from + part * span, span < 600)))),
    ),
    h("div.keys", lines.map((line) =>
      h("span", h("i", { class: line.colour }), line.name, h("b", write(line.known.at(-1)[1]))),
    )),
  );
}

function roundUp(value) {
  const unit = value > 2 ** 20 ? 2 ** Math.floor(Math.log2(value) - 1) : 10 ** Math.floor(Math.log10(value / 2));
  return Math.ceil(value / unit) * unit;
}

// Stretches with no gap: a null, or a wait far longer than the usual one, ends a stretch.
function runs(points) {
  const steps = points.slice(1).map(([time], at) => time - points[at][0]).sort((a, b) => a - b);
  const longest = 5 * steps[Math.floor(steps.length * 0.75)];
  const found = [[]];
  for (const [time, value] of points) {
    if (value == null || time - found.at(-1).at(-1)?.[0] > longest) found.push([]);
    if (value != null) found.at(-1).push([time, value]);
  }
  return found.filter((run) => run.length);
}

function readouts(lines, from, span, write) {
  return Array.from({ length: HOVER_COLUMNS }, (_, column) => {
    const end = from + ((column + 1) / HOVER_COLUMNS) * span;
    const values = lines.map((line) => `${line.name}: ${write(line.points.findLast(([time]) => time <= end)?.[1])}`);
    const width = WIDTH / HOVER_COLUMNS;
    return h("rect", { x: column * width, width, height: HEIGHT }, h("title", [clock(end, true), ...values].join("\n")));
  });
}
