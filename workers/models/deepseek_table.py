"""The lead folds this table into MODELS."""

from collections.abc import Callable

from greenroom.kernels.backend import Forward
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.deepseek import Deepseek
from greenroom.workers.models.deepseek_v4 import DeepseekV4

MODELS: dict[str, Callable[[ModelConfig, Weights], Forward]] = {
    "deepseek_v3": Deepseek,
    "deepseek_v32": Deepseek,
    "deepseek_v4": DeepseekV4,
    "glm_moe_dsa": Deepseek,
}
