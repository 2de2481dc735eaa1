"""Checks a JSON schema's keywords, since llguidance passes over those that it does not know."""

from typing import Any

from greenroom.actors.tokenizer.grammar.one_of import one_of_as_any_of
from greenroom.spec.errors import RequestError

# Matched at most once between two JSON tokens: a space, or a new line with its indentation.
WHITESPACE = r"\x20|\n[\x20\t]{0,32}"

_HOLD_SCHEMAS = {"anyOf", "oneOf", "allOf", "items", "prefixItems", "additionalItems", "additionalProperties"}
_NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_HOLD_VALUES = {
    *("type", "const", "enum", "required", "$ref", "$id", "$anchor"),
    *(
        "minItems",
        "maxItems",
        "minProperties",
        "maxProperties",
        "minLength",
        "maxLength",
        "pattern",
        "format",
    ),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_ANNOTATIONS = {
    *("$schema", "$comment", "id", "title", "description", "default", "examples", "deprecated"),
    *("readOnly", "writeOnly", "contentMediaType", "contentEncoding", "contentSchema"),
    *("discriminator", "example", "externalDocs", "enumNames", "enumDescriptions", "markdownDescription"),
}
_RULE_NOTHING_OUT = (("uniqueItems", False), ("propertyNames", {"type": "string"}), ("nullable", False))


def enforceable(schema: dict[str, Any], field: str) -> dict[str, Any]:
    """The schema without its annotations, and with our bound on whitespace."""
    checked: dict[str, Any] = _checked(schema, "#", schema, field)
    return checked | {"x-guidance": {"whitespace_pattern": WHITESPACE}}


def _checked(schema: Any, path: str, root: dict[str, Any], field: str) -> Any:
    if isinstance(schema, list):
        return [_checked(each, f"{path}/{index}", root, field) for index, each in enumerate(schema)]
    if not isinstance(schema, dict):
        return schema  # true, false, or a mistake that llguidance reports
    kept = {}
    for keyword, value in one_of_as_any_of(_without_nullable(schema), root).items():
        here = f"{path}/{keyword}"
        if keyword in _HOLD_SCHEMAS:
            kept[keyword] = _checked(value, here, root, field)
        elif keyword in _NAME_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {
                name: _checked(each, f"{here}/{name}", root, field) for name, each in value.items()
            }
        elif keyword in _HOLD_VALUES or keyword in _NAME_SCHEMAS:
            kept[keyword] = value
        elif not _is_annotation(keyword) and (keyword, value) not in _RULE_NOTHING_OUT:
            message = (
                f"`{field}` has the schema keyword {keyword!r:.100} at {path:.200}, which cannot be enforced."
            )
            raise RequestError(message, field)
    return kept


def _is_annotation(keyword: str) -> bool:
    return keyword in _ANNOTATIONS or (keyword.startswith("x-") and keyword != "x-guidance")


def _without_nullable(schema: dict[str, Any]) -> dict[str, Any]:
    """OpenAPI's way to add null to a type."""
    if schema.get("nullable") is not True or not isinstance(schema.get("type"), str):
        return schema
    return {key: value for key, value in schema.items() if key != "nullable"} | {
        "type": [schema["type"], "null"]
    }
