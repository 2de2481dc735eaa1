// The hosts as boxes of actors, from left to right along a request's path, with their links drawn beneath.

import { byId, chip, fill, html, meter, setText, svg } from "./dom.js";
import { count, percent, sum } from "./format.js";

// A kind that is not here stands in the gateway's column.
const COLUMNS = [
  ["gateway"],
  ["tokenizer"],
  ["router", "planner", "balancer", "steward"],
  ["scheduler", "offloader", "receiver"],
  ["worker", "drafter"],
  ["rank"],
  ["experts"],
];
const TONES = { running: "good", starting: "warn", restarting: "bad", unreachable: "bad" };
const BOW = 26; // pixels, for a link within one column

const columnOf = (actor) => Math.max(0, COLUMNS.findIndex((kinds) => kinds.includes(actor.kind)));
const boxes = new Map(); // by actor
const wires = svg("svg", { "aria-hidden": "true" });
const stage = html("div.stage");
let links = [];
let drawn = "";

function inColumns(items, column) {
  return [...Map.groupBy(items, column)].sort(([one], [other]) => one - other).map(([, group]) => group);
}

/** The words under an actor's name, the share for its meter, and whether requests are passing through it. */
function loadOf(actor, state) {
  const ofModel = state.actors.filter((each) => each.kind === "scheduler" && each.model === actor.model);
  const names = actor.engine ? [actor.engine] : ofModel.map((each) => each.engine);
  const engines = state.engines.filter((engine) => actor.kind === "gateway" || names.includes(engine.name));
  const sequences = sum(engines.map((engine) => engine.sequences));
  const load = { isBusy: sequences > 0 && actor.state === "running" };
  const [engine] = engines;
  if (actor.kind === "router") return { ...load, words: `${sequences} open` };
  if (actor.kind === "scheduler" && engine) {
    return { ...load, words: engine.state === "serving" ? `${sequences} placed` : engine.state };
  }
  if (actor.kind === "worker" && engine) return { ...load, words: `KV ${percent(engine.kv_usage)}`, share: engine.kv_usage };
  return actor.kind === "offloader" ? {} : { ...load, words: actor.kind === "tokenizer" && actor.model };
}

function actorBox(actor) {
  const { words, share, isBusy } = actor.load;
  const box = html(
    "div.actor",
    { title: actor.name, "data-kind": actor.kind, "data-busy": isBusy },
    html("b", {}, actor.kind),
    words && html("span.note", {}, words),
    share !== undefined && meter(share),
  );
  boxes.set(actor.name, { box, isBusy });
  return box;
}

function hostBox(actors, engines) {
  const { host, node, pid, state, restarts } = actors[0];
  const role = engines.find((engine) => actors.some((actor) => actor.engine === engine.name))?.role;
  return html(
    "div.host",
    { "data-host": host, "data-state": state, "data-tone": TONES[state] },
    html(
      "header",
      { title: `${state}${pid ? `, process ${pid}` : ""}` },
      html("span.name", {}, host.replace(/^_\./, ""), node && ` on ${node}`),
      role && role !== "both" && role !== host && chip(role, "info"),
      state !== "running" && chip(state, TONES[state]),
      restarts > 0 && chip(count(restarts, "restart"), "warn"),
    ),
    html("div.columns", {}, inColumns(actors, columnOf).map((column) => html("div.column", {}, column.map(actorBox)))),
  );
}

function wire(pair) {
  const ends = pair.map((name) => boxes.get(name));
  if (ends.includes(undefined)) return null;
  const origin = stage.getBoundingClientRect();
  const [from, to] = ends.map(({ box }) => box.getBoundingClientRect()).sort((one, other) => one.left - other.left);
  const [y1, y2] = [from, to].map((rect) => rect.top + rect.height / 2 - origin.top);
  const isBeside = from.right < to.left;
  const [x1, x2] = [(isBeside ? from.right : from.left) - origin.left, to.left - origin.left];
  const bend = isBeside ? (x1 + x2) / 2 : x1 - BOW;
  const isBusy = isBeside && ends.every((end) => end.isBusy);
  return svg("path", { d: `M${x1},${y1} C${bend},${y1} ${bend},${y2} ${x2},${y2}`, "data-busy": isBusy });
}

const drawWires = () => fill(wires, links.map(wire));
new ResizeObserver(drawWires).observe(stage);
fill(byId("graph"), stage);

export function drawGraph(state) {
  const actors = state.actors.map((actor) => ({ ...actor, load: loadOf(actor, state) }));
  if (drawn === (drawn = JSON.stringify([actors, state.links]))) return;
  const hosts = [...Map.groupBy(actors, (actor) => actor.host).values()];
  const columns = inColumns(hosts, (own) => Math.min(...own.map(columnOf)));
  boxes.clear();
  links = state.links;
  fill(stage, wires, columns.map((column) => html("div.column", {}, column.map((own) => hostBox(own, state.engines)))));
  drawWires();
  const restarts = sum(hosts.map(([actor]) => actor.restarts));
  const counts = [count(hosts.length, "host"), count(actors.length, "actor"), count(restarts, "restart")];
  setText(byId("actors-note"), counts.join(" · "));
}
