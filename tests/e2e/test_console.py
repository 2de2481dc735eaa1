"""The console in headless Chromium, against real servers."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from support.brake import Brake
from support.chat_models import THINKER, tool
from support.records import ADMIN, OTHER, OWN, KeyedServer
from support.server import PATIENCE_S, Server, wait_until
from support.serving import body, killing

STATIC = Path(__file__).parents[2] / "gateway/console/static"
HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script></p>&amp;<a href=javascript:alert(3)>x</a>"
HURRY = "{ const wait = setTimeout; setTimeout = (then, ms) => wait(then, ms / 5) }"  # it then polls faster


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium on PATH")
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


def serving(folder, tiny):
    sizes = ("--kv-ram-size", "16MB", "--kv-cache-size", "16MB")
    flags = ("--record", *sizes, "--chat-template", THINKER.template)
    brake = Brake(folder)
    with KeyedServer(folder, tiny, *flags, env=brake.env) as running:
        running.brake = brake
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture(scope="module")
def server(browser, tiny, tmp_path_factory):
    yield from serving(tmp_path_factory.mktemp("console"), tiny)


@pytest.fixture
def unused_server(browser, tiny, tmp_path):
    yield from serving(tmp_path, tiny)


@pytest.fixture
def page(browser):
    """Afterwards, it must have had no dialog, no other origin, and no error but those that it `expects`."""
    page = browser.new_page(viewport={"width": 1400, "height": 900}, reduced_motion="reduce")
    page.set_default_timeout(1000 * PATIENCE_S)
    page.add_init_script(HURRY)
    problems, origins, page.expects = [], set(), "^$"
    page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    assert origins == {page.url.split("/")[2]}
    page.close()
    assert [each for each in problems if not re.search(page.expects, each)] == []


def visit(page, server, key=OWN, address=""):
    page.add_init_script(f"sessionStorage['greenroom-key'] ??= {json.dumps(key)}")
    page.goto(f"{server.url}/{address}")
    expect(page.locator("#status")).to_have_text("Serving")


def send(page, text, **fields):
    """Returns the answer's element."""
    page.locator("#settings-box").evaluate("box => box.open = true")
    page.fill("[name=extra]", json.dumps({"max_tokens": 200, "seed": 1, "reasoning_effort": "none"} | fields))
    answer = page.locator(".assistant").nth(page.locator(".assistant").count())
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")
    return answer


