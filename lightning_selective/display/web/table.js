// The sortable per-group table. Its checkboxes are also the charts' legend.
import { swatch } from "./chart.js";
import { runDash } from "./charts.js";
import { dataTable, html } from "./dom.js";
import { count, difference, fullAccuracy, interval, nearest, percent, points } from "./format.js";

const series = (key) => ({ group, at }) => group[key][at];
const gap = (key) => ({ group, at }) => difference(group.accuracy[at], group[key][at]);

const COLUMNS = [
  { key: "run", title: "Run", value: ({ run }) => run.title, format: String },
  { key: "count", title: "Rows", value: ({ group }) => group.count, format: count },
  { key: "full", title: "Accuracy if all are answered", value: ({ group }) => fullAccuracy(group) },
  { key: "coverage", title: "Share answered", help: "The group’s coverage", value: series("coverage") },
  { key: "accuracy", title: "Accuracy of the answers", value: series("accuracy") },
  // The style sheet hides the columns from here on, until the reader asks for all.
  { key: "kept", title: "Kept", help: "Rows at or above the threshold", value: series("kept"), format: count },
  { key: "interval", title: "95% interval", value: series("low"), format: (low, { group, at }) => interval(low, group.high[at]) },
  { key: "agnostic", title: "If treated alike", help: "Group-agnostic reference: accuracy if abstention ignored the group", value: series("agnostic") },
  { key: "agnostic_gap", title: "Gap", help: "Real minus group-agnostic, in points", value: gap("agnostic"), format: points },
  { key: "robin_hood", title: "If levelled", help: "Robin Hood reference: accuracy if abstention levelled the groups", value: series("robin_hood") },
  { key: "robin_hood_gap", title: "Gap", help: "Real minus Robin Hood, in points", value: gap("robin_hood"), format: points },
  { key: "tpr", title: "Right kept", help: "Share of right predictions kept", value: series("tpr") },
  { key: "fpr", title: "Wrong kept", help: "Share of wrong predictions kept", value: series("fpr") },
];

export function table({ runs, names, colours, hidden, coverage, sort, onSort, onToggle }) {
  const rows = runs.flatMap((run, order) =>
    run.summary.groups.map((group) => ({ run, order, group, at: nearest(run.summary.requested, coverage) })));
  // Overlapping groups have no Robin Hood.
  const applies = ({ key }) => (key === "run" ? runs.length > 1
    : !key.startsWith("robin_hood") || rows.some(({ group }) => group.robin_hood[0] != null));
  const checkbox = (key, label, subset) => html("input", { type: "checkbox", "data-key": key, "aria-label": label,
    checked: subset.some((name) => !hidden.has(name)), onchange: (event) => onToggle(subset, event.target.checked) });
  const nameCell = (name, { order, group }) => [
    html("label", { title: name }, checkbox(`${order} ${name}`, `Draw ${name}`, [name]),
      swatch({ colour: colours.get(name) ?? "var(--muted)", dash: runDash(order) }), html("span", {}, names.get(name))),
    group.small && html("em", { title: "Under min_rows, so it is not judged" }, "few rows"),
    group.below_reference && html("em", { class: "reference", title: "Significantly below its group-agnostic reference" }, "below reference")];
  const first = { key: "name", title: "Group", value: ({ group }) => group.name, format: nameCell, before: checkbox("all", "Draw all groups", [...names.keys()]) };
  return dataTable({ columns: [first, ...COLUMNS.filter(applies)], rows, sort, onSort });
}
