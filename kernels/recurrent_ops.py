"""PLACEHOLDER"""

from typing import Protocol


class RecurrentOps(Protocol): ...
