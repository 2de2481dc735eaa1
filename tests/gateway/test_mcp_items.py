"""MCP tools without a server: selection, the items of invented rounds, and the prompts that they make."""

import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from greenroom.gateway.exchange import Exchange
from greenroom.gateway.models import Model
from greenroom.gateway.openai.chat_prompt import chat_prompt
from greenroom.gateway.responses.mcp_history import approved_calls
from greenroom.gateway.responses.mcp_replies import McpReply
from greenroom.gateway.responses.mcp_tools import select_sources
from greenroom.gateway.responses.requests import ResponseBody
from greenroom.gateway.responses.tools import ToolSet
from greenroom.gateway.responses.translate import chat_body, chat_messages, input_items
from greenroom.spec.errors import RequestError
from greenroom.spec.keys import Tenant
from greenroom.spec.mcp_servers import McpServer
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Delta, Generate, ListedTool, Part, TextOptions, ToolList, ToolResult

EVENT = TypeAdapter(ResponseStreamEvent)
SERVERS = {"fs": McpServer(("read", "write"), url="https://fs.example/mcp")}
LISTING = ToolList(0, [ListedTool(name, None, b"{}", b"null", name == "read") for name in ("read", "write")])
FS, OWN = {"type": "mcp", "server_label": "fs"}, {"type": "function", "name": "own"}
READ_ONLY = {"read_only": True}


def tools_of(*given):
    sources = select_sources(list(given), SERVERS, "")
    for source in sources.values():
        source.learn(LISTING)
    return ToolSet(list(given), sources)


def exchange(**remarks):
    request = Generate("id", [], 1, SamplingParams(), TextOptions(), None, None)
    made = Exchange(Model(("tiny",), "generate", None, None, None), Tenant(""), request)
    made.completion_tokens, made.remarks = 3, remarks
    return made


def prompt_of(items):
    body = ResponseBody(input=items)
    return json.loads(chat_prompt(chat_body(body, chat_messages(items), ToolSet([]))).variables)["messages"]


@pytest.mark.parametrize(
    ("fields", "offered", "unasked"),
    [
        ({}, "read write", ""),
        ({"allowed_tools": ["write", "delete"], "require_approval": "never"}, "write", "write"),
        ({"allowed_tools": []}, "", ""),
        ({"allowed_tools": READ_ONLY}, "read", ""),
        ({"require_approval": {"never": READ_ONLY}}, "read write", "read"),
        ({"require_approval": {"never": {}}}, "read write", ""),
        ({"require_approval": {"never": {"tool_names": ["read"]}, "always": READ_ONLY}}, "read write", ""),
    ],
)
def test_filters(fields, offered, unasked):
    [source] = tools_of(FS | fields).mcp_sources
    assert (list(source.tools), source.unasked) == (offered.split(), set(unasked.split()))


@pytest.mark.parametrize(
    ("given", "blamed"),
    [
        ([FS | {"authorization": "token"}], "authorization"),
        ([FS | {"headers": {"A": "b"}}], "headers"),
        ([FS | {"connector_id": "connector_gmail"}], "connector_id"),
        ([FS | {"server_url": "https://fs.example/mcp/other"}], "server_url"),
        ([FS | {"server_label": "a.b"}], "server_label"),
        ([FS | {"require_approval": "sometimes"}], "require_approval"),
        ([FS, FS | {"server_label": "again", "server_url": SERVERS["fs"].url}], "repeats"),
    ],
)
def test_refusals(given, blamed):
    with pytest.raises(RequestError, match=blamed):
        tools_of(*given)


@pytest.mark.parametrize(
    ("choice", "first", "later", "spent"),
    [
        ("required", "required", "auto", "auto own"),
        (FS, "required fs.read fs.write", "auto fs.read fs.write", "none"),
        (FS | {"name": "read"}, "required fs.read", "auto", "auto own"),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [FS | {"name": "read"}, OWN]},
            *("required fs.read own", "auto fs.read own", "auto own"),
        ),
        ("none", "none", "none", "none"),
    ],
)
def test_tool_choice_before_a_call_after_one_and_after_the_last(choice, first, later, spent):
    tools, found = tools_of(FS, OWN), []
    for state in ((False, True), (True, True), (True, False)):
        chat = chat_body(ResponseBody(tool_choice=choice), chat_messages("Hi"), tools)
        chat.tool_choice = tools.narrowed(chat.tool_choice, *state)
        use = chat_prompt(chat).tools
        found.append(" ".join([use.choice, *use.only]))
    assert found == [first, later, spent]


