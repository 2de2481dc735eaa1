"""The lead folds this table into MODELS."""

from collections.abc import Callable

from greenroom.kernels.backend import Forward
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.minimax import minimax_m3

MODELS: dict[str, Callable[[ModelConfig, Weights], Forward]] = {
    "minimax_m3_vl": minimax_m3,
    "minimax_m3_vl_text": minimax_m3,
}
