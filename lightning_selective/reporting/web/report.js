// The entry point of the self-contained report, which is for a reviewer who has never seen the tool.
import { html, refill, select } from "./dom.js";
import { createView } from "./view.js";

const TERMS = {
  "Abstention": "The model gives no answer on the rows that it is least sure of.",
  "Coverage": "The share of rows that get an answer. One threshold serves all groups, so each group has its own coverage.",
  "Accuracy": "The share of the answered rows that are right. “At 100%” is without abstention.",
  "Worst group": "The group with the lowest accuracy at 100% coverage.",
  "Agnostic": "A group’s accuracy if abstention treated its right and wrong answers like everyone’s. A negative gap means that abstention serves it worse.",
  "Robin Hood": "A group’s accuracy if the same abstentions were spent on levelling the groups. It needs groups that do not overlap.",
  "Right kept, wrong kept": "The share of a group’s right predictions, and of its wrong ones, that are still answered.",
  "Sensitivity, specificity": "The share of answered positives that are found, and of answered negatives that are cleared.",
  "Softmax response": "The confidence, on a scale from 0 up. It is not a probability; the probability is given beside it.",
  "Margin": "The confidence, with a minus sign where the prediction is wrong.",
  "Certified": "With the stated probability, the target also holds on new rows that are drawn like these.",
};
const CRITERIA = {
  demographic_parity_difference: "in how often a class is predicted",
  demographic_parity_ratio: "the lowest of those rates over the highest; 1 is parity",
  accuracy_difference: "in accuracy",
  equal_opportunity_difference: "in the share of positives found",
  false_positive_difference: "in the share of negatives wrongly flagged",
  equalized_odds_difference: "the larger of the two above",
  ppv_difference: "in how often a positive prediction is right",
  npv_difference: "in how often a negative prediction is right",
};

function outcome({ checks, details, summary }) {
  const failed = summary.problem || checks.some((check) => !check.passed), all = Object.entries(details);
  const caution = all.some(([, each]) => each.caution);
  const word = failed ? "Failed" : !checks.length ? "No release check was set" : caution ? "Passed, with a warning" : "Passed";
  return html("section", { id: "outcome", class: failed ? "failed" : caution ? "caution" : checks.length ? "passed" : "" },
    html("h2", {}, word), summary.problem && html("p", {}, summary.verdict[0]),
    checks.length > 0 && html("table", {}, html("tbody", {}, checks.map(({ limit, found, passed }) =>
      html("tr", {}, html("th", { scope: "row", class: passed ? "met" : "missed" }, passed ? "Met" : "Missed"), html("td", {}, `Limit: ${limit}`), html("td", {}, found))))),
    all.filter(([, each]) => each.certificate).map(([label, each]) => html("p", { class: "certificate" }, label && html("b", {}, `${label}: `), each.certificate,
      each.on_validation_rows && html("b", {}, " These are validation rows. If they helped to pick the model, the guarantee does not hold."))));
}

function criteria(values) {
  return [html("h2", {}, "Classic criteria, without abstention"),
    html("p", {}, "Each is the largest difference between two groups. They do not by themselves show that a system is fair."),
    html("table", {}, html("tbody", {}, Object.entries(values).map(([name, value]) => html("tr", {},
      html("th", { scope: "row" }, name.replaceAll("_", " ")), html("td", {}, value == null ? "–" : value.toFixed(3)), html("td", {}, CRITERIA[name])))))];
}

export function showReport() {
  const report = JSON.parse(document.getElementById("report").textContent), { title, summary, details } = report;
  const labels = Object.keys(summary.labels), classic = html("section", { id: "criteria" }), view = createView();
  const show = (label) => {
    const { certified, criteria: values } = details[label];
    view.show([{ name: title, summary: summary.labels[label] ?? summary }], { certified, coverage: certified ?? report.coverage, explained: true });
    refill(classic, criteria(values));
  };
  document.body.append(html("main", { class: "review" },
    html("h1", {}, `What abstention does to each group: ${title}`), outcome(report),
    html("section", { id: "about" }, html("p", {}, summary.notes[0], ` Made on ${report.date} by lightning-selective ${report.version}.`),
      report.weights && html("p", {}, `Averages and overall coverages are weighted, to describe a population of ${report.weights}. Only a certificate’s share of the rows is not.`)),
    labels.length > 0 && html("div", { class: "choices" }, select("Label", "label", labels, summary.label, show)),
    !summary.problem && [view.element, classic],
    html("section", { id: "terms" }, html("h2", {}, "Terms"),
      html("dl", {}, Object.entries(TERMS).flatMap(([term, meaning]) => [html("dt", {}, term), html("dd", {}, meaning)])))));
  if (!summary.problem) show(summary.label ?? "");
}
