// Builds the page's parts, and updates them in place.
// Text goes in only as text nodes, so nothing that a user wrote becomes markup.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") node.onclick = value;
    else node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const faint = (...children) => html("span", { class: "faint" }, children);
export const link = (href, ...children) => html("a", { href }, children);
export const option = (value, text = value) => html("option", { value, "data-key": value }, text);

// Rows are {key, cells}. A header that starts with ">" marks a column of numbers.
export function table(headers, rows) {
  const titles = headers.map((header) => header.replace(/^>/, ""));
  const kind = (column) => (headers[column].startsWith(">") ? { class: "number" } : {});
  const cell = (content, column) => html("td", { ...kind(column), "data-title": titles[column] }, content);
  return html(
    "table", {},
    html("thead", {}, html("tr", {}, titles.map((title, column) => html("th", kind(column), title)))),
    html("tbody", {}, rows.map(({ key, cells }) => html("tr", { "data-key": key }, cells.map(cell)))),
  );
}

// Gives `parent` these children, but keeps each node that it already has, so that focus, selection
// and scroll position survive. A node is matched by its `data-key`, else by its tag and its order.
export function update(parent, ...children) {
  const wanted = [...html("div", {}, children).childNodes];
  const old = new Map(identities([...parent.childNodes]));
  const nodes = identities(wanted).map(([identity, node]) => {
    const kept = old.get(identity);
    old.delete(identity);
    return kept ? adopt(kept, node) : node;
  });
  for (const node of old.values()) node.remove();
  arrange(parent, nodes);
}

function identities(nodes) {
  const seen = new Map();
  return nodes.map((node) => {
    const kind = `${node.nodeName} ${node.dataset?.key ?? ""}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    return [`${kind} ${seen.get(kind)}`, node];
  });
}

function adopt(kept, node) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (kept.data !== node.data) kept.data = node.data;
    return kept;
  }
  for (const { name } of [...kept.attributes]) if (!node.hasAttribute(name)) kept.removeAttribute(name);
  for (const { name, value } of node.attributes) if (kept.getAttribute(name) !== value) kept.setAttribute(name, value);
  kept.onclick = node.onclick;
  update(kept, [...node.childNodes]);
  return kept;
}

// Moving a node takes away its focus and selection, so the others are moved around the one in use.
function arrange(parent, nodes) {
  const { anchorNode, isCollapsed } = getSelection();
  const holds = (inner) => nodes.find((node) => node.parentNode === parent && node.contains(inner));
  const pinned = (!isCollapsed && holds(anchorNode)) || holds(document.activeElement);
  let place = parent.firstChild;
  for (const node of nodes) {
    if (node === place || node === pinned) place = node.nextSibling;
    else parent.insertBefore(node, place);
  }
}

// Updates a <select>, which keeps its choice while that is still offered.
export function updateOptions(select, options) {
  const chosen = select.value;
  update(select, options);
  if (options.some(({ value }) => value === chosen) && select.value !== chosen) select.value = chosen;
}
