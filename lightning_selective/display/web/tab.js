// The entry point of the TensorBoard tab: choosing runs and an epoch, and following training as it goes.
import { button, html, refill, select } from "./dom.js";
import { naturally, nearest, ofLabel, STATUS } from "./format.js";
import { readLink, writeLink } from "./link.js";
import { byUrgency, isEmpty, runsTable } from "./runs.js";
import { createView, fold } from "./view.js";

const POLL_MS = 3000;
const STAGES = { val: "validation", validate: "trainer.validate", test: "test" };
const REPAIRS = { second: "Repaired by a new choice of what to answer (second opinion):", refit: "Repaired by a retrained last layer (refit):" };
const SNIPPET = "Trainer(callbacks=[SelectiveCallback(4, group_key=2)])  # for batches of (x, y, group), with 4 groups";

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

/** Each entry's place: its epoch, less a fraction for all but the last validation of that epoch. Tests count from 1, and a user's own loop from 0, as epochs do. */
function withPlaces(history) {
  return history.map((entry, at) => {
    if (entry.epoch == null) return { ...entry, place: entry.id ? at + 1 : at };
    const alike = history.filter((other) => other.epoch === entry.epoch);
    return { ...entry, place: entry.epoch - (alike.length - 1 - alike.indexOf(entry)) / alike.length };
  });
}

function describeEntry(entry, total) {
  if (entry.epoch != null) return `${entry.epoch}, step ${entry.step}`;
  return !entry.id ? `step ${entry.step}` : `${entry.place} of ${total}, ${new Date(1000 * entry.time).toLocaleTimeString("en-GB")}`;
}

const where = (entry) => (entry.epoch == null ? `step ${entry.step}` : `epoch ${entry.epoch}`);

/** All that the reader might mistake about what is shown of a run. */
function runNotes({ name, history, entry, summary, error, missing }, first, { place, label }) {
  const alarm = (text) => html("p", { class: "alarm" }, text), note = (text) => html("p", {}, text);
  if (missing) return alarm(`${name} ${missing}.`);
  const broken = isEmpty(entry) ? entry : place === null && isEmpty(history.at(-1)) && history.at(-1);
  const looks = history.map((each) => each.look).filter(Boolean), all = Math.max(...looks), isVariant = Boolean(summary?.repair);
  const wanted = name === first.name ? label : first.summary?.label;
  return [
    broken ? alarm(`${name}, ${where(broken)}: ${broken.error ?? `there are no results. ${broken.problem}`}`) : error && alarm(`${name}: ${error}`),
    broken && broken !== entry && note(`Shown is its last result, of ${where(entry)}.`),
    !broken && entry.epoch !== first.entry.epoch && entry.place !== first.entry.place && note(`${name} has no ${where(first.entry)}, and is shown at its ${where(entry)}.`),
    entry.source && note(`This is ${where(entry)} of ${entry.source}, from whose checkpoint ${name} went on.`),
    wanted && summary && !summary.problem && summary.label !== wanted && alarm(`${name} has no label ${wanted}${summary.label ? `, and is shown for ${summary.label}` : ""}.`),
    !isVariant && all > history.length && note(`${name}: ${history.length} of its ${all} validations are here. The others are in a run that is not in this folder, `
      + "or TensorBoard sampled them away, as it does unless it runs with --samples_per_plugin selective=1000."),
  ];
}

