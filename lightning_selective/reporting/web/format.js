export const percent = (value, digits = 1) => (value == null ? "–" : `${(100 * value).toFixed(digits)}%`);

export const count = (value) => value.toLocaleString("en-US");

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
