"""What a checkpoint says about itself, apart from its weights and vocabulary."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from greenroom.spec.encoder_config import EncoderConfig, read_encoder_config
from greenroom.spec.errors import SetupError
from greenroom.spec.families import ENCODER_FAMILIES, parse_model_config
from greenroom.spec.families.shared import text_config
from greenroom.spec.model_config import ModelConfig
from greenroom.spec.quantization import Quantization, parse_quantization
from greenroom.spec.safetensors_index import TensorInfo, index_safetensors
from greenroom.spec.text_files import read_json_object

Task = Literal["generate", "embed", "score"]  # the last two are encoders'


class GenerationDefaults(msgspec.Struct, frozen=True):
    """What a request gets for the sampling fields that it leaves out."""

    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1.0
    top_k: Annotated[int, msgspec.Meta(lt=2**31)] = 0
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    max_new_tokens: Annotated[int, msgspec.Meta(gt=0, lt=2**31)] | None = None


class Checkpoint(msgspec.Struct, frozen=True):
    path: str
    config: ModelConfig
    tensors: dict[str, TensorInfo]
    eos_token_ids: tuple[int, ...] = ()
    defaults: GenerationDefaults = GenerationDefaults()
    format: str = "safetensors"  # which reader of tensors it needs
    quantization: Quantization | None = None  # of the format "quantized"
    task: Task = "generate"
    encoder: EncoderConfig | None = None  # with the other tasks


def read_model_config(folder: Path, backend: str | None = None) -> ModelConfig:
    path = folder / "config.json"
    if not path.exists():
        raise SetupError(f"{folder} has no config.json.", "Name a folder that holds a Hugging Face model.")
    raw = read_json_object(path)
    # This refuses what cannot run, before any weights are fetched.
    if parse_quantization(raw, str(path)) and raw.get("model_type") in ENCODER_FAMILIES:
        raise SetupError(
            f"{path} describes an encoder that is stored quantised, which is not supported.",
            "Use its original weights, with --quantization if you like.",
        )
    return parse_model_config(raw, str(path), backend)


def read_checkpoint(folder: Path, backend: str | None = None) -> Checkpoint:
    config = read_model_config(folder, backend)
    if config.family in ENCODER_FAMILIES:
        encoder = read_encoder_config(folder, config)
        task: Task = "score" if encoder.scores else "embed"
        return Checkpoint(str(folder), config, index_safetensors(folder), task=task, encoder=encoder)
    raw = read_json_object(folder / "config.json")
    generation_path = folder / "generation_config.json"
    generation = read_json_object(generation_path, optional=True)
    try:
        eos = _eos_ids(generation) + _eos_ids(raw) + _eos_ids(text_config(raw))
        given = {key: value for key, value in generation.items() if value is not None}
        defaults = msgspec.convert(given, GenerationDefaults)
    except msgspec.ValidationError as error:
        raise SetupError(f"{generation_path} is not usable: {error}.", "Correct that value.") from None
    eos_token_ids = tuple(sorted({token for token in eos if 0 <= token < config.vocab_size}))
    tensors = index_safetensors(folder)
    quantization = parse_quantization(raw, str(folder / "config.json"))
    if quantization is None and any(name.endswith((".qweight", ".weight_scale")) for name in tensors):
        raise SetupError(
            f"{folder} holds quantised weights, but its config.json has no quantization_config.",
            "Add one with the quant_method and settings that the weights were made with.",
        )
    format = "quantized" if quantization else "safetensors"
    return Checkpoint(str(folder), config, tensors, eos_token_ids, defaults, format, quantization)


def _eos_ids(raw: dict[str, Any]) -> list[int]:
    value = raw.get("eos_token_id")
    return [value] if isinstance(value, int) else msgspec.convert(value or [], list[int])
