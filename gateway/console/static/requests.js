// The list of recent requests, and the choice of one. The address names it, so a timeline can be linked to.

import { ask, explain } from "./api.js";
import { byId, fill, html, setText } from "./dom.js";
import { clock, count, duration } from "./format.js";
import { OUTCOME_TONES, timeline } from "./timeline.js";

const LISTED = 100;
const TRIES = 4; // a record is made a moment after its answer ends
const RETRY_MS = 250;
const OFF = "Recording is off, so there are no timelines. Start the server with --record.";

const list = byId("requests");
const rootOf = (id) => /^[a-z]+[-_][0-9a-f]{32}/.exec(id)?.[0] ?? id;
const linked = () => new URLSearchParams(location.hash.slice(1)).get("request");
let selected = null;
let epoch = 0; // grows when the key changes, so that no answer to the earlier one is shown
let choices = 0;
let drawn = "";

export const linkTo = (id) => `#${new URLSearchParams({ request: id })}`;
const note = (text) => fill(byId("timeline"), html("p.empty", {}, text));

export function clearRequests() {
  [selected, drawn] = [null, ""];
  epoch += 1;
  choices += 1;
  fill(list);
  fill(byId("timeline")).ariaBusy = null;
}

function markSelected() {
  for (const row of list.children) row.ariaCurrent = selected && rootOf(selected) === rootOf(row.dataset.id) ? "true" : null;
}

async function load(id) {
  for (let tries = 1; ; tries += 1) {
    const family = (await ask("records/search", { related_to: id, limit: 1000 })).records.reverse();
    const own = family.find((each) => each.id === id) ?? (tries === TRIES ? family[0] : null);
    if (own) return [await ask(`records/${encodeURIComponent(own.id)}`), family];
    if (tries === TRIES) return null;
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

export async function select(id) {
  const choice = (choices += 1);
  selected = id;
  markSelected();
  byId("timeline").ariaBusy = "true";
  try {
    const found = await load(id);
    if (choice !== choices) return;
    if (found) fill(byId("timeline"), timeline(...found, linkTo));
    else note("This key has no such record. Newer records replace the oldest.");
  } catch (error) {
    if (choice === choices) note(explain(error));
  } finally {
    if (choice === choices) byId("timeline").ariaBusy = null;
  }
}

/** The calls made for a request share its row. */
function row(family) {
  const first = family.at(-1);
  const facts = [clock(first.began), first.tenant, first.model, family.length > 1 && count(family.length - 1, "more call")];
  return html(
    "a",
    { href: linkTo(first.id), "data-id": first.id, "data-tone": OUTCOME_TONES[first.outcome], title: first.outcome },
    html("span.preview", {}, first.id.startsWith("replay-") && "Replay: ", first.preview || first.id),
    html("span.note", {}, first.outcome === "completed" ? duration(first.seconds) : first.outcome),
    html("span.note.facts", {}, facts.filter(Boolean).join(" · ")),
  );
}

function drawList(records) {
  if (drawn === (drawn = records.map((record) => record.id).join())) return;
  const focused = list.contains(document.activeElement) && document.activeElement.dataset.id;
  fill(list, [...Map.groupBy(records, (record) => rootOf(record.id)).values()].map(row));
  markSelected();
  [...list.children].find((each) => each.dataset.id === focused)?.focus({ preventScroll: true });
}

export async function pollRequests(isRecording, signal) {
  const asked = epoch;
  let problem = isRecording ? "" : OFF;
  try {
    const { records } = isRecording ? await ask("records/search", { limit: LISTED }, signal) : { records: [] };
    if (asked !== epoch) return;
    drawList(records);
    if (isRecording && !records.length) problem = "No request has ended yet.";
    if (isRecording && !selected && (linked() || records.length)) select(linked() ?? list.firstChild.dataset.id);
  } catch (error) {
    problem = explain(error);
  }
  byId("history").classList.toggle("off", !isRecording);
  byId("requests-note").hidden = !problem;
  setText(byId("requests-note"), problem);
}

addEventListener("hashchange", () => linked() && linked() !== selected && select(linked()));
document.addEventListener("click", (event) => {
  // The address may name this request already, and then no hashchange comes.
  const link = event.target.closest('a[href^="#request="]');
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  select(new URLSearchParams(link.hash.slice(1)).get("request"));
  if (!list.contains(link)) setTimeout(() => byId("timeline").focus());
});
