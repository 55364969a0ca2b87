// The table of all runs, each at its newest result. It names no winner: runs may differ in their rows, groups and labels.
import { button, dataTable, html } from "./dom.js";
import { compare, count, interval, nearest, percent, shorten, shortNames, STATUS } from "./format.js";

export const isEmpty = (entry) => Boolean(entry.error || entry.problem);
const series = (key) => (run) => (isEmpty(run) ? null : run[key]?.[nearest(run.requested, run.coverage ?? run.status_coverage ?? 0.8)]);
const lowest = (key) => (run) => series("lowest")(run)?.[key];

/** Serious comes first, then caution, then ok, then the runs without a status. */
const rank = (run) => (run.status && !isEmpty(run) ? Object.keys(STATUS).indexOf(run.status) : null);

/** For sorting, from the run that needs attention most: by status, and then by the accuracy of its lowest group. */
export const byUrgency = (a, b) => isEmpty(a) - isEmpty(b) || compare(rank(a), rank(b), 1) || compare(lowest("accuracy")(a), lowest("accuracy")(b), 1);

const COLUMNS = [
  { key: "run-status", title: "Status", value: rank, format: (at) => Object.values(STATUS)[at] ?? "–" },
  { key: "run-epoch", title: "Epoch", value: (run) => run.epoch, format: count },
  { key: "run-step", title: "Step", value: (run) => (run.epoch == null ? run.step : null), format: count },
  { key: "run-label", title: "Label", value: (run) => run.label, format: (label) => shorten(label) },
  { key: "run-worst", title: "Lowest accuracy", value: lowest("accuracy") },
  { key: "run-interval", title: "95% interval", value: lowest("low"), format: (low, run) => interval(low, lowest("high")(run)) },
  { key: "run-group", title: "In the group", value: lowest("name"), format: (name) => shorten(name) },
  { key: "run-kept", title: "Its answers", value: lowest("kept"), format: count },
  { key: "run-average", title: "Average", value: series("average") },
  { key: "run-found", title: "Positives found", value: series("sensitivity") },
];

function flags(run, runs, grouping) {
  const note = (text, isAlarm, title) => html("em", { class: isAlarm ? "alarm" : "", title }, text);
  if (isEmpty(run)) return note("no results", true);
  const unanswered = lowest("unanswered")(run), trained = runs.find((other) => other.run === run.repairs);
  return [grouping && run.grouping !== grouping && note("other groups", false, "Than those of the run that is shown"), run.weighted && note("weighted", false, "The figures of all rows use group_weights"),
    unanswered > 0 && note(`no answers for ${count(unanswered)} of its groups`, true),
    run.repair?.losses.length > 0 && note("has a cost", true, run.repair.losses.join(" ")), trained && trained.id !== run.id && note("of an earlier result")];
}

export function runsTable({ runs, coverage, sort, shown, onSort, onPick }) {
  const rows = runs.toSorted(byUrgency).map((run) => ({ ...run, coverage }));
  const names = shortNames(runs.map(({ run }) => run), 56), grouping = runs.find(({ run }) => run === shown[0])?.grouping;
  const nameCell = (name, run) => [button(`run ${name}`, name, () => onPick(name), names.get(name)), flags(run, runs, grouping)];
  const columns = [{ key: "run", title: "Run", value: (run) => run.run, format: nameCell }, ...COLUMNS.filter(({ value }) => rows.some((run) => value(run) != null))];
  return dataTable({ caption: `Each run’s newest result, with ${percent(coverage)} answered`, columns, rows, sort, onSort,
    kind: (run) => `${run.status ?? ""} ${shown.includes(run.run) ? "shown" : ""}` });
}