def test_no_file_makes_markup_or_names_another_origin():
    for file in STATIC.iterdir():
        text = file.read_text().replace("http://www.w3.org/2000/svg", "")
        assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|eval\(|https?://", text)


def test_the_files_need_no_key_and_the_state_does(server):
    with server.open("/", headers={"Authorization": ""}) as response:
        assert response.status == 200 and "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert server.call("wrong", "/console/state")[0] == 401
    for name in ("..%2Froutes.py", "routes.py"):
        assert server.get(f"/console/static/{name}")[0] == 404


def test_hostile_text_stays_text_from_the_chat_to_the_replay(page, server):
    visit(page, server)
    answer = send(page, HOSTILE, structured_outputs={"choice": [f"{HOSTILE}!"]})
    expect(answer.locator("> .text")).to_have_text(f"{HOSTILE}!")
    expect(page.locator(".message.user")).to_have_text(HOSTILE)
    answer.get_by_role("link", name="Timeline").press("Enter")
    page.wait_for_url(re.compile("#request="))
    record = server.record(page.url.partition("#request=")[2])
    expect(answer.locator("footer")).to_contain_text(f"{record['completion_tokens']} tokens")
    expect(answer.locator("footer")).to_contain_text(f"weights {record['remarks']['weight_version']}")
    expect(page.locator("#timeline")).to_be_focused()
    expect(page.locator("#timeline")).not_to_have_attribute("aria-busy", "true")  # the link draws it anew
    expect(page.locator("#timeline .label")).to_contain_text(["encode", "queue", "prefill", "decode"])
    expect(page.locator("#timeline dd.text")).to_have_text([HOSTILE, f"{HOSTILE}!"])
    expect(page.locator("#requests [aria-current] .preview")).to_have_text(HOSTILE)
    page.get_by_role("button", name="Replay").press("Enter")
    expect(page.locator(".verdict")).to_contain_text(f"Identical {record['completion_tokens']} tokens")
    assert page.locator("main img, main script, main a:not([href^='#request='])").count() == 0

    page.set_viewport_size({"width": 360, "height": 700})
    wait_until(lambda: page.evaluate("innerWidth") == 360)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert "/console/" not in server.log() and "/records/search" not in server.log()


def test_reasoning_tool_calls_stopping_and_refusals(page, server):
    visit(page, server)
    answer = send(page, "Think", reasoning_effort="high", max_tokens=8)
    expect(answer.locator("footer")).to_contain_text("reached the token limit")
    assert answer.locator(".reasoning .text").text_content() and answer.locator(".reasoning").is_visible()

    tools = [tool("weather", strict=True, city={"enum": ["<b>Oslo</b>"]})]
    answer = send(page, "Call", tools=tools, tool_choice="required", parallel_tool_calls=False)
    expect(answer.locator(".call")).to_have_text(re.compile(r'weather \{\s*"city"\s*:\s*"<b>Oslo</b>"\s*\}'))
    page.fill("[name=extra]", '{"max_tokens": 2}')
    page.get_by_label("Result of weather").fill("Rain")
    page.get_by_label("Result of weather").press("Enter")
    sent = server.find_record("Rain")["request"]["prompts"][0]["chat"]["messages"]
    assert [each["role"] for each in sent] == ["user", "assistant", "user", "assistant", "tool"]
    assert sent[4]["tool_call_id"] == sent[3]["tool_calls"][0]["id"]

    page.click("#new-chat")
    page.expects = "status of 400"
    answer = send(page, "Refused", **{HOSTILE: 1})
    expect(answer.get_by_role("alert")).to_have_text(f"`{HOSTILE}` is not supported.")
    expect(page.locator("#prompt")).to_have_value("Refused")

    with server.brake.slowing():  # so it outlasts the test's patience, and never floods the page
        answer = send(page, "Endless", max_tokens=3900, ignore_eos=True, n=4)
        expect(answer.locator("> .text")).not_to_be_empty()
        expect(page.locator("[data-kind=router]")).to_contain_text("4 open")
        expect(page.locator("#queue strong")).to_have_text(re.compile(r"^[1-9]\d* running"))
        expect(page.locator("#throughput strong")).to_have_text(re.compile(r"^[1-9].* tok/s"))
        page.press("#prompt", "Escape")
        expect(answer.locator("footer")).to_contain_text("stopped")
    assert server.find_record("Endless")["outcome"] == "aborted"


def test_the_log_follows_a_long_answer(page, server):
    visit(page, server)
    answer = send(page, "Long", structured_outputs={"choice": ["Line\n" * 60]}, max_tokens=400)
    expect(answer.locator("footer")).to_contain_text("tokens")
    log = page.locator("#messages")
    wait_until(lambda: log.evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight < 60"))
    assert log.evaluate("log => log.scrollTop") > 0


def test_it_asks_for_a_key_and_shows_each_key_its_own(page, server):
    id = server.post("/v1/completions", body(prompt="A secret"))[1]["id"]
    page.expects = "status of 401"
    page.goto(f"{server.url}/#request={id}")
    for key, note in (("wrong", "needs a key"), (ADMIN, "did not accept")):
        expect(page.locator("#key-note")).to_contain_text(note)
        page.keyboard.type(f"{key}\n")
    expect(page.locator("#timeline dd.text").first).to_have_text("A secret")
    expect(page.locator("#timeline dd", has_text=re.compile("^5$"))).to_be_visible()
    page.click("#change-key")
    page.keyboard.type(f"{OTHER}\n")
    expect(page.locator("#timeline")).to_contain_text("no such record")
    expect(page.locator("#requests-note")).to_have_text("No request has ended yet.")
    assert "A secret" not in page.content()


def test_polling_outlives_a_state_that_cannot_be_drawn(page, server):
    state = server.get("/console/state")[1]
    page.expects = "Cannot read properties of null"
    page.route("**/console/state", lambda route: route.fulfill(json=state))
    visit(page, server)
    actors, state["actors"] = state["actors"], None
    expect(page.locator("#status")).to_contain_text("could not be shown")
    state["actors"] = actors
    expect(page.locator("#status")).to_have_text("Serving")


def test_restarts_show_and_the_tiers_count_their_hits(unused_server, page):
    server = unused_server  # whose counters no other test has moved
    request = body(prompt=list(range(10, 75)), max_tokens=1)
    assert server.post("/v1/completions", request)[0] == 200
    visit(page, server)
    expect(page.locator(".stage path")).to_have_count(len(server.get("/console/state")[1]["links"]))
    assert page.locator(".actor").count() == len(server.actors())
    expect(page.locator("[data-tier=disk]")).to_contain_text("unused")
    expect(page.locator("[data-tier=ram]")).to_contain_text(re.compile("holds [1-9]"))
    killing(server, "worker")()
    expect(page.locator("[data-host=engine][data-state=running]")).to_contain_text("1 restart")
    assert server.post("/v1/completions", request)[0] == 200
    expect(page.locator("[data-tier=ram]")).to_contain_text("64 tokens hit")

    page.expects = "Failed to load resource"
    killing(server, "gateway")()
    expect(page.locator("[data-host=front]")).to_contain_text("1 restart")
    expect(page.locator("#status")).to_have_text("Serving")
    assert not re.search(
        r"NaN|undefined|-\d", page.locator("#plots").inner_text() + page.inner_text("#tiers")
    )


def test_without_keys_or_records_and_while_hidden_or_cut_off(page, tiny, tmp_path):
    (topology := tmp_path / "two.toml").write_text(f'version = 1\n[models.second]\npath = "{tiny}"\n')
    flags = ("--served-model-name", "first", "--topology", topology, "--threads", 1, "--kv-cache-size", "8MB")
    with Server(tiny, *flags) as server:
        page.clock.install()
        visit(page, server, key="")
        assert "recorder" not in {row["kind"] for row in server.actors()}
        expect(page.locator("#requests-note")).to_contain_text("Recording is off")
        page.select_option("#model", "second")
        answer = send(page, "Hi", max_tokens=3)
        expect(answer.locator(".chip").first).to_have_text("second")
        assert answer.get_by_role("link").count() == 0
        expect(page.locator("#cache-note")).to_have_text(re.compile("^[1-9]"))
        page.select_option("#scope", "first")
        expect(page.locator("#cache-note")).to_have_text("0 prompt tokens")

        hide = "hidden => Object.defineProperty(document, 'hidden', {value: hidden, configurable: true})"
        page.evaluate(f"({hide})(true); window.fetches = 0; window.real = fetch")
        page.evaluate("() => { window.fetch = (...all) => (window.fetches++, real(...all)) }")
        page.clock.run_for(20_000)
        assert page.evaluate("fetches") == 0
        page.expects = "Failed to load resource"
    page.evaluate(f"({hide})(false); document.dispatchEvent(new Event('visibilitychange'))")
    expect(page.locator("#status")).to_contain_text("No answer from the server")
