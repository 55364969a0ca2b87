// The entry point of the TensorBoard tab: choosing runs and an epoch, and following training as it goes.
import { html, refill, select } from "./dom.js";
import { naturally, nearest, percent } from "./format.js";
import { readLink, writeLink } from "./link.js";
import { runsTable } from "./runs.js";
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

/** Each entry's place: its epoch, less a fraction for all but the last validation of that epoch. Tests just count. */
function withPlaces(history) {
  return history.map((entry, at) => {
    if (entry.epoch == null) return { ...entry, place: at + 1 };
    const alike = history.filter((other) => other.epoch === entry.epoch);
    return { ...entry, place: entry.epoch - (alike.length - 1 - alike.indexOf(entry)) / alike.length };
  });
}

function describeEntry(entry, total) {
  if (entry.epoch != null) return `${entry.epoch}, step ${entry.step}`;
  return entry.error ? `step ${entry.step}` : `${entry.place} of ${total}, ${new Date(1000 * entry.time).toLocaleTimeString("en-GB")}`;
}

function sampledNote({ name, history }) {
  const looks = history.map((entry) => entry.look).filter(Boolean), all = Math.max(...looks);
  return looks.length > 0 && all > history.length && html("p", {},
    `${name}: ${history.length} of its ${all} validations are here. TensorBoard samples the rest away, unless it runs with --samples_per_plugin selective=1000.`);
}

