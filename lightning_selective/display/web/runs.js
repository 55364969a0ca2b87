// The table of all runs, each at its newest result.
import { html } from "./dom.js";
import { compare, count, nearest, percent, shorten, shortNames } from "./format.js";
import { sortButton } from "./table.js";

const at = (run, key, coverage) => (run.error || run.problem ? null : run[key][nearest(run.requested, coverage)]);
const lowest = (key) => (run, coverage) => at(run, "lowest", coverage)?.[key];

const COLUMNS = [
  { key: "run", title: "Run", value: (run) => run.run },
  { key: "epoch", title: "Epoch", value: (run) => run.epoch, format: (epoch) => epoch ?? "–" },
  { key: "label", title: "Label", value: (run) => run.label, format: (label) => shorten(label ?? "–") },
  { key: "worst", title: "Lowest accuracy", best: -1, value: lowest("accuracy") },
  { key: "group", title: "In the group", value: lowest("name"), format: (name) => shorten(name ?? "–") },
  { key: "kept", title: "Its kept rows", value: lowest("kept"), format: (rows) => (rows == null ? "–" : count(rows)) },
  { key: "average", title: "Average", best: -1, value: (run, coverage) => at(run, "average", coverage) },
];

function flags(run, runs, coverage) {
  const note = (text, isAlarm, title) => html("em", { class: isAlarm ? "alarm" : "", title }, text);
  if (run.error || run.problem) return note("no results", true);
  const unanswered = lowest("unanswered")(run, coverage), trained = runs.find((other) => other.run === run.repairs);
  return [run.serious && (run.firm === false ? note("not firm yet") : note("alarm", true)),
    unanswered > 0 && note(`no answers for ${count(unanswered)} group(s)`, true),
    run.losses.length > 0 && note("costs a class", true, run.losses.join(" ")),
    trained && trained.id !== run.id && note("of an earlier result")];
}

/** Runs are compared only on the `label` that is shown, and one that leaves a group without answers is never the best. */
export function runsTable({ runs, coverage, label, sort, shown, onSort, onPick }) {
  const columns = COLUMNS.filter(({ key }) => key !== "label" || runs.some((run) => run.label));
  const { value, best: isRanked } = columns.find((column) => column.key === sort.key) ?? COLUMNS[0];
  const names = shortNames(runs.map(({ run }) => run), 56);
  const competes = (run) => (run.label ?? "") === label && !lowest("unanswered")(run, coverage);
  const rows = [...runs].sort((a, b) => (isRanked ? competes(b) - competes(a) : 0)
    || compare(value(a, coverage), value(b, coverage), sort.direction) || compare(a.run, b.run, 1));
  const best = (column) => Math.max(...runs.filter(competes).map((run) => column.value(run, coverage) ?? -Infinity));
  const cell = (run) => (column) => {
    const found = column.value(run, coverage), isBest = column.key === "worst" && competes(run) && found === best(column);
    return html("td", { class: `run-${column.key}${isBest ? " best" : ""}` }, (column.format ?? percent)(found));
  };
  return html("table", {},
    html("thead", {}, html("tr", {}, columns.map((column) =>
      sortButton({ ...column, kind: `run-${column.key}` }, sort, () => onSort(column.key, column.best ?? 1))))),
    html("tbody", {}, rows.map((run) => html("tr", { class: shown.includes(run.run) ? "shown" : "" },
      html("th", { scope: "row", class: "name" },
        html("button", { type: "button", title: run.run, "data-key": `run ${run.run}`, onclick: () => onPick(run.run) }, names.get(run.run)),
        flags(run, runs, coverage)),
      columns.slice(1).map(cell(run))))));
}
