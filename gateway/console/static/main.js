// Polls the server while the page is visible, and hands its state to each panel.

import { ask, hasKey, setKey } from "./api.js";
import { clearChat, loadModels, noteRecording } from "./chat.js";
import { byId, setOptions, setText } from "./dom.js";
import { drawGraph } from "./graph.js";
import { addSample, drawPlots } from "./plots.js";
import { clearRequests, pollRequests } from "./requests.js";
import { drawTiers } from "./tiers.js";

const POLL_MS = 1000;
const PATIENCE_MS = 8000; // a connection waits, and does not fail, while a gateway restarts
const THEMES = ["auto", "dark", "light"];
const UNTROUBLED = ["running", "standby", "asleep"];

let latest = null;
let isConnected = false;
let wake = () => {};

function showStatus(text, tone) {
  setText(byId("status"), text);
  byId("status").dataset.tone = tone;
  byId("dashboard").classList.toggle("stale", !isConnected);
}

function health(state) {
  const down = new Set(state.actors.filter((actor) => !UNTROUBLED.includes(actor.state)).map((actor) => actor.host));
  const resting = Object.entries(state.resting).map(([model, activity]) => `${model} is ${activity}`);
  if (state.refusal) return [state.refusal, "warn"];
  if (down.size) return [`Serving, with hosts down: ${[...down].join(", ")}`, "warn"];
  return resting.length ? [resting.join(", "), "info"] : ["Serving", "good"];
}

function drawFigures() {
  // A virtual model's tokens are counted again for the models that it calls.
  const scope = byId("scope").value;
  const inScope = (metrics) =>
    Object.entries(metrics)
      .filter(([name]) => (scope ? name === scope : !latest.virtual_models.includes(name)))
      .map(([, figures]) => figures);
  drawPlots(inScope);
  if (latest?.metrics) drawTiers(inScope(latest.metrics));
}

function askForKey(note) {
  setText(byId("key-note"), `${note} It is kept until this tab closes.`);
  if (!byId("key-dialog").open) byId("key-dialog").showModal();
}

/** Returns whether to go on polling. */
async function poll() {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  try {
    latest = await ask("console/state", null, signal);
    if (!isConnected) await loadModels(signal);
  } catch (error) {
    isConnected = false;
    if (error.status !== 401) {
      showStatus(error.status ? error.message : "No answer from the server. Trying again.", "bad");
      return true;
    }
    showStatus("Needs an API key", "warn");
    askForKey(hasKey() ? "The server did not accept that key." : "This server needs a key.");
    return false;
  }
  isConnected = true;
  if (latest.metrics) {
    const names = Object.keys(latest.metrics);
    setOptions(byId("scope"), [["", "all models"], ...names.map((name) => [name, name])]);
    byId("scope-label").hidden = names.length < 2;
    addSample(latest.time, latest.metrics);
  }
  drawFigures();
  drawGraph(latest);
  showStatus(...health(latest));
  noteRecording(latest.is_recording);
  await pollRequests(latest.is_recording, signal);
  return true;
}

/** The next state may well be one that can be drawn. */
function survive(error) {
  reportError(error);
  isConnected = false;
  showStatus("The server's state could not be shown. Trying again.", "bad");
  return true;
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  setText(byId("theme"), `Theme: ${theme}`);
  localStorage.setItem("greenroom-theme", theme);
}

setTheme(THEMES.find((theme) => theme === localStorage.getItem("greenroom-theme")) ?? "auto");
byId("theme").addEventListener("click", () => {
  setTheme(THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length]);
});
byId("scope").addEventListener("change", drawFigures);
byId("change-key").addEventListener("click", () => askForKey("Give a tenant's key or the admin key, or none."));
byId("key-form").addEventListener("submit", () => {
  setKey(byId("key").value);
  byId("key").value = "";
  clearChat(); // what one key was shown is not left for the next
  clearRequests();
  isConnected = false;
  wake();
});
document.addEventListener("visibilitychange", () => wake());

for (;;) {
  const woken = new Promise((resolve) => (wake = resolve));
  if (!document.hidden && (await poll().catch(survive))) setTimeout(wake, POLL_MS);
  await woken;
}
