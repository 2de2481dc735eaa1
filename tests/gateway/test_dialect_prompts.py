"""What the chat template is given for a Responses or Messages request."""

import json
from typing import get_type_hints

import pytest

from greenroom.gateway.anthropic import translate as anthropic
from greenroom.gateway.anthropic.requests import MessagesBody
from greenroom.gateway.bodies import parse_body
from greenroom.gateway.openai.chat_prompt import chat_prompt
from greenroom.gateway.openai.requests import ChatBody
from greenroom.gateway.responses import translate as responses
from greenroom.gateway.responses.requests import ResponseBody, SharedWithChat
from greenroom.gateway.responses.tools import ToolSet

OBJECT = {"type": "object"}
HELLO = [{"role": "user", "content": "Hello"}]
CRM = {
    "type": "namespace",
    "name": "crm",
    "description": "Customers.",
    "tools": [{"type": "function", "name": "find", "description": "Finds one."}],
}


def response_prompt(**fields):
    body = parse_body(json.dumps({"input": HELLO} | fields).encode(), ResponseBody)
    return chat_prompt(responses.chat_body(body, responses.chat_messages(body.input), ToolSet(body.tools)))


def message_prompt(**fields):
    body = parse_body(json.dumps({"messages": HELLO, "max_tokens": 1} | fields).encode(), MessagesBody)
    return chat_prompt(anthropic.chat_body(body))


def variables(prompt):
    return json.loads(prompt.variables)


def functions(prompt):
    return [tool["function"] for tool in json.loads(prompt.tools.definitions)]


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    ("body", "name"),
    [(ResponseBody, name) for name in SharedWithChat.__struct_fields__]
    + [(MessagesBody, name) for name in ("temperature", "top_p", "top_k", "priority", "cache_salt")],
)
def test_fields_that_go_to_the_chat_body_unchecked_have_its_bounds(body, name):
    own, chat = (get_type_hints(kind, include_extras=True) for kind in (body, ChatBody))
    assert own[name] == chat[name]


def test_response_items_become_turns():
    items = [
        {"role": "developer", "content": "Be brief."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait.", "annotations": []}]},
        {
            "type": "function_call",
            "call_id": "1",
            "namespace": "crm",
            "name": "find",
            "arguments": '{"a": 1}',
        },
        {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "+x"},
        {"type": "function_call_output", "call_id": "1", "output": "Found"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": [{"type": "input_text", "text": "OK"}]},
    ]
    calls = [call("1", "crm.find", {"a": 1}), call("2", "patch", {"input": "+x"})]
    thought = {"reasoning": "Hm", "reasoning_content": "Hm"}
    assert variables(response_prompt(instructions="Help.", input=items))["messages"] == [
        {"role": "system", "content": "Help.\n\nBe brief."},
        *HELLO,
        {"role": "assistant", "content": "Wait.", "tool_calls": calls} | thought,
        {"role": "tool", "content": "Found", "tool_call_id": "1"},
        {"role": "tool", "content": "OK", "tool_call_id": "2"},
    ]


def test_reasoning_context_can_leave_out_earlier_turns():
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}
    for context, first in (("all_turns", "Hm"), ("current_turn", None)):
        prompt = response_prompt(input=[*HELLO, thought] * 2, reasoning={"context": context})
        assert [each.get("reasoning") for each in variables(prompt)["messages"]] == [None, first, None, "Hm"]


def test_effort_and_verbosity_reach_the_template():
    given = variables(response_prompt(reasoning={"effort": "low"}, text={"verbosity": "high"}))
    assert (given["reasoning_effort"], given["verbosity"]) == ("low", "high")


def test_response_tools_become_flat_functions():
    def custom(syntax):
        form = {"type": "grammar", "syntax": syntax, "definition": "a|b"}
        return {"type": "custom", "name": syntax, "format": form}

    tools = [{"type": "web_search_preview"}, CRM, custom("regex"), custom("lark")]
    member, regex, lark = functions(response_prompt(tools=tools))
    assert member == {"name": "crm.find", "description": "Customers.\n\nFinds one."}
    assert regex["strict"]
    assert regex["parameters"]["properties"] == {"input": {"type": "string", "pattern": "^(?:a|b)$"}}
    assert lark["parameters"]["properties"]["input"]["description"].endswith("a|b")


def allowed(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": tools}


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("required", ("required", ())),
        ({"type": "custom", "name": "patch"}, ("required", ("patch",))),
        ({"type": "function", "name": "find"}, ("required", ("crm.find",))),
        (allowed("auto", {"type": "mcp"}, {"type": "custom", "name": "patch"}), ("auto", ("patch",))),
        (allowed("auto", {"type": "mcp"}), ("none", ())),
    ],
)
def test_response_tool_choice(choice, expected):
    use = response_prompt(tools=[CRM, {"type": "custom", "name": "patch"}], tool_choice=choice).tools
    assert (use.choice, use.only) == expected


def test_message_blocks_become_turns():
    said = [
        {"type": "thinking", "thinking": "Hm", "signature": "another server's"},
        {"type": "redacted_thinking", "data": "?"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "1", "name": "find", "input": {"a": 1}},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": "Gone", "is_error": True}
    messages = [
        *HELLO,
        *HELLO,
        {"role": "assistant", "content": said},
        {"role": "user", "content": [{"type": "text", "text": "So?"}, result]},
    ]
    prompt = message_prompt(system="x-anthropic-billing-header: 1\nHelp.", messages=messages)
    thought = {"reasoning": "Hm", "reasoning_content": "Hm"}
    assert variables(prompt)["messages"] == [
        {"role": "system", "content": "Help."},
        {"role": "user", "content": "Hello\nHello"},
        {"role": "assistant", "content": "Wait.", "tool_calls": [call("1", "find", {"a": 1})]} | thought,
        {"role": "tool", "content": "Error: Gone", "tool_call_id": "1"},
        {"role": "user", "content": "So?"},
    ]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "auto"}, ("auto", (), True)),
        ({"type": "none"}, ("none", (), True)),
        ({"type": "any", "disable_parallel_tool_use": True}, ("required", (), False)),
        ({"type": "tool", "name": "find"}, ("required", ("find",), False)),
    ],
)
def test_message_tool_choice(choice, expected):
    find = {"name": "find", "input_schema": OBJECT, "strict": True, "input_examples": [{"a": 1}]}
    prompt = message_prompt(tools=[find, {"type": "bash_20250124", "name": "bash"}], tool_choice=choice)
    assert (prompt.tools.choice, prompt.tools.only, prompt.tools.parallel) == expected
    shown = {"name": "find", "description": 'Example input: {"a":1}', "parameters": OBJECT, "strict": True}
    assert functions(prompt) == [shown]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (False, "none", None)),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, (True, "high", 1024)),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, (True, "low", None)),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, (False, "none", None)),
    ],
)
def test_thinking_reaches_the_template(fields, expected):
    given = variables(message_prompt(**fields))
    assert (given["enable_thinking"], given["reasoning_effort"], given.get("thinking_budget")) == expected
