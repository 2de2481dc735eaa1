"""Finds a model on disk, or downloads it from the Hugging Face hub."""

import contextlib
import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from greenroom.spec.checkpoint import Checkpoint, read_checkpoint, read_model_config
from greenroom.spec.encoder_config import encoder_file_names, read_encoder_config
from greenroom.spec.errors import SetupError
from greenroom.spec.families import ENCODER_FAMILIES
from greenroom.spec.families.foreign import TRANSFORMERS
from greenroom.spec.gguf_checkpoint import read_gguf_checkpoint
from greenroom.spec.gguf_header import part_names
from greenroom.spec.head_config import HeadCheckpoint
from greenroom.spec.head_formats import OWN_LAYERS, is_head, read_head, read_head_config, read_own_layers
from greenroom.spec.safetensors_index import INDEX_FILE, weight_file_names
from greenroom.spec.text_files import read_json_object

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


def find_checkpoint(model: str, revision: str | None = None, backend: str | None = None) -> Checkpoint:
    """The transformers back end, if it is named, also takes settings that a built-in family refuses."""
    if path := _local(model, revision):
        return read_checkpoint(path, backend) if path.is_dir() else read_gguf_checkpoint(path)
    repo, file = _hub_name(model)
    with _hub_errors(repo):
        path = _folder(repo, revision, backend) if file is None else _gguf_file(repo, file, revision)
    return read_checkpoint(path, backend) if file is None else read_gguf_checkpoint(path)


def find_drafter(name: str, target: Checkpoint) -> Checkpoint | HeadCheckpoint:
    """A head for `target`, or else a draft model."""
    if name == OWN_LAYERS:
        return read_own_layers(target)
    path = _local(name, None)
    is_gguf = not path.is_dir() if path else _hub_name(name)[1] is not None
    if is_gguf or not is_head(read_json_object(config := find_config(name), optional=True)):
        return find_checkpoint(name)
    folder = config.parent
    if not path and not all((folder / file).exists() for file in weight_file_names(folder)):
        from huggingface_hub import snapshot_download

        read_head_config(folder, target)  # one that cannot run is refused before its weights are fetched
        log.info("Downloading %s", name)
        with _hub_errors(name):
            folder = Path(snapshot_download(name, allow_patterns=["config.json", INDEX_FILE]))
            snapshot_download(name, allow_patterns=weight_file_names(folder))
    return read_head(folder, target)


def find_config(model: str, revision: str | None = None) -> Path:
    """A config.json or a GGUF file. No weights are downloaded."""
    if path := _local(model, revision):
        return path / "config.json" if path.is_dir() else path
    repo, file = _hub_name(model)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with _hub_errors(repo):
        cached = try_to_load_from_cache(repo, "config.json" if file is None else file, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        if file is not None:
            raise SetupError(
                f"{model} is not downloaded, and a GGUF file's configuration cannot be fetched by itself.",
                "Name the model that it was made from, with --quantization, or download it first.",
            )
        return Path(hf_hub_download(repo, "config.json", revision=revision))


def _local(model: str, revision: str | None) -> Path | None:
    path = Path(model).expanduser()
    if not os.path.exists(path):  # noqa: PTH110 (pathlib raises on a name that is too long)
        return None
    if revision:
        raise SetupError(f"{model} is on this machine, so it has no revisions.", "Leave out --revision.")
    # A file's links are not followed: the parts of a split model find each other by name.
    return path.resolve() if path.is_dir() else path.absolute()


def _hub_name(model: str) -> tuple[str, str | None]:
    """The repository, and its GGUF file if one is named."""
    repo, colon, file = model.partition(":")
    if not _HUB_ID.fullmatch(repo) or (repo.endswith((".gguf", ".json")) and not colon):
        raise SetupError(
            f"{model!r} is neither a folder, a file nor a Hugging Face model id.",
            "Give a model's folder, a GGUF file, an id such as HuggingFaceTB/SmolLM2-360M-Instruct, "
            "or ID:FILE.gguf.",
        )
    return repo, file if colon else None


def _gguf_file(repo: str, file: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache

    names = part_names(file)
    cached = [try_to_load_from_cache(repo, name, revision=revision) for name in names]
    if file.endswith(".gguf") and all(isinstance(path, str) for path in cached):
        return Path(str(cached[0]))
    offered = sorted(name for name in list_repo_files(repo, revision=revision) if name.endswith(".gguf"))
    if file not in offered:
        raise SetupError(
            f"{repo} has no GGUF file {file!r}.",
            f"Use one of: {', '.join(offered)}." if offered else f"It has none at all. Give {repo} alone.",
        )
    log.info("Downloading %s from %s", file, repo)
    paths = [hf_hub_download(repo, name, revision=revision) for name in names]
    return Path(paths[0])


def _folder(model: str, revision: str | None, backend: str | None) -> Path:
    return _cached(model, revision, backend) or _download(model, revision, backend)


def _cached(model: str, revision: str | None, backend: str | None) -> Path | None:
    """A model that is already here starts without a word to the network."""
    from huggingface_hub import try_to_load_from_cache  # slow to import, and a folder does not need it

    config = try_to_load_from_cache(model, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = ["tokenizer.json", "tokenizer_config.json", *weight_file_names(folder)]
    if not all((folder / name).exists() for name in needed):
        return None
    # Another library may have fetched the weights alone, and without these the pooling would be a guess.
    # The cache also remembers the files that a repository lacks.
    is_encoder = read_model_config(folder, backend).family in ENCODER_FAMILIES
    described = encoder_file_names(folder) if is_encoder else []
    known = all(try_to_load_from_cache(model, name, revision=revision) is not None for name in described)
    return folder if known else None


def _download(model: str, revision: str | None, backend: str | None) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    log.info("Downloading %s", model)
    folder = Path(hf_hub_download(model, "config.json", revision=revision)).parent
    # An unsupported model is refused before its weights are fetched.
    config = read_model_config(folder, backend)
    if config.family == TRANSFORMERS:
        _ask_transformers(folder)
    snapshot_download(model, revision=revision, allow_patterns=_SMALL_FILES)
    if config.family in ENCODER_FAMILIES:
        _download_encoder_files(model, revision, folder)
        read_encoder_config(folder, config)
    snapshot_download(model, revision=revision, allow_patterns=weight_file_names(folder))
    return folder


def _ask_transformers(folder: Path) -> None:
    """In a process of its own, so that the launcher holds neither it nor torch."""
    command = [sys.executable, "-P", "-m", "greenroom.kernels.transformers.vetting", str(folder)]
    asked = subprocess.run(command, capture_output=True, text=True, check=False)
    if asked.returncode and (refusal := asked.stdout.strip()):  # the worker will report any other failure
        raise SetupError(refusal)


def _download_encoder_files(model: str, revision: str | None, folder: Path) -> None:
    from huggingface_hub import snapshot_download

    asked: list[str] = []
    while (names := encoder_file_names(folder)) != asked:
        snapshot_download(model, revision=revision, allow_patterns=names)
        asked = names
    # The client's own note of a missing file, which it writes only if asked for that file by name,
    # and then not behind every mirror.
    for name in (name for name in asked if not (folder / name).exists()):
        note = folder.parents[1] / ".no_exist" / folder.name / name
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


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
                "Check the spelling and any --revision. For a gated or private model, set HF_TOKEN. "
                "For a repository of GGUF files, name one: ID:FILE.gguf.",
            ) from None
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SetupError(
            f"Could not download {model!r}: {reason}",
            "Check the id, the network and the free disk space, or give a folder that holds the model.",
        ) from None
