"""What makes an encoder's output one vector: `config.json`, and the files of sentence-transformers."""

from pathlib import Path, PurePosixPath
from typing import Literal

import msgspec

from greenroom.spec.errors import SetupError
from greenroom.spec.families.shared import Json
from greenroom.spec.model_config import ModelConfig, Size
from greenroom.spec.text_files import read_json_object, read_text

Pooling = Literal["first", "last", "mean", "max"]

_MODULES_FILE = "modules.json"
_INPUT_FILE = "sentence_bert_config.json"
_SETTINGS_FILE = "config_sentence_transformers.json"
# By their names in `pooling_mode`, and in the older `pooling_mode_*` switches.
_POOLINGS: dict[str, Pooling] = {
    "cls": "first",
    "cls_token": "first",
    "lasttoken": "last",
    "mean": "mean",
    "mean_tokens": "mean",
    "max": "max",
    "max_tokens": "max",
}
_EMBEDDERS = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])


class EncoderConfig(msgspec.Struct, frozen=True, kw_only=True):
    layer_norm_eps: float
    type_vocab_size: Size
    first_position: int  # the row of the position table that a sequence starts at
    max_seq_length: Size  # the longest input that the model's makers intend
    pooling: Pooling = "first"
    normalize: bool = False
    scores: bool = False  # it has a classifier with one output, and so reranks


class _Module(msgspec.Struct):
    type: str
    path: str

    @property
    def name(self) -> str:
        return self.type.rpartition(".")[2]

    @property
    def config_file(self) -> str:
        return str(PurePosixPath(self.path, "config.json"))


def encoder_file_names(folder: Path) -> list[str]:
    """The files that an encoder may have. The first names the last, so ask again once it is here."""
    pooling = [module.config_file for module in _modules(folder) if module.name == "Pooling"]
    return [_MODULES_FILE, _INPUT_FILE, _SETTINGS_FILE, *pooling]


def lowers_case(folder: Path) -> bool:
    """Whether sentence-transformers puts a text in lower case, whatever its tokenizer does."""
    return bool(read_json_object(folder / _INPUT_FILE, optional=True).get("do_lower_case"))


def read_encoder_config(folder: Path, config: ModelConfig) -> EncoderConfig:
    raw = read_json_object(folder / "config.json")
    inputs = read_json_object(folder / _INPUT_FILE, optional=True)
    try:
        # RoBERTa keeps the rows up to its padding token's id for padding.
        first_position = 0 if config.family == "bert" else raw.get("pad_token_id", 1) + 1
        positions = config.max_position_embeddings - first_position
        if not 0 < positions <= config.max_position_embeddings:
            raise ValueError("pad_token_id must be a row of the position table")
        tokenizer = read_json_object(folder / "tokenizer_config.json", optional=True)
        length = inputs.get("max_seq_length") or tokenizer.get("model_max_length") or positions
        fields = {
            "layer_norm_eps": raw.get("layer_norm_eps", 1e-12),
            "type_vocab_size": raw.get("type_vocab_size", 2),
            "first_position": first_position,
            "max_seq_length": int(min(length, positions)),
        }
        return msgspec.convert(fields | _head(folder, raw), EncoderConfig)
    except (ValueError, TypeError, AttributeError) as error:
        raise SetupError(f"{folder} does not describe a usable encoder: {error}.") from None


def _modules(folder: Path) -> list[_Module]:
    if not (path := folder / _MODULES_FILE).exists():
        return []
    try:
        modules = msgspec.json.decode(read_text(path), type=list[_Module])
    except msgspec.DecodeError as error:
        raise SetupError(f"{path} is not usable: {error}.", "Fix it, or download it again.") from None
    for module in modules:
        if module.path.startswith("/") or ".." in PurePosixPath(module.path).parts:
            raise SetupError(f"{path} names {module.path!r}, which is outside the model's folder.")
    return modules


def _head(folder: Path, raw: Json) -> Json:
    modules = _modules(folder)
    names = [module.name for module in modules]
    if names in _EMBEDDERS:
        return {"pooling": _pooling(folder / modules[1].config_file), "normalize": "Normalize" in names}
    if names not in ([], ["Transformer"]):
        raise SetupError(
            f"{folder / _MODULES_FILE} has the modules {', '.join(names)}, which Greenroom does not support.",
            "Use a model with a Transformer, then Pooling, then at most Normalize.",
        )
    if any(name.endswith("ForSequenceClassification") for name in raw.get("architectures") or ()):
        _check_classifier(folder, raw)
        return {"scores": True}
    return {"pooling": "mean"}  # as sentence-transformers does with a bare encoder


def _pooling(path: Path) -> Pooling:
    raw, prefix = read_json_object(path), "pooling_mode_"
    switched_on = [key.removeprefix(prefix) for key, on in raw.items() if key.startswith(prefix) and on]
    given = raw.get("pooling_mode") or switched_on or "mean"
    mode = given if isinstance(given, str) else " + ".join(given)
    if mode not in _POOLINGS:
        raise SetupError(
            f"{path} asks for the pooling {mode!r}, which Greenroom does not support.",
            "Use a model with one of: mean, cls, max, lasttoken.",
        )
    return _POOLINGS[mode]


def _check_classifier(folder: Path, raw: Json) -> None:
    """A score is the sigmoid of one logit. It must be what the model was trained to give, or its like."""
    if (labels := len(raw.get("id2label") or ()) or raw.get("num_labels", 2)) != 1:
        raise SetupError(
            f"{folder} is a classifier with {labels} labels, and reranking needs one score.",
            "Use a cross-encoder with one label.",
        )
    activation = (
        read_json_object(folder / _SETTINGS_FILE, optional=True).get("activation_fn")
        or (raw.get("sentence_transformers") or {}).get("activation_fn")
        or raw.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if activation.rpartition(".")[2] not in ("Sigmoid", "Identity"):
        raise SetupError(
            f"{folder} passes its score through {activation}, which Greenroom does not support.",
            "Use a cross-encoder whose activation is Sigmoid or Identity.",
        )
