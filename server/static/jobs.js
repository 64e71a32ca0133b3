// The list of jobs, and one job's page.

import { button, copyable } from "./actions.js";
import { curve } from "./charts.js";
import { faint, html, link, table } from "./dom.js";
import { updateForm } from "./form.js";
import { nothing, offer, pager } from "./lists.js";
import { query, request, requestText } from "./service.js";
import { count, date, gain, spell, spellFields, time } from "./text.js";

const PAGE = 20;
const CACHES = { false: "warm caches", true: "cold caches", weights: "cold weights" };

const isOpen = (job) => ["queued", "running"].includes(job.state);

function title({ name, id, results: [first], progress }) {
  if (name || !first) return name || id;
  const others = progress.workloads > 1 ? ` and ${progress.workloads - 1} more` : "";
  return (first.workload.name ?? spell(first.workload)) + others;
}

function failures(counts) {
  const causes = Object.entries(counts).map(([cause, n]) => `${n} ${cause.replace("_", " ")}`);
  return causes.length > 0 && html("span", { class: "failure" }, `failed: ${causes.join(", ")}`);
}

function heading(job, name) {
  const { trials, total, seconds, workloads } = job.progress;
  const done = Math.max(total ? trials / total : 0, job.time_limit ? seconds / job.time_limit : 0);
  const facts = [
    count(workloads, "workload"), count(trials, "trial"), `${job.device}, ${count(job.threads, "thread")}`,
    CACHES[job.cold_cache], job.priority !== 0 && `priority ${job.priority}`,
  ];
  return [
    html(
      "div", { class: "heading" },
      html("span", { class: `state ${job.state}` }, job.state),
      name,
      isOpen(job) && html("progress", { value: done, "aria-label": "budget spent" }),
      isOpen(job) && button("Cancel", () => request(`jobs/${job.id}/cancel`, { method: "POST" })),
    ),
    html("p", { "data-key": "facts" }, faint(date(job.created), facts.filter(Boolean).map((fact) => ` · ${fact}`))),
    job.message && html("p", { class: job.state, "data-key": "message" }, job.message),
  ];
}

function jobCard(job) {
  const { untuned, tuned, provisional } = job.estimate;
  return html(
    "article", { class: "card", "data-key": job.id },
    heading(job, html("h3", {}, link(`#/jobs/${job.id}`, title(job)))),
    html(
      "p", {},
      untuned && tuned && html("span", { "data-key": "times" }, `${time(untuned)} → ${time(tuned)} `, gain(untuned, tuned, provisional), " "),
      failures(job.progress.failures),
    ),
  );
}

async function offerChoices(view) {
  const [{ ops }, { devices }, { workers }] = await Promise.all(["ops", "devices", "workers"].map((path) => request(path)));
  updateForm(ops, devices, workers);
  offer(view, "device", devices.map(({ name }) => name));
}

export async function jobsView({ filters }, view) {
  const asked = query({ ...filters, running_first: true, results: 1, limit: PAGE });
  const [page] = await Promise.all([request(`jobs?${asked}`), offerChoices(view)]);
  const cards = page.jobs.length ? page.jobs.map(jobCard) : nothing(filters, "No jobs yet.");
  return { title: "Jobs", content: [cards, pager("jobs", filters, page.next)] };
}

function estimate({ model, estimate: { times, provisional } }) {
  if (!model) return null;
  const rows = times.map(({ shapes, untuned, tuned }, key) => ({
    key, cells: [spellFields(shapes), time(untuned), time(tuned), gain(untuned, tuned, provisional)],
  }));
  return html(
    "section", { id: "estimate", class: "card", "data-key": "estimate" },
    html("h3", {}, "Estimated time of a call"),
    table(["inputs", ">before", ">after", ">gain"], rows),
    html("p", {}, faint("The sum of the layers below, each as often as it is used. Nodes with nothing to tune add to both times.")),
  );
}

async function downloadLock(job) {
  const file = new Blob([await requestText(`jobs/${job.id}/lock`, { seconds: 60 })]);
  const href = URL.createObjectURL(file);
  html("a", { href, download: job.lock_name }).click();
  URL.revokeObjectURL(href);
}

const lock = (job) =>
  !isOpen(job) && job.progress.trials > 0 && html(
    "section", { class: "card", "data-key": "lock" },
    html("div", { class: "heading" }, html("h3", {}, "Build from it, with no log"), button("Download lock file", () => downloadLock(job))),
    job.results.some(({ config }) => !config) && html("p", { class: "warning" }, "The job did not tune every workload, so a strict build may fail."),
    job.build_command && copyable("command", job.build_command, "command"),
  );

function resultRow(result) {
  const { workload, key, latency, default_latency: before } = result;
  const name = workload.name ?? spell(workload);
  return {
    key,
    cells: [
      [
        latency ? link(`#/schedules/${key}`, name) : name,
        workload.name && html("div", { class: "faint" }, spell(workload)),
        result.note && html("div", { class: "faint" }, result.note),
        html("div", {}, failures(result.failures)),
      ],
      `${result.uses ?? 1}×`, curve(result.curve, result.trials),
      time(before), time(latency), gain(before, latency, result.provisional),
    ],
  };
}

export async function jobView({ id }) {
  const job = await request(`jobs/${encodeURIComponent(id)}`);
  const headers = ["workload", ">uses", "best time by trials", ">default", ">best", ">gain"];
  const content = [
    html("section", { class: "card" }, heading(job, html("h2", {}, title(job))), html("p", {}, faint(`job ${job.id}`))),
    estimate(job),
    lock(job),
    html("section", { id: "results", class: "card", "data-key": "results" }, table(headers, job.results.map(resultRow))),
  ];
  return { title: title(job), content };
}
