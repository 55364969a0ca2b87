// The view that the tab and the report share: the verdict beside one chart, a short table, and the rest folded away.
import { charts } from "./charts.js";
import { html, part, refill, textTable } from "./dom.js";
import { count, nearest, percent, shortNames, STATUS } from "./format.js";
import { classTable, labelTable } from "./sensitivity.js";
import { table } from "./table.js";

const PALETTE_SIZE = 6, LEADING_LINES = 3;

export const fold = (title, ...children) => html("details", { class: "more" }, html("summary", {}, title), children);
export const judgedAt = (summary) => summary?.status_coverage ?? 0.8;
const line = (text) => html("p", {}, text);

/** A few groups keep their colours for good. Of many, the worst served among those drawn get them. */
function assignColours({ groups }, hidden) {
  if (groups.length <= PALETTE_SIZE) return new Map(groups.map(({ name }, at) => [name, `var(--c${at})`]));
  const chosen = groups.filter(({ name }) => !hidden.has(name)).sort((a, b) => a.urgency - b.urgency).slice(0, PALETTE_SIZE);
  return new Map(chosen.map(({ name }, at) => [name, `var(--c${(at + 1) % PALETTE_SIZE})`]));
}

/** `link` holds what `onChange` was last given. `before` goes above the verdict, and `after` below the table. */
export function createView({ link = {}, onChange, onPlace, onLabel, controls = [], before = [], after = [] } = {}) {
  const [key, direction] = (link.sort ?? "full:1").split(":");
  const state = { runs: [], coverage: Number(link.coverage) || null, hidden: new Set(link.hide?.split("\n")),
    sort: { key, direction: Number(direction) }, explained: false, certified: null, whole: null };
  const wanted = () => state.coverage ?? judgedAt(state.runs[0]?.summary);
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
  const caption = html("label", { for: "coverage-slider" });
  const shown = html("output", { id: "coverage-value" }), facts = part("p", "facts"), moved = part("p", "moved");
  const region = (name, label) => part("div", name, { role: "region", "aria-label": label, tabindex: 0 });
  const [labels, rows, classes] = [region("labels", "Labels"), region("groups", "Groups"), region("classes", "Sensitivity")];
  const verdicts = part("section", "verdicts", { "aria-label": "Verdict" }), repair = part("section", "repair");
  const firstChart = html("div"), figures = part("section", "charts", { "aria-label": "Charts" });
  const folds = new Map([[labels, "All labels"], [repair, "What the repair gains and costs"], [classes, "Missed cases and false alarms"],
    [figures, "More charts"]].map(([content, title]) => [content, fold(title, content)]));
  const allColumns = html("label", { class: "all-columns" }, html("input", { type: "checkbox", id: "all-columns" }), "Show all columns and the threshold");
  const results = html("div", { class: "one-label" }, html("section", { class: "answer" }, html("div", {}, verdicts, moved), firstChart), rows, allColumns, facts);
  // The sliders come first, so that nothing that changes height can move them.
  const element = html("div", { class: "view" }, html("div", { class: "sliders" }, controls, html("div", { class: "slider" }, caption, slider, shown)),
    before, results, after, [...folds.values()]);

  function comparison({ name, summary: { repair: { title, losses, table: cells, notes } } }) {
    return [html("h3", {}, `${name}: ${title}`), losses.map((text) => html("p", { class: "alarm" }, text)), textTable(cells), notes.map(line)];
  }

  function verdict({ title, subtitle, repairs, summary }) {
    const leading = state.runs.length === 1 ? LEADING_LINES : 1, [reading, ...doubts] = summary.notes;
    const rest = [...summary.verdict.slice(leading), reading].filter(Boolean);
    return html("article", { class: summary.status },
      html("p", { class: "subject" }, html("b", {}, title), subtitle, summary.label && `, label ${summary.label}`),
      html("h2", { class: "status" }, STATUS[summary.status] ?? "No status: an older version wrote this"),
      summary.verdict.slice(0, leading).map((text) => html("p", { class: "lead" }, text)), [...doubts, ...(summary.repair?.losses.slice(0, 1) ?? [])].map((text) => html("p", { class: "alarm" }, text)), repairs,
      rest.length > 0 && html("details", { open: state.explained, ontoggle: (event) => (state.explained = event.target.open) },
        html("summary", { "data-key": `verdict ${title}` }, "Details"), rest.map(line)));
  }

  function fact({ title, summary }) {
    const at = nearest(summary.requested, wanted()), weighted = summary.weighted ? "weighted " : "";
    const figure = (name, key, values = summary.rates[key]) => values && [`, ${weighted}${name} `, html("b", { class: key }, percent(values[at]))];
    return html("span", {}, state.runs.length > 1 && `${title}: `, summary.label && `${summary.label}: `, "Keeping the rows with ",
      html("b", { class: "threshold", title: summary.thresholds[at] }, summary.rules?.[at] ?? `a confidence of at least ${summary.thresholds[at]}`),
      ` gives ${weighted}coverage `, html("b", { class: "reached" }, percent(summary.coverage[at])), figure("accuracy", "average", summary.accuracy),
      figure("sensitivity", "sensitivity"), figure("specificity", "specificity"), figure("share of positives kept", "positive_coverage"), ".");
  }

  function draw() {
    slider.disabled = results.hidden = !state.runs.length;
    if (state.runs.length) drawResults();
    for (const [content, folded] of folds) folded.hidden = results.hidden || !content.hasChildNodes();
  }

  function drawResults() {
    const [{ summary }] = state.runs, at = nearest(summary.requested, wanted()), coverage = summary.requested[at];
    slider.max = summary.requested.length - 1;
    slider.value = summary.requested.length - 1 - at;
    caption.textContent = summary.weighted ? "Share answered, weighted" : "Share answered";
    shown.textContent = `${percent(coverage)}${state.certified && at === nearest(summary.requested, state.certified) ? " (certified)" : ""}`;
    slider.setAttribute("aria-valuetext", shown.textContent);
    const names = shortNames(state.runs.flatMap((run) => run.summary.groups.map(({ name }) => name)), 36);
    const view = { ...state, ...actions, coverage, names, colours: assignColours(summary, state.hidden) };
    moved.hidden = at === nearest(summary.requested, judgedAt(summary));
    moved.textContent = `The verdict is for ${percent(judgedAt(summary), 0)} answered, and does not follow the slider.`;
    refill(labels, state.whole?.label != null && labelTable({ whole: state.whole, coverage, summary, onPick: onLabel }));
    refill(classes, classTable(view));
    refill(facts, state.runs.map(fact));
    refill(rows, table(view), summary.groups.length < summary.num_groups && line(`These are the worst served of ${count(summary.num_groups)} groups.`));
    const [first, ...others] = charts(view);
    refill(firstChart, first);
    refill(figures, others);
  }

  return {
    element,
    coverage: wanted,
    /** `options` may set the `coverage`, the `certified` coverage, the `whole` summary of several labels, and whether the whole verdict is `explained`. */
    show(runs, options = {}) {
      const titles = shortNames(runs.map(({ name }) => name), 56);
      Object.assign(state, { runs: runs.map((run) => ({ ...run, title: titles.get(run.name) })) }, options);
      refill(verdicts, state.runs.map(verdict));
      refill(repair, runs.filter((run) => run.summary.repair).map(comparison));
      draw();
    },
  };
}
