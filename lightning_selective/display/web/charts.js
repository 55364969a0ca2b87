// The charts. A run is {name, title, summary, history, entry}; the second of two is drawn dashed.
import { chart, numberAxis } from "./chart.js";
import { nearest, percent, shorten } from "./format.js";

const INK = "var(--ink)";
const MAX_BANDS = 2; // with more groups drawn, only the worst has its interval
export const runDash = (order) => (order ? "6 4" : null);

/** The `lines(run)` of each run, dashed and named after their run if there are two. */
const ofRuns = (runs, lines) => runs.flatMap((run, order) =>
  lines(run).map((line) => ({ ...line, name: runs.length > 1 ? `${line.name} (${run.title})` : line.name, dash: runDash(order) })));

function groupLines({ runs, names, colours, hidden }, points) {
  return ofRuns(runs, ({ summary }) => summary.groups.filter((group) => !hidden.has(group.name)).map((group, _, shown) => {
    const isWorst = group === summary.groups[summary.worst], colour = colours.get(group.name);
    return { name: names.get(group.name), colour: colour ?? "var(--muted)", width: isWorst ? 2.6 : colour ? 1.6 : 0.9, faint: !colour,
      ...points(summary, group, isWorst || (shown.length <= MAX_BANDS && runs.length === 1)) };
  }));
}

function marginChart(view, runKey) {
  // Pairs of stored bins, as small groups look ragged at the full resolution.
  const lines = groupLines(view, ({ margin_edges: edges }, group) => {
    const pairs = Array.from({ length: group.margins.length >> 1 }, (_, pair) => 2 * pair);
    return {
      x: pairs.map((at) => edges[at + 1]),
      y: pairs.map((at) => (group.count ? (group.margins[at] + group.margins[at + 1]) / group.count : null)),
    };
  });
  const { summary } = view.runs[0];
  const reach = Math.max(...view.runs.map((run) => run.summary.margin_edges.at(-1) ?? 1));
  const top = lines.reduce((most, line) => Math.max(most, ...line.y), 0.01);
  const threshold = Number(summary.thresholds[nearest(summary.requested, view.coverage)]);
  const shifted = summary.thresholds.some((text) => text.startsWith("-"));
  return chart({
    id: "margins", title: "Margins, as shares of each group", lines, key: runKey,
    xLabel: "← confidently wrong     margin     confidently right →",
    xAxis: numberAxis(-reach, reach), yAxis: numberAxis(0, top * 1.05, { format: (value) => percent(value, top < 0.05 ? 1 : 0) }),
    cursor: shifted ? [] : [-threshold, threshold], hoverTitle: (x) => `Margin ${x.toPrecision(2)}`,
  });
}

function historyChart({ runs, coverage, onPlace }, runKey) {
  const unit = runs[0].entry.epoch == null ? "result" : "epoch", places = runs.flatMap((run) => run.history.map((entry) => entry.place));
  const at = (entry, key, wanted) => (entry.error || entry.problem ? null : entry[key][nearest(entry.requested, wanted)]);
  const kinds = [
    { name: `at ${percent(coverage)} coverage`, colour: "var(--worst)", width: 2.6, value: (entry) => at(entry, "accuracy", coverage) },
    { name: "if treated alike", colour: INK, value: (entry) => at(entry, "agnostic", coverage) },
    { name: "at full coverage", colour: "var(--muted)", width: 2, value: (entry) => at(entry, "accuracy", 1) },
  ];
  const lines = ofRuns(runs, ({ history }) => kinds.map((kind) => ({
    ...kind, dots: history.length <= 30, x: history.map((entry) => entry.place), y: history.map(kind.value),
    notes: history.map((entry) => (entry.error || entry.problem ? "no results" : `${shorten(entry.name, 36)}${entry.source ? `, in ${shorten(entry.source, 36)}` : ""}`)),
  })));
  const own = runs[0].history.map((entry) => entry.place);
  return chart({
    id: "history", title: `The worst group at 100% coverage, by ${unit}`, xLabel: unit, lines, key: [...kinds, ...runKey],
    xAxis: numberAxis(Math.min(...places), Math.max(...places), { whole: true }), cursor: runs[0].entry.place,
    onPick: (x) => onPlace(own[nearest(own, x)]), hoverTitle: (x) => `${Number.isInteger(x) ? "At" : "During"} ${unit} ${Math.ceil(x)}`,
  });
}

