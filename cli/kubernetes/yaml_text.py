"""Writes manifests so that Kubernetes reads every string as that string."""

import re

import yaml

from greenroom.cli.kubernetes.settings import Manifest

# Its parser also takes y, n, 1e3 and 0o7 for other types, where PyYAML would leave them bare.
_BARE = re.compile(r"(?![yYnN]\Z)(--|/)?[A-Za-z][A-Za-z0-9_./=-]*")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _string(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    is_block = "\n" in text and text.replace("\n", "").isprintable()
    style = "|" if is_block else None if _BARE.fullmatch(text) else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _string)


def yaml_text(manifests: list[Manifest]) -> str:
    """In ASCII, which any terminal and pipe can take."""
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=1 << 20)
