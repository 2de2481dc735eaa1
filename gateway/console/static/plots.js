// Latency and throughput, from the differences between the samples of the server's counters.

import { byId, fill, html, svg } from "./dom.js";
import { duration, number, sum } from "./format.js";

const LONGEST_S = 120;
const SHORTEST_S = 30;
const GAP_S = 5; // between samples, as when the page was hidden. Nothing is drawn across one
const [WIDTH, HEIGHT] = [240, 60];

const samples = [];
const total = (models, read) => sum(models.map(read));
const growth = (step, read) => total(step.after, read) - total(step.before, read);
const rate = (name) => (step) => growth(step, (model) => model[name]) / step.seconds;
const level = (name) => (step) => total(step.after, (model) => model[name]);
const mean = (name) => (step) => growth(step, (model) => model[name].sum) / growth(step, (model) => model[name].count);

/** A histogram gives only the bucket that holds a percentile, so this is an upper bound. */
function tail(name, steps) {
  const over = (read) => sum(steps.map((step) => growth(step, (model) => read(model[name]))));
  const observed = over((histogram) => histogram.count);
  if (!observed) return "";
  const bounds = steps[0].after[0][name].buckets.map(([bound]) => bound);
  const bound = bounds.find((_, index) => over((histogram) => histogram.buckets[index][1]) >= 0.95 * observed);
  return bound ? `p95 ≤ ${duration(bound)}` : `p95 > ${duration(bounds.at(-1))}`;
}

const last = (steps, read) => (steps.length ? number(read(steps.at(-1))) : "0");
const PLOTS = [
  {
    id: "throughput",
    title: "Throughput",
    lines: [rate("generated")],
    format: (value) => `${number(value)} tok/s`,
    note: (steps) => `prefill ${last(steps, rate("computed"))}/s`,
  },
  { id: "ttft", title: "Time to first token", lines: [mean("ttft")], format: duration, note: (steps) => tail("ttft", steps) },
  { id: "itl", title: "Between tokens", lines: [mean("itl")], format: duration, note: (steps) => tail("itl", steps) },
  {
    id: "queue",
    title: "Queue",
    lines: [level("running"), level("waiting")],
    format: (value) => `${number(value)} running`,
    axis: number,
    note: (steps) => html("span.second", {}, `${last(steps, level("waiting"))} waiting`),
  },
];

export function addSample(time, metrics) {
  if (time <= samples.at(-1)?.time) samples.length = 0; // another machine's clock
  samples.push({ time, metrics });
  while (samples[0].time < time - LONGEST_S) samples.shift();
}

function stepsOf(inScope) {
  const steps = samples.slice(1).map(({ time, metrics }, index) => {
    const earlier = samples[index];
    return { time, seconds: time - earlier.time, before: inScope(earlier.metrics), after: inScope(metrics) };
  });
  // A counter that fell belongs to a gateway that has restarted.
  const counters = [(model) => model.generated, (model) => model.computed, (model) => model.ttft.count];
  return steps.filter((step) => step.seconds < GAP_S && counters.every((read) => growth(step, read) >= 0));
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((factor) => factor * unit >= value);
}

function lineOf(points, x, y, tone) {
  const runs = [];
  points.forEach((point, index) => {
    if (!index || point.time - points[index - 1].time >= GAP_S) runs.push([]);
    runs.at(-1).push(point);
  });
  const trace = (run) => run.map((point) => `${x(point.time)},${y(point.value)}`).join(" L");
  const area = (run) => `M${x(run[0].time)},${HEIGHT} L${trace(run)} V${HEIGHT} Z`;
  return svg(
    "g",
    { class: tone },
    svg("path", { class: "area", d: runs.map(area).join(" ") }),
    svg("path", { class: "line", d: runs.map((run) => `M${trace(run)}`).join(" ") }),
    svg("path", { class: "dots", d: runs.map((run) => `M${trace(run.slice(-1))} h0`).join(" ") }),
  );
}

function card(plot, steps) {
  const lines = plot.lines.map((read) =>
    steps.map((step) => ({ time: step.time, value: read(step) })).filter((point) => Number.isFinite(point.value)),
  );
  const now = samples.at(-1)?.time ?? 0;
  const span = Math.max(SHORTEST_S, now - (steps[0]?.time ?? now));
  const top = roundUp(Math.max(0, ...lines.flat().map((point) => point.value)) || 1);
  const x = (time) => (WIDTH * (1 - (now - time) / span)).toFixed(1);
  const y = (value) => (HEIGHT * (1 - value / top)).toFixed(1);
  const newest = lines[0].at(-1);
  return html(
    "figure.card.plot",
    { id: plot.id },
    html("figcaption", {}, html("h2", {}, plot.title)),
    html("p", {}, html("strong", {}, newest ? plot.format(newest.value) : "–"), html("span.note", {}, plot.note(steps))),
    svg(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" },
      svg("path", { class: "grid", d: [0, HEIGHT / 2, HEIGHT].map((at) => `M0,${at} H${WIDTH}`).join(" ") }),
      lines.map((points, index) => lineOf(points, x, y, index ? "second" : "first")),
    ),
    html("div.axis", {}, html("span", {}, `last ${Math.round(span)} s`), `0 to ${(plot.axis ?? plot.format)(top)}`),
  );
}

/** `inScope` picks the chosen models' figures from a sample. */
export function drawPlots(inScope) {
  const steps = stepsOf(inScope);
  fill(byId("plots"), PLOTS.map((plot) => card(plot, steps)));
}
