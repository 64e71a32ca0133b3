import { curve, html, scatter, table, time } from "./elements.js";

const REFRESH_MILLISECONDS = 1000;
const shown = { jobs: 10, schedules: 50 };
const drawn = new Map();
const byId = (id) => document.getElementById(id);

async function request(path, body) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`v1/${path}`, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) },
    body: body && JSON.stringify(body),
  });
  if ([401, 403].includes(response.status)) byId("sign-in").hidden = false;
  if (response.status === 401) throw new Error("This service needs a valid token.");
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.detail);
  return answer;
}

const settings = (fields) => Object.entries(fields).map(([name, value]) => `${name}=${value}`).join(" ");
const label = ({ name, op, ...fields }) => name ?? `${op} ${settings(fields)}`;
const gain = (before, after) => (before && after ? `${(before / after).toFixed(2)}×` : "–");

function failures(counts) {
  const causes = Object.entries(counts).map(([cause, n]) => `${n} ${cause.replace("_", " ")}`);
  return html("span", { class: causes.length ? "failure" : "faint" }, causes.join(", ") || "none");
}

function button(text, action) {
  const node = html("button", { type: "button" }, text);
  node.onclick = () => act(action);
  return node;
}

const more = (section, page) =>
  page.next !== null && shown[section] < 1000 &&
  button("Show more", () => (shown[section] = Math.min(shown[section] * 3, 1000)));

function jobCard(job) {
  const isOpen = ["queued", "running"].includes(job.state);
  const { trials, total, seconds } = job.progress;
  const done = Math.max(total ? trials / total : 0, job.time_limit ? seconds / job.time_limit : 0);
  const rows = job.results.map((result) => [
    label(result.workload),
    curve(result.curve, result.trials),
    time(result.default_latency),
    time(result.latency),
    gain(result.default_latency, result.latency),
    failures(result.failures),
  ]);
  return html(
    "article", { class: "card" },
    html(
      "div", { class: "job" },
      html("span", { class: `state ${job.state}` }, job.state),
      html("span", { class: "faint" }, `${job.device} · threads ${job.threads} · priority ${job.priority} · ${job.id}`),
      isOpen && html("progress", { value: done }),
      isOpen && button("Cancel", () => request(`jobs/${job.id}/cancel`, {})),
    ),
    job.message && html("p", { class: job.state }, job.message),
    table(["workload", "best time by trials", ">default", ">best", ">gain", "failures"], rows),
  );
}

async function explain(schedule) {
  const { knobs, times, correlation } = await request(`schedules/${schedule.key}/insight`);
  const rows = knobs.map(({ name, best, importance }) => [
    name, String(best ?? "–"), html("meter", { value: importance }), `${Math.round(100 * importance)}%`,
  ]);
  const findings = times.length
    ? [
        html("div", {}, html("h3", {}, "Knobs that mattered"), table(["knob", "fastest", "share", ">"], rows, "None did.")),
        html(
          "div", {}, html("h3", {}, "Predicted against measured"), scatter(times),
          html("p", { class: "faint" }, `${times.length} trials, each predicted from the others; rank correlation ${correlation.toFixed(2)}`),
        ),
      ]
    : html("p", { class: "faint" }, "There are too few trials to tell. Tune it for longer.");
  byId("insight").replaceChildren(
    html("h2", {}, label(schedule.workload)),
    html("div", { class: "findings" }, findings),
    html("form", { method: "dialog" }, html("button", {}, "Close")),
  );
  byId("insight").showModal();
}

const sections = {
  jobs: (page) =>
    page.jobs.length ? [...page.jobs.map(jobCard), more("jobs", page)] : [html("p", { class: "card faint" }, "No jobs yet.")],
  schedules: (page) => [
    table(
      ["workload", "device", ">threads", ">default", ">tuned", ">gain", ""],
      page.schedules.map((s) => [
        html("span", { title: settings(s.config) }, label(s.workload)),
        s.device, s.threads, time(s.default_latency), time(s.latency), gain(s.default_latency, s.latency),
        button("Why?", () => explain(s)),
      ]),
      "Nothing has been tuned yet.",
    ),
    more("schedules", page),
  ],
  workers: (page) => [
    table(
      ["worker", "device", ">cores", ">trials", "state"],
      page.workers.map((w) => [
        w.name, w.device_name, w.cores, w.trials ?? "–",
        html("span", { class: w.busy ? "busy" : "faint" }, w.busy ? "measuring" : "idle"),
      ]),
      "No worker is connected.",
    ),
  ],
};

async function refresh() {
  // Redrawing under a pressed pointer would swallow its click.
  const isPressed = () => document.querySelector("button:active");
  await Promise.all(
    Object.entries(sections).map(async ([name, draw]) => {
      const page = await request(name in shown ? `${name}?limit=${shown[name]}` : name);
      if (drawn.get(name) === JSON.stringify(page) || isPressed()) return;
      drawn.set(name, JSON.stringify(page));
      byId(name).replaceChildren(...draw(page).filter(Boolean));
    }),
  );
  const choice = byId("submit").elements.target;
  const listed = new Set([...choice.options].map((option) => option.value));
  for (const { name } of (await request("devices")).devices) {
    if (!listed.has(name)) choice.append(html("option", {}, name));
  }
}

async function attempt(place, work) {
  try {
    await work();
    byId(place).textContent = "";
  } catch (error) {
    byId(place).textContent = error instanceof TypeError ? "The service cannot be reached." : error.message;
  }
}

async function act(action) {
  await attempt("refusal", action);
  await attempt("status", refresh);
}

byId("submit").onsubmit = (event) => {
  event.preventDefault();
  const { workloads, target, ...numbers } = Object.fromEntries(new FormData(event.target));
  const given = Object.entries(numbers).filter(([, text]) => text).map(([name, text]) => [name, Number(text)]);
  act(() => request("jobs", { workloads: [JSON.parse(workloads)].flat(), target, ...Object.fromEntries(given) }));
};

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", event.target.elements.token.value.trim());
  event.target.reset();
  event.target.hidden = true;
  act(() => {});
};

(async function keepFresh() {
  if (!document.hidden) await attempt("status", refresh);
  setTimeout(keepFresh, REFRESH_MILLISECONDS);
})();
