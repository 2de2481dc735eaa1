"""The models that have used a folder. It only explains misses: keys are what keep models apart."""

import os

import msgspec

from greenroom.kv.tiers.disk_folder import Folder

_NAME = "models.json"
_MOST_MODELS = 32
_LONGEST_NAME = 256


class Model(msgspec.Struct, frozen=True):
    key: str  # in hex
    name: str


def read_models(folder: Folder) -> list[Model]:
    """The latest comes last. The names are safe to print."""
    try:
        with os.fdopen(folder.open(_NAME), "rb") as file:
            models = msgspec.json.decode(file.read(), type=list[Model])
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return []
    return [Model(_printable(model.key), _printable(model.name)) for model in models]


def record_model(folder: Folder, model_key: bytes, name: str) -> list[str]:
    """Returns the names recorded under other keys. The caller holds the lock."""
    this = Model(model_key.hex(), _printable(name[-_LONGEST_NAME:]))
    others = [model for model in read_models(folder) if model.key != this.key]
    folder.put(_NAME, msgspec.json.encode([*others, this][-_MOST_MODELS:]))
    return list(dict.fromkeys(model.name for model in others))


def forget_models(folder: Folder) -> None:
    folder.unlink(_NAME)


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
