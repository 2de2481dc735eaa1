"""The server's own copies of weights and adapters, which a trainer can neither overwrite nor delete.

A copy is checked after it is made, so that what was checked is what is served.
"""

import contextlib
import errno
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from greenroom.spec.adapter import CONFIG_FILE, WEIGHTS_FILE
from greenroom.spec.errors import RequestError, SetupError
from greenroom.spec.safetensors_index import INDEX_FILE, weight_file_names

_PREFIX = "copy-"
_CONFIG = "config.json"
# What hosts read beside the weights. An update changes none of it.
_KEPT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


class Shelf:
    def __init__(self, home: Path) -> None:
        self._home = home

    def copy_weights(self, source: Path, served: Path) -> str:
        """Makes a whole checkpoint of the weights in `source`, and the vocabulary in `served`."""
        names = [*weight_file_names(source), *([INDEX_FILE] if (source / INDEX_FILE).exists() else [])]
        if strange := next((name for name in names if Path(name).name != name), None):
            raise SetupError(f"{source / INDEX_FILE} names {strange!r}, which is not in its folder.")
        with self._new() as folder:
            _copy(source, [_CONFIG, *names], folder)
            vocabulary = served if (served / "tokenizer.json").exists() else source
            kept = (name for name in _KEPT_FILES if name == "tokenizer.json" or (vocabulary / name).exists())
            _copy(vocabulary, kept, folder)
        return str(folder)

    def copy_adapter(self, source: Path) -> str:
        with self._new() as folder:
            _copy(source, (CONFIG_FILE, WEIGHTS_FILE), folder)
        return str(folder)

    def discard(self, folder: str) -> None:
        """Unless it is no copy, as the command line's folders are not."""
        if Path(folder).parent == self._home:
            shutil.rmtree(folder, ignore_errors=True)

    def copies(self) -> set[str]:
        return set(map(str, self._home.glob(f"{_PREFIX}*")))

    @contextlib.contextmanager
    def _new(self) -> Iterator[Path]:
        self._home.mkdir(exist_ok=True)
        folder = tempfile.mkdtemp(prefix=_PREFIX, dir=self._home)
        try:
            yield Path(folder)
        except Exception as error:
            self.discard(folder)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                cure = "Free some, or start the server with another TMPDIR."
                raise RequestError(f"{self._home} has no room for a copy. {cure}", status=507) from None
            raise


def _copy(source: Path, names: Iterable[str], folder: Path) -> None:
    for name in names:
        if not (source / name).is_file():
            raise SetupError(f"{source} has no {name}.", "Give a folder on the server's machine.")
        shutil.copyfile(source / name, folder / name)
