// The two charts: a search's progress, and a cost model's accuracy.

import { svg } from "./dom.js";
import { count, time } from "./text.js";

// The best time so far against trials, as steps. The last point is the time that the log keeps,
// which the final round may have found to be above an earlier one.
export function curve(points, trials) {
  if (!points.length) return "";
  const [left, right, top, bottom] = [50, 176, 8, 32];
  const times = points.map(([, seconds]) => seconds);
  const [first, last, most] = [times[0], times.at(-1), Math.max(...times)];
  const least = Math.min(...times, 0.7 * most); // so that a change of 1% does not fill the chart
  const x = (trial) => left + ((right - left) * (trial - 1)) / Math.max(trials - 1, 1);
  const y = (seconds) => bottom - ((bottom - top) * (seconds - least)) / (most - least);
  const steps = points.slice(1).map(([trial, seconds]) => `H${x(trial)}V${y(seconds)}`);
  const label = (text, at, height, anchor) => svg("text", { x: at, y: height, "text-anchor": anchor }, text);
  const summary = `from ${time(first)} to ${time(last)} in ${count(trials, "trial")}`;
  return svg(
    "svg", { class: "curve", viewBox: "0 0 230 48", role: "img", "aria-label": summary },
    svg("path", { d: `M${x(points[0][0])} ${y(first)}${steps.join("")}H${right}` }),
    svg("circle", { cx: right, cy: y(last), r: 2.5 }),
    label(time(first), left - 4, y(first) + 3, "end"),
    label(time(last), right + 6, y(last) + 3, "start"),
    label(count(trials, "trial"), (left + right) / 2, 46, "middle"),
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
