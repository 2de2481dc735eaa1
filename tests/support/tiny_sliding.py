"""Tiny Gemma 3 and gpt-oss checkpoints, whose windows are far shorter than the tests' sequences."""

from functools import partial

from support.checkpoints import write_checkpoint

WINDOW = 21  # not a whole number of blocks
GEMMA = {
    "num_hidden_layers": 3,
    "sliding_window_pattern": 3,
    "sliding_window": WINDOW,
    "head_dim": 32,
    "query_pre_attn_scalar": 24,
    "rope_theta": 50000.0,
    "rope_local_base_freq": 300.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GPT_OSS = {
    "sliding_window": WINDOW,
    "head_dim": 32,
    "intermediate_size": 64,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
    "max_position_embeddings": 131072,
}


def _center_norms(model):
    """Gemma adds 1 to them."""
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter -= 1


def spread_sinks(model):
    for layer in model.model.layers:
        layer.self_attn.sinks.normal_(2.0, 2.0)


TINY = {
    "gemma3_text": partial(write_checkpoint, family="gemma3_text", adjust=_center_norms, **GEMMA),
    "gpt_oss": partial(write_checkpoint, family="gpt_oss", adjust=spread_sinks, **GPT_OSS),
}