export function render() {
  document.head.append(html("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url) }));
  document.documentElement.lang = "en";
  followTheme();
  const link = readLink();
  // `place` is null while the slider follows the newest epoch. `other` is null until it has been chosen.
  const state = { run: link.run ?? null, other: link.other ?? null, tag: link.tag ?? null, label: link.label ?? "",
    place: link.epoch ? Number(link.epoch) : null, order: link.order ?? "run:1" };
  let series = [], newest = [], places = [], turn = 0;
  const cache = new Map();
  const choose = (update) => { Object.assign(state, update); refresh(); };
  const onPlace = (place) => choose({ place: place === places.at(-1) ? null : place });

  const slider = html("input", { type: "range", id: "epoch-slider", min: 0, step: 1, oninput: () => onPlace(places[slider.valueAsNumber]) });
  const [caption, position] = [html("label", { for: "epoch-slider" }, "Epoch"), html("output", { id: "epoch-value" })];
  const choices = html("div", { class: "choices" }), notes = html("div", { id: "notes", role: "status" });
  const [heading, allRuns] = [html("summary"), html("div", { id: "all-runs", role: "region", "aria-label": "All runs", tabindex: 0 })];
  const sweep = html("details", { id: "sweep", open: true }, heading, allRuns);
  const view = createView({ onPlace, link, onChange: (values) => { writeLink(values); drawRuns(); },
    controls: [html("div", { class: "slider" }, caption, slider, position)], before: [notes, sweep] });
  const empty = html("section", { id: "empty", hidden: true }, html("h1", {}, "No selective results yet"),
    html("p", {}, "Add the callback to your Trainer. This tab fills in after the first validation epoch."), html("pre", {}, SNIPPET));
  view.element.hidden = true;
  document.body.append(html("main", {}, choices, empty, view.element));

  function drawRuns() {
    const [key, direction] = state.order.split(":"), sort = { key, direction: Number(direction) };
    sweep.hidden = newest.length < 2;
    heading.textContent = `All ${newest.length} runs at their newest, at ${percent(view.coverage())} coverage`;
    refill(allRuns, runsTable({ runs: newest, coverage: view.coverage(), sort, shown: [state.run, state.other], onPick: (run) => choose({ run }),
      onSort: (picked, first) => choose({ order: `${picked}:${picked === key ? -sort.direction : first}` }) }));
  }

  function drawChoices(tags, labels) {
    const runs = newest.map(({ run }) => run), others = runs.filter((run) => run !== state.run);
    // Rebuilding an open menu would close it, so do that only when its content changes.
    const content = JSON.stringify([runs, tags, labels, state.run, state.tag, state.other, state.label]);
    if (content === choices.dataset.content) return;
    choices.dataset.content = content;
    const menu = (title, key, values, describe) => select(title, key, values, state[key], (value) => choose({ [key]: value }), describe);
    refill(choices, menu("Run", "run", runs), menu("Compare with", "other", ["", ...others], (run) => run || "nothing"),
      menu("Stage", "tag", tags, describeTag), labels.length > 0 && menu("Label", "label", ["", ...labels], (label) => label || "the most urgent"));
  }

  function cached(route, parameters) {
    const key = JSON.stringify([route, parameters]);
    if (!cache.has(key)) cache.set(key, get(route, parameters));
    return cache.get(key);
  }

  /** A run at the entry nearest to `place`, or at its newest. */
  async function load(name, place, label) {
    const parameters = { run: name, tag: state.tag, label };
    const history = withPlaces(await cached("history", parameters));
    const entry = place === null ? history.at(-1) : history[nearest(history.map((each) => each.place), place)];
    return { name, history, entry, ...(await get("summary", { ...parameters, key: entry.key })) };
  }

  function settleRuns() {
    const runs = newest.map(({ run }) => run), latest = [...newest].filter(({ run }) => !run.includes(" + ")).sort((a, b) => b.time - a.time);
    if (!runs.includes(state.run)) {
      // A repaired model opens beside itself as trained. Otherwise the run that wrote last opens.
      const repaired = runs.find((run) => runs.includes(`${run} + second opinion`));
      state.run = repaired ?? latest[0]?.run ?? runs[0];
      if (repaired && state.other === null) state.other = `${repaired} + second opinion`;
    }
    if (state.other && (state.other === state.run || !runs.includes(state.other))) state.other = "";
  }

  async function refresh() {
    const mine = ++turn, hasData = series.length > 0;
    [empty.hidden, choices.hidden, view.element.hidden] = [hasData, !hasData, !hasData];
    if (!hasData) return;
    const tags = [...new Set(series.map(({ tag }) => tag))];
    if (!tags.includes(state.tag)) state.tag = tags.find((tag) => tag.startsWith("val_")) ?? tags[0];
    try {
      const listed = await cached("newest", { tag: state.tag, label: state.label });
      if (mine !== turn) return;
      newest = listed.sort((a, b) => naturally(a.run, b.run));
      settleRuns();
      let first = await load(state.run, state.place, state.label);
      const label = first.summary?.label ?? "";  // the history and the other run follow the label that is shown
      if (label !== state.label) first = { ...first, history: withPlaces(await cached("history", { run: state.run, tag: state.tag, label })) };
      const isTest = first.entry.epoch == null;
      const runs = state.other ? [first, await load(state.other, isTest ? state.place : first.entry.place, label)] : [first];
      if (mine !== turn) return;
      show(runs, tags);
    } catch (error) {
      if (mine !== turn) return;
      view.show([]);
      fail(error);
    }
  }

  function show(runs, tags) {
    const [{ history, entry, summary }] = runs;
    places = history.map((each) => each.place);
    Object.assign(slider, { max: history.length - 1, value: places.indexOf(entry.place), disabled: history.length < 2 });
    caption.textContent = entry.epoch == null ? "Result" : "Epoch";
    position.textContent = `${describeEntry(entry, history.length)}${entry.place === places.at(-1) ? " (newest)" : ""}`;
    slider.setAttribute("aria-valuetext", position.textContent);
    const trouble = (run) => run.error ?? (run.summary.problem && `there are no results. ${run.summary.problem}`);
    const where = (run) => (run.entry.epoch == null ? `step ${run.entry.step}` : `epoch ${run.entry.epoch}`);
    refill(notes, runs.filter(trouble).map((run) => html("p", { class: "alarm" }, `${run.name}, ${where(run)}: ${trouble(run)}`)),
      runs.filter((run) => !trouble(run) && run.entry.epoch !== entry.epoch).map((run) => html("p", {}, `${run.name} has no ${where(runs[0])}, and is shown at its ${where(run)}.`)),
      runs.filter((run) => !run.name.includes(" + ")).map(sampledNote));
    drawChoices(tags, summary?.labels ?? []);
    view.show(runs.filter((run) => !trouble(run)));
    drawRuns();
    writeLink({ run: state.run, other: state.other, tag: state.tag, label: state.label || null, epoch: state.place, order: state.order });
  }

  let known = null;
  function fail(error) {
    known = null;
    view.element.hidden = false;
    refill(notes, html("p", { class: "alarm" }, `Could not load the results: ${error.message}. Trying again.`));
  }

  (async function poll() {
    try {
      const found = await get("runs");
      if (JSON.stringify(found) !== known) {
        [series, known] = [found, JSON.stringify(found)];
        cache.clear();
        await refresh();
      }
    } catch (error) {
      fail(error);
    }
    setTimeout(poll, POLL_MS);
  })();
}
