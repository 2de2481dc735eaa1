// Figures, and an answer's remarks, as people read them.

import { chip } from "./dom.js";

const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const number = (value) => (value < 1e4 ? short : compact).format(value);
export const count = (value, noun) => `${value.toLocaleString("en")} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => `${share > 0 && share < 0.01 ? "<1" : Math.round(100 * share)}%`;
export const clock = (unixTime) => new Date(1000 * unixTime).toLocaleTimeString("en-GB");
export const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);

export function duration(seconds) {
  return seconds < 0.9995 ? `${short.format(Math.round(1e5 * seconds) / 100)} ms` : `${short.format(seconds)} s`;
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, size)) / 3));
  return `${short.format(size / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function remarkChips({ routing, semantic_cache: cache, weight_version: version, weight_versions: spans }) {
  const versions = spans ? [...new Set(spans.map((span) => span.weight_version))].join(" → ") : version;
  return [
    routing && chip(`routed to ${routing.model}${routing.decision ? ` by ${routing.decision}` : ""}`, "info"),
    routing?.mode && chip(`${routing.mode}, ${count(routing.calls?.length ?? 0, "call")}`, "info"),
    cache?.hit && chip("from the semantic cache", "warn"),
    versions && chip(`weights ${versions}`),
  ];
}
