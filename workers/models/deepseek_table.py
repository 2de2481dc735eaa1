"""The lead folds this table into MODELS."""

from collections.abc import Callable

from greenroom.kernels.backend import Forward
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights

MODELS: dict[str, Callable[[ModelConfig, Weights], Forward]] = {}
