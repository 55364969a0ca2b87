// The sortable per-group table. Its checkboxes are also the charts' legend.
import { swatch } from "./chart.js";
import { runDash } from "./charts.js";
import { html } from "./dom.js";
import { count, difference, fullAccuracy, nearest, percent, points } from "./format.js";

const series = (key) => ({ group, at }) => group[key][at];
const gap = (key) => ({ group, at }) => difference(group.accuracy[at], group[key][at]);

const COLUMNS = [
  { key: "name", title: "Group", value: ({ group }) => group.name },
  { key: "run", title: "Run", value: ({ run }) => run.name, format: String },
  { key: "count", title: "Rows", value: ({ group }) => group.count, format: count },
  { key: "full", title: "At 100%", help: "Accuracy without abstention", value: ({ group }) => fullAccuracy(group) },
  { key: "kept", title: "Kept", help: "Rows at or above the threshold", value: series("kept"), format: count },
  { key: "coverage", title: "Coverage", value: series("coverage") },
  { key: "accuracy", title: "Accuracy", help: "Of the kept rows", value: series("accuracy") },
  { key: "interval", title: "95% interval", value: series("low"),
    format: (low, { group, at }) => (low == null ? "–" : `${percent(low).slice(0, -1)}–${percent(group.high[at])}`) },
  { key: "agnostic", title: "Agnostic", help: "Accuracy if abstention ignored the group", value: series("agnostic") },
  { key: "agnostic_gap", title: "Gap", help: "Real minus group-agnostic, in points", value: gap("agnostic"), format: points },
  { key: "robin_hood", title: "Robin Hood", help: "Accuracy if abstention levelled the groups", value: series("robin_hood") },
  { key: "robin_hood_gap", title: "Gap", help: "Real minus Robin Hood, in points", value: gap("robin_hood"), format: points },
  { key: "tpr", title: "TPR", help: "Share of correct predictions kept", value: series("tpr") },
  { key: "fpr", title: "FPR", help: "Share of wrong predictions kept", value: series("fpr") },
];

function compare(a, b, direction) {
  if (a == null || b == null) return (a == null) - (b == null);
  return direction * (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
}

export function table({ runs, colours, hidden, coverage, sort, onSort, onToggle }) {
  const columns = COLUMNS.filter((column) => column.key !== "run" || runs.length > 1);
  const rows = runs.flatMap((run, order) =>
    run.summary.groups.map((group) => ({ run, order, group, at: nearest(run.summary.requested, coverage) })));
  const { value } = COLUMNS.find((column) => column.key === sort.key);
  rows.sort((a, b) => compare(value(a), value(b), sort.direction));
  const names = rows.map(({ group }) => group.name);

  const checkbox = (key, label, subset) => html("input", { type: "checkbox", "data-key": key, "aria-label": label,
    checked: subset.some((name) => !hidden.has(name)), onchange: (event) => onToggle(subset, event.target.checked) });
  const heading = ({ key, title, help }) =>
    html("th", { scope: "col", class: key, "aria-sort": key === sort.key && (sort.direction > 0 ? "ascending" : "descending") },
      key === "name" && checkbox("all", "Draw all groups", names),
      html("button", { type: "button", title: help, "data-key": `sort ${key}`, onclick: () => onSort(key) }, title));
  const nameCell = ({ run, order, group }) =>
    html("th", { scope: "row", class: "name" },
      html("label", { title: group.name }, checkbox(`${order} ${group.name}`, `Draw ${group.name}`, [group.name]),
        swatch({ colour: colours.get(group.name) ?? "var(--muted)", dash: runDash(order) }), html("span", {}, group.name)),
      group === run.summary.groups[run.summary.worst] && html("em", {}, "worst"),
      group.below_reference && html("em", { class: "alarm", title: "Significantly below its group-agnostic reference" }, "below reference"));
  const cell = (row) => (column) =>
    html("td", { class: column.key }, column.format ? column.format(column.value(row), row) : percent(column.value(row)));

  return html("table", {},
    html("thead", {}, html("tr", {}, columns.map(heading))),
    html("tbody", {}, rows.map((row) => html("tr", {}, nameCell(row), columns.slice(1).map(cell(row))))));
}
