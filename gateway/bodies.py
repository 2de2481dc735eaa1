"""Reading a request's JSON so that no field is silently ignored. A null field counts as absent."""

import re
from collections.abc import Mapping, Set
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta

from greenroom.spec.errors import RequestError

MAX_BODY_BYTES = 16 << 20
MAX_DEPTH = 64  # since templates and schemas are walked by recursion

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Int32 = Annotated[int, Meta(ge=-(2**31), lt=2**31)]


class Body(msgspec.Struct, kw_only=True):
    """A whole request. A field that it does not declare is refused by name, but for these."""

    harmless: ClassVar[Set[str]] = frozenset()  # they say nothing about the answer
    idle: ClassVar[Mapping[str, tuple[object, ...]]] = {}  # taken with a value that asks for nothing
    retired: ClassVar[Mapping[str, str]] = {}  # refused with the name of what replaces each


class Strict(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """An object inside a body. It declares every field that it takes, harmless ones too."""


AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(data: bytes, kind: type[AnyBody]) -> AnyBody:
    try:
        raw = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"The body is not a JSON object: {error}") from None
    given = {name: value for name, value in raw.items() if value is not None}
    for name in sorted(given.keys() - kind.__struct_encode_fields__ - kind.harmless):
        if given[name] not in kind.idle.get(name, ()):
            cure = f" Use `{kind.retired[name]}`." if name in kind.retired else ""
            raise RequestError(f"`{name[:100]}` is not supported.{cure}", name[:100])
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        for name, value in given.items():
            check_depth(value, name)
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).rpartition(" - at ")
        if field := re.search(r"\$\.((\w+)[^`]*)", place):
            raise RequestError(f"`{field[1]}` is not valid: {problem[:200]}.", field[2]) from None
        missing = re.search(r"`(\w+)`", place)
        raise RequestError(f"{place}.", missing[1] if missing else None) from None


def check_depth(value: object, field: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = [
            each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)
        ]
        if not (level := [inner for values in nested for inner in values]):  # type: ignore[attr-defined]
            return
    raise RequestError(f"`{field}` is nested more than {MAX_DEPTH} levels deep.", field)
