// The form for a new job.

import { act } from "./actions.js";
import { byId, option, updateOptions } from "./dom.js";
import { request } from "./service.js";
import { jsonLine } from "./text.js";

const TEXT_SECONDS = 15;
const FILE_SECONDS = 3600;
const FOR_A_MODEL = ["shape", "sizes", "weights", "fallback"];

const form = byId("submit");
const fields = form.elements;
const tune = form.querySelector("button.primary");
const problem = form.querySelector(".problem");
let examples = new Map();
let lastExample = fields.workloads.defaultValue;
let hasChosenDevice = false;
let isSending = false;
// Sending the same form again, by a double click or after a time-out, gives the same job.
let idempotencyKey = null;

const chosenFile = () => fields.file.files[0];
const isInView = () => !form.closest("section").hidden; // the user may move on during an upload
const hasModel = () => /\.onnx\b/i.test(chosenFile()?.name ?? "");

export function startAnew() {
  idempotencyKey = null;
}

export function updateForm(ops, devices, workers) {
  examples = new Map(ops.map(({ name, example }) => [name, example]));
  updateOptions(fields.example, ops.map(({ name }) => option(name)));
  const live = new Set(workers.map((worker) => worker.device_name));
  const names = devices.map(({ name }) => name).sort((a, b) => live.has(b) - live.has(a));
  updateOptions(fields.target, names.map((name) => option(name, live.has(name) ? name : `${name} (no worker)`)));
  if (!hasChosenDevice && fields.target.selectedIndex !== 0) fields.target.selectedIndex = 0;
}

function showWhatApplies() {
  byId("model-options").hidden = !hasModel();
  byId("typed").hidden = byId("examples").hidden = Boolean(chosenFile());
  byId("remove-file").hidden = !chosenFile();
}

// It replaces the example before it, and nothing that the user has typed.
function addExample(example) {
  const text = fields.workloads.value;
  const typed = (text.endsWith(lastExample) ? text.slice(0, -lastExample.length) : text).trimEnd();
  lastExample = jsonLine(example);
  fields.workloads.value = typed ? `${typed}\n${lastExample}` : lastExample;
}

function body() {
  const data = new FormData(form);
  for (const name of ["file", "example", ...(hasModel() ? [] : FOR_A_MODEL)]) data.delete(name);
  if (chosenFile()) {
    data.delete("workloads");
    data.set(hasModel() ? "model" : "workloads", chosenFile());
  }
  return data;
}

async function send() {
  idempotencyKey ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
  const seconds = chosenFile() ? FILE_SECONDS : TEXT_SECONDS;
  const job = await request("jobs", { method: "POST", body: body(), headers: { "Idempotency-Key": idempotencyKey }, seconds });
  if (isInView()) location.hash = `#/jobs/${job.id}`;
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (isSending) return;
  // Not `disabled`, which would take the focus away.
  [isSending, tune.ariaDisabled, tune.textContent] = [true, "true", hasModel() ? "Reading…" : "Tune"];
  await act(problem, send);
  [isSending, tune.ariaDisabled, tune.textContent] = [false, null, "Tune"];
  if (!problem.textContent) return;
  if (isInView()) problem.scrollIntoView({ block: "nearest" });
  else byId("refused").textContent = `Your job was not accepted. ${problem.textContent}`;
};

form.oninput = ({ target }) => {
  startAnew();
  hasChosenDevice ||= target === fields.target;
  if (target === fields.example) addExample(examples.get(target.value));
  showWhatApplies();
};

byId("remove-file").onclick = () => {
  fields.file.value = "";
  fields.file.dispatchEvent(new Event("input", { bubbles: true }));
  fields.file.focus();
};

showWhatApplies();
