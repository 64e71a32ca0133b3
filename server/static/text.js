// How workloads, times and dates are written.

import { html } from "./dom.js";

export const NONE = "–";

// As the command line writes it, so that it can be pasted there or into a search.
export function spellValue(value) {
  if (!Array.isArray(value)) return typeof value === "string" ? value : JSON.stringify(value);
  return value.some((item) => item && typeof item === "object") ? JSON.stringify(value) : value.map(spellValue).join(",");
}

export const spellFields = (fields) =>
  Object.entries(fields).map(([field, value]) => `${field}=${spellValue(value)}`).join(" ");

export const spell = ({ name, op, ...fields }) => `${op.replace(/^tuner\.(?!kernel\.)/, "")} ${spellFields(fields)}`;

// With spaces, so that it can wrap between its fields.
export const jsonLine = (object) =>
  `{${Object.entries(object).map((pair) => pair.map((part) => JSON.stringify(part)).join(": ")).join(", ")}}`;

export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

const UNITS = [[1e9, "ns"], [1e6, "µs"], [1e3, "ms"]];

export function time(seconds) {
  if (!seconds) return NONE;
  const [scale, unit] = UNITS.find(([scale]) => seconds * scale < 999.5) ?? [1, "s"];
  return `${(seconds * scale).toPrecision(3)} ${unit}`;
}

export function gain(before, after, isProvisional = false) {
  if (!before || !after) return NONE;
  const ratio = `${(before / after).toFixed(2)}×`;
  if (!isProvisional) return html("strong", {}, ratio);
  const why = "The default and the best have not been timed side by side yet.";
  return html("span", { class: "faint", title: why }, ratio, " ", html("small", {}, "provisional"));
}

const DATES = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export const date = (moment) => (moment ? html("time", { datetime: moment }, DATES.format(new Date(moment))) : NONE);
