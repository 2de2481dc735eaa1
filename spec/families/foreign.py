"""Any other decoder, which the transformers back end runs.

This reads what the launcher and the actors need without importing transformers. The vocabulary's size and
the context's length are exact. The rest is for estimates: the worker learns the cache's shape from the model.
"""

from importlib.util import find_spec

import blake3
import msgspec

from greenroom.spec.errors import SetupError
from greenroom.spec.families.shared import Json, text_config

TRANSFORMERS = "transformers"  # the back end, and the `family` of a ModelConfig that only it can run
_SPELLINGS = {
    "vocab_size": (),
    "hidden_size": ("n_embd", "d_model"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size", "decoder_ffn_dim", "dff"),
    "num_hidden_layers": ("decoder_layers", "n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("decoder_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"),
    "num_key_value_heads": ("num_kv_heads",),
    "head_dim": ("kv_channels",),
    "max_position_embeddings": ("n_positions", "max_seq_len", "n_ctx"),
}
_OTHER_TASKS = ("Model", "Classification", "MaskedLM")  # how the names of such classes end


def require_transformers(why: str) -> None:
    if find_spec("transformers") is None:
        raise SetupError(
            f"{why} needs the transformers back end, which is not installed.",
            "Install Greenroom with its extra: pip install 'greenroom[transformers]'.",
        )


def _sizes(raw: Json) -> dict[str, int]:
    text, sizes = text_config(raw), {}
    for name, others in _SPELLINGS.items():
        if value := next((text[key] for key in (name, *others) if text.get(key)), None):
            sizes[name] = max(value) if isinstance(value, list) else value  # some give one for each layer
    return sizes


def obstacle(raw: Json) -> str | None:
    """What rules a model out at a glance. The worker looks closer."""
    classes, sizes = raw.get("architectures") or (), _sizes(raw)
    if raw.get("is_encoder_decoder"):
        return "it is an encoder-decoder"
    if classes and all(name.endswith(_OTHER_TASKS) and not name.endswith("HeadModel") for name in classes):
        return f"{classes[0]} does not generate text"
    if not sizes.keys() & {"num_attention_heads", "num_key_value_heads"}:
        return "it names no attention heads"
    if "max_position_embeddings" not in sizes:
        return "it names no context length, like the models with ALiBi or a recurrent state"
    if not sizes.keys() >= {"hidden_size", "num_hidden_layers"}:
        return "it does not name the number and the width of its layers"
    return None


def foreign(raw: Json) -> Json:
    sizes = _sizes(raw)
    heads = sizes.get("num_attention_heads") or sizes["num_key_value_heads"]
    usual = {
        "vocab_size": sizes["vocab_size"],
        "intermediate_size": 4 * sizes["hidden_size"],
        "num_attention_heads": heads,
        "num_key_value_heads": 1 if text_config(raw).get("multi_query") else heads,
        "head_dim": sizes["hidden_size"] // heads,
    }
    # Any setting may change the answers, so block keys cover them all.
    settings = blake3.blake3(msgspec.json.encode(raw, order="sorted")).hexdigest()
    own = {
        "family": TRANSFORMERS,
        "rope": {},
        "windows": [None] * sizes["num_hidden_layers"],
        "details": {"model_type": raw["model_type"], "settings": settings},
    }
    return usual | sizes | own
