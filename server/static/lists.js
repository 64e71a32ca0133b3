// What the lists of jobs and schedules share: filters that live in the address, and paging.

import { changed } from "./actions.js";
import { faint, html, link, option, updateOptions } from "./dom.js";
import { query } from "./service.js";

const TYPING_MILLISECONDS = 120;

// Shows the address's filters in a view's form.
export function showFilters(view, filters) {
  for (const field of view.querySelector(".filters")?.elements ?? []) {
    const value = filters[field.name] ?? "";
    if (field.options && ![...field.options].some((offered) => offered.value === value)) field.append(option(value));
    field.value = value;
  }
}

// Offers the values that a filter can have. The one in force stays, even if the log has none of it.
export function offer(view, name, values) {
  const select = view.querySelector(".filters").elements[name];
  const all = [...new Set([...values, select.value])].filter(Boolean);
  updateOptions(select, [option("", "any"), ...all.map((value) => option(value))]);
}

export function pager(path, filters, next) {
  const page = (cursor, text) => link(`#/${path}?${query({ ...filters, cursor })}`, text);
  return html("nav", { class: "pager", "aria-label": "pages" }, filters.cursor && page(null, "First page"), next && page(next, "Next page"));
}

export function nothing(filters, whenEmpty) {
  const isFiltered = Object.keys(filters).some((name) => name !== "sort");
  return html("p", { class: "card" }, faint(isFiltered ? "Nothing matches." : whenEmpty));
}

for (const form of document.querySelectorAll(".filters")) {
  let timer;
  form.onsubmit = (event) => event.preventDefault();
  form.oninput = () => {
    const filters = query(Object.fromEntries(new FormData(form)));
    history.replaceState(null, "", `#/${form.closest("section").dataset.view}?${filters}`);
    clearTimeout(timer);
    timer = setTimeout(changed, TYPING_MILLISECONDS);
  };
}
