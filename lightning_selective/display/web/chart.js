// A small line chart in SVG, with a cursor and values on hover.
import { html, svg } from "./dom.js";
import { nearest, percent } from "./format.js";

const WIDTH = 440, HEIGHT = 270, LEFT = 44, RIGHT = 20, TOP = 8, BOTTOM = 40;
const MAX_HOVER_ROWS = 12;

export const PERCENT_AXIS = { min: 0, max: 1, ticks: [0, 0.25, 0.5, 0.75, 1], format: (value) => percent(value, 0) };

export function numberAxis(min, max, { whole = false, format = String } = {}) {
  if (!(max > min)) [min, max] = [min - 1, min + 1];
  const rough = (max - min) / 6, power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((multiple) => multiple * power >= rough) * power, whole ? 1 : 0);
  const first = Math.ceil(min / step), length = Math.floor(max / step) - first + 1;
  return { min, max, format, ticks: Array.from({ length }, (_, at) => Number(((first + at) * step).toPrecision(6))) };
}

/** Stretches of consecutive positions at which every list has a value. */
function stretches(...lists) {
  const found = [[]];
  lists[0].forEach((_, at) => (lists.every((list) => list[at] != null) ? found.at(-1).push(at) : found.push([])));
  return found.filter((stretch) => stretch.length);
}

export const swatch = ({ colour, dash }) =>
  svg("svg", { class: "swatch", viewBox: "0 0 24 8", "aria-hidden": "true" },
    svg("path", { d: "M0 4H24", stroke: colour, "stroke-width": 2.5, "stroke-dasharray": dash }));

/**
 * `lines` are {name, x, y, colour, dash, width, faint, dots, low, high}; `key` lists those to explain below the chart.
 * A line with `notes` has a value only at its own points, and a note for each. `onPick(x)` is called on a click.
 */
export function chart({ id, title, xLabel, xAxis = PERCENT_AXIS, yAxis = PERCENT_AXIS, lines, key = [], cursor, mark, onPick, hoverTitle }) {
  const px = (x) => LEFT + ((x - xAxis.min) / (xAxis.max - xAxis.min)) * (WIDTH - LEFT - RIGHT);
  const py = (y) => HEIGHT - BOTTOM - ((y - yAxis.min) / (yAxis.max - yAxis.min)) * (HEIGHT - BOTTOM - TOP);
  const path = (x, y, positions) => positions.map((at) => `${px(x[at]).toFixed(1)} ${py(y[at]).toFixed(1)}`).join("L");
  const upright = (x, kind) => svg("path", { class: kind, d: `M${px(x)} ${TOP}V${HEIGHT - BOTTOM}` });

  const band = ({ x, low, high, colour }) =>
    svg("path", { class: "band", fill: colour,
      d: stretches(x, low, high).map((run) => `M${path(x, high, run)}L${path(x, low, [...run].reverse())}Z`).join("") });
  const stroke = ({ x, y, colour, dash, width = 1.6, faint }) =>
    svg("path", { class: "line", stroke: colour, "stroke-width": width, "stroke-dasharray": dash, opacity: faint ? 0.7 : 1,
      d: stretches(x, y).map((run) => `M${path(x, y, run)}h0`).join("") });
  const dots = ({ x, y, colour }) =>
    stretches(x, y).flat().map((at) => svg("circle", { cx: px(x[at]), cy: py(y[at]), r: 2.5, fill: colour }));

  const picture = svg("svg", { class: "plot", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    yAxis.ticks.flatMap((y) => [
      svg("path", { class: "grid", d: `M${LEFT} ${py(y)}H${WIDTH - RIGHT}` }),
      svg("text", { x: LEFT - 6, y: py(y) + 4, "text-anchor": "end" }, yAxis.format(y)),
    ]),
    xAxis.ticks.flatMap((x) => [
      upright(x, "grid"),
      svg("text", { x: px(x), y: HEIGHT - BOTTOM + 16, "text-anchor": "middle" }, xAxis.format(x)),
    ]),
    svg("text", { x: (LEFT + WIDTH - RIGHT) / 2, y: HEIGHT - 5, "text-anchor": "middle" }, xLabel),
    lines.filter((line) => line.low).map(band),
    [...lines].sort((a, b) => (a.width ?? 1.6) - (b.width ?? 1.6)).map(stroke),
    lines.filter((line) => line.dots).flatMap(dots),
    [cursor ?? []].flat().filter((x) => x >= xAxis.min && x <= xAxis.max).map((x) => upright(x, "cursor")),
    mark != null && [upright(mark, "mark"), svg("text", { class: "mark", x: px(mark) - 4, y: HEIGHT - BOTTOM - 6, "text-anchor": "end" }, "certified")]);

  const tip = html("div", { class: "tip", hidden: true });
  const locate = (event) => {
    const box = picture.getBoundingClientRect();
    const along = ((event.clientX - box.left) * (WIDTH / box.width) - LEFT) / (WIDTH - LEFT - RIGHT);
    const up = (HEIGHT - BOTTOM - (event.clientY - box.top) * (HEIGHT / box.height)) / (HEIGHT - BOTTOM - TOP);
    return [xAxis.min + Math.min(1, Math.max(0, along)) * (xAxis.max - xAxis.min), yAxis.min + up * (yAxis.max - yAxis.min), along];
  };
  picture.addEventListener("pointermove", (event) => {
    if (!lines.length) return;
    const [x, y, along] = locate(event), stops = lines[0].notes ? lines.flatMap((line) => line.x) : lines[0].x, snapped = stops[nearest(stops, x)];
    const distance = (row) => Math.abs((row.value ?? Infinity) - y);
    const rows = lines.map((line) => ({ line, at: line.notes ? line.x.indexOf(snapped) : nearest(line.x, snapped) }))
      .filter(({ at }) => at >= 0).map(({ line, at }) => ({ line, value: line.y[at], note: line.notes?.[at] }))
      .sort((a, b) => distance(a) - distance(b)).slice(0, MAX_HOVER_ROWS).sort((a, b) => (b.value ?? -1) - (a.value ?? -1));
    tip.replaceChildren(html("b", {}, hoverTitle(snapped)),
      ...rows.map(({ line, value, note }) => html("div", {}, swatch(line), html("span", {}, note && `${note}, `, line.name), percent(value))));
    Object.assign(tip.style, along > 0.5 ? { left: "12%", right: "" } : { left: "", right: "4%" });
    tip.hidden = false;
  });
  picture.addEventListener("pointerleave", () => (tip.hidden = true));
  if (onPick) picture.addEventListener("click", (event) => onPick(locate(event)[0]));

  return html("figure", { id }, html("figcaption", { title }, title), picture, tip,
    html("div", { class: "key" }, key.map((line) => html("span", {}, swatch(line), line.name))));
}
