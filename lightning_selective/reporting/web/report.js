// The entry point of the self-contained report.
import { html } from "./dom.js";
import { createView } from "./view.js";

export function showReport() {
  const { title, coverage, summary } = JSON.parse(document.getElementById("report").textContent);
  const view = createView({ coverage });
  document.body.append(html("main", {}, html("h1", {}, `What abstention does to each group: ${title}`), view.element));
  view.show([{ name: title, summary }], { explained: true });
}
