"""The models, each written once against the ops interface."""

from collections.abc import Callable

from greenroom.kernels.backend import Forward
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models import deepseek_table, hybrid_table, minimax_table, sliding_table
from greenroom.workers.models.experts import llama_with_experts
from greenroom.workers.models.llama import Llama

# Mistral and the Qwens differ from Llama only in what their configurations switch on.
MODELS: dict[str, Callable[[ModelConfig, Weights], Forward]] = {
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
    "granitemoe": llama_with_experts,
    "mixtral": llama_with_experts,
    "qwen3_moe": llama_with_experts,
    **sliding_table.MODELS,
    **deepseek_table.MODELS,
    **hybrid_table.MODELS,
    **minimax_table.MODELS,
}
