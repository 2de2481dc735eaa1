"""Checks the tenants that a topology names against the key file."""

from collections.abc import Collection, Mapping
from pathlib import Path

from greenroom.spec.errors import SetupError, suggest
from greenroom.spec.keys import load_key_file


def check_tenants(named: Mapping[str, Collection[str] | None], key_file: str | None) -> None:
    """`named` has the `tenants` of each table, by the table's heading."""
    known = {tenant.name for tenant in load_key_file(Path(key_file)).values()} if key_file else set()
    for where, names in named.items():
        if unknown := set(names or ()) - known:
            cure = suggest(min(unknown), known) if known else "Declare tenants with --api-key-file."
            raise SetupError(f"`tenants` in {where} has the unknown tenant {min(unknown)!r}.", cure)