export function render() {
  document.head.append(html("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url) }));
  document.documentElement.lang = "en";
  followTheme();
  const link = readLink();
  // `place` is null while the slider follows the newest epoch.
  const state = { run: link.run ?? null, other: link.other ?? null, tag: link.tag ?? null, label: link.label ?? "",
    place: link.epoch ? Number(link.epoch) : null, order: link.order ?? "run-status:1", notice: null };
  let series = [], newest = [], places = [], turn = 0;
  const cache = new Map();
  const listed = (name) => newest.find(({ run }) => run === name), modelOf = (name) => listed(name)?.repairs ?? name;
  function choose(update) {
    const leavesRepair = update.run && listed(state.other)?.repairs && modelOf(update.run) !== modelOf(state.other);
    Object.assign(state, { notice: null }, leavesRepair && { other: null }, update);
    refresh();
  }
  const onPlace = (place) => choose({ place: place === places.at(-1) ? null : place });

  const slider = html("input", { type: "range", id: "epoch-slider", min: 0, step: 1, oninput: () => onPlace(places[slider.valueAsNumber]) });
  const [caption, position] = [html("label", { for: "epoch-slider" }, "Epoch"), html("output", { id: "epoch-value" })];
  const choices = html("div", { class: "choices" }), notes = html("div", { id: "notes", role: "status" });
  const allRuns = html("div", { id: "all-runs", role: "region", "aria-label": "All runs", tabindex: 0 }), sweep = fold("", allRuns);
  const view = createView({ onPlace, onLabel: (label) => choose({ label }), link, onChange: (values) => { writeLink(values); drawRuns(); },
    controls: [html("div", { class: "slider" }, caption, slider, position)], before: notes, after: sweep });
  const empty = html("section", { id: "empty", hidden: true }, html("h1", {}, "No selective results yet"),
    html("p", {}, "Add the callback to your Trainer. This tab fills in after the first validation epoch."), html("pre", {}, SNIPPET));
  view.element.hidden = true;
  document.body.append(html("main", {}, choices, empty, view.element));

  function drawRuns() {
    const [key, direction] = state.order.split(":"), sort = { key, direction: Number(direction) };
    sweep.hidden = newest.length < 2;
    sweep.firstChild.textContent = `All ${newest.length} runs, ${newest.filter(({ status }) => status === "serious").length} with a serious problem`;
    refill(allRuns, runsTable({ runs: newest, coverage: view.coverage(), sort, shown: [state.run, state.other],
      onPick: (run) => { choose({ run }); window.scrollTo(0, 0); },
      onSort: (picked) => choose({ order: `${picked}:${picked === key ? -sort.direction : 1}` }) }));
  }

  function drawChoices(tags, labels) {
    const runs = [...new Set([...newest.map(({ run }) => run), state.run, state.other].filter(Boolean))].sort(naturally);
    const others = runs.filter((run) => run !== state.run);
    // Rebuilding an open menu would close it, so do that only when its content changes.
    const content = JSON.stringify([runs, tags, labels, state.run, state.tag, state.other, state.label]);
    if (content === choices.dataset.content) return;
    choices.dataset.content = content;
    const menu = (title, key, values, describe) => select(title, key, values, state[key], (value) => choose({ [key]: value }), describe);
    refill(choices, menu("Run", "run", runs), menu("Compare with", "other", ["", ...others], (run) => run || "nothing"),
      menu("Stage", "tag", tags, describeTag), labels.length > 0 && menu("Label", "label", ["", ...labels], (label) => label || "the most urgent"),
      button("print", null, () => window.print(), "Print"));
  }

  function cached(route, parameters) {
    const key = JSON.stringify([route, parameters]);
    if (!cache.has(key)) cache.set(key, get(route, parameters));
    return cache.get(key);
  }

  /** A run at the entry that `pick` chooses from its history. */
  async function load(name, label, pick) {
    const parameters = { run: name, tag: state.tag, label };
    const history = withPlaces(await cached("history", parameters)), entry = pick(history);
    if (!entry) return { name, history, missing: history.length ? "has no result for this evaluation" : `has no results for the stage “${describeTag(state.tag)}”` };
    const { whole, error } = await get("summary", { ...parameters, key: entry.key });
    return { name, history, entry, error, whole, summary: whole && ofLabel(whole, label) };
  }

  /** The entry nearest to `place`. Without one, the newest that has results, so that a diverged run is not a blank. */
  const near = (place) => (history) => (place === null ? history.findLast((entry) => !isEmpty(entry)) ?? history.at(-1)
    : history[nearest(history.map((each) => each.place), place)]);

  /** A repair is shown only beside the very evaluation that it repaired. */
  function beside({ name, entry }) {
    const isPair = [name, state.other].some((run) => listed(run)?.repairs) && modelOf(name) === modelOf(state.other);
    if (entry.epoch != null || !(entry.id || isPair)) return near(entry.place);
    return isPair ? (history) => history.find((each) => each.id === entry.id && each.step === entry.step) : near(state.place);
  }

  /** The run that needs attention is chosen for the reader only once. After that, it gives way only to the run that resumes it. */
  function settleRuns() {
    state.run ??= newest.toSorted((a, b) => Boolean(a.repairs) - Boolean(b.repairs) || byUrgency(a, b))[0]?.run ?? null;
    for (const key of ["run", "other"]) {
      const heir = newest.find(({ resumes }) => resumes.includes(state[key]));
      if (heir) [state.notice, state[key]] = [`${state[key]} was resumed as ${heir.run}, which is shown with all its epochs.`, heir.run];
    }
    if (state.other === state.run) state.other = "";
  }

  async function refresh() {
    const mine = ++turn, hasData = series.length > 0;
    [empty.hidden, choices.hidden, view.element.hidden] = [hasData, !hasData, !hasData];
    if (!hasData) return;
    const tags = [...new Set(series.map(({ tag }) => tag))], own = series.filter(({ run }) => run === state.run).map(({ tag }) => tag);
    state.tag ??= [...own, ...tags].find((tag, at) => tag.startsWith("val_") && (at < own.length || !own.length)) ?? own[0] ?? tags[0];
    const listRuns = async (label) => (await cached("newest", { tag: state.tag, label })).sort((a, b) => naturally(a.run, b.run));
    try {
      const found = await listRuns(state.label);
      if (mine !== turn) return;
      newest = found;
      settleRuns();
      let first = await load(state.run ?? "", state.label, near(state.place));
      const label = first.summary?.label ?? "";  // the history and the other runs follow the label that is shown
      if (label !== state.label && first.entry) first = await load(state.run, label, (history) => history.find(({ key }) => key === first.entry.key));
      const runs = state.other && first.entry ? [first, await load(state.other, label, beside(first))] : [first], ofLabel = await listRuns(label);
      if (mine !== turn) return;
      newest = ofLabel;
      show(runs, [...new Set([...tags, state.tag])]);
    } catch (error) {
      if (mine !== turn) return;
      view.show([]);
      fail(error);
    }
  }

  function showPosition({ history, entry }) {
    places = history.map((each) => each.place);
    Object.assign(slider, { max: history.length - 1, value: places.indexOf(entry?.place), disabled: history.length < 2 });
    caption.textContent = entry?.epoch == null ? "Result" : "Epoch";
    position.textContent = entry ? `${describeEntry(entry, history.length)}${entry.place === places.at(-1) ? " (newest)" : ""}` : "–";
    slider.setAttribute("aria-valuetext", position.textContent);
  }

  /** The status of each repair of the very result that is shown. A click shows it beside its model. */
  function repairLinks({ name, entry }) {
    const repairs = newest.filter((run) => run.repairs === name && run.id === entry.id && run.step === entry.step && !isEmpty(run));
    return repairs.map(({ run, status, repair }) => html("p", { class: `repaired ${status}` },
      button(run, null, () => choose({ run: name, other: run }), REPAIRS[run.slice(name.length + 3).split(" ")[0]]), " ",
      html("b", {}, STATUS[status]), repair?.losses.length > 0 && ", but some groups or classes lose"));
  }

  function show(runs, tags) {
    const [first] = runs, sound = runs.filter((run) => run.entry && !isEmpty(run.entry) && !run.error);
    showPosition(first);
    refill(notes, state.notice && html("p", {}, state.notice), runs.map((run) => runNotes(run, first, state)));
    drawChoices(tags, Object.keys(first.whole?.labels ?? {}));
    const subtitle = (entry) => `, ${describeTag(state.tag)}, ${where(entry)}`;
    view.show(sound.map((run) => ({ ...run, subtitle: subtitle(run.entry), repairs: repairLinks(run) })), { whole: sound[0]?.whole });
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
