"""Tiny checkpoints with latent attention. Their windows and selections are shorter than the prompts."""

from functools import partial

import torch

from support.checkpoints import write_checkpoint

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512, "rope_theta": 10000.0}
LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0},
}
# With fewer heads, many scores would be exactly 0, and transformers breaks ties in no set way.
INDEXER = {"index_n_heads": 20, "index_head_dim": 16, "index_topk": 24}
COMPRESSED = INDEXER | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 1,
    "intermediate_size": 32,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 16,
    "sliding_window": 20,
    "index_topk": 6,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,
    "rope_parameters": YARN,
}


def randomise_buffers(model):
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2)
        elif name.endswith("tid2eid"):
            order = torch.rand(len(buffer), model.config.n_routed_experts).argsort(1)
            buffer.copy_(order[:, : buffer.shape[1]])
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "position_bias", "hc.base")):
            parameter.normal_(0, 1)


def tiny(family, **shape):
    return partial(write_checkpoint, family=family, adjust=randomise_buffers, **shape)


TINY = {
    "deepseek_v3": tiny("deepseek_v3", **LATENT),
    "deepseek_v32": tiny("deepseek_v32", **LATENT | INDEXER),
    "deepseek_v4": tiny("deepseek_v4", **COMPRESSED),
    "glm_moe_dsa": tiny(
        "glm_moe_dsa",
        **LATENT | INDEXER | {"n_group": 1, "topk_group": 1},
        num_hidden_layers=3,
        indexer_types=["full", "shared", "full"],
    ),
}
