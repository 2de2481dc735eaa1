"""Reading the TOML files that users write, with errors that name the key at fault."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from greenroom.spec.errors import SetupError, suggest
from greenroom.spec.text_files import read_text

Table = TypeVar("Table", bound=msgspec.Struct)


def read_toml(path: Path, what: str, secret: bool = False) -> dict[str, Any]:
    """An error quotes no line of a secret file."""
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        cure = "Correct it."
        if not secret and (place := re.search(r"at line (\d+)", str(error))):
            line = text.split("\n")[int(place[1]) - 1]
            cure = f"Correct that line: {line[:100]!r}"  # the quoting shows invisible characters
        raise SetupError(f"The {what} {path} is not valid TOML: {error}.", cure) from None


def check_version(raw: dict[str, Any], known: int) -> None:
    version = raw.get("version", known)
    if type(version) is not int:
        raise SetupError(
            f"version {version!r} is not a whole number.", f"Write version = {known}, without quotes."
        )
    if version != known:
        raise SetupError(
            f"version {version} is not one that this release reads.",
            f"Write version = {known}, or upgrade Greenroom.",
        )


def named_tables(raw: dict[str, Any], section: str) -> dict[str, dict[str, Any]]:
    tables = raw.get(section)
    if not tables:
        raise SetupError(f"there are no {section}.", f"Write a [{section}.NAME] table for each.")
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise SetupError(f"{section} must be named tables.", f"Write a [{section}.NAME] table for each.")
    for name in tables:
        # Names become socket paths and appear in logs.
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,31}", name):
            raise SetupError(
                f"{name!r} cannot be a name under [{section}].", "Use up to 32 letters, digits, '-' and '_'."
            )
    return tables


def check_keys(table: dict[str, Any], known: Iterable[str], where: str) -> None:
    for key in table:
        if key not in known:
            raise SetupError(f"unknown key {key!r} in {where}.", suggest(key, known))


def convert_table(table: Any, kind: type[Table], where: str) -> Table:
    if isinstance(table, dict):
        check_keys(table, kind.__struct_fields__, where)
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise SetupError(f"{where}: {str(error).replace('$.', '')}.", _cure(table, kind, error)) from None


def _cure(table: Any, kind: type[msgspec.Struct], error: msgspec.ValidationError) -> str:
    """Names the choices of a key that has few."""
    for field in msgspec.structs.fields(kind):
        if get_origin(field.type) is Literal and str(error).endswith(f"`$.{field.name}`"):
            return suggest(str(table[field.name]), get_args(field.type))
    return "Correct that key."
