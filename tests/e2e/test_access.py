"""Keys, tenants, origins and limits, on a real server."""

import hashlib
import http.client
import json

import openai
import pytest

from support.server import Server, wait_until
from support.serving import body

KEYS = f"""version = 1
[tenants.ann]
keys = ["key-ann", "sha256:{hashlib.sha256(b"key-ann-2").hexdigest()}"]
share = 0.25
min_priority = -5
[tenants.bob]
keys = "key-bob"
"""
LONG_PROMPT = list(range(10, 110))


def call(server, method, path, data=None, key=None, **headers):
    """The status, the headers and the body, which is decoded if it is JSON."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    connection.request(method, path, None if data is None else json.dumps(data), headers)
    with connection.getresponse() as response:
        text = response.read()
        is_json = response.headers.get_content_type() == "application/json"
    connection.close()
    return response.status, response.headers, json.loads(text) if is_json else text


def complete(server, key, **fields):
    return call(server, "POST", "/v1/completions", body(**fields), key)


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.toml"
    path.write_text(KEYS, encoding="utf-8-sig", newline="\r\n")
    return path


@pytest.fixture(scope="module")
def locked(tiny, key_file):
    flags = (
        "--api-key",
        "key-flag",
        "--api-key-file",
        key_file,
        "--max-num-queued-reqs",
        128,
        "--threads",
        1,
    )
    with Server(tiny, *flags, env={"GREENROOM_ADMIN_KEY": "key-admin"}) as server:
        yield server
        assert "Traceback" not in server.log()
        assert "key-" not in server.log()


@pytest.fixture(scope="module")
def keyless(tiny):
    origins = ("https://App.example/", '["https://a.example", "https://b.example"]')
    with Server(tiny, "--allowed-origins", *origins, "--threads", 1) as server:
        yield server


def test_every_route_but_health_and_the_consoles_files_needs_a_key(locked):
    paths = call(locked, "GET", "/openapi.json", key="key-bob")[2]["paths"]
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    assert len(routes) > 15
    for method, path in [*routes, ("GET", "/nowhere"), ("PUT", "/health")]:
        for key in (None, "key-an", "key-ann ,", "sha256:" + hashlib.sha256(b"key-ann-2").hexdigest()):
            status, headers, _ = call(locked, method, path.replace("{", "").replace("}", ""), key=key)
            public = {"/health": 200, "/": 200, "/console/static/{name}": 404} if method == "GET" else {}
            assert status == public.get(path, 401), path
            assert status != 401 or headers["WWW-Authenticate"] == "Bearer"


def test_each_way_to_give_a_key_works(locked):
    for key in ("key-flag", "key-ann", "key-ann-2", "key-bob", "key-admin"):
        assert call(locked, "GET", "/metrics", key=key)[0] == 200
        assert call(locked, "GET", "/v1/models", x_api_key=key)[0] == 200
    assert call(locked, "GET", "/v1/models", x_api_key="ключ".encode())[0] == 401
    with pytest.raises(openai.AuthenticationError):
        locked.client.models.list()
    assert locked.client.with_options(api_key="key-bob").models.list().data


def test_no_key_reaches_the_disk(locked):
    [deployment] = locked.folder.glob("greenroom-run-*/deployment*")
    assert b"key-flag" not in deployment.read_bytes() and b"key-admin" not in deployment.read_bytes()


def test_tenants_and_salts_share_no_cached_prefix(locked):
    def cached(key, **fields):
        usage = complete(locked, key, prompt=LONG_PROMPT, **fields)[2]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in ("key-ann", "key-bob", "key-flag", "key-ann-2")] == [0, 0, 0, 96]
    assert [cached("key-ann", cache_salt=salt) for salt in ("x", "x", "bob")] == [0, 96, 0]
    assert [cached(key, cache_salt="x") for key in ("key-bob", "key-flag")] == [0, 0]


def test_a_tenant_cannot_rank_itself_above_its_floor(locked):
    assert complete(locked, "key-ann", priority=-5)[0] == complete(locked, "key-flag", priority=-9)[0] == 200
    status, _, reply = complete(locked, "key-bob", priority=-1)
    assert (status, reply["error"]["param"]) == (400, "priority")


def test_a_tenant_past_its_share_gets_429_and_the_others_are_served(locked):
    connection = http.client.HTTPConnection(locked.url.removeprefix("http://"))
    endless = body(stream=True, n=32, max_tokens=4000, logprobs=20)
    connection.request("POST", "/v1/completions", json.dumps(endless), {"x-api-key": "key-ann"})
    with connection.getresponse() as stream:
        assert stream.readline().startswith(b"data: {")
        status, headers, reply = complete(locked, "key-ann-2")
        assert (status, headers["Retry-After"]) == (429, "1") and "share is 32" in reply["error"]["message"]
        assert complete(locked, "key-bob")[0] == 200
    connection.close()
    wait_until(lambda: complete(locked, "key-ann")[0] == 200)
    assert (
        b'greenroom:requests_rejected_total{model_name="' in call(locked, "GET", "/metrics", key="key-bob")[2]
    )


def test_a_whole_answer_counts_as_open_until_it_is_read(locked):
    connection = http.client.HTTPConnection(locked.url.removeprefix("http://"))
    large = body(prompt=[7] * 400, n=32, max_tokens=1, prompt_logprobs=20)  # more than sockets can hold
    connection.request("POST", "/v1/completions", json.dumps(large), {"x-api-key": "key-ann"})
    with connection.getresponse() as response:
        assert complete(locked, "key-ann")[0] == 429
        assert len(json.load(response)["choices"]) == 32
    connection.close()
    assert complete(locked, "key-ann")[0] == 200


def test_only_the_admin_key_reloads_the_keys_and_a_bad_file_changes_nothing(locked, key_file):
    def reload(key):
        return call(locked, "POST", "/admin/reload_keys", key=key)

    def works(key):
        return call(locked, "GET", "/admin/actors", key=key)[0] == 200

    try:
        key_file.write_text(KEYS.replace("key-bob", "key-new"))
        assert reload("key-bob")[0] == 403 and works("key-bob") and not works("key-new")
        assert reload("key-admin")[2] == {"keys": 4}
        assert works("key-new") and not works("key-bob")
        for broken in ('[tenants.x]\nkeys = "key-secret', KEYS.replace("key-bob", "key-admin"), ""):
            key_file.write_text(broken)
            status, _, reply = reload("key-admin")
            assert status == 409 and "key-" not in reply["error"]["message"] and works("key-new")
    finally:
        key_file.write_text(KEYS)
        reload("key-admin")


def test_without_an_admin_key_nothing_under_admin_changes(keyless):
    status, _, reply = call(keyless, "POST", "/admin/reload_keys", key="anything")
    assert status == 401 and "--admin-key" in reply["error"]["message"]


def test_without_keys_only_allowed_pages_may_call(keyless):
    def status_from(origin, **headers):
        return call(keyless, "POST", "/v1/completions", body(), Origin=origin, **headers)[0]

    assert status_from(keyless.url) == status_from("https://app.example") == 200
    assert status_from("https://a.example") == status_from("https://b.example") == 200
    for origin in (
        "https://other.example",
        "null",
        "http://127.0.0.1:1",
        "https://app.example.other.example",
    ):
        assert status_from(origin, Content_Type="text/plain") == 403
    assert status_from("http://renamed.example:8000", Host="renamed.example:8000") == 403


def test_an_allowed_page_can_read_its_answers(keyless):
    asking = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization"}
    status, headers, _ = call(keyless, "OPTIONS", "/v1/completions", Origin="https://app.example", **asking)
    assert (status, headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    _, headers, _ = call(keyless, "POST", "/v1/completions", body(stream=True), Origin="https://app.example")
    assert headers["Access-Control-Allow-Origin"] == "https://app.example"
    status, headers, _ = call(keyless, "OPTIONS", "/v1/completions", Origin="https://other.example", **asking)
    assert status == 403 and "Access-Control-Allow-Origin" not in headers
