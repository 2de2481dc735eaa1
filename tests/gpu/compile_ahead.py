"""Compiles, for a card that is not there, every kernel that real models launch. Prints a JSON report.

    python compile_ahead.py sm_90 [common | families | SETUP]...

The back end starts as it would on that card and then runs steps. Its tensors have no memory, and
each launch stops after compiling.
"""

import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from array import array
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

import greenroom.kernels.triton as package
from greenroom.kernels.backend import Capacity, SequenceState
from greenroom.kernels.draft_ops import Pass, Ring
from greenroom.kernels.latent_ops import LatentLayer
from greenroom.kernels.lora_ops import Adapted, DeltaShape
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.triton.backend import TritonBackend
from greenroom.kernels.triton.interpreted import InterpretedDevice
from greenroom.kernels.weights import CODE_FORMATS, NUMPY_TYPES, Dense, Quantized
from greenroom.spec.cache_shape import Store, Stripe
from greenroom.spec.families import parse_model_config
from greenroom.spec.model_config import ModelConfig, RopeConfig
from greenroom.spec.options import WorkerOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.sparse_plan import plan_sparsity
from greenroom.workers.adapters.ops import adapted
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models import MODELS
from greenroom.workers.models.bert import Bert
from greenroom.workers.sparsified import sparsified

