"""Prometheus metrics, under the names that vLLM's dashboards and autoscalers read."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from greenroom.transport.messages import CacheInfo, EngineStats

_SECONDS = [
    0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80, 160, 640
]  # fmt: skip
_LABEL = ["model_name"]
NO_ENGINE = EngineStats(0, 0, 0.0)
# By the field of EngineStats that each one adds up.
_ENGINE_COUNTERS = {
    "prefix_queries": ("vllm:prefix_cache_queries", "Prompt tokens looked up in the cache."),
    "prefix_hits": ("vllm:prefix_cache_hits", "Prompt tokens found in the cache."),
    "preemptions": ("vllm:num_preemptions", "Sequences that had to give up their blocks."),
    "draft_tokens": ("vllm:spec_decode_num_draft_tokens", "Guessed tokens that were verified."),
    "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens", "Guessed tokens that were right."),
    "steps": ("greenroom:steps", "Model steps."),
    "model_s": ("greenroom:model_seconds", "Time in model steps, sampling included."),
    "between_steps_s": ("greenroom:between_steps_seconds", "Time between steps while there was work."),
}


class Metrics:
    def __init__(self, model_name: str, prefix_caching: bool) -> None:
        registry = self._registry = CollectorRegistry()
        self._model_name = model_name
        self._prefix_caching = prefix_caching
        self._stats = NO_ENGINE

        def counter(name: str, meaning: str) -> Counter:
            return Counter(name, meaning, _LABEL, registry=registry).labels(model_name)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"vllm:{name}", meaning, _LABEL, registry=registry, buckets=_SECONDS).labels(
                model_name
            )

        def gauge(name: str, meaning: str, field: str) -> None:
            labelled = Gauge(f"vllm:{name}", meaning, _LABEL, registry=registry).labels(model_name)
            labelled.set_function(lambda: getattr(self._stats, field))

        gauge("num_requests_running", "Sequences in the batch.", "num_running")
        gauge("num_requests_waiting", "Sequences waiting for a place in the batch.", "num_waiting")
        gauge("kv_cache_usage_perc", "Share of KV blocks in use, from 0 to 1.", "kv_usage")
        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached ones included.")
        self.generation_tokens = counter("vllm:generation_tokens", "Generated tokens.")
        self._engine_counters = {field: counter(*described) for field, described in _ENGINE_COUNTERS.items()}
        self.first_token = seconds("time_to_first_token_seconds", "From arrival to the first token.")
        self.inter_token = seconds("inter_token_latency_seconds", "Between a sequence's outputs.")
        self.end_to_end = seconds("e2e_request_latency_seconds", "From arrival to the last token.")
        self.queue_time = seconds("request_queue_time_seconds", "Waiting for a place in the batch.")
        success = Counter(
            "vllm:request_success", "Finished sequences.", [*_LABEL, "finished_reason"], registry=registry
        )
        self.finished = {reason: success.labels(model_name, reason) for reason in ("stop", "length", "abort")}
        settings = [*_LABEL, "block_size", "num_gpu_blocks", "cache_dtype", "enable_prefix_caching"]
        self._cache_config = Gauge(
            "vllm:cache_config_info", "The KV cache's settings.", settings, registry=registry
        )

    def set_cache(self, cache: CacheInfo | None) -> None:
        self._stats = NO_ENGINE
        if cache:
            self._cache_config.clear()
            values = (cache.block_size, cache.num_blocks, cache.dtype, self._prefix_caching)
            self._cache_config.labels(self._model_name, *values).set(1)

    def add_stats(self, stats: EngineStats) -> None:
        self._stats = stats
        for field, counter in self._engine_counters.items():
            if count := getattr(stats, field):
                counter.inc(count)

    def render(self) -> bytes:
        return generate_latest(self._registry)
