"""Sizes in bytes, as people write and read them."""

import re
from fractions import Fraction

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*((?:[kmgt]i?)?)b?\s*", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 256MB or 4GiB")
    size = int(Fraction(match[1]) * _UNITS[match[2]])
    if size >= 2**63:
        raise ValueError(f"{text!r} is more than any machine has")
    return size


def format_size(size: int) -> str:
    if size < 10**3:
        return f"{size} bytes"
    if size >= 10**9:
        return f"{size / 10**9:.1f} GB"
    return f"{size / 10**6:.0f} MB" if size >= 10**7 else f"{size / 10**3:,.0f} kB"


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step
