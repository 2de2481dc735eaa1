"""Finds transformers' class for a checkpoint, and refuses what its configuration alone rules out.

`python -m greenroom.kernels.transformers.vetting FOLDER` prints the refusal, if there is one.
"""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from greenroom.spec.errors import SetupError
from greenroom.spec.text_files import read_json_object

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_FIXED_ROPE_TYPES = {"default", "linear", "llama3", "yarn", "proportional"}


class UnservableError(Exception):
    """Its text ends the sentence "The transformers back end cannot serve X: ..."."""


@contextlib.contextmanager
def refusing(folder: Path) -> Iterator[None]:
    """A model that stumbles over what we hand it does something that we do not provide for."""
    try:
        yield
    except (SetupError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300].rstrip(".")
        if not isinstance(error, UnservableError):
            reason = f"transformers failed with {type(error).__name__}: {reason}"
        raise SetupError(
            f"The transformers back end cannot serve {folder}: {reason}.",
            "Use another model: docs/models.md says which kinds are served.",
        ) from error


def find_model_class(folder: Path) -> tuple[Any, Any]:
    """The class and its configuration. Both are transformers' own: a checkpoint's code is never run."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    raw = read_json_object(folder / "config.json")
    kind = raw["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise UnservableError(
            f"transformers {transformers.__version__} does not know the architecture {kind!r}, "
            "and a checkpoint's own code is never run"
        )
    if raw.get("quantization_config") or raw.get("compression_config"):
        raise UnservableError("its weights are stored quantised")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if config.is_encoder_decoder:
        raise UnservableError(f"{kind!r} is an encoder-decoder")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnservableError(f"transformers has no decoder of text for the architecture {kind!r}")
    model_class, text = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config.get_text_config()
    layers = {kind for name in ("layer_types", "block_types") for kind in getattr(text, name, None) or ()}
    if others := layers - _ATTENTION_LAYERS:
        raise UnservableError(
            f"its {min(others)!r} layers keep a state or an index, not keys and values alone"
        )
    if getattr(text, "alibi", False):
        raise UnservableError("it uses ALiBi")
    if not model_class._can_set_attn_implementation():
        raise UnservableError("its attention bypasses transformers' attention interface")
    config = text if model_class.config_class is type(text) else config
    # With these a config.json could name kernels to fetch and run, or weights that we have not hashed.
    config._attn_implementation = config._experts_implementation = config.transformers_weights = None
    return model_class, config


def check_rope(config: Any, max_length: int) -> None:
    """A cached key must not depend on how long its sequence, or another in the step, will become."""
    text = config.get_text_config()
    given = getattr(text, "rope_parameters", None) or {}
    for rope in [each for each in given.values() if isinstance(each, dict)] or [given]:
        kind = rope.get("rope_type", "default")
        if kind in _FIXED_ROPE_TYPES:
            continue
        if kind not in ("dynamic", "longrope"):
            raise UnservableError(f"its RoPE scaling {kind!r} may depend on a sequence's length")
        # Each leaves the frequencies alone up to a length.
        fixed = rope["original_max_position_embeddings"] if kind == "longrope" else None
        if max_length > (fixed := fixed or text.max_position_embeddings):
            raise SetupError(
                f"RoPE scaling {kind!r} changes every key once a sequence is longer than {fixed} tokens, "
                "but cached keys must not depend on a sequence's length.",
                f"Add --max-model-len {fixed}.",
            )


if __name__ == "__main__":
    try:
        with refusing(Path(sys.argv[1])):
            find_model_class(Path(sys.argv[1]))
    except SetupError as refusal:
        print(refusal)
        sys.exit(1)
