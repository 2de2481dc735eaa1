"""Which of a model's matrices can take an adapter, and under what names."""

import re
from collections.abc import Container

from greenroom.kernels.lora_ops import DeltaShape
from greenroom.kernels.ops import Matrix
from greenroom.spec.model_config import ModelConfig
from greenroom.spec.options import WorkerOptions
from greenroom.spec.parallel import Share
from greenroom.workers.loading.shares import Origin
from greenroom.workers.loading.weighing import weigh
from greenroom.workers.models import MODELS

# A model that also reads images keeps its text model under a longer name.
_IN_A_LAYER = re.compile(r"(?:language_model\.model|model\.language_model|model)\.(layers\.\d+\..+)")
_BY_HEAD = ("kv_b_proj", "o_a_proj")  # each head has its own matrix, cut out of these


def module_key(name: str) -> str | None:
    """The same for a module's name in a checkpoint and in transformers. None if it takes no adapter."""
    match = _IN_A_LAYER.fullmatch(name)
    if not match or name.endswith(_BY_HEAD):
        return None
    return match[1].replace(".block_sparse_moe.", ".mlp.").replace(".forget_gate.", ".")


def survey(config: ModelConfig, names: Container[str], share: Share) -> list[Origin]:
    """The matrices of a share that can take one. No weight is read."""
    origins = []

    def note(matrix: Matrix, origin: Origin) -> Matrix:
        if module_key(origin.module):
            origins.append(origin)
        return matrix

    without_experts = Share(share.layout, share.rank, has_experts=False)
    weigh(names, without_experts, lambda weights: MODELS[config.family](config, weights.adapting(note)))
    return origins


def delta_shape(origin: Origin, options: WorkerOptions, activation_dtype: str) -> DeltaShape:
    inputs = len(range(origin.shape[1])[origin.columns])
    return DeltaShape(len(origin.rows), inputs, options.max_loras, options.max_lora_rank, activation_dtype)


def room_bytes(origins: list[Origin], options: WorkerOptions, activation_dtype: str, on_gpu: bool) -> int:
    """Of all slots, full or not."""
    return sum(delta_shape(origin, options, activation_dtype).bytes_held(on_gpu) for origin in origins)


def why_not(name: str) -> str:
    """For a module that is no target."""
    parts = name.split(".")
    if parts[-1] in ("lm_head", "embed_tokens"):
        return "the embedding and the LM head take no adapter"
    if "experts" in parts:
        return "routed experts take no adapter"
    if name.endswith(_BY_HEAD):
        return "it is absorbed into attention head by head, and takes no adapter"
    return "the model that is served has no such linear layer"
