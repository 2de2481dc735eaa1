import itertools

import jsonschema
import msgspec
import pytest
from schemathesis.specs.openapi.definitions import OPENAPI_31_VALIDATOR

from greenroom.gateway.bodies import Body, Strict, parse_body
from greenroom.gateway.dialects import DIALECTS
from greenroom.gateway.openapi import openapi_document
from greenroom.gateway.route import Route
from greenroom.spec.errors import RequestError
from support.server import Server

ROUTES = [route for dialect in DIALECTS for route in dialect(None)]
WITH_BODY = [route for route in ROUTES if route.body]
DOCUMENT = openapi_document(ROUTES)
MESSAGES = [{"role": "user", "content": "Hi"}]
REQUIRED = {"messages": MESSAGES, "max_tokens": 1, "tokens": [1], "documents": ["a"]}  # or else a text
VALUES = [
    None,
    True,
    False,
    -2,
    0,
    1,
    0.5,
    2**31,
    "",
    "auto",
    [],
    ["text"],
    [3],
    MESSAGES,
    {},
    {"a": 1},
    {"7": 1},
]


def validator(content, document=DOCUMENT):
    schema = content["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator(schema | {"components": document["components"]})


def parses(body, kind):
    try:
        parse_body(msgspec.json.encode(body), kind)
    except RequestError:
        return False
    return True


@pytest.fixture(scope="module")
def served(tiny):
    with Server(tiny, "--threads", 1, "--kv-cache-size", "16MB") as server:
        status, document = server.get("/openapi.json")
    assert status == 200
    return document


def test_the_served_document_is_valid_openapi(served):
    OPENAPI_31_VALIDATOR.validate(served)
    for schema in served["components"]["schemas"].values():
        jsonschema.Draft202012Validator.check_schema(schema)
    names = [operation["operationId"] for path in served["paths"].values() for operation in path.values()]
    assert len(set(names)) == len(names)
    assert served["paths"].keys() >= DOCUMENT["paths"].keys() | {"/health", "/metrics", "/openapi.json"}


def test_routes_show_their_parameters_keys_and_media_types(served):
    paths = served["paths"]
    assert [each["name"] for each in paths["/v1/models/{name}"]["get"]["parameters"]] == ["name"]
    assert paths["/health"]["get"]["security"] == []
    tenant, admin = paths["/v1/models"]["get"]["security"], paths["/admin/reload_keys"]["post"]["security"]
    assert {} in tenant and {} not in admin
    assert {name for way in tenant + admin for name in way} == served["components"]["securitySchemes"].keys()

    def media_types(path, method):
        return list(paths[path][method]["responses"]["200"]["content"])

    assert media_types("/v1/completions", "post") == ["application/json", "text/event-stream"]
    assert media_types("/tokenize", "post") == ["application/json"]
    assert media_types("/metrics", "get") == ["text/plain"]


@pytest.mark.parametrize("route", WITH_BODY, ids=lambda route: route.path)
def test_a_schema_takes_what_the_parser_takes(route):
    kind, schema = route.body, validator(DOCUMENT["paths"][route.path]["post"]["requestBody"])
    fields = msgspec.structs.fields(kind)
    least = {field.encode_name: REQUIRED.get(field.encode_name, "a") for field in fields if field.required}
    assert parses(least, kind)
    for name, value in itertools.product(
        [*kind.__struct_encode_fields__, *kind.harmless, *kind.retired], VALUES
    ):
        body = least | {name: value}
        assert schema.is_valid(body) == parses(body, kind), body
    for name, values in kind.idle.items():
        assert all(schema.is_valid(least | {name: value}) for value in (*values, None))
        assert not schema.is_valid(least | {name: "something else"})
    assert not schema.is_valid(least | {"temprature": 1})


@pytest.mark.parametrize("route", WITH_BODY, ids=lambda route: route.path)
def test_each_route_has_its_own_error_shape(route):
    schema = validator(DOCUMENT["paths"][route.path]["post"]["responses"]["400"])
    errors = [RequestError("No.", "model", 404), RequestError("Later.", status=429)]
    for other, error in itertools.product(ROUTES, errors):
        assert schema.is_valid(other.error_shape(error)) == (other.error_shape is route.error_shape)


def test_structs_of_one_name_stay_apart():
    def route(dialect, kind):
        part = msgspec.defstruct("Part", [("value", kind)], bases=(Strict,), module=dialect)
        body = msgspec.defstruct("Request", [("part", part)], bases=(Body,), module=dialect)
        return Route("POST", f"/{dialect}", None, "", body)

    document = openapi_document([route("words", str), route("numbers", int)])
    for path, good, bad in (("/words", "a", 1), ("/numbers", 1, "a")):
        schema = validator(document["paths"][path]["post"]["requestBody"], document)
        assert schema.is_valid({"part": {"value": good}})
        assert not schema.is_valid({"part": {"value": bad}})
