// One record: its stages, the calls made for it, how it was routed and placed, and its replay.

import { ask, explain } from "./api.js";
import { chip, fill, html } from "./dom.js";
import { count, duration, number, remarkChips } from "./format.js";

export const OUTCOME_TONES = { completed: "good", aborted: "warn", failed: "bad" };
const PLACES = { device: "the device", ram: "RAM", disk: "disk", remote: "the remote tier", engine: "another engine" };
const SHOWN_CHARACTERS = 20000;

/** Each row is a label, and the spans [name, start, end] of its bar. */
function waterfall(rows) {
  const start = Math.min(...rows.map(({ spans }) => spans[0][1]));
  const whole = Math.max(...rows.map(({ spans }) => spans.at(-1)[2])) - start || 1;
  const bar = ([name, from, to]) =>
    html("span.bar", { "data-stage": name, "--from": (from - start) / whole, "--length": (to - from) / whole });
  return html(
    "ol.waterfall",
    {},
    rows.map(({ label, spans }) =>
      html(
        "li",
        {},
        html("span.label", {}, label),
        html("span.track", {}, spans.map(bar)),
        html("span.note", {}, duration(spans.at(-1)[2] - spans[0][1])),
      ),
    ),
  );
}

function stageRows(record, index) {
  const stages = record.timeline.filter((stage) => (stage.answer ?? index) === index);
  return stages.map(({ name, start_s: from, end_s: to, engine }) => ({
    label: [name, engine && html("span.note", {}, ` on ${engine}`)],
    spans: [[name, from, to]],
  }));
}

function callRows(record, family, linkTo) {
  const calls = record.remarks.routing?.calls ?? [];
  return family.map(({ id, model, began, seconds, first_token_s: first }) => {
    const name = [calls.find((call) => call.id === id)?.role, model].filter(Boolean).join(" ");
    const turn = began + (first ?? seconds);
    return {
      label: id === record.id ? html("b", {}, name) : html("a", { href: linkTo(id), title: id }, name),
      spans: [["prefill", began, turn], ["decode", turn, began + seconds]],
    };
  });
}

function placement({ engine, from_token: from, prefilled_by: prefiller, copied_from: lender }, index) {
  const source = prefiller ? `, prefilled by ${prefiller}` : lender ? `, with KV from ${lender}` : "";
  return `${index ? "then " : ""}${engine}${source}${index ? ` from token ${from}` : ""}`;
}

function facts(record, answer) {
  const { routing } = record.remarks;
  const attempts = answer?.attempts ?? [];
  const distinct = (field) => [...new Set(attempts.map((attempt) => attempt[field]))].join(", ");
  const hits = Object.entries(answer?.cache_hits ?? {}).map(([place, tokens]) => `${tokens} from ${PLACES[place] ?? place}`);
  const shown = (value) => (typeof value === "number" ? number(value) : String(value));
  const weighed = typeof routing?.price === "number" ? ` (gain ${number(routing.gain)}, price ${number(routing.price)})` : "";
  const rows = {
    Signals: Object.entries(routing?.signals ?? {}).map(([name, value]) => `${name} = ${shown(value)}`).join(", "),
    Decision: routing?.verdict && `${routing.decision ?? "default"} → ${routing.model}, session ${routing.verdict}${weighed}`,
    Engine: attempts.map(placement).join("; "),
    Cache: attempts.length > 0 && (hits.join(", ") || "no hit"),
    Numerics: distinct("numerics"),
    Seed: record.request && String(record.request.settings.seed),
  };
  const given = Object.entries(rows).filter(([, value]) => value);
  return html("dl", {}, given.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

function texts(record, index) {
  if (!record.request) return html("p.note", {}, "The request and its answer were too large to keep.");
  const prompt = record.request.prompts[Math.floor(index / record.request.settings.n)] ?? record.request.prompts[0];
  const turns = prompt.chat?.messages.map(({ role, content }) => [role, content]) ?? [
    ["prompt", prompt.text ?? (prompt.pair ?? prompt.token_ids).join(" ")],
  ];
  const clipped = (text) => (text.length > SHOWN_CHARACTERS ? `${text.slice(0, SHOWN_CHARACTERS)}…` : text);
  const turn = ([role, text]) => [html("dt", {}, String(role)), html("dd.text", {}, clipped(String(text ?? "")))];
  const answer = record.answers[index];
  const all = [...turns, ...(answer?.parts?.length ? answer.parts : [["answer", answer?.text]])];
  return html("details", {}, html("summary", {}, "Prompt and answer"), html("dl", {}, all.map(turn)));
}

function verdict({ identical, tokens, logprobs, vectors, error, difference, causes }) {
  if (error) return [chip("Identical", "good"), ` It failed again with ${error[0]}.`];
  if (identical) {
    const scores = logprobs ? " and their log-probabilities" : "";
    const compared = vectors ? count(vectors, "vector") : tokens ? count(tokens, "token") : "The text";
    return [chip("Identical", "good"), ` ${compared}${scores}, bit for bit.`];
  }
  const at = difference.position === null ? "" : ` at ${difference.position}`;
  return [chip("Different", "bad"), ` First in ${difference.field}${at}. ${causes.join(" ")}`];
}

function replayButton(record, result) {
  const click = async () => {
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true"; // `disabled` would drop the keyboard's focus
    fill(result, "Computing it again…");
    const outcome = ask("records/replay", { id: record.id });
    fill(result, await outcome.then(verdict, (error) => html("span.problem", {}, explain(error))));
    button.ariaDisabled = null;
  };
  const button = html("button", { type: "button", click }, "Replay");
  return button;
}

/** `family` has the summaries of all the records of its request, from the oldest on. */
export function timeline(record, family, linkTo) {
  const [result, body] = [html("p.verdict", { role: "status" }), html("div.stack")];
  const show = (index) =>
    fill(
      body,
      waterfall(stageRows(record, index)),
      family.length > 1 && [html("h3", {}, "Calls"), waterfall(callRows(record, family, linkTo))],
      facts(record, record.answers[index]),
      texts(record, index),
    );
  const change = (event) => show(event.target.selectedIndex);
  const options = record.answers.map((_, index) => html("option", {}, `answer ${index}`));
  show(0);
  return [
    html(
      "header",
      {},
      html("h2", {}, "Timeline"),
      html("code.note", {}, record.id),
      options.length > 1 && html("select", { change, "aria-label": "Answer" }, options),
      record.request && replayButton(record, result),
    ),
    html(
      "div.stack",
      {},
      html(
        "p.chips",
        {},
        chip(record.outcome, OUTCOME_TONES[record.outcome]),
        chip(record.model),
        chip(`${record.prompt_tokens} in, ${record.completion_tokens} out`),
        chip(duration(record.seconds)),
        remarkChips(record.remarks),
      ),
      record.error && html("p.problem", {}, `${record.error[0]}: ${record.error[1]}`),
      result,
      body,
    ),
  ];
}
