/** Each status in words, from the most urgent. */
export const STATUS = { serious: "Serious problem", caution: "Caution", ok: "No problem found" };

export const percent = (value, digits = 1) => (value == null ? "–" : `${(100 * value).toFixed(digits)}%`);

export const count = (value) => value?.toLocaleString("en-US") ?? "–";

export const difference = (value, reference) => (value == null || reference == null ? null : value - reference);

export function points(gap) {
  if (gap == null) return "–";
  const size = Math.abs(100 * gap).toFixed(1);
  return size === "0.0" ? size : `${gap < 0 ? "−" : "+"}${size}`;
}

export const fullAccuracy = (group) => (group.count ? group.count_correct / group.count : null);

/** The position of the value nearest to `wanted`, skipping nulls. */
export function nearest(values, wanted) {
  const distance = (at) => (values[at] == null ? Infinity : Math.abs(values[at] - wanted));
  return values.reduce((best, _, at) => (distance(at) < distance(best) ? at : best), 0);
}

/** One label's summary, from that of several labels, which is itself the summary of the most urgent. */
export const ofLabel = (whole, label) => (Object.hasOwn(whole.labels, label) && whole.labels[label]) || whole;

export const naturally = (a, b) => a.localeCompare(b, "en", { numeric: true });

/** Cut from the middle, as long names often differ only at their end. */
export function shorten(name, limit = 44) {
  const letters = [...String(name ?? "–")], head = Math.floor(limit / 3);
  return letters.length <= limit ? letters.join("") : `${letters.slice(0, head).join("")}…${letters.slice(head - limit + 1).join("")}`;
}

/** Each name's short form. Names that would become alike show the stretch where they part, or else stay whole. */
export function shortNames(names, limit) {
  const distinct = [...new Set(names)], usual = distinct.map((name) => shorten(name, limit));
  const short = distinct.map((name, at) => {
    const twins = distinct.filter((_, other) => usual[other] === usual[at]).map((twin) => [...twin]), letters = [...name];
    if (twins.length === 1) return usual[at];
    const parting = letters.findIndex((letter, place) => twins.some((twin) => twin[place] !== letter));
    const start = Math.max(0, parting - Math.floor(limit / 3));
    return `…${letters.slice(start, start + limit - 2).join("")}…`;
  });
  return new Map(distinct.map((name, at) => [name, short.indexOf(short[at]) === short.lastIndexOf(short[at]) ? short[at] : name]));
}

export const interval = (low, high) => (low == null ? "–" : `${percent(low).slice(0, -1)}–${percent(high)}`);

/** For sorting: missing values go last in either direction. */
export function compare(a, b, direction) {
  if (a == null || b == null) return (a == null) - (b == null);
  return direction * (typeof a === "string" ? naturally(a, b) : a - b);
}
