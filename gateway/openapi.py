"""The OpenAPI 3.1 document, derived from the routes and their bodies so that it cannot drift from them."""

import functools
import re
from importlib import metadata

import msgspec
from aiohttp import web

from greenroom.gateway.bodies import MAX_BODY_BYTES, MAX_DEPTH, Body
from greenroom.gateway.errors import Json
from greenroom.gateway.route import Call, Route, json_response
from greenroom.spec.errors import RequestError

_SCHEMA = "#/components/schemas/{name}"
_PATH_PARAMETER = re.compile(r"\{(\w+)(?::[^}]*)?\}")  # aiohttp's {name} or {name:regex}
_JSON_TYPES = {str: "string", int: "integer", bool: "boolean", list: "array", type(None): "null"}
_DESCRIPTION = (
    "At the top level of a body, a null field counts as absent. An integer is written 5, never 5.0. "
    f"A body may hold {MAX_BODY_BYTES >> 20} MiB, nested {MAX_DEPTH} levels deep. "
    "One that fits its schema may still be refused, as when a prompt is longer than the context."
)
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer", "description": "An API key, if the server has any."},
    "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key", "description": "The same key."},
    "adminBearer": {"type": "http", "scheme": "bearer", "description": "The key given to `--admin-key`."},
    "adminKey": {"type": "apiKey", "in": "header", "name": "x-api-key", "description": "The same admin key."},
}
# Any one entry of a list is enough. The empty one stands for a server that has no keys.
_SECURITY: dict[str, list[Json]] = {
    "anyone": [],
    "tenant": [{"bearer": []}, {"apiKey": []}, {}],
    "admin": [{"adminBearer": []}, {"adminKey": []}],
}
_RETRY_AFTER = {"Retry-After": {"description": "Seconds to wait.", "schema": {"type": "integer"}}}


def openapi_route(routes: list[Route]) -> Route:
    @functools.cache
    def document() -> Json:  # built on first use, to keep start-up quick
        return openapi_document([*routes, own])

    async def show(call: Call) -> web.Response:
        return json_response(document())

    own = Route("GET", "/openapi.json", show, "This document")
    return own


def openapi_document(routes: list[Route]) -> Json:
    bodies = list(dict.fromkeys(route.body for route in routes if route.body))
    # In one call, so that msgspec tells apart the structs that two dialects name alike.
    references, schemas = msgspec.json.schema_components(bodies, ref_template=_SCHEMA)
    reference_to = dict(zip(bodies, references, strict=True))
    for body, reference in reference_to.items():
        _add_parsing_rules(schemas[reference["$ref"].rpartition("/")[2]], body)
    paths: dict[str, Json] = {}
    for route in routes:
        operation = _operation(route)
        if route.body:
            content = {"application/json": {"schema": reference_to[route.body]}}
            operation["requestBody"] = {"required": True, "content": content}
        paths.setdefault(_template(route), {})[route.method.lower()] = operation
        schemas[_error_name(route)] = _error_schema(route)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Greenroom", "version": metadata.version("greenroom"), "description": _DESCRIPTION},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _SECURITY_SCHEMES},
    }


def _add_parsing_rules(schema: Json, body: type[Body]) -> None:
    """What `parse_body` takes and refuses, beyond what the struct's types say."""
    properties = schema["properties"]
    struct = msgspec.inspect.type_info(body)
    assert isinstance(struct, msgspec.inspect.StructType)
    for field in struct.fields:
        own = properties[field.encode_name]
        if isinstance(field.type, msgspec.inspect.DictType) and isinstance(
            field.type.key_type, msgspec.inspect.IntType
        ):
            own["propertyNames"] = {"pattern": "^(0|-?[1-9][0-9]*)$"}
        if not field.required:
            properties[field.encode_name] = _or_null(own)
    for name in sorted(body.harmless):
        properties.setdefault(name, {"description": "Accepted, and does not affect the answer."})
    for name, values in body.idle.items():
        meaning = "Accepted only with a value that asks for nothing."
        properties.setdefault(name, {"enum": [*values, None], "description": meaning})
    for name, successor in body.retired.items():
        properties.setdefault(name, {"type": "null"})
        properties[name] |= {"deprecated": True, "description": f"Use `{successor}`."}
    schema["additionalProperties"] = False


def _or_null(schema: Json) -> Json:
    null = {"type": "null"}
    if null in schema.get("anyOf", ()):
        return schema
    notes = {key: schema.pop(key) for key in ("default", "description") if key in schema}
    options = schema["anyOf"] if schema.keys() == {"anyOf"} else [schema]
    return {"anyOf": [*options, null]} | notes


def _template(route: Route) -> str:
    return _PATH_PARAMETER.sub(r"{\1}", route.path)


def _operation(route: Route) -> Json:
    return {
        "operationId": "_".join([route.method.lower(), *re.findall(r"\w+", _template(route))]),
        "summary": route.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
            for name in _PATH_PARAMETER.findall(route.path)
        ],
        "security": _SECURITY[route.access],
        "responses": {"200": _success(route)} | _failures(route),
    }


def _success(route: Route) -> Json:
    content: Json = {route.media_type: {}}
    if not (route.body and "stream" in route.body.__struct_encode_fields__):
        return {"description": "Success.", "content": content}
    return {
        "description": "The whole answer or, with `stream`, server-sent events. A late failure is an event.",
        "content": content | {"text/event-stream": {}},
    }


def _failures(route: Route) -> Json:
    reference = {"$ref": _SCHEMA.format(name=_error_name(route))}
    error = {"content": {"application/json": {"schema": reference}}}
    failures: Json = {}
    if route.access != "anyone":
        failures["401"] = {"description": "The key is missing or wrong."}
        failures["403"] = {"description": "This key, or this web page, may not use the route."}
    if route.body:
        failures["400"] = {"description": "A field is bad or unsupported. The message names it."}
        failures["413"] = {"description": "The body is too large."}
        failures["429"] = {"description": "Too much work is open.", "headers": _RETRY_AFTER}
    failures["503"] = {
        "description": "The server is loading, restarting or stopping.",
        "headers": _RETRY_AFTER,
    }
    failures["default"] = {"description": "Any other failure, such as an unknown model."}
    return {status: failure | error for status, failure in sorted(failures.items())}


def _error_name(route: Route) -> str:
    return route.error_shape.__name__.title().replace("_", "")


def _error_schema(route: Route) -> Json:
    """A dialect gives its error shape as a function, so the schema is read from what that returns."""
    errors = [RequestError("A mistake.", "field"), RequestError("A failure.", status=503)]
    return _schema_of([route.error_shape(error) for error in errors])


def _schema_of(examples: list[object]) -> Json:
    objects = [example for example in examples if isinstance(example, dict)]
    if not objects:
        types = sorted({_JSON_TYPES[type(example)] for example in examples})
        return {"type": types if len(types) > 1 else types[0]}
    names = dict.fromkeys(name for each in objects for name in each)
    return {
        "type": "object",
        "properties": {name: _schema_of([each[name] for each in objects if name in each]) for name in names},
        "required": [name for name in names if all(name in each for each in objects)],
    }
