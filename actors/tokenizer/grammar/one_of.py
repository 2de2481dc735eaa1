"""A grammar can offer alternatives, but cannot forbid matching two. So `oneOf` needs them to be disjoint.

llguidance proves that too, but not through `$ref`, which is how pydantic writes a discriminated union.
"""

from itertools import islice
from typing import Any

Schema = dict[str, Any]
_MOST_TRIED = 128  # properties, and values of one. Many unions can refer to the same huge definition


def one_of_as_any_of(schema: Schema, root: Schema) -> Schema:
    """The schema, with `anyOf` in place of a `oneOf` whose alternatives differ in type or in a tag."""
    alternatives = schema.get("oneOf")
    if not isinstance(alternatives, list) or "anyOf" in schema:
        return schema
    targets = [_resolved(each, root) for each in alternatives]
    types = ["number" if each.get("type") == "integer" else each.get("type") for each in targets]
    others = [name for name in types if name != "object"]
    if not all(isinstance(name, str) for name in types) or len(set(others)) < len(others):
        return schema
    if len(objects := [each for each in targets if each["type"] == "object"]) > 1:
        names = islice(_properties(objects[0]), _MOST_TRIED)
        tag = next((name for name in names if _tells_apart(name, objects)), None)
        if tag is None:
            return schema
        # An object that left its tag out would match several.
        alternatives = [
            each if _requires(target, tag) else {"allOf": [each, {"required": [tag]}]}
            for each, target in zip(alternatives, targets, strict=True)
        ]
    return {key: value for key, value in schema.items() if key != "oneOf"} | {"anyOf": alternatives}


def _resolved(schema: Any, root: Schema) -> Schema:
    """Something that every match of the schema also matches."""
    if isinstance(schema, dict) and isinstance(pointer := schema.get("$ref"), str):
        start, *steps = pointer.split("/")
        schema = root if start == "#" else None
        for step in steps:
            schema = schema.get(step) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) and not schema.get("nullable") else {}


def _properties(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _requires(schema: Schema, name: str) -> bool:
    return isinstance(required := schema.get("required"), list) and name in required[:_MOST_TRIED]


def _tells_apart(name: str, objects: list[Schema]) -> bool:
    seen: set[str | int] = set()
    for each in objects:
        if not isinstance(tag := _properties(each).get(name), dict):
            return False
        values = [tag["const"]] if "const" in tag else tag.get("enum")
        if not isinstance(values, list) or len(values) > _MOST_TRIED:
            return False
        if not all(isinstance(value, str | int) and value not in seen for value in values):
            return False
        seen.update(values)
    return True
