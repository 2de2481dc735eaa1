"""API keys and the tenants that they stand for. docs/security.md describes the key file."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from greenroom.spec.errors import SetupError
from greenroom.spec.toml_files import check_version, convert_table, named_tables, read_toml

KEY_FILE_VERSION = 1
_DIGEST_PREFIX = "sha256:"


@dataclass(frozen=True)
class Tenant:
    name: str
    share: float = 1.0  # of the queue's limits
    min_priority: int | None = None


class _TenantTable(msgspec.Struct):
    keys: list[str] | str
    share: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    min_priority: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] = 0


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def declared_digest(key: str, where: str) -> bytes:
    """Of a key as an operator gives it: itself, or its digest. An error never shows it."""
    if key.startswith(_DIGEST_PREFIX):
        if not re.fullmatch(r"[0-9a-fA-F]{64}", digits := key.removeprefix(_DIGEST_PREFIX)):
            raise SetupError(f"{where} has a malformed digest.", "Write sha256: and 64 hexadecimal digits.")
        return bytes.fromhex(digits)
    if not re.fullmatch(r"[!-~]+", key):
        raise SetupError(
            f"{where} has a key that is empty, or that a header cannot carry.",
            "Use printable ASCII characters, without spaces.",
        )
    return key_digest(key)


def load_key_file(path: Path) -> dict[bytes, Tenant]:
    """Each key's tenant, by the key's digest."""
    raw = read_toml(path, "key file", secret=True)
    try:
        return _parse(raw)
    except SetupError as error:
        raise SetupError(f"In the key file {path}: {error}") from None


def _check_names(table: dict[str, Any], known: tuple[str, ...], where: str) -> None:
    """An unknown name is not shown, since it may be a key on the wrong side of the equals sign."""
    if table.keys() - known:
        raise SetupError(
            f"{where} may hold only {', '.join(known)}.",
            'Check the spelling. Each tenant is a [tenants.NAME] table with keys = ["..."].',
        )


def _parse(raw: dict[str, Any]) -> dict[bytes, Tenant]:
    _check_names(raw, ("version", "tenants"), "the top level")
    check_version(raw, KEY_FILE_VERSION)
    tables = named_tables(raw, "tenants")
    tenants: dict[bytes, Tenant] = {}
    for name, given in tables.items():
        _check_names(given, _TenantTable.__struct_fields__, where := f"[tenants.{name}]")
        table = convert_table(given, _TenantTable, where)
        tenant = Tenant(name, table.share or (0.5 if len(tables) > 1 else 1.0), table.min_priority)
        for key in [table.keys] if isinstance(table.keys, str) else table.keys:
            if (owner := tenants.setdefault(declared_digest(key, where), tenant)) is not tenant:
                raise SetupError(
                    f"{where} has a key that [tenants.{owner.name}] has too.", "Give each tenant its own."
                )
    return tenants
