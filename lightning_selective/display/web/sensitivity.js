// What abstention does to the positives: a table of the groups, and with several labels a table of those.
import { html } from "./dom.js";
import { count, difference, interval, nearest, percent, points, shorten } from "./format.js";

const NOTABLE_LOSS = 0.02;
const HEADER = ["Found without abstention", "Found of those kept", "Change", "95% interval", "Positives kept"];

const heading = (title) => html("th", { scope: "col", class: title === "Run" ? "run" : "" }, title);
const head = (...titles) => html("thead", {}, html("tr", {}, titles.flat().filter(Boolean).map(heading)));
const cell = (kind, text) => html("td", { class: kind }, text);

function cells({ before, after, low, high, kept, positives }, isWeighted) {
  const isLoss = before != null && before - (after ?? 0) >= NOTABLE_LOSS;
  return [cell("full_sensitivity", percent(before)), cell("sensitivity", percent(after)),
    cell(isLoss ? "change loss" : "change", isLoss && after == null ? "none kept" : points(difference(after, before))),
    cell("sensitivity_interval", interval(low, high)), cell("positives", kept == null ? "–" : `${count(kept)} of ${count(positives)}${isWeighted ? ", unweighted" : ""}`)];
}

export function classTable({ runs, names, coverage }) {
  const binary = runs.filter((run) => run.summary.rates.sensitivity);
  const row = (run, name, { rates, positives, weighted }) => {
    const at = nearest(run.summary.requested, coverage);
    return html("tr", {}, html("th", { scope: "row", class: "name", title: name }, names.get(name) ?? name, weighted && ", weighted"), runs.length > 1 && cell("run", run.title),
      cells({ before: rates.sensitivity[0], after: rates.sensitivity[at], low: rates.sensitivity_low?.[at], high: rates.sensitivity_high?.[at],
        kept: positives?.[at], positives: positives?.[0] }, weighted),
      cell("full_specificity", percent(rates.specificity[0])), cell("specificity", percent(rates.specificity[at])));
  };
  return binary.length > 0 && html("table", {}, html("caption", {}, "Sensitivity: the share of positives that are found"),
    head("Group", runs.length > 1 && "Run", HEADER, "Specificity without abstention", "Specificity of those kept"),
    html("tbody", {}, binary.map((run) => [row(run, "all rows", run.summary), run.summary.groups.map((group) => row(run, group.name, group))])));
}

/** `costs` are those of `labels.label_costs`. */
export function labelTable({ costs, coverage, summary: { label: shown, weighted }, onPick }) {
  const rows = costs.map((each) => ({ ...each, ...each.points[nearest(each.requested, coverage)] }));
  rows.sort((a, b) => (b.overall.loss ?? -2) - (a.overall.loss ?? -2));
  const worst = Math.max(...rows.map((row) => row.of_group?.loss ?? 0));
  const reached = costs[0].requested[nearest(costs[0].requested, coverage)];
  const ofGroup = ({ before, after, kept, positives }) =>
    `${percent(before)} to ${after == null ? "none kept" : percent(after)}${kept == null ? "" : ` (${count(kept)} of ${count(positives)} kept)`}`;
  return html("table", {},
    html("caption", {}, `What abstention costs each label: the ${weighted ? "weighted " : ""}share of its positives that are found, when ${percent(reached)} of the rows are answered`),
    head("Label", HEADER, "Group that loses most", "Found in that group"),
    html("tbody", {}, rows.map((row) => html("tr", { class: row.label === shown ? "shown" : "" },
      html("th", { scope: "row", class: "name" },
        html("button", { type: "button", title: row.label, "data-key": `label ${row.label}`, onclick: () => onPick(row.label) }, shorten(row.label)),
        row.serious && html("em", { class: "alarm" }, "serious")),
      cells(row.overall, weighted), cell("group", shorten(row.group ?? "–")),
      cell(row.of_group?.loss === worst ? "of_group loss" : "of_group", row.of_group ? ofGroup(row.of_group) : "–")))));
}
