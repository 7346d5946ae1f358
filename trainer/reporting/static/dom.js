// Build the page's elements, and format its numbers.

const byId = (id) => document.getElementById(id);
const present = (children) => children.filter((child) => child || child === 0);

// Strings among the children become text nodes, so nothing that a model wrote is read as markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...present(children));
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const fill = (node, ...children) => node.replaceChildren(...present(children));
const note = (...children) => element("span", "note", ...children);
const titled = (node, title) => Object.assign(node, { title });

function table(headings, rows) {
  const cells = (tag, row) => element("tr", "", ...row.map((cell) => element(tag, "", cell)));
  return element("table", "", cells("th", headings), ...rows.map((row) => cells("td", row)));
}

// What is inside is built only when it is opened, since it may be large.
function foldout(summary, build) {
  const node = element("details", "", element("summary", "note", summary));
  node.addEventListener("toggle", () => node.append(...build()), { once: true });
  return node;
}

function setOptions(select, options, value) {
  const signature = JSON.stringify(options);
  // New options would close the menu under the reader's hand at each step of a live run.
  if (select.signature !== signature) {
    fill(select, ...options.map(([value, label]) => new Option(label, value)));
  }
  Object.assign(select, { signature, value });
}

function formatNumber(value) {
  if (value === null || value === undefined) return "-";
  if (typeof value === "object") return JSON.stringify(value);
  if (typeof value !== "number") return String(value);
  if (Number.isInteger(value) || Math.abs(value) >= 100)
    return Math.round(value).toLocaleString("en");
  const short = Number(value.toPrecision(3));
  return Math.abs(short) < 0.001 ? short.toExponential() : String(short);
}

const formatShare = (share) => `${Number((share * 100).toFixed(share < 0.01 ? 1 : 0))}%`;
const counted = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

function signed(value) {
  const side = value > 0 ? "above" : value < 0 ? "below" : "";
  return element("span", `number ${side}`, `${value > 0 ? "+" : ""}${formatNumber(value)}`);
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => (values.length ? sum(values) / values.length : null);

function nearest(items, distance) {
  return items.reduce((best, item) => (distance(item) < distance(best) ? item : best), items[0]);
}
