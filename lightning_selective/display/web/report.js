// The entry point of the self-contained report, which is for a reviewer who has never seen the tool.
import { html, part, refill, select, textTable } from "./dom.js";
import { triageSection } from "./triage.js";
import { createView } from "./view.js";

const TERMS = {
  "Row": "One case that the model was tested on, such as an image or a question.",
  "Positive": "A row that truly has the finding.",
  "Held-out rows": "The test cases behind these figures. The claims hold only if they were not used to build or choose the model.",
  "Missed case, false alarm": "A positive that is cleared, and a negative that is flagged, without a person looking at it.",
  "Abstention": "The model gives no answer on the rows that it is least sure of, and a person decides them. The others are “kept”.",
  "Coverage": "The share of rows that get an answer. One threshold serves all groups, so each group has its own coverage.",
  "Accuracy": "The share of the answered rows that are right. “At 100%” is without abstention.",
  "Worst group": "The group with the lowest accuracy at 100% coverage.",
  "If treated alike": "The group-agnostic reference: a group’s accuracy if abstention treated its right and wrong answers like everyone’s. A negative gap means that abstention serves it worse.",
  "If levelled": "The Robin Hood reference: a group’s accuracy if the same abstentions were spent on levelling the groups. It needs groups that do not overlap.",
  "Right kept, wrong kept": "The share of a group’s right predictions, and of its wrong ones, that are still answered.",
  "Sensitivity, specificity": "The share of answered positives that are found, and of answered negatives that are cleared.",
  "Softmax response": "The confidence, on a scale from 0 up. It is not a probability; the probability is given beside it.",
  "Margin": "The confidence, with a minus sign where the prediction is wrong.",
  "Cluster": "Rows that belong together, such as one patient’s images. They count as one piece of evidence.",
  "Certified": "With the stated probability, the target also holds on new rows that are drawn like these.",
};
const NEEDS_CLASSES = ["Positive", "Missed case, false alarm", "Sensitivity, specificity", "Softmax response", "Margin"];
const OUTCOMES = {
  "passed": ["Passed", "passed"],
  "passed with reservations": ["Passed with reservations", "caution"],
  "failed": ["Failed", "failed"],
  "not checked": ["No release check was set", ""],
};
const ABSTENTION = "The model can leave the rows that it is least sure of to a person, and answer the rest. The share that it answers is its coverage. "
  + "That raises accuracy on average, but not always for every group.";

function outcome(report) {
  const [word, kind] = OUTCOMES[report.outcome], { checks, reservations } = report;
  return html("section", { id: "outcome", class: kind || (reservations.length ? "caution" : "") }, html("h2", {}, word),
    checks.length > 0 && html("table", {}, html("tbody", {}, checks.map(({ limit, found, passed }) =>
      html("tr", {}, html("th", { scope: "row", class: passed ? "met" : "missed" }, passed ? "Met" : "Missed"), html("td", {}, `Limit: ${limit}`), html("td", {}, found))))),
    reservations.length > 0 && [html("h3", {}, report.strict ? "Reservations, which fail this strict check" : "Reservations"),
      html("ul", { id: "reservations" }, reservations.map((text) => html("li", {}, text)))],
    Object.entries(report.details).filter(([, each]) => each.certificate).map(([label, each]) =>
      html("p", { class: "certificate" }, label && html("b", {}, `${label}: `), each.certificate)));
}

const criteria = (rows) => rows.length > 0 && [html("h3", {}, "Classic fairness criteria, without abstention"),
  html("p", {}, "Each compares the two groups that differ most. They do not by themselves show that a system is fair."), textTable(rows)];

const search = ([summary, ...lines]) => html("section", { class: "found" }, html("h2", {}, "Failing groups that nobody named"),
  html("p", {}, summary), html("ul", {}, lines.map((text) => html("li", {}, text))));

export function showReport() {
  const report = JSON.parse(document.getElementById("report").textContent), { title, summary, details, costs } = report;
  const labels = Object.keys(summary.labels), classic = part("section", "criteria"), choices = html("div", { class: "choices" });
  const view = createView({ onLabel: show });

  function show(label, coverage = view.coverage()) {
    const { certified } = details[label];
    view.show([{ name: title, summary: summary.labels[label] ?? summary }], { certified, coverage: certified ?? coverage, explained: true, costs });
    refill(classic, criteria(details[label].criteria));
    refill(choices, labels.length > 0 && select("Label", "label", labels, label, (chosen) => show(chosen)));
  }

  /** The screen shows one label at a time, and paper shows them all. */
  function printedCopy(label) {
    show(label, report.coverage);
    const copy = html("section", { class: "printed-label" }, html("h2", {}, label), view.element.querySelector(".one-label").cloneNode(true), classic.cloneNode(true));
    copy.querySelectorAll("[id]").forEach((each) => each.removeAttribute("id"));
    copy.querySelectorAll("figure:nth-child(n + 4)").forEach((each) => each.remove());
    return copy;
  }

  const copies = summary.problem ? [] : labels.map(printedCopy);
  const terms = Object.entries(TERMS).filter(([term]) => summary.margin_edges.length > 1 || !NEEDS_CLASSES.includes(term));
  const isBeside = report.rules.length > 0 && Object.values(details).every((each) => !each.certificate);
  document.body.append(html("main", { class: labels.length ? "review several" : "review" }, html("h1", {}, title), outcome(report),
    html("section", { id: "about" }, html("p", {}, summary.notes[0], ` Made on ${report.date} by lightning-selective ${report.version}. The terms are explained at the end.`),
      report.weights && html("p", {}, `Averages and overall coverages are weighted, to describe a population of ${report.weights}. Only a certificate’s share of the rows is not.`) || null),
    report.rules.map(triageSection), report.searches.map(search),
    !summary.problem && [html("h2", { class: "chapter" }, isBeside ? "For comparison: abstaining without a triage rule" : "What abstention does to each group"),
      html("p", {}, ABSTENTION, isBeside && " The figures below are not those of the triage rule."), choices, view.element, classic, copies],
    html("section", { id: "terms" }, html("h2", {}, "Terms"),
      html("dl", {}, terms.flatMap(([term, meaning]) => [html("dt", {}, term), html("dd", {}, meaning)])))));
  if (!summary.problem) show(summary.label ?? "", report.coverage);
}
