"""A whole model under the real scheduler and runner, against transformers' `generate`."""

import random
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from gpu_bench.rig import BLOCK_SIZE, DTYPE, Figure, Peaks, RandomWeights, Scale
from greenroom.actors.scheduler.scheduler import Scheduler
from greenroom.kernels.backend import STEPS_IN_FLIGHT, Capacity
from greenroom.kernels.triton.backend import TritonBackend
from greenroom.kernels.triton.device import Device
from greenroom.kv.sizing import kv_bytes_per_token
from greenroom.spec.options import BatchOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.sizes import ceil_div
from greenroom.transport.messages import CacheInfo, StepResult, Submit
from greenroom.workers.models.llama import Llama
from greenroom.workers.runner import OverlappingRunner

DECODE_TARGET, PREFILL_TARGET, IDLE_TARGET = 0.75, 0.6, 5.0
GREEDY, SAMPLED = SamplingParams(temperature=0), SamplingParams(temperature=0.7, top_p=0.9)
_PROMPTS = 3  # for prefill, of which the fastest counts


class Engine:
    def __init__(self, device: Device, scale: Scale, format: str, exact: bool) -> None:
        config, self.backend = scale.config, TritonBackend(device, exact)
        self._vocab_size = config.vocab_size
        largest = max(config.vocab_size, config.intermediate_size) * config.hidden_size
        model = Llama(config, RandomWeights(self.backend, device, format, largest))
        batch = BatchOptions(
            max_num_seqs=scale.batch, max_num_batched_tokens=scale.prompt, enable_prefix_caching=False
        )
        longest = scale.prompt + scale.new_tokens
        blocks = ceil_div(longest, BLOCK_SIZE) + scale.batch * ceil_div(3 * scale.new_tokens, BLOCK_SIZE)
        limits = (blocks, BLOCK_SIZE, "bfloat16", scale.batch, longest, "bfloat16")
        executor = self.backend.compile(model, Capacity(scale.prompt, batch.max_output_rows, *limits))
        self._runner = OverlappingRunner(self.backend, executor)
        cache = CacheInfo(blocks, BLOCK_SIZE, "bfloat16", longest, b"", steps_in_flight=STEPS_IN_FLIGHT)
        self._scheduler = Scheduler(batch, cache)

    def run(self, sequences: int, prompt: int, new_tokens: int, params: SamplingParams) -> list[StepResult]:
        scheduler, runner, in_flight = self._scheduler, self._runner, 0
        results: list[StepResult] = []
        for id in range(sequences):
            scheduler.submit(
                Submit(id, random.Random(id).choices(range(self._vocab_size), k=prompt), params, new_tokens)
            )
        while True:
            while not scheduler.busy and (step := scheduler.schedule()):
                runner.launch(step)
                in_flight += 1
            if not in_flight:
                return results
            runner.wait()
            results.append(runner.finish())
            scheduler.confirm(results[-1])
            in_flight -= 1


def _elapsed(results: list[StepResult]) -> float:
    return sum(result.model_s + result.since_last_s for result in results)


def engine_figures(device: Device, scale: Scale, peaks: Peaks, format: str, exact: bool) -> Iterator[Figure]:
    config, label, began = scale.config, f"{format}{', --exact' * exact}", time.perf_counter()
    engine = Engine(device, scale, format, exact)
    yield Figure(f"{label}: load, compile and capture", time.perf_counter() - began, "s")
    is_headline = format == "bfloat16" and not exact
    hidden, dim, layers = config.hidden_size, config.head_dim, config.num_hidden_layers
    attention = 2 * hidden * dim * (config.num_attention_heads + config.num_key_value_heads)
    mlp, head = 3 * hidden * config.intermediate_size, hidden * config.vocab_size
    weight_bytes = (layers * (attention + mlp) + head) * engine.backend.bytes_per_weight(format)

    for sequences, params in ((1, GREEDY), (1, SAMPLED), (scale.batch, GREEDY)):
        if params is SAMPLED and not is_headline:
            continue
        # The second half of the steps, by when every prompt has been read.
        steps = engine.run(sequences, scale.new_tokens, scale.new_tokens, params)[scale.new_tokens // 2 :]
        tokens, elapsed = sum(len(step.token_ids) for step in steps), _elapsed(steps)
        read = len(steps) * weight_bytes + tokens * 1.75 * scale.new_tokens * kv_bytes_per_token(
            config, "bfloat16"
        )
        name = f"{label}: {'sampled ' * (params is SAMPLED)}decode, batch {sequences}"
        target = DECODE_TARGET if is_headline and sequences == 1 and params is GREEDY else None
        yield Figure(name, tokens / elapsed, "tokens/s", read / elapsed / peaks.bytes_per_s, target)
        if is_headline:
            idle = 100 * sum(step.since_last_s for step in steps) / elapsed
            yield Figure(f"{name}, idle between steps", idle, "%", None, IDLE_TARGET)

    # One at a time, since the scheduler cuts prompts that wait together into steps of other sizes.
    runs = [engine.run(1, scale.prompt, 1, GREEDY) for _ in range(_PROMPTS)]
    rate = scale.prompt / min(step.model_s for (step,) in runs)
    # The last layer's MLP and the head see only the last token.
    flops = (
        2 * (layers * (attention + mlp) - mlp) + 2 * layers * scale.prompt * config.num_attention_heads * dim
    )
    target = PREFILL_TARGET if is_headline else None
    yield Figure(
        f"{label}: prefill, {scale.prompt} tokens", rate, "tokens/s", rate * flops / peaks.flops, target
    )


def transformers_figures(device: Device, scale: Scale) -> Iterator[Figure]:
    place = device.empty((1,), DTYPE).device
    with place:
        library: Any = transformers
        model = library.AutoModelForCausalLM.from_config(
            library.LlamaConfig(**scale.shape), dtype=DTYPE
        ).eval()

    def seconds(sequences: int, prompt: int, new_tokens: int) -> float:
        tokens = torch.randint(scale.config.vocab_size, (sequences, prompt), device=place)
        limits = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        began = time.perf_counter()
        model.generate(
            tokens, attention_mask=torch.ones_like(tokens), do_sample=False, pad_token_id=0, **limits
        ).cpu()
        return time.perf_counter() - began

    count = scale.new_tokens
    for sequences in (1, scale.batch):
        seconds(sequences, count, 2)  # to warm up
        prefill_s = seconds(sequences, count, 1)
        rate = sequences * (count - 1) / (seconds(sequences, count, count) - prefill_s)
        yield Figure(f"transformers: decode, batch {sequences}", rate, "tokens/s")
    best_s = min(seconds(1, scale.prompt, 1) for _ in range(_PROMPTS))
    yield Figure(f"transformers: prefill, {scale.prompt} tokens", scale.prompt / best_s, "tokens/s")
