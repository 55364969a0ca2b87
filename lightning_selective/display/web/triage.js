// A triage rule on the page: each group's rows, what another limit would cost, and the claim in full.
import { chart, numberAxis } from "./chart.js";
import { html, textTable } from "./dom.js";
import { percent } from "./format.js";

export function triageSection({ label, message, table, limit, limits, shares, axes: [xLabel, outcome] }) {
  return html("section", { class: "triage" }, html("h2", {}, label ? `The triage rule for ${label}` : "The triage rule"),
    html("p", {}, "Each row is cleared as negative, reviewed by a person, or flagged as positive."),
    html("div", { class: "beside" },
      textTable(table),
      chart({ title: `What another limit would cost: ${outcome}`, xLabel: `${xLabel} (dotted: this rule)`, cursor: limit,
        xAxis: numberAxis(0, limits.at(-1), { format: (value) => percent(value, 0) }),
        lines: [{ name: outcome, x: limits, y: shares, colour: "var(--c0)", width: 2.2, dots: true }], hoverTitle: (x) => `With a limit of ${percent(x)}` })),
    html("p", {}, message));
}
