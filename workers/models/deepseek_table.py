"""The lead folds this table into MODELS."""

from collections.abc import Callable

from greenroom.kernels.backend import Forward
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.deepseek import Deepseek

MODELS: dict[str, Callable[[ModelConfig, Weights], Forward]] = {
    "deepseek_v3": Deepseek,
    "deepseek_v32": Deepseek,
    "glm_moe_dsa": Deepseek,
}
