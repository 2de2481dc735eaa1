"""Finds a model on disk, or downloads it from the Hugging Face hub."""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from greenroom.spec.checkpoint import Checkpoint, read_checkpoint, read_model_config
from greenroom.spec.errors import SetupError
from greenroom.spec.safetensors_index import INDEX_FILE, weight_file_names

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "chat_template.jinja",
    INDEX_FILE,
]


def find_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    path = Path(model).expanduser()
    if path.is_dir():
        if revision:
            raise SetupError(f"{model} is a folder, which has no revisions.", "Leave out --revision.")
        return read_checkpoint(path.resolve())
    if path.exists() or not _HUB_ID.fullmatch(model):
        raise SetupError(
            f"{model!r} is neither a folder nor a Hugging Face model id.",
            "Give a model's folder, or an id such as HuggingFaceTB/SmolLM2-360M-Instruct.",
        )
    with _hub_errors(model):
        folder = _cached(model, revision) or _download(model, revision)
    return read_checkpoint(folder)


def _cached(model: str, revision: str | None) -> Path | None:
    """A model that is already here starts without a word to the network."""
    from huggingface_hub import try_to_load_from_cache  # slow to import, and a folder does not need it

    config = try_to_load_from_cache(model, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = ["tokenizer.json", "tokenizer_config.json", *weight_file_names(folder)]
    return folder if all((folder / name).exists() for name in needed) else None


def _download(model: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    log.info("Downloading %s", model)
    folder = Path(hf_hub_download(model, "config.json", revision=revision)).parent
    read_model_config(folder)  # an unsupported model is refused before its weights are fetched
    snapshot_download(model, revision=revision, allow_patterns=_SMALL_FILES)
    snapshot_download(model, revision=revision, allow_patterns=weight_file_names(folder))
    return folder


@contextlib.contextmanager
def _hub_errors(model: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's errors through, too
        status = getattr(getattr(error, "response", None), "status_code", None)
        status = status or getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise SetupError(
                f"{model!r} is not a folder, and the Hugging Face hub has no such model (HTTP {status}).",
                "Check the spelling and any --revision. For a gated or private model, set HF_TOKEN.",
            ) from None
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SetupError(
            f"Could not download {model!r}: {reason}",
            "Check the id, the network and the free disk space, or give a folder that holds the model.",
        ) from None
