// The view that the tab and the report share: the verdict, the coverage slider, the table and the charts.
import { charts } from "./charts.js";
import { html, refill } from "./dom.js";
import { count, fullAccuracy, nearest, percent } from "./format.js";
import { table } from "./table.js";

const PALETTE_SIZE = 6;

/** A few groups keep their colours for good. Of many, the worst served among those drawn get them. */
function assignColours({ groups, worst }, hidden) {
  if (groups.length <= PALETTE_SIZE) return new Map(groups.map(({ name }, at) => [name, `var(--c${at})`]));
  const urgency = (group) => (fullAccuracy(group) ?? 2) - 4 * (group === groups[worst]) - 2 * group.below_reference;
  const chosen = groups.filter(({ name }) => !hidden.has(name)).sort((a, b) => urgency(a) - urgency(b)).slice(0, PALETTE_SIZE);
  return new Map(chosen.map(({ name }, at) => [name, `var(--c${(at + 1) % PALETTE_SIZE})`]));
}

export function createView({ coverage = 0.8, onStep, controls = [] } = {}) {
  const state = { runs: [], coverage, hidden: new Set(), sort: { key: "full", direction: 1 }, explained: false };
  const change = (update) => (...values) => { update(...values); draw(); };
  const actions = {
    onStep,
    onCoverage: change((value) => (state.coverage = value)),
    onSort: change((key) => (state.sort = { key, direction: key === state.sort.key ? -state.sort.direction : 1 })),
    onToggle: change((names, shown) => names.forEach((name) => state.hidden[shown ? "delete" : "add"](name))),
  };

  const slider = html("input", { type: "range", id: "coverage-slider", min: 0, step: 1,
    oninput: () => actions.onCoverage(state.runs[0].summary.requested.at(-1 - slider.valueAsNumber)) });
  const shown = html("output", { id: "coverage-value" }), facts = html("p", { id: "facts" });
  const verdicts = html("section", { id: "verdicts", "aria-label": "Verdict" });
  const rows = html("div", { id: "groups", role: "region", "aria-label": "Groups", tabindex: 0 });
  const figures = html("section", { id: "charts", "aria-label": "Charts" });
  const element = html("div", {}, verdicts,
    html("div", { class: "sliders" }, controls,
      html("div", { class: "slider" }, html("label", { for: "coverage-slider" }, "Coverage"), slider, shown)),
    facts, rows, figures);

  function verdict({ name, summary }) {
    const flagged = summary.groups.filter((group) => group.below_reference).length;
    const [first, ...rest] = summary.verdict;
    return html("article", { class: flagged ? "alarm" : "" },
      html("p", {}, state.runs.length > 1 && html("b", {}, `${name}: `), first),
      rest.length > 0 && html("details", { open: state.explained, ontoggle: (event) => (state.explained = event.target.open) },
        html("summary", { "data-key": `verdict ${name}` }, flagged > 1 ? `${flagged} groups are below their reference. The whole verdict` : "The whole verdict"),
        rest.map((line) => html("p", {}, line))));
  }

  function fact({ name, summary }) {
    const at = nearest(summary.requested, state.coverage), listed = summary.groups.length;
    return html("span", {}, state.runs.length > 1 && `${name}: `, "Confidence threshold ", html("b", { class: "threshold" }, summary.thresholds[at]),
      " keeps ", html("b", { class: "reached" }, percent(summary.coverage[at])),
      " at an average accuracy of ", html("b", { class: "average" }, percent(summary.accuracy[at])), ".",
      listed < summary.num_groups && ` Listed are the ${listed} worst served of ${count(summary.num_groups)} groups.`);
  }

  function draw() {
    for (const part of [verdicts, facts, rows, figures, slider.parentElement]) part.hidden = !state.runs.length;
    if (!state.runs.length) return;
    const [{ summary }] = state.runs, at = nearest(summary.requested, state.coverage);
    slider.max = summary.requested.length - 1;
    slider.value = summary.requested.length - 1 - at;
    shown.textContent = percent(summary.requested[at]);
    slider.setAttribute("aria-valuetext", shown.textContent);
    const view = { ...state, ...actions, coverage: summary.requested[at], colours: assignColours(summary, state.hidden) };
    refill(facts, state.runs.map(fact));
    refill(rows, table(view));
    refill(figures, charts(view));
  }

  return {
    element,
    show(runs, { explained = state.explained } = {}) {
      Object.assign(state, { runs, explained });
      refill(verdicts, runs.map(verdict));
      draw();
    },
  };
}
