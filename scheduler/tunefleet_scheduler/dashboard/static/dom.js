// Elements are only ever built from nodes and strings, so that users' text stays text.

export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child !== false && child != null);
}

// Changes only what differs, so that a refresh keeps the focus, a selection and the scroll.
export function update(element, ...children) {
  morphChildren(element, h("div", {}, children));
}

function morphChildren(shown, wanted) {
  const fresh = [...wanted.childNodes];
  while (shown.childNodes.length > fresh.length) shown.lastChild.remove();
  fresh.forEach((node, position) => {
    const old = shown.childNodes[position];
    if (!old) shown.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (node.nodeType !== Node.TEXT_NODE) morph(old, node);
    else if (old.data !== node.data) old.data = node.data;
  });
}

function morph(shown, wanted) {
  for (const name of new Set([...shown.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || name === "data-says" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  shown.onclick = wanted.onclick;
  morphChildren(shown, wanted);
}

// Each column is [heading, the cell for a row, its class].
export function table(label, columns, rows) {
  const head = columns.map(([heading, , kind]) => h("th", { scope: "col", class: kind }, heading));
  const cells = (row) => columns.map(([heading, cell, kind]) => h("td", { class: kind, "data-heading": heading }, cell(row)));
  const body = rows.map((row) => h("tr", {}, cells(row)));
  return h(
    "div",
    { class: "scrolls" },
    h("table", { "aria-label": label }, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)),
  );
}

export function bar(share, label) {
  const fill = h("span", { class: "fill", style: `width: ${100 * Math.min(1, share || 0)}%` });
  return h(
    "span",
    { class: "bar" },
    h("span", { class: "track", "aria-hidden": "true" }, fill),
    h("span", { class: "label" }, label),
  );
}

export function figures(pairs) {
  const figure = ([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value));
  return h("dl", { class: "figures" }, pairs.filter(Boolean).map(figure));
}

export const badge = (state) => h("span", { class: `badge ${state}` }, state);
export const empty = (...text) => h("p", { class: "empty" }, text);
export const muted = (...text) => h("p", { class: "muted" }, text);
export const section = (title, ...content) => h("section", {}, h("h2", {}, title), content);
export const notice = (tone, ...text) =>
  h("div", { class: `notice ${tone}`, role: tone === "error" ? "alert" : null }, text);
