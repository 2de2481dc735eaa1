"""Tiny checkpoints of architectures that are not built in. Their answers are not the same bit for bit."""

from functools import partial

from support.checkpoints import write_checkpoint

WINDOW = 20


def _lift_layer_norms(model):
    """GPT-2 does not call them norms, so they would be left near zero."""
    for name, parameter in model.named_parameters():
        if "ln_" in name and name.endswith("weight"):
            parameter += 1


def _strong_sinks(model):
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.normal_(2.0, 1.0)


TINY = {
    "gpt2": partial(
        write_checkpoint, family="gpt2", adjust=_lift_layer_norms, scale_attn_by_inverse_layer_idx=True
    ),
    "gemma2": partial(
        write_checkpoint,
        family="gemma2",
        head_dim=24,  # which a block pads
        sliding_window=WINDOW,
        attn_logit_softcapping=1.0,
        query_pre_attn_scalar=9,
    ),
    "granite_swa": partial(
        write_checkpoint,
        family="granite_swa",
        adjust=_strong_sinks,
        sliding_window=WINDOW,
        layer_types=["sliding_attention", "full_attention"],
    ),
    "minicpm3": partial(  # its keys are wider than its values
        write_checkpoint,
        family="minicpm3",
        num_key_value_heads=6,
        kv_lora_rank=16,
        q_lora_rank=16,
        qk_nope_head_dim=16,
        qk_rope_head_dim=8,
        v_head_dim=12,
    ),
}
