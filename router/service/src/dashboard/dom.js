// Building elements and formatting figures. Text from the service reaches the page only as text nodes and attributes.

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "color") node.style.setProperty("--color", `var(--${value})`);
    else if (value) node.setAttribute(name, value);
  }
  node.append(...children.flat());
  return node;
}

/** The attribute `color` names one of the style sheet's variables. */
const element = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const muted = (text) => element("span", { class: "muted" }, text);
const badge = (tone, text, title) => element("span", { class: `badge ${tone}`, title }, text);
const key = (color, text) => element("span", { class: "key", color }, text);
const name = (text) => element("span", { class: "name", title: text }, text);

/** `parts` are [color, share of the whole]. */
function bar(parts, title) {
  const spans = parts.map(([color, share]) => {
    const span = element("span", { color });
    span.style.width = `${100 * Math.min(share, 1)}%`;
    return span;
  });
  return element("span", { class: "bar", title }, spans);
}

const none = "\u2013";
const wholeFormat = new Intl.NumberFormat("en");
const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const whole = (number) => wholeFormat.format(number);
const compact = (number) => (number < 10000 ? whole(number) : compactFormat.format(number));
const ratio = (part, all) => (all > 0 ? part / all : null);
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

/** Only a share of exactly one reads as 100%. */
function percent(share, digits = 1) {
  if (share === null) return none;
  return share >= 1 ? "100%" : `${Math.min(100 * share, 100 - 10 ** -digits).toFixed(digits)}%`;
}

function span(seconds) {
  if (seconds === null) return none;
  if (seconds < 100) return `${Math.round(seconds)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), 4);
  return `${Number((count / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** Columns are {title, cell(row), number, heading()}; `heading` makes the header cell, if a plain one will not do. */
function drawTable(table, columns, rows, emptyText) {
  const align = (column) => ({ class: column.number && "number" });
  const heads = columns.map((column) => fill(column.heading?.() ?? element("th", {}, column.title), align(column), []));
  const lines = rows.map((row) => element("tr", {}, columns.map((c) => element("td", align(c), c.cell(row)))));
  if (rows.length === 0) lines.push(element("tr", {}, element("td", { colspan: columns.length }, muted(emptyText))));
  const head = element("thead", {}, element("tr", {}, heads));
  // An unchanged header stays, and so keeps the keyboard's focus.
  if (!table.tHead?.isEqualNode(head)) table.tHead = head;
  table.tBodies[0]?.remove();
  table.append(element("tbody", {}, lines));
}
