"""The models whose layers keep states."""

from collections.abc import Callable

from greenroom.kernels.backend import Forward
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.granite_hybrid import granite_hybrid
from greenroom.workers.models.kimi_linear import kimi_linear
from greenroom.workers.models.qwen3_5 import qwen3_5

MODELS: dict[str, Callable[[ModelConfig, Weights], Forward]] = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"), qwen3_5),
    "granitemoehybrid": granite_hybrid,
    "kimi_linear": kimi_linear,
}
