"""The topologies that ship with Greenroom."""

from pathlib import Path

from greenroom.spec.errors import SetupError, suggest
from greenroom.spec.topology import Topology
from greenroom.spec.topology_file import load_topology

SHIPPED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def find_topology(name_or_file: str) -> Topology:
    path = SHIPPED.get(name_or_file, Path(name_or_file))
    if not path.exists():
        raise SetupError(
            f"{name_or_file!r} is neither a shipped topology nor a file.", suggest(name_or_file, SHIPPED)
        )
    return load_topology(path)
