// The list of workers.

import { faint, html, table } from "./dom.js";
import { request } from "./service.js";
import { NONE } from "./text.js";

export async function workersView() {
  const { workers } = await request("workers");
  const rows = workers.map(({ name, device_name, cores, trials, busy }) => ({
    key: `${name} ${device_name}`,
    cells: [name, device_name, cores, trials ?? NONE, html("span", { class: busy ? "running" : "faint" }, busy ? "measuring" : "idle")],
  }));
  const content = rows.length ? table(["worker", "device", ">cores", ">trials", "state"], rows) : faint("No worker is connected.");
  return { title: "Workers", content: html("div", { class: "card" }, content) };
}
