"""Prometheus metrics, under the names that vLLM's dashboards and autoscalers read."""

from collections.abc import Iterable
from functools import cached_property, partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import Metric

from greenroom.gateway.draft_metrics import VerdictCounts
from greenroom.transport.messages import CacheInfo, EngineStats, TierReport

_SECONDS = [
    0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80, 160, 640
]  # fmt: skip
_LABEL = ["model_name"]
# A virtual model's calls count under the models that it calls, so its own requests are kept apart.
SERVED_PREFIX, VIRTUAL_PREFIX = "vllm:", "greenroom:virtual_"
NO_ENGINE = EngineStats(0, 0, 0.0)
# By the field of EngineStats that each one adds up.
_ENGINE_COUNTERS = {
    "prefix_queries": ("vllm:prefix_cache_queries", "Prompt tokens looked up in the cache."),
    "prefix_hits": ("vllm:prefix_cache_hits", "Prompt tokens found in the cache."),
    "preemptions": ("vllm:num_preemptions", "Sequences that had to give up their blocks."),
    "draft_tokens": ("vllm:spec_decode_num_draft_tokens", "Guessed tokens that were verified."),
    "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens", "Guessed tokens that were right."),
    "foresight_queries": ("greenroom:draft_ahead_queries", "Outcomes of a step that were drafted ahead for."),
    "foresight_hits": ("greenroom:draft_ahead_hits", "Those for which a draft was ready."),
    "steps": ("greenroom:steps", "Model steps."),
    "model_s": ("greenroom:model_seconds", "Time in model steps, sampling included."),
    "between_steps_s": ("greenroom:between_steps_seconds", "Time between steps while there was work."),
    "tier_timeouts": ("greenroom:kv_tier_timeouts", "Reads from the KV tiers that missed their deadline."),
    "unsaved_blocks": (
        "greenroom:kv_unsaved_blocks",
        "Blocks evicted before they could be copied to a tier.",
    ),
    "computed_tokens": ("greenroom:computed_tokens", "Tokens computed of prompts, or again of answers."),
    "transferred_tokens": ("greenroom:transferred_tokens", "Tokens whose KV came from another engine."),
    "failed_transfers": ("greenroom:failed_transfers", "Transfers between engines that were given up."),
    "expired_leases": ("greenroom:expired_leases", "Chunks of KV that their borrower did not take in time."),
    "hisparse_lookups": ("greenroom:hisparse_lookups", "Runs of earlier tokens that attention chose."),
    "hisparse_misses": ("greenroom:hisparse_misses", "Chosen runs that were read from the host's memory."),
    "replays": ("greenroom:replays", "Sequences placed again after their engine failed."),
    "disaggregated": ("greenroom:disaggregated", "Sequences whose prompt was sent to another engine."),
}
# By the key of TierReport.counts.
_TIER_COUNTERS = {
    "queries": "Tokens asked of the tier.",
    "hits": "Tokens that the tier gave.",
    "read_bytes": "Bytes read from the tier.",
    "written_bytes": "Bytes written to the tier.",
    "dropped_blocks": "Blocks not written, since the tier was slow or failing.",
    "skipped_reads": "Reads not made, since computing was quicker.",
    "errors": "Reads and writes that failed.",
}
_TIER_HISTOGRAMS = {"read_s": ("read", "Time of a read."), "write_s": ("write", "Time of a write.")}
_REQUEST_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, cached ones included."),
    "generation_tokens": ("generation_tokens", "Generated tokens."),
}
_ENGINE_GAUGES = {
    "num_running": ("vllm:num_requests_running", "Sequences in the batch."),
    "num_waiting": ("vllm:num_requests_waiting", "Sequences waiting for a place in the batch."),
    "kv_usage": ("vllm:kv_cache_usage_perc", "Share of KV blocks in use, from 0 to 1."),
}
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_REQUEST_HISTOGRAMS = {
    "first_token": ("time_to_first_token_seconds", "From arrival to the first token.", _SECONDS),
    "inter_token": ("inter_token_latency_seconds", "Between a sequence's outputs.", _SECONDS),
    "end_to_end": ("e2e_request_latency_seconds", "From arrival to the last token.", _SECONDS),
    "queue_time": ("request_queue_time_seconds", "Waiting for a place in the batch.", _SECONDS),
    "prompt_length": ("request_prompt_tokens", "Tokens in a prompt.", _TOKENS),
    "answer_length": ("request_generation_tokens", "Tokens in an answer.", _TOKENS),
}


class RequestFamilies:
    """What a gateway counts of requests and their answers."""

    def __init__(self, prefix: str, registry: CollectorRegistry) -> None:
        self.counters = {
            key: Counter(prefix + name, meaning, _LABEL, registry=registry)
            for key, (name, meaning) in _REQUEST_COUNTERS.items()
        }
        self.histograms = {
            key: Histogram(prefix + name, meaning, _LABEL, registry=registry, buckets=buckets)
            for key, (name, meaning, buckets) in _REQUEST_HISTOGRAMS.items()
        }
        self.success = Counter(
            f"{prefix}request_success", "Finished sequences.", [*_LABEL, "finished_reason"], registry=registry
        )


