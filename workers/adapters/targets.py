"""Which of a model's matrices can take an adapter, and under what names."""

import re
from collections.abc import Callable, Container

from greenroom.kernels.ops import Matrix
from greenroom.spec.parallel import Share
from greenroom.workers.loading.shares import Origin
from greenroom.workers.loading.weighing import weigh
from greenroom.workers.loading.weights import Weights

# A model that also reads images keeps its text model under a longer name.
_IN_A_LAYER = re.compile(r"(?:language_model\.model|model\.language_model|model)\.(layers\.\d+\..+)")
_BY_HEAD = ("kv_b_proj", "o_a_proj")  # each head has its own matrix, cut out of these


def module_key(name: str) -> str | None:
    """The same for a module's name in a checkpoint and in transformers. None if it takes no adapter."""
    match = _IN_A_LAYER.fullmatch(name)
    if not match or name.endswith(_BY_HEAD):
        return None
    return match[1].replace(".block_sparse_moe.", ".mlp.").replace(".forget_gate.", ".")


def survey(names: Container[str], share: Share, build: Callable[[Weights], object]) -> list[Origin]:
    """The matrices of a share that can take one. No weight is read."""
    origins = []

    def note(matrix: Matrix, origin: Origin) -> Matrix:
        if module_key(origin.module):
            origins.append(origin)

    weigh(names, Share(share.layout, share.rank, has_experts=False), lambda each: build(each.adapting(note)))
    return origins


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
