// Every request to the server. Paths are relative, so the console also works under a proxy's prefix.

const KEY = "greenroom-key";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// The key lasts as long as the tab.
export const hasKey = () => Boolean(sessionStorage.getItem(KEY));
export const setKey = (key) => sessionStorage.setItem(KEY, key);

export const explain = (error) => (error instanceof Refusal ? error.message : "The connection to the server failed.");

async function send(path, body, signal) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const post = body && { method: "POST", body: JSON.stringify(body) };
  if (post) headers["Content-Type"] = "application/json";
  const response = await fetch(path, { ...post, headers, signal, cache: "no-store" });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new Refusal(response.status, answer?.error?.message ?? `The server answered ${response.status}.`);
}

/** A seed has 64 bits, which a JavaScript number would round. */
const keepSeed = (key, value, context) => (key === "seed" && context?.source) || value;

/** With a body, it is a POST. */
export async function ask(path, body, signal) {
  return JSON.parse(await (await send(path, body, signal)).text(), keepSeed);
}

/** The server-sent events of a completion. It throws unless the stream ends properly. */
export async function* events(path, body, signal) {
  const reader = (await send(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let isWhole = false;
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      isWhole = line === "data: [DONE]";
      const event = isWhole ? null : JSON.parse(line.slice("data: ".length));
      if (event?.error) throw new Refusal(500, event.error.message);
      if (event) yield event;
    }
  }
  if (!isWhole) throw new Error("The stream was cut off.");
}
