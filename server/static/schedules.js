// The list of schedules, and one schedule's page.

import { changed, copyable } from "./actions.js";
import { scatter } from "./charts.js";
import { faint, html, link, table } from "./dom.js";
import { nothing, offer, pager } from "./lists.js";
import { query, request } from "./service.js";
import { NONE, count, date, gain, jsonLine, spell, spellValue, time } from "./text.js";

const PAGE = 50;
const NAMES_IN_A_ROW = 3;
const INSIGHT_SECONDS = 60;
const INSIGHT_AGE_MILLISECONDS = 5000;

const target = (schedule) => `${schedule.device}, ${count(schedule.threads, "thread")}`;
const ownGain = (schedule) => gain(schedule.default_latency, schedule.latency, !schedule.settled);

function scheduleRow(schedule) {
  const { key, names, job } = schedule;
  const others = names.length > NAMES_IN_A_ROW ? ` and ${names.length - NAMES_IN_A_ROW} more` : "";
  return {
    key,
    cells: [
      [link(`#/schedules/${key}`, spell(schedule.workload)), html("div", { class: "faint" }, names.slice(0, NAMES_IN_A_ROW).join(", ") + others)],
      target(schedule), time(schedule.default_latency), time(schedule.latency), ownGain(schedule),
      [date(schedule.created), job && [" · ", link(`#/jobs/${job}`, "job")]],
    ],
  };
}

export async function schedulesView({ filters }, view) {
  const [page, { tuned }, { devices }] = await Promise.all(
    [`schedules?${query({ sort: "newest", ...filters, limit: PAGE })}`, "ops", "devices"].map((path) => request(path)),
  );
  offer(view, "op", tuned);
  offer(view, "device", devices.map(({ name }) => name));
  const headers = ["workload", "target", ">default", ">tuned", ">gain", "measured"];
  const found = page.schedules.length
    ? html("div", { class: "card" }, html("p", {}, faint(count(page.total, "schedule"))), table(headers, page.schedules.map(scheduleRow)))
    : nothing(filters, "Nothing has been tuned yet.");
  return { title: "Schedules", content: [found, pager("schedules", filters, page.next)] };
}

function configs({ config, default_config: usual, meanings }) {
  const value = (of, knob) => (of && knob in of ? spellValue(of[knob]) : NONE);
  const rows = Object.keys({ ...config, ...usual }).map((knob) => {
    const [tuned, before] = [value(config, knob), value(usual, knob)];
    return { key: knob, cells: [knob, usual && tuned !== before ? html("strong", {}, tuned) : tuned, before, meanings[knob]] };
  });
  return html(
    "section", { id: "config", class: "card" },
    html("h3", {}, "Config"),
    table(["knob", "tuned", "default", "meaning"], rows),
    html(
      "div", { class: "columns" },
      copyable("tuned-config", jsonLine(config), "config"),
      usual && copyable("default-config", jsonLine(usual), "default"),
    ),
  );
}

// Fitting the cost models takes a moment, so the page does not wait for it. It is asked for again
// when the winner changes, and now and then if it failed or more trials may yet arrive.
let insight = {};

function insightFor({ key, trial, settled }) {
  const isDue = (insight.error || !settled) && insight.answered < Date.now() - INSIGHT_AGE_MILLISECONDS;
  if (insight.trial !== trial || isDue) {
    const asked = (insight = insight.trial === trial ? { ...insight, answered: undefined } : { trial });
    request(`schedules/${key}/insight`, { seconds: INSIGHT_SECONDS })
      .then((found) => ({ found, error: null }), (error) => ({ error }))
      .then((outcome) => {
        Object.assign(asked, outcome, { answered: Date.now() });
        changed();
      });
  }
  return insight;
}

function findings({ found, error }) {
  if (!found) return html("p", { class: error ? "problem" : "faint" }, error?.message ?? "Fitting a cost model to its trials…");
  const { knobs, times, correlation, warning } = found;
  const rows = knobs.map(({ name, best, importance }) => ({
    key: name,
    cells: [name, spellValue(best), [html("meter", { value: importance, "aria-hidden": true }), ` ${Math.round(100 * importance)}%`]],
  }));
  return [
    warning && html("p", { class: "warning" }, `The cost model is too weak to trust: ${warning}. More trials may help.`),
    times.length > 0 && html(
      "div", { class: "columns" },
      html("div", {}, html("h4", {}, "Knobs that mattered"), rows.length ? table(["knob", "in the winner", ">share"], rows) : faint("None did.")),
      html(
        "div", {}, html("h4", {}, "Predicted against measured"), scatter(times),
        html("p", {}, faint(`${times.length} trials, each predicted from the others; rank correlation ${correlation.toFixed(2)}`)),
      ),
    ),
  ];
}

export async function scheduleView({ id }) {
  const schedule = await request(`schedules/${encodeURIComponent(id)}`);
  const { names, note, job } = schedule;
  const title = spell(schedule.workload);
  const jobs = schedule.jobs.map((each) =>
    html("li", { "data-key": each.id }, link(`#/jobs/${each.id}`, each.name || `job ${each.id}`), " ", faint(date(each.created))),
  );
  const content = [
    html(
      "section", { class: "card" },
      html("h2", {}, title),
      names.length > 0 && html("p", { "data-key": "names" }, names.join(", ")),
      html("p", {}, faint(`${target(schedule)} · measured `, date(schedule.created), job && [" by ", link(`#/jobs/${job}`, "this job")])),
      html("p", {}, `${time(schedule.default_latency)} → ${time(schedule.latency)} `, ownGain(schedule)),
      note && html("p", { class: "warning" }, `Note: ${note}.`),
    ),
    configs(schedule),
    html("section", { id: "insight", class: "card" }, html("h3", {}, "Why?"), findings(insightFor(schedule))),
    jobs.length > 0 && html("section", { class: "card" }, html("h3", {}, "Jobs with this workload"), html("ul", {}, jobs)),
  ];
  return { title, content };
}
