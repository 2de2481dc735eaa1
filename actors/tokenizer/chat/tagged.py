"""Calls whose arguments are tags, as Qwen3.5 writes them. A string has no quotes, so only a schema tells
`7` from `"7"`.

    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from greenroom.actors.tokenizer.chat.reader import Reader, Reading, unflagged

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # which is how the templates print them
_NARROW_A_STRING = {"pattern", "format", "minLength", "maxLength"}
_BRANCHES = {"$ref", "anyOf", "oneOf", "allOf"}
_MOST_BRANCHES = 64  # references may go round in circles


@dataclass(frozen=True)
class Spelling:
    """How one parameter's value is written: as bare text if any text would do, or else as JSON."""

    types: frozenset[str]
    is_bare: bool
    words: tuple[str, ...] | None  # the only bare texts allowed, besides null

    def to_json(self, text: str) -> str:
        """What is not JSON of a type that fits is a string."""
        source = _PYTHON_WORDS.get(text.strip(), text.strip())
        try:
            kind = _TYPE_NAMES[type(msgspec.json.decode(source))]
        except (msgspec.DecodeError, RecursionError):
            return _dumps(text)
        is_text = self.is_bare and (kind != "null" or text in (self.words or ()))
        return source if kind in self.types and not is_text else _dumps(text)


def spelling_of(key: str, parameters: dict[str, Any]) -> Spelling:
    types, words, is_bare, is_open = set[str](), list[str](), True, False
    for schema in _alternatives(_at(parameters, ["properties", key]), parameters):
        given = schema.get("type")
        own = {str(name).replace("integer", "number") for name in _listed(given)} if given else None
        values = [schema["const"]] if "const" in schema else _listed(schema.get("enum", []))
        values = [value for value in values if own is None or _TYPE_NAMES[type(value)] in own]
        own = {_TYPE_NAMES[type(value)] for value in values} or own or set(_TYPE_NAMES.values())
        types |= own | ({"null"} if schema.get("nullable") is True and not values else set())
        words += (value for value in values if isinstance(value, str))
        is_open |= "string" in own and not values
        is_bare &= not schema.keys() & (_NARROW_A_STRING | _BRANCHES)
    is_bare &= types - {"null"} == {"string"} and not any(PARAMETER_END in word for word in words)
    return Spelling(frozenset(types), is_bare, None if is_open else tuple(words))


def _alternatives(schema: Any, root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    pending = [schema]
    for _ in range(_MOST_BRANCHES):
        if not pending:
            return
        schema = each if isinstance(each := pending.pop(), dict) else {}
        keywords = schema.keys() & {*_BRANCHES, *_NARROW_A_STRING, "type", "enum", "const"}
        if keywords == {"$ref"}:
            pending.append(_at(root, str(schema["$ref"]).split("/")[1:]))
        elif keywords in ({"anyOf"}, {"oneOf"}):
            pending += _listed(schema[keywords.pop()])
        else:
            yield schema
    yield {}


def _at(holder: Any, path: list[str]) -> Any:
    for key in path:
        holder = holder.get(key) if isinstance(holder, dict) else None
    return holder


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def write_function(name: str, arguments: str) -> str:
    try:
        members = msgspec.json.decode(arguments, type=dict[str, Any])
    except msgspec.DecodeError:
        return f"{FUNCTION}{name}>\n{arguments}\n{FUNCTION_END}"
    tags = (
        f"{PARAMETER}{key}>\n{value if isinstance(value, str) else _dumps(value)}\n{PARAMETER_END}\n"
        for key, value in members.items()
    )
    return f"{FUNCTION}{name}>\n{''.join(tags)}{FUNCTION_END}"


def read_label(reader: Reader, opening: str) -> Reading[str]:
    """The name in such a tag, if one is next. Otherwise nothing is read."""
    start = reader.position
    yield from reader.spaces()
    if (yield from reader.take(opening)):
        label = yield from reader.label()
        if label.strip() and (yield from reader.take(">")):
            return label
    reader.position = start
    return ""


def read_arguments(reader: Reader, parameters: dict[str, Any], emit: Callable[[str], None]) -> Reading[None]:
    """Passes them on as JSON, which is left open if the answer is cut off."""
    yield from reader.spaces()
    if (yield from reader.peek()) == "{":  # what a grammar asks for where tags cannot express the schema
        yield from reader.json_value(emit)
        return
    lead = "{"
    while key := (yield from read_label(reader, PARAMETER)):
        emit(f"{lead}{_dumps(key)}: ")
        lead = ", "
        if not (yield from _read_value(reader, spelling_of(key, parameters), emit)):
            return
    if not reader.ran_out:
        emit("{}" if lead == "{" else "}")


def _read_value(reader: Reader, spelling: Spelling, emit: Callable[[str], None]) -> Reading[bool]:
    # With its line break the tag cannot be inside a JSON string.
    end = PARAMETER_END + "\n" * (yield from reader.take("\n"))
    reader.commit()
    if spelling.is_bare and "null" not in spelling.types:
        emit('"')
        closed = yield from reader.pass_on_through(
            ["\n" + end, end], lambda text: emit(_dumps(unflagged(text))[1:-1])
        )
        emit('"' * closed)
        return closed
    pieces: list[str] = []
    if closed := (yield from reader.pass_on_through(["\n" + end, end], pieces.append)):
        emit(spelling.to_json(unflagged("".join(pieces))))
    return closed
