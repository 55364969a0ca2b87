// The table of all runs, each at its newest result. It names no winner: runs may differ in their rows, groups and labels.
import { html } from "./dom.js";
import { compare, count, interval, nearest, percent, shorten, shortNames, STATUS } from "./format.js";
import { sortButton } from "./table.js";

export const isEmpty = (entry) => Boolean(entry.error || entry.problem);
const series = (key) => (run, coverage) => (isEmpty(run) ? null : run[key]?.[nearest(run.requested, coverage)]);
const lowest = (key) => (run, coverage) => series("lowest")(run, coverage)?.[key];
const counted = (number) => (number == null ? "–" : count(number));

/** Serious comes first, then caution, then ok, then the runs without a status. */
const rank = (run) => (run.status && !isEmpty(run) ? Object.keys(STATUS).indexOf(run.status) : null);

/** For sorting, from the run that needs attention most: by status, and then by the accuracy of its lowest group. */
export const byUrgency = (a, b) => isEmpty(a) - isEmpty(b) || compare(rank(a), rank(b), 1)
  || compare(...[a, b].map((run) => lowest("accuracy")(run, run.status_coverage ?? 0.8)), 1);

const COLUMNS = [
  { key: "run", title: "Run", value: (run) => run.run },
  { key: "status", title: "Status", value: rank, format: (at) => Object.values(STATUS)[at] ?? "–" },
  { key: "epoch", title: "Epoch", value: (run) => run.epoch, format: counted },
  { key: "label", title: "Label", value: (run) => run.label, format: (label) => shorten(label ?? "–") },
  { key: "worst", title: "Lowest accuracy", value: lowest("accuracy") },
  { key: "interval", title: "95% interval", value: lowest("low"), format: (low, run, coverage) => interval(low, lowest("high")(run, coverage)) },
  { key: "group", title: "In the group", value: lowest("name"), format: (name) => shorten(name ?? "–") },
  { key: "kept", title: "Its answers", value: lowest("kept"), format: counted },
  { key: "average", title: "Average", value: series("average") },
  { key: "found", title: "Positives found", value: series("sensitivity") },
];

function flags(run, runs, coverage, grouping) {
  const note = (text, isAlarm, title) => html("em", { class: isAlarm ? "alarm" : "", title }, text);
  if (isEmpty(run)) return note("no results", true);
  const unanswered = lowest("unanswered")(run, coverage), trained = runs.find((other) => other.run === run.repairs);
  return [grouping && run.grouping !== grouping && note("other groups", false, "Than those of the run that is shown"), run.weighted && note("weighted", false, "The figures of all rows use group_weights"),
    unanswered > 0 && note(`no answers for ${count(unanswered)} group(s)`, true),
    run.losses.length > 0 && note("has a cost", true, run.losses.join(" ")), trained && trained.id !== run.id && note("of an earlier result")];
}

export function runsTable({ runs, coverage, sort, shown, onSort, onPick }) {
  const columns = COLUMNS.filter(({ value }) => runs.some((run) => value(run, coverage) != null));
  const { value } = COLUMNS.find((column) => column.key === sort.key) ?? COLUMNS[0];
  const names = shortNames(runs.map(({ run }) => run), 56), grouping = runs.find(({ run }) => run === shown[0])?.grouping;
  const rows = [...runs].sort((a, b) => compare(value(a, coverage), value(b, coverage), sort.direction) || byUrgency(a, b));
  const cell = (run) => ({ key, value, format = (share) => percent(share) }) => html("td", { class: `run-${key}` }, format(value(run, coverage), run, coverage));
  return html("table", {}, html("caption", {}, `Each run’s newest result, with ${percent(coverage)} answered`),
    html("thead", {}, html("tr", {}, columns.map((column) => sortButton({ ...column, kind: `run-${column.key}` }, sort, () => onSort(column.key))))),
    html("tbody", {}, rows.map((run) => html("tr", { class: `${run.status ?? ""} ${shown.includes(run.run) ? "shown" : ""}` },
      html("th", { scope: "row", class: "name" },
        html("button", { type: "button", title: run.run, "data-key": `run ${run.run}`, onclick: () => onPick(run.run) }, names.get(run.run)),
        flags(run, runs, coverage, grouping)),
      columns.slice(1).map(cell(run))))));
}
