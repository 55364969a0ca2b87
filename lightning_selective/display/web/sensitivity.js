// What abstention does to the positives: a table of the groups, and with several labels a table of those.
import { button, dataTable, html } from "./dom.js";
import { count, difference, interval, nearest, ofLabel, percent, points, shorten, STATUS } from "./format.js";

const NOTABLE_LOSS = 0.02;
const ofAll = ({ kept, positives, weighted }) => (kept == null ? "–" : `${count(kept)} of ${count(positives)}${weighted ? ", unweighted" : ""}`);
const loss = (gap, { before, after }) => (before - after >= NOTABLE_LOSS ? html("b", { class: "loss" }, after == null ? "none kept" : points(gap)) : points(gap));
const COLUMNS = [
  { key: "full_sensitivity", title: "Found without abstention", value: (row) => row.before },
  { key: "sensitivity", title: "Found of those kept", value: (row) => row.after },
  { key: "change", title: "Change", value: (row) => difference(row.after, row.before), format: loss },
  { key: "sensitivity_interval", title: "95% interval", value: (row) => interval(row.low, row.high), format: String },
  { key: "positives", title: "Positives kept", value: ofAll, format: String },
];

/** The row of a summary or of one of its groups, at the point `at`. With no positive kept, all the sensitivity is lost. */
function rowOf({ name, rates, positives, weighted }, at) {
  const before = rates.sensitivity?.[0], after = rates.sensitivity?.[at];
  return { name, weighted, rates, at, before, after, loss: before - (after ?? 0), kept: positives?.[at], positives: positives?.[0],
    low: rates.sensitivity_low?.[at], high: rates.sensitivity_high?.[at] };
}
const byLoss = (a, b) => (b.loss || 0) - (a.loss || 0);

export function classTable({ runs, names, coverage }) {
  const rows = runs.filter((run) => run.summary.rates.sensitivity).flatMap(({ title, summary }) => [summary, ...summary.groups].map((each) => (
    { ...rowOf(each, nearest(summary.requested, coverage)), title, name: names.get(each.name) ?? (each.weighted ? "all rows, weighted" : "all rows") })));
  const columns = [{ key: "name", title: "Group", value: (row) => row.name, format: String },
    runs.length > 1 && { key: "run", title: "Run", value: (row) => row.title, format: String }, ...COLUMNS,
    { key: "full_specificity", title: "Specificity without abstention", value: ({ rates }) => rates.specificity[0] },
    { key: "specificity", title: "Specificity of those kept", value: ({ rates, at }) => rates.specificity[at] }].filter(Boolean);
  return rows.length > 0 && dataTable({ caption: "Sensitivity: the share of positives that are found", columns, rows });
}

export function labelTable({ whole, coverage, summary: { label: shown, weighted }, onPick }) {
  const rows = Object.keys(whole.labels).map((label) => {
    const each = ofLabel(whole, label), at = nearest(each.requested, coverage);
    const [loser] = each.groups.filter(({ small }) => !small).map((group) => rowOf(group, at)).filter(({ loss }) => loss > 0).sort(byLoss);
    return { ...rowOf(each, at), label, serious: each.serious, loser };
  }).sort(byLoss);
  const name = (label, { serious }) => [button(`label ${label}`, label, () => onPick(label), shorten(label)), serious && html("em", { class: "alarm" }, STATUS.serious)];
  const ofGroup = (group) => (group ? `${percent(group.before)} to ${percent(group.after)} (${ofAll(group)} kept)` : "–");
  const columns = [{ key: "name", title: "Label", value: (row) => row.label, format: name }, ...COLUMNS,
    { key: "group", title: "Group that loses most", value: (row) => shorten(row.loser?.name), format: String },
    { key: "of_group", title: "Found in that group", value: (row) => row.loser, format: ofGroup }];
  const caption = `The ${weighted ? "weighted " : ""}share of each label’s positives that are found, when ${percent(coverage)} of the rows are answered`;
  return dataTable({ caption, columns, rows, kind: (row) => row.label === shown && "shown" });
}
