"""Reading an encoder's description, and refusing what would give other vectors than its makers'."""

import pytest
from tokenizers import Tokenizer, models, normalizers

from greenroom.spec.checkpoint import read_model_config
from greenroom.spec.encoder_config import read_encoder_config
from greenroom.spec.errors import SetupError
from greenroom.spec.vocabulary import load_vocabulary
from support.encoders import SHAPE, write_json, write_modules

CONFIG = SHAPE | {"model_type": "bert", "vocab_size": 100, "max_position_embeddings": 512}
CLASSIFIER = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}


def read(folder, **fields):
    write_json(folder / "config.json", CONFIG | fields)
    return read_encoder_config(folder, read_model_config(folder))


def test_a_bare_encoder_is_mean_pooled(tmp_path):
    encoder = read(tmp_path)
    assert (encoder.pooling, encoder.normalize, encoder.scores) == ("mean", False, False)


@pytest.mark.parametrize(
    ("switch", "pooling"),
    [("cls_token", "first"), ("mean_tokens", "mean"), ("max_tokens", "max"), ("lasttoken", "last")],
)
def test_the_older_switches_are_read(tmp_path, switch, pooling):
    write_modules(tmp_path, {"pooling_mode_mean_tokens": False} | {f"pooling_mode_{switch}": True})
    assert read(tmp_path).pooling == pooling


def test_the_length_is_the_makers_or_the_tokenizers_or_the_tables(tmp_path):
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 1e30})
    assert read(tmp_path).max_seq_length == 512
    assert read(tmp_path, model_type="roberta").max_seq_length == 510
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 400})
    assert read(tmp_path).max_seq_length == 400
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 128})
    assert read(tmp_path).max_seq_length == 128


@pytest.mark.parametrize(
    ("pooling", "later", "named"),
    [
        ({"pooling_mode": "weightedmean"}, [], "weightedmean"),
        ({"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, [], r"cls_token \+ max_tokens"),
        ({}, ["Dense", "Normalize"], "Dense"),
    ],
)
def test_other_modules_are_refused_by_name(tmp_path, pooling, later, named):
    write_modules(tmp_path, pooling, *later)
    with pytest.raises(SetupError, match=named):
        read(tmp_path)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"hidden_act": "relu"}, "relu"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"num_attention_heads": 7}, "must divide hidden_size"),
        ({"layer_norm_eps": "small"}, "layer_norm_eps"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32}}, "stored quantised"),
        (CLASSIFIER | {"id2label": {"0": "no", "1": "yes"}}, "2 labels"),
        (CLASSIFIER | {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}, "Tanh"),
    ],
)
def test_other_models_are_refused_by_name(tmp_path, fields, named):
    with pytest.raises(SetupError, match=named):
        read(tmp_path, **fields)


@pytest.mark.parametrize("modules", [{}, [{"type": "Pooling", "path": "../elsewhere"}]])
def test_a_damaged_list_of_modules_is_refused(tmp_path, modules):
    write_json(tmp_path / "modules.json", modules)
    with pytest.raises(SetupError, match=r"modules\.json"):
        read(tmp_path)


@pytest.mark.parametrize("lowers", [False, True])
def test_lower_case_is_applied_where_the_tokenizer_keeps_case(tmp_path, lowers):
    write_json(tmp_path / "sentence_bert_config.json", {"do_lower_case": lowers})
    tokenizer = Tokenizer(models.WordLevel({"A": 0, "a": 1}, "A"))
    tokenizer.normalizer = normalizers.Strip()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert read(tmp_path).pooling == "mean"
    assert [load_vocabulary(tmp_path).encode(text, False) for text in (" A", " a")] == [[int(lowers)], [1]]
