"""From `response_format` or `structured_outputs` to the one constraint on an answer."""

import msgspec

from greenroom.gateway.bodies import check_depth
from greenroom.gateway.openai.requests import ResponseFormat, SamplingBody, Schema, StructuredOutputs
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import Constraint

MAX_CONSTRAINT_CHARACTERS = 1 << 20
_ANY_OBJECT = {"type": "object"}


def constraint_of(body: SamplingBody) -> Constraint | None:
    given: list[Constraint] = [
        *(_from_format(body.response_format) if body.response_format else ()),
        *(_from_outputs(body.structured_outputs) if body.structured_outputs else ()),
    ]
    if not given:
        return None
    if len(given) > 1:
        message = "Give only one of `response_format` and the kinds of `structured_outputs`."
        raise RequestError(message, "structured_outputs")
    [constraint] = given
    if len(constraint.source) > MAX_CONSTRAINT_CHARACTERS:
        message = f"`{constraint.field}` has more than {MAX_CONSTRAINT_CHARACTERS} characters."
        raise RequestError(message, constraint.field)
    return constraint


def _json(schema: Schema, field: str) -> Constraint:
    return Constraint("json", msgspec.json.encode(schema).decode(), field)


def _from_format(form: ResponseFormat) -> list[Constraint]:
    field = "response_format"
    if (form.type == "json_schema") != (form.json_schema is not None):
        raise RequestError(f"`{field}` has a `json_schema` if, and only if, that is its `type`.", field)
    if form.type == "text":
        return []
    schema = form.json_schema.schema if form.json_schema else None
    return [_json(_ANY_OBJECT if schema is None else schema, field)]


def _from_outputs(outputs: StructuredOutputs) -> list[Constraint]:
    field = "structured_outputs"
    given = [_json(_ANY_OBJECT, field)] if outputs.json_object else []
    if isinstance(schema := outputs.json, str):
        try:
            schema = msgspec.json.decode(schema, type=Schema)
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError(f"`{field}.json` is not a JSON object: {error}", field) from None
        check_depth(schema, field)
    if isinstance(schema, dict):
        given.append(_json(schema, field))
    if outputs.regex is not None:
        given.append(Constraint("regex", outputs.regex, field))
    if outputs.choice is not None:
        given.append(Constraint("choice", msgspec.json.encode(outputs.choice).decode(), field))
    if outputs.grammar is not None:
        given.append(Constraint("grammar", outputs.grammar, field))
    return given
