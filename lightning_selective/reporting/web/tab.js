// The entry point of the TensorBoard tab: choosing runs and an epoch, and following training as it goes.
import { html, refill } from "./dom.js";
import { nearest } from "./format.js";
import { createView } from "./view.js";

const POLL_MS = 3000;
const STAGES = { val: "validation during fit", validate: "validate", test: "test" };
const SNIPPET = `from lightning_selective import SelectiveCallback

# for batches of (x, y, group), with 4 groups
trainer = Trainer(callbacks=[SelectiveCallback(4, group_key=2)])`;

async function get(route, parameters = {}) {
  const response = await fetch(new URL(`${route}?${new URLSearchParams(parameters)}`, import.meta.url));
  if (!response.ok) throw new Error(`TensorBoard answered ${response.status}`);
  return response.json();
}

function describeTag(tag) {
  const [, stage, name, loader] = tag.match(/^(val|validate|test)_([^/]+)(?:\/dataloader_idx_(\d+))?\/summary$/) ?? [];
  if (!stage) return tag;
  return [STAGES[stage], name !== "selective" && name, loader && `loader ${loader}`].filter(Boolean).join(", ");
}

/** TensorBoard marks its own page when it is dark, and tells its plugins nothing. */
function followTheme() {
  const outer = window.parent.document.body;
  const apply = () => (document.documentElement.dataset.theme = outer.classList.contains("dark-mode") ? "dark" : "light");
  new MutationObserver(apply).observe(outer, { attributeFilter: ["class"] });
  apply();
}

export function render() {
  document.head.append(html("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url) }));
  document.documentElement.lang = "en";
  followTheme();
  // `step` is null while the slider follows the newest epoch.
  const state = { series: [], run: null, other: "", tag: null, step: null, steps: [], turn: 0 };
  const histories = new Map();
  const choose = (update) => { Object.assign(state, update); refresh(); };
  const onStep = (step) => choose({ step: step === state.steps.at(-1) ? null : step });

  const slider = html("input", { type: "range", id: "epoch-slider", min: 0, step: 1, oninput: () => onStep(state.steps[slider.valueAsNumber]) });
  const position = html("output", { id: "epoch-value" });
  const view = createView({ onStep, controls: [html("div", { class: "slider" }, html("label", { for: "epoch-slider" }, "Epoch"), slider, position)] });
  const choices = html("div", { class: "choices" }), notes = html("div", { id: "notes", role: "status" });
  const empty = html("section", { id: "empty", hidden: true }, html("h1", {}, "No selective results yet"),
    html("p", {}, "Add the callback to your Trainer. This tab fills in after the first validation epoch."), html("pre", {}, SNIPPET));
  view.element.hidden = true;
  document.body.append(html("main", {}, choices, notes, empty, view.element));

  function drawChoices() {
    const runs = [...new Set(state.series.map(({ run }) => run))];
    if (!runs.includes(state.run)) state.run = runs[0];
    const tags = state.series.filter(({ run }) => run === state.run).map(({ tag }) => tag);
    if (!tags.includes(state.tag)) state.tag = tags.find((tag) => tag.startsWith("val_")) ?? tags[0];
    const others = state.series.filter(({ run, tag }) => run !== state.run && tag === state.tag).map(({ run }) => run);
    if (!others.includes(state.other)) state.other = "";
    const select = (label, key, values, describe = String) =>
      html("label", {}, label, html("select", { id: key, "data-key": key,
        onchange: (event) => choose({ [key]: event.target.value, ...(key !== "other" && { step: null }) }) },
        values.map((value) => html("option", { value, selected: value === state[key] }, describe(value)))));
    // Rebuilding an open menu would close it, so do that only when its content changes.
    const content = JSON.stringify([runs, tags, others, state.run, state.tag, state.other]);
    if (content === choices.dataset.content) return;
    choices.dataset.content = content;
    refill(choices, select("Run", "run", runs), select("Compare with", "other", ["", ...others], (run) => run || "nothing"),
      select("Stage", "tag", tags, describeTag));
  }

  async function load(name) {
    const { tag } = state, key = JSON.stringify([name, tag]);
    const { stamp } = state.series.find((series) => series.run === name && series.tag === tag);
    if (histories.get(key)?.stamp !== stamp) histories.set(key, { stamp, history: await get("history", { run: name, tag }) });
    const { history } = histories.get(key);
    const { step } = state.step === null ? history.at(-1) : history[nearest(history.map((entry) => entry.step), state.step)];
    return { name, history, step, ...(await get("summary", { run: name, tag, step })) };
  }

  async function refresh() {
    const turn = ++state.turn, hasData = state.series.length > 0;
    [empty.hidden, choices.hidden, view.element.hidden] = [hasData, !hasData, !hasData];
    if (!hasData) return refill(notes);
    drawChoices();
    try {
      const runs = await Promise.all([state.run, state.other].filter(Boolean).map(load));
      if (turn !== state.turn) return;
      const [{ history, step }] = runs, at = history.findIndex((entry) => entry.step === step), { epoch } = history[at];
      state.steps = history.map((entry) => entry.step);
      Object.assign(slider, { max: history.length - 1, value: at, disabled: history.length < 2 });
      position.textContent = `${epoch == null ? "" : `${epoch}, `}step ${step}${state.step === null ? " (newest)" : ""}`;
      slider.setAttribute("aria-valuetext", position.textContent);
      const behind = runs.slice(1).filter((run) => run.summary && run.step !== step);
      refill(notes, runs.filter((run) => run.error).map((run) => html("p", { class: "alarm" }, `${run.name}, step ${run.step}: ${run.error}`)),
        behind.map((run) => html("p", {}, `${run.name} is shown at its step ${run.step}.`)));
      view.show(runs.filter((run) => run.summary));
    } catch (error) {
      if (turn !== state.turn) return;
      view.show([]);
      fail(error);
    }
  }

  let listed = null;
  function fail(error) {
    listed = null;
    refill(notes, html("p", { class: "alarm" }, `Could not load the results: ${error.message}. Trying again.`));
  }

  (async function poll() {
    try {
      const series = await get("runs");
      if (JSON.stringify(series) !== listed) {
        [state.series, listed] = [series, JSON.stringify(series)];
        await refresh();
      }
    } catch (error) {
      fail(error);
    }
    setTimeout(poll, POLL_MS);
  })();
}
