"""Reading the small text files that people and checkpoints supply."""

import codecs
import json
from pathlib import Path
from typing import Any

from greenroom.spec.errors import SetupError


def read_text(path: Path) -> str:
    """The file's text with plain line ends, whether it is UTF-8 or has a byte-order mark."""
    try:
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise SetupError(
            f"Cannot read {path}: {error.strerror}.", "Check its name and permissions."
        ) from None
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 text (byte {error.start}).", "Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}.", "Fix it, or download it again.") from None
    if not isinstance(value, dict):
        raise SetupError(f"{path} does not hold a JSON object.", "Fix it, or download it again.")
    return value
