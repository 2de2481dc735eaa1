"""A LoRA adapter in PEFT's format, read from its configuration and its tensors' header."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import blake3
import msgspec

from greenroom.spec.errors import SetupError
from greenroom.spec.safetensors_index import TensorInfo, index_file
from greenroom.spec.text_files import read_json_object

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
# Ids are in the keys of stored blocks. Raise this with any change to what an adapter computes.
_ID_VERSION = 1
_ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_MERGE = "Merge the adapter into its model with PEFT's merge_and_unload, and serve that."
_SAVE_AGAIN = "Save the adapter again with PEFT's save_pretrained."

# Settings that only describe the adapter, steer its training, or choose what the file's tensors show anyway.
# Any other must be unset, so that a variant which PEFT adds later is refused and not run as plain LoRA.
_INERT_SETTINGS = frozenset(
    """auto_mapping peft_version revision inference_mode runtime_config lora_dropout eva_config
    target_modules exclude_modules layers_to_transform layers_pattern megatron_core qalora_group_size
    ensure_weight_tying loftq_config corda_config astra_config lora_ga_config""".split()  # noqa: SIM905
)
# The others, such as PiSSA, change the model's own weights as they begin.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")

Rank = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


class _Config(msgspec.Struct):
    """With PEFT's defaults."""

    peft_type: str
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    bias: str = "none"
    init_lora_weights: bool | str = True


class LowRank(NamedTuple):
    """What one module gains: scale * B(A x)."""

    a: TensorInfo  # [rank][inputs]
    b: TensorInfo  # [outputs][rank]
    scale: float


def read_tensor(info: TensorInfo) -> bytes:
    try:
        with Path(info.path).open("rb") as file:
            file.seek(info.start)
            data = file.read(info.end - info.start)
    except OSError as error:
        raise SetupError(f"Cannot read {info.path}: {error.strerror}.", "Check its permissions.") from None
    if len(data) != info.end - info.start:
        raise SetupError(f"{info.path} changed while it was read.", "Load it once it is written.")
    return data


class Adapter(NamedTuple):
    path: str
    base: str  # the model that it says it was trained on, if it does
    modules: dict[str, LowRank]  # by their names in transformers

    @property
    def rank(self) -> int:
        return max(module.a.shape[0] for module in self.modules.values())

    def content_id(self, read: Callable[[TensorInfo], bytes] = read_tensor) -> str:
        """A hash of all that decides its answers, and of nothing else. It reads every tensor."""
        hasher = blake3.blake3(f"lora/{_ID_VERSION}".encode())
        for name, (a, b, scale) in sorted(self.modules.items()):
            hasher.update(json.dumps([name, scale, a.dtype, a.shape, b.dtype, b.shape]).encode())
            hasher.update(read(a)).update(read(b))
        return hasher.hexdigest()


def read_adapter(folder: Path) -> Adapter:
    """Whether it fits a model is for workers/adapters/ to say."""
    config = _read_config(_file(folder, CONFIG_FILE, "Name a folder that PEFT's save_pretrained wrote."))
    path = _file(folder, WEIGHTS_FILE, "Save the adapter as safetensors; pickled files are never loaded.")
    try:
        tensors = index_file(path)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.", "Check its permissions.") from None
    pairs: dict[str, dict[str, TensorInfo]] = {}
    for name, info in sorted(tensors.items()):
        if not (match := _TENSOR.fullmatch(name)):
            raise SetupError(f"{path} holds {name}, which is not a linear layer's lora_A or lora_B.", _MERGE)
        _check_tensor(name, info)
        if pairs.setdefault(match[1], {}).setdefault(match[2], info) is not info:
            raise SetupError(f"{path} holds lora_{match[2]} of {match[1]} twice.", _SAVE_AGAIN)
    if not pairs:
        raise SetupError(f"{path} holds no tensors.", _SAVE_AGAIN)
    modules = {name: _low_rank(name, pair, config, folder) for name, pair in pairs.items()}
    return Adapter(str(folder), config.base_model_name_or_path or "", modules)


def _file(folder: Path, name: str, cure: str) -> Path:
    try:
        if (folder / name).is_file():
            return folder / name
        cause = f"{folder} has no {name}." if folder.is_dir() else f"There is no folder {folder}."
    except OSError as error:
        cause = f"Cannot read {folder}: {error.strerror}."
    raise SetupError(cause, cure)


def _read_config(path: Path) -> _Config:
    raw = read_json_object(path)
    if (kind := raw.get("peft_type")) != "LORA":
        raise SetupError(f"{path} has the peft_type {kind!r}, and only 'LORA' is supported.", _MERGE)
    try:
        config = msgspec.convert(raw, _Config)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path} is not usable: {error}.", "Correct that value.") from None
    known = _INERT_SETTINGS.union(_Config.__struct_fields__)
    refused: dict[str, Any] = {name: value for name, value in raw.items() if value and name not in known}
    for name, allowed in (
        ("bias", ("none",)),
        ("task_type", (None, "CAUSAL_LM")),
        ("init_lora_weights", _PLAIN_INITIALISATIONS),
    ):
        if getattr(config, name) not in allowed:
            refused[name] = getattr(config, name)
    if refused:
        settings = " and ".join(f"{name} to {json.dumps(value)[:80]}" for name, value in refused.items())
        raise SetupError(
            f"{path} sets {settings}, which is not supported.",
            f"{_MERGE} If that key changes no answer, remove it.",
        )
    return config


def _check_tensor(name: str, info: TensorInfo) -> None:
    if info.dtype not in _ITEM_BYTES:
        raise SetupError(
            f"The tensor {name} in {info.path} has the type {info.dtype}.",
            f"Save it as one of: {', '.join(_ITEM_BYTES)}.",
        )
    if len(info.shape) != 2 or min(info.shape) < 1:
        raise SetupError(f"The tensor {name} in {info.path} has the shape {info.shape}.", _SAVE_AGAIN)
    if info.start < 0 or info.end - info.start != info.elements * _ITEM_BYTES[info.dtype]:
        raise SetupError(f"The tensor {name} in {info.path} is damaged.", _SAVE_AGAIN)


def _low_rank(name: str, pair: dict[str, TensorInfo], config: _Config, folder: Path) -> LowRank:
    if missing := {"A", "B"} - pair.keys():
        raise SetupError(f"{folder / WEIGHTS_FILE} lacks lora_{missing.pop()} of {name}.", _SAVE_AGAIN)
    try:
        rank = _by_pattern(config.rank_pattern, name, config.r)
        alpha = _by_pattern(config.alpha_pattern, name, config.lora_alpha)
    except (re.error, OverflowError) as error:
        raise SetupError(
            f"{folder / CONFIG_FILE} has a key that is not a regular expression: {error}.",
            "Correct rank_pattern or alpha_pattern.",
        ) from None
    a, b = pair["A"], pair["B"]
    if not a.shape[0] == b.shape[1] == rank:
        raise SetupError(
            f"{folder / CONFIG_FILE} gives {name} the rank {rank}, but A is {a.shape} and B {b.shape}.",
            _SAVE_AGAIN,
        )
    if not math.isfinite(alpha):
        raise SetupError(f"{folder / CONFIG_FILE} gives {name} the alpha {alpha}.", "Correct that value.")
    return LowRank(a, b, alpha / (math.sqrt(rank) if config.use_rslora else rank))


def _by_pattern(patterns: dict[str, Any] | None, module: str, default: float) -> float:
    """The first key that matches the name's end, from a dot on, decides."""
    matching = (value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(matching, default)
