"""PLACEHOLDER"""

from typing import Protocol


class LatentOps(Protocol): ...
