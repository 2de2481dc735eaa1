"""Tiny checkpoints of the families that keep states."""

from functools import partial

from support.checkpoints import write_checkpoint


def _spread_decays(model):
    """Some heads remember for hundreds of tokens, so that a state lost at any block's edge shows."""
    import torch

    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-6, 0, tensor.numel()).view(tensor.shape))
        elif name.endswith(("conv1d.weight", "dt_bias", ".D", "e_score_correction_bias")):
            tensor.normal_(0, 0.5)
        elif "norm" in name and "linear_attn" not in name and "qwen" in model.config.model_type:
            tensor -= 1  # which the model adds


_write = partial(write_checkpoint, adjust=_spread_decays, num_hidden_layers=3, hidden_size=64)
LAYERS = ["linear_attention", "full_attention", "linear_attention"]
QWEN = {
    "layer_types": LAYERS,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
QWEN_EXPERTS = QWEN | {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
GRANITE = {
    "layer_types": LAYERS,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "shared_intermediate_size": 48,
    "num_local_experts": 5,
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
GRANITE_DENSE = GRANITE | {
    "num_local_experts": 0,
    "position_embedding_type": "rope",
    "mamba_conv_bias": False,
}
KIMI = {
    "layer_types": LAYERS,
    "num_attention_heads": 2,
    "linear_num_heads": 2,
    "linear_head_dim": 16,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}

TINY = {
    "qwen3_5": partial(_write, family="qwen3_5_text", **QWEN),
    "qwen3_5_moe": partial(_write, family="qwen3_5_moe_text", **QWEN_EXPERTS),
    "qwen3_next": partial(_write, family="qwen3_next", mlp_only_layers=[1], **QWEN_EXPERTS),
    "granite_hybrid": partial(_write, family="granitemoehybrid", **GRANITE),
    "granite_hybrid_dense": partial(_write, family="granitemoehybrid", **GRANITE_DENSE),
    "kimi_linear": partial(_write, family="kimi_linear", **KIMI),
}
