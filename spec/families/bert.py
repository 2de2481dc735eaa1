"""The encoders. The rest of their description is in encoder_config.py."""

from greenroom.spec.families.shared import Json, shared_fields


def bert(raw: Json) -> Json:
    if raw.get("position_embedding_type", "absolute") != "absolute" or raw.get("is_decoder"):
        raise ValueError("an encoder needs position_embedding_type 'absolute', and is_decoder false")
    if raw["hidden_size"] % raw["num_attention_heads"]:
        raise ValueError("num_attention_heads must divide hidden_size")
    return shared_fields(raw, activation="gelu")