class Metrics:
    """The families, which every model shares. Only the first gateway `hears_engines`."""

    def __init__(self, hears_engines: bool = True) -> None:
        registry = self.registry = CollectorRegistry()
        self.served = RequestFamilies(SERVED_PREFIX, registry)
        self.rejected = Counter(
            "greenroom:requests_rejected", "Requests refused with 429.", _LABEL, registry=registry
        )
        self.engine_counters = {
            key: Counter(name, meaning, _LABEL, registry=registry)
            for key, (name, meaning) in _ENGINE_COUNTERS.items()
        }
        self.gauges = {
            key: Gauge(name, meaning, _LABEL, registry=registry)
            for key, (name, meaning) in _ENGINE_GAUGES.items()
            if hears_engines
        }
        self.verdicts = VerdictCounts()
        registry.register(self.verdicts)
        by_tier, prefix = [*_LABEL, "tier"], "greenroom:kv_tier"
        self.tier_counters = {
            key: Counter(f"{prefix}_{key}", meaning, by_tier, registry=registry)
            for key, meaning in _TIER_COUNTERS.items()
        }
        buckets = [0.0001, 0.0005, 0.002, *_SECONDS[:14]]
        self.tier_histograms = {
            key: Histogram(f"{prefix}_{name}_seconds", meaning, by_tier, registry=registry, buckets=buckets)
            for key, (name, meaning) in _TIER_HISTOGRAMS.items()
        }
        self.tier_bytes = Gauge(f"{prefix}_bytes", "Bytes that the tier holds.", by_tier, registry=registry)
        settings = [*_LABEL, "block_size", "num_gpu_blocks", "cache_dtype", "enable_prefix_caching"]
        self.cache_config = Gauge(
            "vllm:cache_config_info", "The KV cache's settings.", settings, registry=registry
        )

    @cached_property
    def virtual(self) -> RequestFamilies:
        return RequestFamilies(VIRTUAL_PREFIX, self.registry)

    def of_model(self, name: str, prefix_caching: bool = False, is_virtual: bool = False) -> "ModelMetrics":
        return ModelMetrics(self, name, prefix_caching, is_virtual)

    def collect(self) -> Iterable[Metric]:
        return self.registry.collect()


class ModelMetrics:
    def __init__(self, families: Metrics, name: str, prefix_caching: bool, is_virtual: bool) -> None:
        """A virtual model has no engine, and so none of an engine's series."""
        requests = families.virtual if is_virtual else families.served
        of_engines = {} if is_virtual else families.engine_counters
        counters = requests.counters | of_engines | {"rejected": families.rejected}
        self.counters = {key: family.labels(name) for key, family in counters.items()}
        self.histograms = {key: family.labels(name) for key, family in requests.histograms.items()}
        self.finished = {why: requests.success.labels(name, why) for why in ("stop", "length", "abort")}
        self._name = name
        self._families = families
        self._prefix_caching = prefix_caching
        self._stats = NO_ENGINE
        self._cache_config = families.cache_config
        self._settings: tuple[object, ...] = ()
        self._tier_bytes: dict[str, dict[str, int]] = {}  # by tier, then by offloader
        for field, family in () if is_virtual else families.gauges.items():
            family.labels(name).set_function(partial(self._read_stat, field))

    def set_cache(self, cache: CacheInfo | None) -> None:
        self._stats = NO_ENGINE
        if cache:
            if self._settings:
                self._cache_config.remove(*self._settings)
            self._settings = (
                self._name,
                cache.block_size,
                cache.num_blocks,
                cache.dtype,
                self._prefix_caching,
            )
            self._cache_config.labels(*self._settings).set(1)

    def add_stats(self, stats: EngineStats) -> None:
        self._stats = stats
        for field in _ENGINE_COUNTERS:
            if count := getattr(stats, field):
                self.counters[field].inc(count)
        if stats.verdicts:
            self._families.verdicts.add(self._name, stats.verdicts)

    def add_tier_report(self, report: TierReport) -> None:
        families, labels = self._families, (self._name, report.tier)
        for key, counter in families.tier_counters.items():
            counter.labels(*labels).inc(report.counts.get(key, 0))
        for key, histogram in families.tier_histograms.items():
            if key in report.counts:
                histogram.labels(*labels).observe(report.counts[key])
        if report.used_bytes is not None:
            held = self._tier_bytes.setdefault(report.tier, {})
            held[report.offloader] = report.used_bytes
            families.tier_bytes.labels(*labels).set(sum(held.values()))

    def forget_offloader(self, name: str) -> None:
        for tier, held in self._tier_bytes.items():
            if held.pop(name, None):
                self._families.tier_bytes.labels(self._name, tier).set(sum(held.values()))

    def _read_stat(self, field: str) -> float:
        return float(getattr(self._stats, field))
