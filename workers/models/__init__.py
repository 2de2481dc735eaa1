"""The models, each written once against the ops interface."""

from collections.abc import Callable

from greenroom.kernels.backend import Forward
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.deepseek import Deepseek
from greenroom.workers.models.deepseek_v4 import DeepseekV4
from greenroom.workers.models.experts import llama_with_experts
from greenroom.workers.models.gemma import Gemma
from greenroom.workers.models.gpt_oss import gpt_oss
from greenroom.workers.models.granite_hybrid import granite_hybrid
from greenroom.workers.models.kimi_linear import kimi_linear
from greenroom.workers.models.llama import Llama
from greenroom.workers.models.minimax import minimax_m3
from greenroom.workers.models.qwen3_5 import qwen3_5

# Mistral and the Qwens differ from Llama only in what their configurations switch on.
MODELS: dict[str, Callable[[ModelConfig, Weights], Forward]] = {
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
    "granitemoe": llama_with_experts,
    "mixtral": llama_with_experts,
    "qwen3_moe": llama_with_experts,
    "gemma3": Gemma,
    "gemma3_text": Gemma,
    "gpt_oss": gpt_oss,
    "deepseek_v3": Deepseek,
    "deepseek_v32": Deepseek,
    "deepseek_v4": DeepseekV4,
    "glm_moe_dsa": Deepseek,
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"), qwen3_5),
    "granitemoehybrid": granite_hybrid,
    "kimi_linear": kimi_linear,
    "minimax_m3_vl": minimax_m3,
    "minimax_m3_vl_text": minimax_m3,
}
