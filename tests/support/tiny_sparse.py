"""A tiny MiniMax M3, whose indexer keeps 48 tokens."""

from support.checkpoints import write_checkpoint

MINIMAX = {
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "indexed_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5},
    "index_n_heads": 2,
    "index_head_dim": 24,
    "index_block_size": 16,
    "index_topk_blocks": 3,
    "intermediate_size": 32,
    "dense_intermediate_size": 96,
    "shared_intermediate_size": 64,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
}


def _adjust(model):
    for name, tensor in model.state_dict().items():
        if "norm" in name:
            tensor -= 1  # this family adds it
        elif "e_score_correction_bias" in name:
            tensor.normal_(0, 0.2)


def write_minimax(folder, **overrides):
    return write_checkpoint(folder, "minimax_m3_vl_text", adjust=_adjust, **MINIMAX | overrides)


TINY = {"minimax_m3": write_minimax}
