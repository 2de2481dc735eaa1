import blake3
import msgspec

from greenroom.spec.families import parse_model_config

RAW = {
    "model_type": "granitemoe",
    "vocab_size": 403,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 4096,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
}


def digest(raw):
    return blake3.blake3(msgspec.msgpack.encode(parse_model_config(raw, "").identity())).hexdigest()[:16]


def test_a_model_keeps_the_identity_under_which_its_blocks_were_stored():
    assert digest(RAW) == "90954a3e42e1b935"


def test_each_newer_field_that_changes_answers_changes_the_identity():
    raw = RAW | {"model_type": "qwen3_moe", "moe_intermediate_size": 64}
    changes = [{}, {"norm_topk_prob": True}, {"mlp_only_layers": [1]}, {"moe_intermediate_size": 32}]
    assert len({digest(raw | change) for change in changes}) == len(changes)