export function charts(view) {
  const { runs, names, colours, hidden, coverage, certified, onCoverage } = view;
  const [{ summary }] = runs, worst = summary.groups[summary.worst];
  const runKey = runs.length > 1 ? runs.map((run, order) => ({ name: run.title, colour: "var(--soft)", dash: runDash(order) })) : [];
  const byCoverage = (id, title, lines, key = []) => chart({
    id, title, lines, key: [...key, ...runKey], xLabel: `← abstains more     ${summary.weighted ? "weighted " : ""}share of rows answered`,
    onPick: onCoverage, mark: certified == null ? null : summary.coverage[nearest(summary.requested, certified)],
    cursor: summary.coverage[nearest(summary.requested, coverage)], hoverTitle: (x) => `At ${percent(x)} coverage`,
  });
  const field = (name) => groupLines(view, ({ coverage: x }, group) => ({ x, y: group[name] ?? group.rates[name] ?? [] }));

  const accuracy = groupLines(view, ({ coverage: x }, group, banded) =>
    ({ x, y: group.accuracy, ...(banded && { low: group.low, high: group.high }) }));
  const mean = ({ weighted }) => (weighted ? "weighted average" : "average"), meanKey = { name: mean(summary), colour: INK };
  const average = (name) => ofRuns(runs, ({ summary }) => [{ ...meanKey, name: mean(summary), width: 1.2, x: summary.coverage, y: summary[name] ?? summary.rates[name] ?? [] }]);
  const groupKey = [...colours].filter(([name]) => !hidden.has(name)).map(([name, colour]) => ({ name: names.get(name), colour }));
  const references = [
    { name: "real", field: "accuracy", colour: colours.get(worst.name) ?? "var(--c1)", width: 2.6 },
    { name: "if treated alike (group-agnostic)", field: "agnostic", colour: INK },
    { name: "if levelled (Robin Hood)", field: "robin_hood", colour: "var(--muted)", width: 2 },
  ].filter((line) => worst[line.field].some((value) => value != null));
  const against = ofRuns(runs, ({ summary }) => summary.groups.filter(({ name }) => name === worst.name).flatMap((group) =>
    references.map((line) => ({ ...line, x: summary.coverage, y: group[line.field], ...(line.field === "accuracy" && { low: group.low, high: group.high }) }))));
  const rateChart = (name, title) => summary.rates[name] && byCoverage(name, title, [...field(name), ...average(name)], [meanKey]);

  return [
    byCoverage("accuracy", "Accuracy of the answers, by group", [...accuracy, ...average("accuracy")], [...groupKey, meanKey, { name: "95% interval (shaded)", colour: "var(--rule)" }]),
    byCoverage("worst", `Worst group at 100%: ${names.get(worst.name)}`, against, references),
    runs.some((run) => run.history?.length > 1) ? historyChart(view, runKey) : byCoverage("tpr", "Right predictions kept", field("tpr")),
    rateChart("sensitivity", "Sensitivity: kept positives that are found"),
    rateChart("specificity", "Specificity: kept negatives that are cleared"),
    rateChart("positive_coverage", "Positives kept"),
    byCoverage("coverage", "Coverage by group", field("coverage")),
    byCoverage("fpr", "Wrong predictions kept", field("fpr")),
    summary.margin_edges.length > 1 && marginChart(view, runKey),
  ];
}
