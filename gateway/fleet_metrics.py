"""The metrics of single engines and of the planner's pools. The routers are asked for them at each scrape."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from greenroom.gateway.errors import Json

_BY_POOL = ["model_name", "role"]
_STATES = ("serving", "starting", "draining")
# By the field of PoolRow.
_POOL_GAUGES = {
    "wanted": ("greenroom:pool_wanted_engines", "The size that the planner has chosen."),
    "demand": ("greenroom:pool_demand", "Engines that the forecast load would keep wholly busy."),
}
_POOL_COUNTERS = {
    "added": ("greenroom:pool_added_engines", "Engines that the planner started, or took back from a drain."),
    "removed": ("greenroom:pool_removed_engines", "Engines that it began to drain."),
}


def fleet_families(engines: list[Json], pools: list[Json]) -> Iterator[Metric]:
    meaning, labels = "Share of an engine's KV blocks in use, from 0 to 1.", ["model_name", "engine", "role"]
    usage = GaugeMetricFamily("greenroom:engine_kv_usage", meaning, labels=labels)
    for row in engines:
        if row["state"] in ("serving", "draining", "drained"):
            usage.add_metric([row["model"], row["name"], row["role"]], row["kv_usage"])
    yield usage
    if not pools:
        return
    sizes = GaugeMetricFamily("greenroom:pool_engines", "A pool's engines.", labels=[*_BY_POOL, "state"])
    for row in pools:
        for state in _STATES:
            sizes.add_metric([row["model"], row["role"], state], row[state])
    yield sizes
    for kind, fields in ((GaugeMetricFamily, _POOL_GAUGES), (CounterMetricFamily, _POOL_COUNTERS)):
        for field, (name, meaning) in fields.items():
            family = kind(name, meaning, labels=_BY_POOL)
            for row in pools:
                family.add_metric([row["model"], row["role"]], row[field])
            yield family
