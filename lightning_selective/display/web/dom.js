// Elements are built from nodes and text, never from HTML strings, so that names stay text.
import { compare, percent, shortNames } from "./format.js";

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replace an element's content without losing the keyboard's place: controls are matched by `data-key`. */
export function refill(element, ...children) {
  const key = element.contains(document.activeElement) ? document.activeElement.dataset.key : undefined;
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  if (key === undefined) return;
  [...element.querySelectorAll("[data-key]")].find((control) => control.dataset.key === key)?.focus({ preventScroll: true });
}

export function select(title, key, values, chosen, onChoose, describe = String) {
  const names = shortNames(values.map((value) => describe(value)), 48);
  return html("label", {}, title, html("select", { id: key, "data-key": key, onchange: (event) => onChoose(event.target.value) },
    values.map((value) => html("option", { value, title: value, selected: value === chosen }, names.get(describe(value))))));
}

/** A table of text, whose first row is its header. */
export function textTable([header, ...rows]) {
  return html("div", { class: "scrolls" }, html("table", { class: "text" },
    html("thead", {}, html("tr", {}, header.map((title) => html("th", { scope: "col" }, title)))),
    html("tbody", {}, rows.map(([name, ...cells]) =>
      html("tr", {}, html("th", { scope: "row" }, name), cells.map((text) => html("td", {}, text)))))));
}

export const button = (key, title, onclick, text) => html("button", { type: "button", "data-key": key, title, onclick }, text);

/** A column is {key, title, help, value(row), format(value, row), before}. The first names the rows. With `onSort`, headings sort. */
export function dataTable({ caption, columns, rows, sort, onSort, kind }) {
  const heading = ({ key, title, help, before }) =>
    html("th", { scope: "col", class: key, "aria-sort": key === sort?.key && (sort.direction > 0 ? "ascending" : "descending") },
      before, onSort ? button(`sort ${key}`, help, () => onSort(key), title) : title);
  const cell = (row) => ({ key, value, format = (share) => percent(share) }, at) =>
    html(at ? "td" : "th", { class: at ? key : "name", scope: !at && "row" }, format(value(row), row));
  const sorted = columns.find(({ key }) => key === sort?.key);
  if (sorted) rows.sort((a, b) => compare(sorted.value(a), sorted.value(b), sort.direction));
  return html("table", {}, caption && html("caption", {}, caption), html("thead", {}, html("tr", {}, columns.map(heading))),
    html("tbody", {}, rows.map((row) => html("tr", { class: kind?.(row) }, columns.map(cell(row))))));
}

/** A part of the view. The style goes by its class, as a printed copy has no ids. */
export const part = (tag, name, attributes = {}, ...children) => html(tag, { id: name, class: name, ...attributes }, ...children);