UNASKED = st.sampled_from(["fs.read", "fs.made_up"])
ROUND = st.tuples(st.sampled_from(["", "Hm"]), st.lists(UNASKED, min_size=1, max_size=3))
LAST_ROUND = st.tuples(st.just("So"), st.lists(UNASKED | st.sampled_from(["fs.write", "own"]), max_size=4))


@settings(max_examples=40)
@given(st.lists(ROUND, max_size=3), LAST_ROUND, st.booleans(), st.randoms(use_true_random=False))
def test_rounds_make_a_valid_stream_and_come_back_as_the_same_turns(earlier, last, fails, random):
    tools = tools_of(FS | {"require_approval": {"never": READ_ONLY}}, OWN)
    reply = McpReply(ResponseBody(), tools, lambda _: None, exchange(), tools.mcp_sources, 99)
    state, numbers, rounds = (
        ResponseStreamState(input_tools=openai.omit, text_format=openai.omit),
        [],
        [*earlier, last],
    )

    def tell(events):
        for event in events:
            numbers.append(event["sequence_number"])
            state.handle_event(EVENT.validate_json(json.dumps(event)))

    for number, (text, names) in enumerate(rounds):
        reply.begin_round(exchange(round=number, **{f"seen_{number}": True}))
        parts = [Part("text", text)] * bool(text) + [Part("call", name) for name in names]
        tell(reply.advance(Delta("id", 0, "", [], parts=parts, finish_reason="stop")))
        if fails and number == len(earlier):
            tell(reply.fail(RequestError("Gone.", status=503)))
        for call in random.sample(reply.open_calls, len(reply.open_calls)):
            tell(reply.settle(call, ToolResult(0, call.item["id"], random.random() < 0.5)))
    tell([] if fails else reply.conclude(None))
    assert numbers == list(range(len(numbers)))
    assert not any(item.get("status") == "in_progress" for item in reply.output)
    assert (reply.response["round"], reply.response["seen_0"]) == (len(earlier), True)
    assert reply.needs_client == bool({"fs.write", "own"} & set(last[1]))

    answers = []
    for item in reply.output:
        if item["type"] == "function_call":
            answers.append({"type": "function_call_output", "call_id": item["call_id"], "output": "OK"})
        elif item["type"] == "mcp_approval_request":
            answers.append(
                {"type": "mcp_approval_response", "approval_request_id": item["id"], "approve": False}
            )
    messages = iter(prompt_of(reply.output + random.sample(answers, len(answers))))
    for text, names in rounds:
        turn = next(messages)
        made = turn.get("tool_calls", [])
        assert (turn["content"], [call["function"]["name"] for call in made]) == (text, names)
        answered = [next(messages)["tool_call_id"] for _ in made]
        if set(names) != {"own"}:  # the client's own results stay as it sent them
            assert answered == [call["id"] for call in made]
    assert next(messages, None) is None


def test_approvals_that_answer_nothing_or_contradict_each_other_are_refused():
    request = {
        "type": "mcp_approval_request",
        "id": "r",
        "server_label": "fs",
        "name": "a",
        "arguments": "{}",
    }
    yes = {"type": "mcp_approval_response", "approval_request_id": "r", "approve": True}

    def approved(*items):
        return approved_calls(input_items(list(items)), chat_messages(list(items)))

    assert [call.id for call in approved(request, yes, yes)] == ["r"]
    for items, problem in [([yes], "answers no"), ([request, yes, yes | {"approve": False}], "contradicts")]:
        with pytest.raises(RequestError, match=problem):
            approved(*items)
