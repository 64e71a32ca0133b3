// What a user's click does: run it, and show beside it why it failed.

import { byId, html } from "./dom.js";
import { NeedsToken, Outage } from "./service.js";

const READING_MILLISECONDS = 4000;

const blamedOnOutage = new Map(); // each place that shows an outage, with when it began to

// Asks the page to bring itself up to date now.
export const changed = () => dispatchEvent(new Event("changed"));

export async function act(place, work) {
  place.textContent = "";
  blamedOnOutage.delete(place);
  try {
    await work();
  } catch (error) {
    if (!(error instanceof NeedsToken)) place.textContent = error.message;
    if (error instanceof Outage) blamedOnOutage.set(place, Date.now());
  }
  changed();
}

// The service answers again, so word of an outage goes, once there has been time to read it.
export function endOutage() {
  for (const [place, since] of blamedOnOutage) {
    if (since > Date.now() - READING_MILLISECONDS) continue;
    blamedOnOutage.delete(place);
    if (place.textContent) place.textContent = place.dataset.afterOutage ?? "";
  }
}

// The second half of a double click is ignored: it may have landed on a page that the first opened.
export function button(text, work) {
  const onclick = (event) => event.detail < 2 && act(byId("refused"), work);
  return html("button", { type: "button", "data-key": text, onclick }, text);
}

// Text that can be selected whole, with a button that copies it.
export function copyable(id, text, noun) {
  const copy = () => {
    getSelection().selectAllChildren(byId(id));
    document.execCommand("copy"); // `navigator.clipboard` is missing over plain HTTP
  };
  return html("div", { class: "copyable" }, html("pre", { id }, text), button(`Copy ${noun}`, copy));
}
