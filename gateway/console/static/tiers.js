// What each place for KV blocks holds, and its share of all the prompt tokens that were looked up.

import { byId, fill, html, meter, setText } from "./dom.js";
import { bytes, number, percent, sum } from "./format.js";

const TIERS = { ram: ["RAM", "--kv-ram-size"], disk: ["Disk", "--kv-disk-dir"], remote: ["Remote", "--kv-remote"] };

function row(id, name, use, hits, queries, errors) {
  const gave = `${number(hits)} tokens hit${errors ? `, ${number(errors)} errors` : ""}`;
  return html(
    "li",
    { "data-tier": id },
    html("b", {}, name),
    html("span.note", {}, use),
    meter(hits / queries),
    html("span.note", { title: "Tokens that it gave, and their share of all prompt tokens" }, gave),
    html("span.share", {}, queries ? percent(Math.min(1, hits / queries)) : "–"),
  );
}

export function drawTiers(models) {
  const all = (read) => sum(models.map(read));
  const queries = all((model) => model.queries);
  const room = all((model) => model.kv_tokens);
  const used = all((model) => model.kv_usage * model.kv_tokens || 0);
  const ids = new Set([...Object.keys(TIERS), ...models.flatMap((model) => Object.keys(model.tiers))]);
  const rows = [...ids].map((id) => {
    const [name, flag] = TIERS[id] ?? [id];
    const of = (field) => all((model) => model.tiers[id]?.[field]);
    if (!models.some((model) => id in model.tiers)) {
      return html("li.off", { "data-tier": id }, html("b", {}, name), html("span.note", {}, "unused: ", html("code", {}, flag)));
    }
    const isSized = models.some((model) => model.tiers[id]?.bytes !== undefined);
    return row(id, name, isSized ? `holds ${bytes(of("bytes"))}` : "shared", of("hits"), queries, of("errors"));
  });
  // A block that a tier gives is then found on the device, and counted there too.
  const fromTiers = all((model) => sum(Object.values(model.tiers).map((tier) => tier.hits)));
  const onDevice = Math.max(0, all((model) => model.hits) - fromTiers);
  const use = `${percent(used / room || 0)} of ${number(room)} tokens in use`;
  const lent = all((model) => model.transferred);
  fill(
    byId("tiers"),
    row("device", "Device", use, onDevice, queries),
    rows,
    lent > 0 && row("engine", "Other engines", "prefilled or lent", lent, queries),
  );
  setText(byId("cache-note"), `${number(queries)} prompt tokens`);
}