# The target, its shared memory for one program, and whether it converts FP8.
CARDS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 << 10, False),
    "sm_86": (GPUTarget("cuda", 86, 32), 99 << 10, False),
    "sm_89": (GPUTarget("cuda", 89, 32), 99 << 10, True),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 << 10, True),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 << 10, True),
    "sm_120": (GPUTarget("cuda", 120, 32), 99 << 10, True),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 << 10, False),
}
LLAMA_8B = {
    "family": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
GRANITE = LLAMA_8B | {"family": "granitemoe", "num_local_experts": 32, "num_experts_per_tok": 8}
BERT = LLAMA_8B | {"family": "bert", "hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
TINY = LLAMA_8B | {"vocab_size": 403, "hidden_size": 60, "num_attention_heads": 6, "num_key_value_heads": 2}
# The shape, the weights' format, the activations' and the cache's types, and exactness.
SETUPS = {
    "dense": (LLAMA_8B | {"qk_norm": True}, "bfloat16", "bfloat16", "bfloat16", False),
    "exact": (LLAMA_8B, "bfloat16", "bfloat16", "bfloat16", True),
    "int4": (LLAMA_8B | {"qkv_bias": True}, "q4_1", "bfloat16", "fp8", False),
    "int8-experts": (GRANITE, "q8_0", "bfloat16", "bfloat16", True),
    "fp8": (LLAMA_8B, "fp8", "bfloat16", "bfloat16", True),
    "fp4": (LLAMA_8B, "nvfp4", "bfloat16", "int8", True),
    "encoder": (BERT, "float32", "float32", "float32", False),
}
# A few layers of each family that has kernels of its own, at their real widths, as in a config.json.
FAMILY_SETUPS = {
    path.stem: (json.loads(path.read_text()), "bfloat16", "bfloat16", "bfloat16", True)
    for path in sorted(Path(__file__).with_name("shapes").glob("*.json"))
}
FAMILY_SETUPS["head"] = (LLAMA_8B | {"has_head": True}, *SETUPS["exact"][1:])
FAMILY_SETUPS["rank"] = (LLAMA_8B | {"is_rank": True}, *SETUPS["exact"][1:])
FAMILY_SETUPS["lora"] = (LLAMA_8B | {"has_adapters": True}, *SETUPS["exact"][1:])
# Not in the tests, for their time.
MORE_SETUPS = {
    "int8": (LLAMA_8B, "q8_0", "float16", "float16", False),
    "fp8-fast": (LLAMA_8B, "fp8", "bfloat16", "fp8", False),
    "int8-cache": (LLAMA_8B, "bfloat16", "bfloat16", "int8", False),
    "dense-experts": (GRANITE | {"head_dim": 64}, "bfloat16", "bfloat16", "bfloat16", False),
    "float32": (LLAMA_8B, "float32", "float32", "float32", True),
    "wide-heads": (LLAMA_8B | {"head_dim": 256}, "bfloat16", "bfloat16", "bfloat16", False),
    "tiny": (TINY | {"head_dim": 10, "intermediate_size": 77}, "float32", "float32", "float32", False),
    "half-encoder": (BERT, "float16", "float16", "float16", True),
    "head-fast": (LLAMA_8B | {"has_head": True}, "bfloat16", "bfloat16", "fp8", False),
    "latent-fp8": (FAMILY_SETUPS["deepseek_v32"][0], "bfloat16", "bfloat16", "fp8", False),
}


class AbsentCard(InterpretedDevice):
    processors = 132

    def empty(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def submit(self, work):
        if getattr(work, "func", work).__name__ != "copy_":  # there is nothing to copy
            work()

    def warm_up(self, works):
        for work in works:
            work()

    def capture(self, works):
        return lambda: self.warm_up(works)


class BlankWeights(Weights):
    def __init__(self, backend, format):
        super().__init__((), backend, WorkerOptions(), {})
        self._format = format

    def _read(self, name, shape):
        format = "float32" if len(shape) == 1 else self._format
        if format in NUMPY_TYPES:
            return Dense(format, np.broadcast_to(NUMPY_TYPES[format](0), shape))
        code = CODE_FORMATS[format]
        scales = np.broadcast_to(np.float16(0), (*shape[:-1], shape[-1] // code.span))
        return Quantized(
            format, np.broadcast_to(np.uint8(0), shape), scales, scales if code.has_minimums else None
        )


def start_head(backend, capacity):
    """No real head, but each of their ops and kinds of attention, at the widths of one for Llama-3.1-8B."""
    weights, ring = BlankWeights(backend, "bfloat16"), Ring("states", 128, 16, 4096)
    table, *qkv = (backend.matrix(weights._read("", (size, 4096))) for size in (32000, 4096, 1024, 1024))
    chain = AttentionLayer(0, 32, 8, 128, 0.1, first_key=1)
    block = replace(chain, window=2048, first_key=0, sees_ahead=True, is_anchored=True)
    latent = LatentLayer(32, 0.1, Store(1, "latent", 1, 128), first_key=1)
    frequencies, mask = np.ones(64, np.float32), backend.vector(np.ones(4096, np.float32))

    def context(ops):
        x = ops.embed(table)
        ops.draft.write(
            *ops.linears(ops.draft.recall(ring, -1, x), qkv[1:]), ops.rotation(frequencies, 1), chain
        )
        ops.draft.remember(ring, x)
        return ops.linear(ops.output_rows(ops.draft.join([x])), table)

    def guess(ops):
        x = ops.attention(*ops.linears(ops.draft.recall(ring, -1), qkv), ops.rotation(frequencies, 1), chain)
        return ops.draft.spread(ops.linear(ops.output_rows(x), table), np.arange(32000), 128256)

    def fill_block(ops):
        x = ops.attention(*ops.linears(ops.draft.fill(mask), qkv), ops.rotation(frequencies, 1), block)
        ops.draft.remember(ring, ops.latent.attend(x, latent))

    return backend.compile_with(context, capacity, [Pass(guess, 128, 128), Pass(fill_block, 2048, 0)])


def start_rank(backend, capacity):
    """The kernels that only a rank has, with stripes of one position in four."""
    weights = BlankWeights(backend, "bfloat16")
    table, *qkv = (backend.matrix(weights._read("", (size, 4096))) for size in (32000, 4096, 1024, 1024))
    layer = AttentionLayer(0, 32, 8, 128, 0.1, stripe=(1, 4))
    latent = LatentLayer(32, 0.1, Stripe.of(Store(1, "latent", 1, 160), 1, 4))

    def forward(ops):
        q, k, v = ops.linears(ops.parallel.embed_part(table, 32000, 1.0), qkv)
        x, _ = ops.parallel.attend_stripe(q, k, v, ops.rotation(np.ones(64, np.float32), 1), layer)
        return ops.linear(ops.output_rows(ops.parallel.attend_latent_stripe(x, latent, k)[0]), table)

    return backend.compile(forward, capacity)


def start_adapted(backend, capacity):
    """An MLP with room for four adapters of rank 32, at the widths of Llama-3.1-8B's."""
    weights = BlankWeights(backend, "bfloat16")
    table = backend.matrix(weights._read("", (32000, 4096)))
    gate, up, down = (
        Adapted(backend.matrix(weights._read("", size)), backend.deltas(DeltaShape(*size, 4, 32, "bfloat16")))
        for size in ((14336, 4096), (14336, 4096), (4096, 14336))
    )

    def forward(ops):
        return ops.linear(ops.linear(ops.output_rows(ops.swiglu(ops.embed(table), gate, up)), down), table)

    return backend.compile(adapted(forward), capacity)


def start(card, shape, format, dtype, kv_dtype, exact):
    backend = TritonBackend(card, exact)
    if "has_head" in shape:
        executor, passes = start_head(backend, Capacity(2048, 256, 512, 16, kv_dtype, 128, 8192, dtype))
        return backend, executor, 1, passes
    if "has_adapters" in shape:
        return backend, start_adapted(backend, Capacity(2048, 256, 512, 16, kv_dtype, 128, 8192, dtype)), 1
    if "is_rank" in shape:
        return backend, start_rank(backend, Capacity(2048, 256, 512, 64, kv_dtype, 128, 8192, dtype)), 1
    fixed = {"num_hidden_layers": 1, "max_position_embeddings": 8192, "attention_multiplier": 0.1}
    if "model_type" in shape:
        config = parse_model_config(shape, "a shape")
    else:
        config = ModelConfig(**shape, **fixed, rope=RopeConfig(), windows=(None,))
    weights = BlankWeights(backend, format)
    if config.family == "bert":
        head = SimpleNamespace(
            layer_norm_eps=1e-5, type_vocab_size=2, first_position=0, scores=True, pooling="mean"
        )
        capacity = Capacity(2048, 64, activation_dtype=dtype)
        return backend, backend.compile(Bert(config, head, weights), capacity), 1
    sparse = plan_sparsity(config, WorkerOptions(**shape.get("worker_options", {})), 16, kv_dtype)
    model, cache = sparsified(MODELS[config.family](config, weights), sparse), sparse.shape
    limits = (2048, 256, 512, cache.block_size, kv_dtype, 128, 8192, dtype)
    capacity = Capacity(*limits, cache.group_of, sparse.host_stores)
    return backend, backend.compile(model, capacity), len(cache.groups)


def run_steps(backend, executor, groups, passes=()):
    """Of sizes that no warm-up had, with every sampling option."""
    decodes = executor.cache.block_bytes > 0
    params = SamplingParams(top_k=5, logprobs=2, repetition_penalty=1.2, logit_bias=((1, 2.0),), min_tokens=9)
    state = SequenceState(
        array("i", [0] * 8000), [array("i", range(500))] * groups, backend.sampler(params, 7)
    )
    for counts in ([1], [1] * 3, [5, 1, 9], [1] * 37, [17], [1, 333], [1531, 1, 1]):
        spans = [(state, 6001 * decodes, count, count if decodes and count < 10 else 1) for count in counts]
        executor.forward(spans)
        if decodes:
            executor.sample(spans)
        for each in passes:
            if sum(counts) <= len(each.inputs.tokens.on_device):
                own = [(*span[:3], min(span[3], each.inputs.most_output_rows)) for span in spans]
                each.program.submit(each.inputs.stage(own, 512))
                each.inputs.send()
    if decodes:
        buffers = list(np.empty((3, executor.cache.block_bytes), np.uint8))
        executor.export_blocks([4, 5, 6], buffers)
        executor.import_blocks([7, 8, 9], buffers)


def describe(kernel, setup):
    text = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            usage = subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
            )
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    else:
        fields = ("vgpr_count", "private_segment_fixed_size")
        registers, stack = (int(re.search(rf"\.{field}:\s+(\d+)", text)[1]) for field in fields)
    return {
        "setup": setup,
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "stack": stack,
        "tensor_cores": bool(re.search(r"mma|v_mfma", text)),
        "wide_loads": bool(re.search(r"ld\.global\S*\.v4|cp\.async.*0x10|load_dwordx4", text)),
    }


def defined_kernels():
    modules = [
        import_module(f"{package.__name__}.{each.name}") for each in pkgutil.iter_modules(package.__path__)
    ]
    return sorted({name for module in modules for name in vars(module) if name.endswith("_kernel")})


def main(name, *setups):
    card = AbsentCard()
    target, card.shared_bytes, card.converts_fp8 = CARDS[name]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    compiled, launch = {}, triton.JITFunction.run

    def compile_only(function, *args, warmup, **options):
        assert all(
            0 < size < limit for size, limit in zip(options["grid"], (1 << 31, 65536, 65536), strict=False)
        )
        kernel = launch(function, *args, warmup=True, **options)
        compiled.setdefault(kernel.hash, (kernel, setup))

    triton.JITFunction.run = compile_only
    late = []
    sets = {"common": SETUPS, "families": FAMILY_SETUPS}
    for setup in [each for name in setups or sets for each in sets.get(name, [name])]:
        running = start(card, *(SETUPS | FAMILY_SETUPS | MORE_SETUPS)[setup])
        warm = set(compiled)
        run_steps(*running)
        late += [kernel.name for key, (kernel, _) in compiled.items() if key not in warm]
    kernels = [describe(*each) for each in compiled.values()]
    print(
        json.dumps(
            {"shared": card.shared_bytes, "defined": defined_kernels(), "late": late, "kernels": kernels}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
