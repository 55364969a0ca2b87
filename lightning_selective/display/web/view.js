// The view that the tab and the report share: the coverage slider, the verdict, the table and the charts.
import { charts } from "./charts.js";
import { html, part, refill, textTable } from "./dom.js";
import { count, nearest, percent, shortNames } from "./format.js";
import { classTable, labelTable } from "./sensitivity.js";
import { table } from "./table.js";

const PALETTE_SIZE = 6, LEADING_LINES = 3, VERDICT_COVERAGE = 0.8;
const NOT_FIRM = "Not firm yet: over many validations, chance alone can give a finding like this.";

/** A few groups keep their colours for good. Of many, the worst served among those drawn get them. */
function assignColours({ groups }, hidden) {
  if (groups.length <= PALETTE_SIZE) return new Map(groups.map(({ name }, at) => [name, `var(--c${at})`]));
  const chosen = groups.filter(({ name }) => !hidden.has(name)).sort((a, b) => a.urgency - b.urgency).slice(0, PALETTE_SIZE);
  return new Map(chosen.map(({ name }, at) => [name, `var(--c${(at + 1) % PALETTE_SIZE})`]));
}

/** `link` holds what `onChange` was last given. `before` goes between the sliders and the verdict. */
export function createView({ link = {}, onChange, onPlace, onLabel, controls = [], before = [] } = {}) {
  const [key, direction] = (link.sort ?? "full:1").split(":");
  const state = { runs: [], coverage: Number(link.coverage) || 0.8, hidden: new Set(link.hide?.split("\n")),
    sort: { key, direction: Number(direction) }, explained: false, certified: null, costs: [] };
  const change = (update) => (...values) => {
    update(...values);
    draw();
    onChange?.({ coverage: state.coverage, sort: `${state.sort.key}:${state.sort.direction}`, hide: [...state.hidden].join("\n") || null });
  };
  const actions = {
    onPlace,
    onCoverage: change((value) => (state.coverage = state.runs[0].summary.requested[nearest(state.runs[0].summary.requested, value)])),
    onSort: change((key) => (state.sort = { key, direction: key === state.sort.key ? -state.sort.direction : 1 })),
    onToggle: change((names, shown) => names.forEach((name) => state.hidden[shown ? "delete" : "add"](name))),
  };

  const slider = html("input", { type: "range", id: "coverage-slider", min: 0, step: 1,
    oninput: () => actions.onCoverage(state.runs[0].summary.requested.at(-1 - slider.valueAsNumber)) });
  const caption = html("label", { for: "coverage-slider" }, "Coverage");
  const shown = html("output", { id: "coverage-value" }), facts = part("p", "facts");
  const region = (name, label) => part("div", name, { role: "region", "aria-label": label, tabindex: 0 });
  const [labels, rows, classes] = [region("labels", "Labels"), region("groups", "Groups"), region("classes", "Sensitivity")];
  const verdicts = part("section", "verdicts", { "aria-label": "Verdict" }), repair = part("section", "repair");
  const figures = part("section", "charts", { "aria-label": "Charts" });
  const moved = part("p", "moved", {}, "The verdict does not follow the slider: each of its sentences names its own coverage.");
  // The sliders come first, so that nothing that changes height can move them.
  const element = html("div", {}, html("div", { class: "sliders" }, controls, html("div", { class: "slider" }, caption, slider, shown)),
    before, labels, html("div", { class: "one-label" }, verdicts, moved, repair, facts, rows, classes, figures));

  function comparison({ title, losses, table: cells, notes }) {
    return [html("h3", {}, title), losses.map((text) => html("p", { class: "alarm" }, text)), textTable(cells), notes.map((text) => html("p", {}, text))];
  }

  function verdict({ title, summary }) {
    const leading = state.runs.length === 1 ? LEADING_LINES : 1, isEarly = summary.serious && summary.firm === false;
    const doubts = summary.notes.slice(1), rest = [...summary.verdict.slice(leading), ...summary.notes.slice(0, 1)];
    const line = (text) => html("p", {}, text);
    return html("article", { class: summary.serious ? (isEarly ? "early" : "alarm") : "" },
      html("p", { class: "lead" }, state.runs.length > 1 && html("b", {}, `${title}: `),
        summary.label && !summary.verdict.slice(0, 2).some((text) => text.startsWith(summary.label)) && `${summary.label}: `, summary.verdict[0]),
      isEarly && line(NOT_FIRM), summary.verdict.slice(1, leading).map(line), doubts.map((text) => html("p", { class: "alarm" }, text)),
      rest.length > 0 && html("details", { open: state.explained, ontoggle: (event) => (state.explained = event.target.open) },
        html("summary", { "data-key": `verdict ${title}` }, "The whole verdict"), rest.map(line)));
  }

  function fact({ title, summary }) {
    const at = nearest(summary.requested, state.coverage), listed = summary.groups.length, weighted = summary.weighted ? "weighted " : "";
    const rate = (name, key) => summary.rates[key] && [`, ${name} `, html("b", { class: key }, percent(summary.rates[key][at]))];
    return html("span", {}, state.runs.length > 1 && `${title}: `, summary.label && `${summary.label}: `, "Keeping the rows with ",
      html("b", { class: "threshold", title: summary.thresholds[at] }, summary.rules?.[at] ?? `a confidence of at least ${summary.thresholds[at]}`),
      ` gives ${weighted}coverage `, html("b", { class: "reached" }, percent(summary.coverage[at])),
      `, ${weighted}accuracy `, html("b", { class: "average" }, percent(summary.accuracy[at])),
      rate("sensitivity", "sensitivity"), rate("specificity", "specificity"), rate("positives kept", "positive_coverage"), ".",
      listed < summary.num_groups && ` Listed are the ${listed} worst served of ${count(summary.num_groups)} groups.`);
  }

  function draw() {
    for (const each of [labels, verdicts, moved, repair, facts, rows, classes, figures]) each.hidden = !state.runs.length;
    slider.disabled = !state.runs.length;
    if (!state.runs.length) return;
    const [{ summary }] = state.runs, at = nearest(summary.requested, state.coverage), coverage = summary.requested[at];
    slider.max = summary.requested.length - 1;
    slider.value = summary.requested.length - 1 - at;
    caption.textContent = summary.weighted ? "Weighted coverage" : "Coverage";
    shown.textContent = `${percent(coverage)}${coverage === state.certified ? " (certified)" : ""}`;
    slider.setAttribute("aria-valuetext", shown.textContent);
    const names = shortNames(state.runs.flatMap((run) => run.summary.groups.map(({ name }) => name)), 36);
    const view = { ...state, ...actions, coverage, names, colours: assignColours(summary, state.hidden) };
    moved.hidden = Math.abs(coverage - VERDICT_COVERAGE) < 1e-3;
    labels.hidden = !state.costs.length;
    refill(labels, !labels.hidden && labelTable({ costs: state.costs, coverage, shown: summary.label, onPick: onLabel }));
    refill(classes, classTable(view));
    refill(facts, state.runs.map(fact));
    refill(rows, table(view));
    refill(figures, charts(view));
  }

  return {
    element,
    coverage: () => state.coverage,
    /** `options` may set the `coverage`, the `certified` coverage, the labels' `costs`, and whether the whole verdict is `explained`. */
    show(runs, options = {}) {
      const titles = shortNames(runs.map(({ name }) => name), 36);
      Object.assign(state, { runs: runs.map((run) => ({ ...run, title: titles.get(run.name) })) }, options);
      refill(verdicts, state.runs.map(verdict));
      const repaired = runs.find((run) => run.summary.repair);
      refill(repair, repaired && comparison(repaired.summary.repair).flat());
      draw();
    },
  };
}
