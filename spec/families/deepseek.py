"""PLACEHOLDER"""

from collections.abc import Callable

from greenroom.spec.families.shared import Json

FAMILIES: dict[str, Callable[[Json], Json]] = {}
