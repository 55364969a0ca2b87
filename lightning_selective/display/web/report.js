// The entry point of the self-contained page: the decision, then the evidence for it.
import { html, part, refill, select, textTable } from "./dom.js";
import { ofLabel } from "./format.js";
import { triageSection } from "./triage.js";
import { createView, fold } from "./view.js";

const TERMS = {
  "Row": "One case that the model was tested on, such as an image or a question.",
  "Abstaining": "The model gives no answer on the rows that it is least sure of, and a person decides them.",
  "Coverage": "The share of rows that get an answer. One threshold serves all groups, so each group has its own coverage.",
  "Accuracy": "The share of the answered rows that are right.",
  "Certified": "With the stated confidence, the promise also holds on new rows that are drawn like these, if these did not help to build or choose the model.",
  "Repair": "A small model on top of the network. Its second opinion changes which rows are answered, and its refit also changes the answers.",
  "If treated alike": "A group’s accuracy if abstaining treated its right and wrong answers like everyone’s.",
  "If levelled": "A group’s accuracy if the same abstentions were spent on levelling the groups.",
};

const line = (text) => html("p", {}, text);
const list = (lines, id) => html("ul", { id }, lines.map((text) => html("li", {}, text)));
const definitions = (terms) => Object.entries(terms).map(([term, meaning]) => [html("dt", {}, term), html("dd", {}, meaning)]);
const section = (name, title, ...children) => html("section", { class: name }, html("h2", {}, title), children);

function releaseChecks({ outcome, checks, reservations }) {
  const row = ([limit, found, passed]) =>
    html("tr", { class: passed ? "ok" : "serious" }, html("th", { scope: "row", class: "status" }, passed ? "Met" : "Missed"), html("td", {}, `Limit: ${limit}`), html("td", {}, found));
  return outcome !== "not checked" && html("section", { id: "outcome" }, html("h2", {}, `Release checks: ${outcome}`), html("table", {}, html("tbody", {}, checks.map(row))),
    reservations.length > 0 && [html("h3", {}, "Reservations"), list(reservations, "reservations")]);
}

/** What is known of one label beyond its curves. */
function evidence({ repair, baseline, certificate }) {
  return [
    repair && section("gain", repair.title, repair.losses.map((text) => html("p", { class: "alarm" }, text)), repair.notes.map(line), textTable(repair.table)),
    baseline && section("baseline", "Against the baseline", list(baseline)),
    certificate && fold("The certificate in full", html("p", { class: "certificate" }, certificate)),
  ];
}

const criteria = (rows) => rows.length > 0 && fold("Classic fairness criteria, without abstention",
  line("Each compares the two groups that differ most. They do not by themselves show that a system is fair."), textTable([["criterion", "what it compares", "value"], ...rows]));

export function showReport() {
  const report = JSON.parse(document.getElementById("report").textContent), { title, summary, details } = report;
  const [headline, status, [reason, ...otherReasons]] = report.decision;
  const labels = Object.keys(summary.labels), terms = part("dl", "terms"), more = part("div", "evidence"), classic = part("div", "criteria");
  const view = createView({ onLabel: show, after: [more, releaseChecks(report)] });

  function show(label) {
    const own = details[label], { certified } = own;
    view.show([{ name: title, summary: ofLabel(summary, label) }], { certified, coverage: certified ?? report.coverage, whole: summary });
    refill(terms, labels.length > 0 && definitions({ Label: select("", "label", labels, label, show) }), definitions(own.terms));
    refill(more, evidence(own));
    refill(classic, criteria(own.criteria));
  }

  /** The screen shows one label at a time. Paper has each one's rule, verdict, accuracy and sensitivity. */
  function printedCopy(label) {
    show(label);
    const copies = (selector) => [...view.element.querySelectorAll(selector)].map((each) => each.cloneNode(true));
    const copy = section("printed-label", label, html("div", {}, copies("article .status, article .lead"), html("dl", {}, definitions(details[label].terms))),
      copies("#accuracy, #sensitivity"));
    copy.querySelectorAll("[id]").forEach((each) => each.removeAttribute("id"));
    return copy;
  }

  const copies = summary.problem ? [] : labels.map(printedCopy);
  const isBeside = report.rules.length > 0 && Object.values(details).every((each) => !each.certificate);
  document.body.append(html("main", { class: "review" }, html("h1", {}, title),
    html("section", { id: "decision", class: status },
      html("div", {}, html("h2", { class: "status" }, headline),
        html("p", {}, reason, otherReasons.length > 0 && [" ", html("a", { href: "#outcome" }, `And ${otherReasons.length} more.`)])), terms),
    report.rules.map(triageSection),
    isBeside && html("h2", { class: "chapter" }, "For comparison: abstaining without a triage rule"),
    !summary.problem && view.element, classic,
    report.searches.map(([first, ...lines]) => section("found", "Failing groups that nobody named", line(first), list(lines))),
    fold("Terms", html("dl", {}, definitions(TERMS))), copies,
    html("footer", {}, line(`${summary.notes[0]} ${report.made}`),
      report.weights.length > 0 && line(`Averages and overall coverages are weighted, to describe a population of ${report.weights}. Only a rule’s share of the rows is not.`))));
  if (!summary.problem) show(report.label);
  // Paper cannot be clicked.
  addEventListener("beforeprint", () => document.querySelectorAll(".more").forEach((each) => (each.open = true)));
}
