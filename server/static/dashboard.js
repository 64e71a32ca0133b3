// Shows the view that the address names, keeps it up to date, and asks for a token when needed.

import { endOutage } from "./actions.js";
import { byId, html, update } from "./dom.js";
import { startAnew } from "./form.js";
import { jobView, jobsView } from "./jobs.js";
import { showFilters } from "./lists.js";
import { scheduleView, schedulesView } from "./schedules.js";
import { NeedsToken, Outage, token } from "./service.js";
import { workersView } from "./workers.js";

const REFRESH_MILLISECONDS = 1000;
const VIEWS = { jobs: jobsView, job: jobView, schedules: schedulesView, schedule: scheduleView, workers: workersView };

const signIn = byId("sign-in");
const main = document.querySelector("main");
const places = new Map(); // where the user was at each address, for coming back to a list
let latestRefresh = 0;
let timer;

// An address is #/jobs?FILTERS, #/jobs/ID, the same for schedules, or #/workers.
function route() {
  const [, list = "jobs", id, filters] = location.hash.match(/^#\/(jobs|schedules|workers)(?:\/([\w-]+))?(?:\?(.*))?$/) ?? [];
  const name = id && list !== "workers" ? list.slice(0, -1) : list;
  return { list, name, id, filters: Object.fromEntries(new URLSearchParams(filters)) };
}

const sectionOf = (name) => byId(name).closest("section");

function say(place, text) {
  if (place.textContent !== text) place.textContent = text; // a screen reader repeats each change
}

function askForToken() {
  if (token.get()) say(signIn.querySelector(".problem"), "That token is wrong.");
  token.forget();
  for (const name of Object.keys(VIEWS)) update(byId(name));
  document.title = "tuner";
  byId("sign-out").hidden = main.hidden = true;
  if (signIn.hidden) {
    signIn.hidden = false;
    signIn.elements.token.focus();
  }
}

function show(name, { title, content }) {
  if (main.hidden) {
    [main.hidden, signIn.hidden] = [false, true];
    sectionOf(name).focus({ preventScroll: true });
  }
  byId("sign-out").hidden = !token.get();
  document.title = `${title} · tuner`;
  update(byId(name), content);
}

async function refresh() {
  const [own, current] = [++latestRefresh, route()];
  clearTimeout(timer);
  const outcome = await VIEWS[current.name](current, sectionOf(current.name)).catch((error) => error);
  if (own !== latestRefresh) return; // the user has moved on, and a later answer is due
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MILLISECONDS);
  if (outcome instanceof Outage) return say(byId("status"), `${outcome.message} Trying again; this page may be out of date.`);
  endOutage();
  say(byId("status"), "");
  if (outcome instanceof NeedsToken) askForToken();
  else if (outcome instanceof Error) show(current.name, { title: "Not shown", content: html("p", { class: "card problem" }, outcome.message) });
  else show(current.name, outcome);
}

async function navigate(event) {
  const { list, name, id, filters } = route();
  const section = sectionOf(name);
  if (event) places.set(event.oldURL, { top: scrollY, focus: document.activeElement });
  for (const other of main.children) other.hidden = other !== section;
  for (const tab of document.querySelectorAll("header a")) tab.ariaCurrent = tab.hash === `#/${list}` ? "page" : null;
  if (id) update(byId(name), html("p", { class: "faint" }, "Loading…"));
  if (name === "jobs") startAnew();
  say(byId("refused"), "");
  showFilters(section, filters);
  if (event) {
    const { top = 0, focus } = (!id && places.get(location.href)) || {};
    (focus?.matches("a") && section.contains(focus) ? focus : section).focus({ preventScroll: true });
    scrollTo(0, top);
  }
  await refresh();
}

signIn.onsubmit = (event) => {
  event.preventDefault();
  token.set(signIn.elements.token.value.trim());
  signIn.reset();
  say(signIn.querySelector(".problem"), "");
  refresh();
};

byId("sign-out").onclick = () => {
  token.forget();
  askForToken();
  refresh();
};

history.scrollRestoration = "manual";
addEventListener("hashchange", navigate);
addEventListener("changed", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
navigate();
