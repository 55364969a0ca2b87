// The tab's view lives in the address of TensorBoard's own page, so it survives a reload and can be shared.
const PREFIX = "selective.";

export function readLink() {
  const entries = [...new URL(window.parent.location.href).searchParams].filter(([key]) => key.startsWith(PREFIX));
  return Object.fromEntries(entries.map(([key, value]) => [key.slice(PREFIX.length), value]));
}

export function writeLink(values) {
  const address = new URL(window.parent.location.href);
  for (const [key, value] of Object.entries(values)) {
    if (value == null) address.searchParams.delete(PREFIX + key);
    else address.searchParams.set(PREFIX + key, value);
  }
  if (address.href !== window.parent.location.href) window.parent.history.replaceState(window.parent.history.state, "", address);
}
