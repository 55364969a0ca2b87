// The table of all runs, each at its newest result.
import { html } from "./dom.js";
import { compare, difference, nearest, percent, points, shorten, shortNames } from "./format.js";
import { sortButton } from "./table.js";

const at = (run, key, coverage) => (run.error || run.problem ? null : run[key][nearest(run.requested, coverage)]);

const COLUMNS = [
  { key: "run", title: "Run", value: (run) => run.run },
  { key: "epoch", title: "Epoch", value: (run) => run.epoch, format: (epoch) => epoch ?? "–" },
  { key: "group", title: "Worst group at 100%", value: (run) => (run.problem ? null : run.name), format: (name) => shorten(name ?? "–") },
  { key: "worst", title: "Its accuracy", best: -1, value: (run, coverage) => at(run, "accuracy", coverage) },
  { key: "gap", title: "Its gap", best: -1, format: points,
    value: (run, coverage) => difference(at(run, "accuracy", coverage), at(run, "agnostic", coverage)) },
  { key: "average", title: "Average", best: -1, value: (run, coverage) => at(run, "average", coverage) },
];

export function runsTable({ runs, coverage, sort, shown, onSort, onPick }) {
  const { value } = COLUMNS.find((column) => column.key === sort.key) ?? COLUMNS[0];
  const names = shortNames(runs.map(({ run }) => run), 70);
  const rows = [...runs].sort((a, b) => compare(value(a, coverage), value(b, coverage), sort.direction) || compare(a.run, b.run, 1));
  const best = (column) => Math.max(...runs.map((run) => column.value(run, coverage) ?? -Infinity));
  const flag = (run) => (run.error || run.problem ? html("em", { class: "alarm" }, "no results")
    : run.serious && html("em", { class: run.firm === false ? "" : "alarm" }, run.firm === false ? "not firm yet" : "alarm"));
  const cell = (run) => (column) => {
    const found = column.value(run, coverage);
    return html("td", { class: `run-${column.key}${column.best && found === best(column) ? " best" : ""}` }, (column.format ?? percent)(found));
  };
  return html("table", {},
    html("thead", {}, html("tr", {}, COLUMNS.map((column) =>
      sortButton({ ...column, key: column.key, kind: `run-${column.key}` }, sort, () => onSort(column.key, column.best ?? 1))))),
    html("tbody", {}, rows.map((run) => html("tr", { class: shown.includes(run.run) ? "shown" : "" },
      html("th", { scope: "row", class: "name" },
        html("button", { type: "button", title: run.run, "data-key": `run ${run.run}`, onclick: () => onPick(run.run) }, names.get(run.run)), flag(run)),
      COLUMNS.slice(1).map(cell(run))))));
}
