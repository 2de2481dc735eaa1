"""The metrics that the console plots, as JSON."""

from collections import defaultdict
from collections.abc import Iterable

from prometheus_client.core import Metric

from greenroom.gateway.errors import Json
from greenroom.gateway.metrics import SERVED_PREFIX, VIRTUAL_PREFIX

# By the name of a sample.
_VALUES = {
    "vllm:generation_tokens_total": "generated",
    "greenroom:computed_tokens_total": "computed",
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "kv_usage",
    "vllm:prefix_cache_queries_total": "queries",
    "vllm:prefix_cache_hits_total": "hits",
    "greenroom:transferred_tokens_total": "transferred",
}
_OF_TIERS = {
    "greenroom:kv_tier_bytes": "bytes",
    "greenroom:kv_tier_queries_total": "queries",
    "greenroom:kv_tier_hits_total": "hits",
    "greenroom:kv_tier_errors_total": "errors",
}
_HISTOGRAMS = {"vllm:time_to_first_token_seconds": "ttft", "vllm:inter_token_latency_seconds": "itl"}


def _as_served(name: str) -> str:
    return name.replace(VIRTUAL_PREFIX, SERVED_PREFIX)


def figures(families: Iterable[Metric]) -> dict[str, Json]:
    """By model. A histogram has its sum, its count, and the cumulative count under each finite bound."""
    models: dict[str, Json] = defaultdict(lambda: {"tiers": {}})
    for family in families:
        plot = _HISTOGRAMS.get(_as_served(family.name))
        for sample in family.samples:
            name, labels, value = _as_served(sample.name), sample.labels, sample.value
            if "model_name" not in labels:
                continue
            model = models[labels["model_name"]]
            if name in _VALUES:
                model[_VALUES[name]] = value
            elif name in _OF_TIERS:
                model["tiers"].setdefault(labels["tier"], {})[_OF_TIERS[name]] = value
            elif name == "vllm:cache_config_info":
                model["kv_tokens"] = int(labels["num_gpu_blocks"]) * int(labels["block_size"])
            elif plot:
                histogram = model.setdefault(plot, {"buckets": []})
                if (part := name.rpartition("_")[2]) in ("sum", "count"):
                    histogram[part] = value
                elif part == "bucket" and labels["le"] != "+Inf":
                    histogram["buckets"].append((float(labels["le"]), value))
    return dict(models)
