"""The lead folds this table into MODELS."""

from collections.abc import Callable

from greenroom.kernels.backend import Forward
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.gemma import Gemma
from greenroom.workers.models.gpt_oss import gpt_oss

MODELS: dict[str, Callable[[ModelConfig, Weights], Forward]] = {
    "gemma3": Gemma,
    "gemma3_text": Gemma,
    "gpt_oss": gpt_oss,
}
