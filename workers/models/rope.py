"""RoPE's frequencies, under the scalings that do not depend on a sequence's length."""

import math

import numpy as np

from greenroom.kernels.weights import Array
from greenroom.spec.model_config import ModelConfig, RopeConfig

NO_ROPE = (np.zeros(1, np.float32), 1.0)  # one pair, which stands still


def rope_frequencies(config: ModelConfig, rope: RopeConfig | None = None) -> tuple[Array, float]:
    """Radians per position for each pair of channels, and the factor on the rotation's length."""
    rope, dim = rope or config.rope, config.rotary_dim or config.head_dim
    trained = rope.original_max_position_embeddings or config.max_position_embeddings
    factor = rope.factor or config.max_position_embeddings / trained
    # Rounded as in training: the last bit of a frequency matters after thousands of positions.
    exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
    frequencies = 1 / (rope.rope_theta ** exponents.astype(np.float64)).astype(np.float32)

    # Each scaling slows some pairs down by `factor`. They differ in which, and by how much of it.
    slowed: Array | float = 0.0
    length = 1.0
    if rope.rope_type == "linear":
        slowed = 1.0
    elif rope.rope_type == "llama3":
        turns = trained * frequencies / (2 * math.pi)
        slowed = 1 - _ramp(turns, rope.low_freq_factor, rope.high_freq_factor)
    elif rope.rope_type == "yarn":
        slowed, length = _yarn_share(rope, dim, trained), _yarn_length(rope, factor)
    scaled = frequencies / factor * slowed + frequencies * (1 - slowed)
    if rope.divisors:
        scaled = scaled / np.array(rope.divisors, np.float32)
    return scaled.astype(np.float32), length


def _ramp(x: Array, low: float, high: float) -> Array:
    ramp: Array = np.clip((x - low) / ((high - low) or 1e-3), 0, 1)
    return ramp


def _yarn_share(rope: RopeConfig, dim: int, trained: int) -> Array:
    """Pairs that turned often in training keep their speed; those that barely turned are slowed."""
    first, last = (
        dim / 2 * math.log(trained / (2 * math.pi * turns), rope.rope_theta)
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    return _ramp(np.arange(dim // 2, dtype=np.float32), max(first, 0), min(last, dim - 1))


def _yarn_length(rope: RopeConfig, factor: float) -> float:
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
