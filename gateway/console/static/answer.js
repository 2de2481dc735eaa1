// One answer in the playground, built up from its stream's chunks.

import { chip, fill, html } from "./dom.js";
import { count, duration, number, remarkChips } from "./format.js";

export class Answer {
  #began = performance.now();
  #firstAt = null;
  #lastAt = null;
  #last = {}; // the latest value of each field of a chunk
  #finish = null;
  #calls = [];
  #thoughts = html("p.text");
  #reasoning = html("details.reasoning", { hidden: "", open: "" }, html("summary", {}, "Reasoning"), this.#thoughts);
  #text = html("p.text");
  #footer = html("footer.chips");
  element = html("article.message.assistant", { "aria-busy": "true" }, this.#reasoning, this.#text, this.#footer);

  get id() {
    return this.#last.id;
  }

  add(chunk) {
    Object.assign(this.#last, chunk);
    for (const { delta, finish_reason: finish } of chunk.choices.filter((choice) => !choice.index)) {
      this.#lastAt = performance.now();
      this.#firstAt ??= this.#lastAt;
      this.#finish = finish;
      if (delta.reasoning) {
        this.#reasoning.hidden = false;
        this.#thoughts.append(delta.reasoning);
      }
      if (delta.content) this.#text.append(delta.content);
      delta.tool_calls?.forEach((piece) => this.#addToCall(piece));
    }
  }

  #addToCall({ index, id, function: { name, arguments: text } }) {
    if (!this.#calls[index]) {
      const given = html("span.text");
      this.#calls[index] = { id, name, given };
      this.#footer.before(html("div.call.mono", {}, html("b", {}, name), " ", given));
    }
    this.#calls[index].given.append(text ?? "");
  }

  /** For the next request. Calls that were cut off are left out. */
  message() {
    const message = { role: "assistant", content: this.#text.textContent };
    if (this.#thoughts.textContent) message.reasoning = this.#thoughts.textContent;
    if (["stop", "tool_calls"].includes(this.#finish) && this.#calls.length) {
      message.tool_calls = this.#calls.map(({ id, name, given }) => ({
        id,
        type: "function",
        function: { name, arguments: given.textContent },
      }));
    }
    return message;
  }

  end({ wasStopped, problem, link }) {
    const { usage, model } = this.#last;
    const cached = usage?.prompt_tokens_details?.cached_tokens;
    const decodingS = (this.#lastAt - this.#firstAt) / 1000;
    // One burst says nothing of speed, and a collaboration's usage covers calls that were not shown.
    const hasSpeed = usage?.completion_tokens > 1 && decodingS > 0.01 && !this.#last.routing?.mode;
    this.element.removeAttribute("aria-busy");
    if (problem) this.#footer.before(html("p.problem", { role: "alert" }, problem));
    fill(
      this.#footer,
      model && !this.#last.routing && chip(model),
      usage && chip(`${usage.prompt_tokens} in${cached ? `, ${cached} cached` : ""}`),
      usage && chip(count(usage.completion_tokens, "token")),
      this.#firstAt !== null && chip(`first in ${duration((this.#firstAt - this.#began) / 1000)}`),
      hasSpeed && chip(`${number((usage.completion_tokens - 1) / decodingS)} tok/s`),
      remarkChips(this.#last),
      this.#finish === "length" && chip("reached the token limit", "warn"),
      this.#finish === "abort" && chip("ended by an operator", "warn"),
      wasStopped && chip("stopped", "warn"),
      link,
    );
  }
}
