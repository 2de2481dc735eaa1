// The playground: a conversation with /v1/chat/completions.

import { Answer } from "./answer.js";
import { ask, events, explain } from "./api.js";
import { byId, fill, html, setOptions } from "./dom.js";
import { linkTo, select } from "./requests.js";

const NEAR_END = 60; // pixels, within which the log follows a stream
const [log, prompt, settings] = ["messages", "prompt", "settings"].map(byId);

let history = [];
let running = null; // the AbortController of the open request
let isRecording = false;
let hasMeasured = false; // the log, in this frame

export const noteRecording = (isOn) => (isRecording = isOn);

export async function loadModels(signal) {
  const { data } = await ask("v1/models", null, signal);
  const able = data.filter((model) => model.task === "generate");
  setOptions(byId("model"), able.map(({ id }) => [id, id]));
}

export function clearChat() {
  running?.abort();
  history = [];
  fill(log, html("p.empty", {}, "Ask the model something, and watch the request pass through the server."));
}

function extraFields() {
  try {
    const fields = JSON.parse(settings.elements.extra.value.trim() || "{}");
    return fields?.constructor === Object ? fields : null;
  } catch {
    return null;
  }
}

function settingsAreValid() {
  settings.elements.extra.setCustomValidity(extraFields() ? "" : "Give a JSON object.");
  if (!settings.checkValidity()) byId("settings-box").open = true;
  return settings.reportValidity();
}

function requestBody(messages) {
  const body = { model: byId("model").value };
  for (const field of settings.querySelectorAll("input, select")) {
    if (field.value) body[field.name] = field.type === "number" ? field.valueAsNumber : field.value;
  }
  const system = settings.elements.system.value;
  const all = system ? [{ role: "system", content: system }, ...messages] : messages;
  return { ...body, ...extraFields(), messages: all, stream: true, stream_options: { include_usage: true } };
}

/** It measures and scrolls once a frame. Each takes a layout, and one for every chunk can freeze the page. */
function following(change) {
  if (!hasMeasured) {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END;
    hasMeasured = true;
    requestAnimationFrame(() => {
      hasMeasured = false;
      if (isAtEnd) log.scrollTop = log.scrollHeight;
    });
  }
  change();
}

function setRunning(controller) {
  const hadFocus = document.activeElement.matches("#send, #stop");
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  if (hadFocus) prompt.focus();
}

/** Returns whether the messages became part of the conversation. */
async function converse(added) {
  const [chat, answer, controller] = [history, new Answer(), new AbortController()];
  log.querySelectorAll(".empty, .results").forEach((element) => element.remove());
  log.append(...added.map(({ role, content }) => html(`article.message.${role}`, {}, html("p.text", {}, content))));
  log.append(answer.element);
  log.scrollTop = log.scrollHeight;
  setRunning(controller);
  let problem = null;
  try {
    for await (const chunk of events("v1/chat/completions", requestBody([...chat, ...added]), controller.signal)) {
      following(() => answer.add(chunk));
    }
  } catch (error) {
    problem = controller.signal.aborted ? null : explain(error);
  }
  setRunning(null);
  if (chat !== history) return true; // it was cleared meanwhile
  const link = answer.id && isRecording && html("a.chip", { href: linkTo(answer.id) }, "Timeline");
  following(() => answer.end({ wasStopped: controller.signal.aborted, problem, link }));
  if (link) select(answer.id);
  const isKept = Boolean(answer.id) && !problem;
  if (isKept) chat.push(...added, answer.message());
  if (chat.at(-1)?.tool_calls) following(() => log.append(resultsForm(chat.at(-1).tool_calls)));
  return isKept;
}

/** The console runs no tool. Its user plays that part. */
function resultsForm(calls) {
  const inputs = calls.map(() => html("input"));
  const submit = (event) => {
    event.preventDefault();
    if (!settingsAreValid()) return;
    prompt.focus();
    converse(calls.map(({ id }, index) => ({ role: "tool", tool_call_id: id, content: inputs[index].value })));
  };
  const fields = calls.map((call, index) => html("label", {}, `Result of ${call.function.name}`, inputs[index]));
  return html("form.results", { submit }, fields, html("button", {}, "Send results"));
}

byId("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  const content = prompt.value;
  if (running || !content.trim() || !settingsAreValid()) return;
  prompt.value = "";
  if (!(await converse([{ role: "user", content }]))) prompt.value ||= content;
});
prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
byId("playground").addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
byId("stop").addEventListener("click", () => running?.abort());
byId("new-chat").addEventListener("click", () => (clearChat(), prompt.focus()));
// Adapters come and go. A failure here shows in the status line at the next poll.
byId("model").addEventListener("focus", () => loadModels().catch(() => {}));
clearChat();
