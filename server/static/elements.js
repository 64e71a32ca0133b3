// Builds the page's parts. Text goes in only as text nodes, so nothing that a user wrote is markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// A header that starts with ">" marks a column of numbers.
export function table(headers, rows, whenEmpty) {
  if (!rows.length) return html("p", { class: "faint" }, whenEmpty);
  const kind = (column) => (headers[column].startsWith(">") ? { class: "number" } : {});
  return html(
    "table", {},
    html("tr", {}, headers.map((header, column) => html("th", kind(column), header.replace(">", "")))),
    rows.map((row) => html("tr", {}, row.map((cell, column) => html("td", kind(column), cell)))),
  );
}

export function time(seconds) {
  if (!seconds) return "–";
  const [scale, unit] = seconds < 0.9995e-3 ? [1e6, "µs"] : seconds < 1 ? [1e3, "ms"] : [1, "s"];
  return `${(seconds * scale).toPrecision(3)} ${unit}`;
}

// The best time so far against trials, as steps.
export function curve(points, trials) {
  if (!points.length) return "";
  const [left, right, top, bottom] = [50, 226, 8, 38];
  const [slowest, fastest] = [points[0][1], points.at(-1)[1]];
  const x = (trial) => left + ((right - left) * (trial - 1)) / Math.max(trials - 1, 1);
  const y = (seconds) => bottom - ((bottom - top) * (seconds - fastest)) / (slowest - fastest || 1);
  const steps = points.slice(1).map(([trial, seconds]) => `H${x(trial)}V${y(seconds)}`);
  const label = (text, at, height) => svg("text", { x: at, y: height, "text-anchor": "end" }, text);
  const summary = `from ${time(slowest)} to ${time(fastest)} in ${trials} trials`;
  return svg(
    "svg", { class: "curve", viewBox: "0 0 230 52", role: "img", "aria-label": summary },
    svg("line", { x1: left, x2: left, y1: top - 4, y2: bottom + 4 }),
    svg("path", { d: `M${x(points[0][0])} ${y(slowest)}${steps.join("")}H${right}` }),
    slowest > fastest && label(time(slowest), left - 4, top + 3),
    label(time(fastest), left - 4, bottom + 3),
    label(`${trials} trials`, right, 51),
  );
}

// Pairs of predicted and measured seconds, on logarithmic axes. On the diagonal, they agree.
export function scatter(times) {
  const [left, right, top, bottom] = [56, 296, 8, 248];
  const [least, most] = [Math.min(...times.flat()), Math.max(...times.flat())];
  const along = (seconds) => (right - left) * (Math.log(seconds / least) / (Math.log(most / least) || 1));
  const label = (text, x, y, anchor = "end") => svg("text", { x, y, "text-anchor": anchor }, text);
  return svg(
    "svg", { class: "scatter", viewBox: "0 0 300 268", role: "img", "aria-label": "predicted against measured time" },
    svg("path", { d: `M${left} ${top}V${bottom}H${right}M${left} ${bottom}L${right} ${top}` }),
    times.map(([predicted, measured]) => svg("circle", { cx: left + along(measured), cy: bottom - along(predicted), r: 2.5 })),
    label(time(most), left - 4, top + 4), label("predicted", left - 4, 130), label(time(least), left - 4, bottom + 12),
    label("measured", 176, bottom + 14, "middle"), label(time(most), right, bottom + 14),
  );
}
