"""Hypothesis strategies for bodies that are mostly valid, so that odd mixes of fields reach the engine."""

import json

from hypothesis import strategies as st

from support.checkpoints import SPECIALS, VOCAB_SIZE


def one_of(*values):
    return st.sampled_from(values)


def some_of(fields, at_most):
    """A few of the fields. With each there half the time, nearly every body would hold a conflict."""
    names = st.lists(st.sampled_from(sorted(fields)), max_size=at_most, unique=True)
    return names.flatmap(lambda chosen: st.fixed_dictionaries({name: fields[name] for name in chosen}))


def merged(*parts):
    return st.tuples(*parts).map(lambda dicts: {name: each[name] for each in dicts for name in each})


def body(**fields):
    return st.fixed_dictionaries(fields)


FLAG = st.booleans()
LENGTH = st.integers(1, 40) | one_of(1, 16, 250)  # the last fills a small cache
TOKEN = st.integers(0, VOCAB_SIZE - 1)
ALTERNATIVES = one_of(0, 1, 3, 20)
TEXT = st.text(min_size=1, max_size=12) | one_of(
    "the work " * 20, "the work " * 20 + "and more", "é😀", " ", "<think>", "<tool_call>{", *SPECIALS
)
TOKENS = st.lists(TOKEN, min_size=1, max_size=40)
STOPS = st.lists(one_of("e", " t", "é", '"', "}", "\n", "the work", SPECIALS[2]), max_size=3)
_VALUE = st.recursive(
    one_of(
        {"type": "integer", "minimum": -3, "maximum": 40},
        {"type": "string", "maxLength": 4},
        {"type": "boolean"},
        {"enum": ["é", 1, None]},
        {"const": "a forced run of tokens"},
        {},
    ),
    lambda inner: (
        inner.map(lambda items: {"type": "array", "items": items, "maxItems": 2})
        | st.lists(inner, min_size=1, max_size=2).map(lambda options: {"anyOf": options})
    ),
    max_leaves=3,
)
SCHEMA = st.dictionaries(one_of("a", "b", "é"), _VALUE, max_size=2).map(
    lambda fields: {"type": "object", "properties": fields, "required": list(fields)}
)
STRUCTURED = st.one_of(
    body(json=SCHEMA),
    body(json_object=st.just(True)),
    body(regex=one_of("[a-z]{3,9}", "(é|😀)+", "x?", r"\d+\.\d")),
    body(choice=st.lists(TEXT, min_size=1, max_size=3)),
    body(grammar=one_of('start: "a" start? "b"', 'root ::= "yes" | "no"')),
)

_BASIC = {
    "seed": st.integers(-(2**70), 2**70),
    "temperature": one_of(0, 1e-5, 0.7, 2, 1e6),
    "top_k": one_of(-1, 0, 1, 5, 2**31 - 1),
    "top_p": one_of(1e-30, 0.5, 1),
    "priority": st.integers(-2, 2),
    "cache_salt": one_of("", "a", "b"),
    "prompt_cache_key": one_of("a", "b" * 100, 7),
    "prompt_cache_options": body(prewarm=FLAG, diagnose=FLAG, ttl=one_of("1s", "30m", "soon")),
}
_SAMPLING = _BASIC | {
    "min_p": one_of(0, 0.1, 1),
    "repetition_penalty": one_of(1e-6, 1.3, 1e6),
    "presence_penalty": one_of(-2, 2),
    "frequency_penalty": one_of(-2, 2),
    "logit_bias": st.dictionaries(TOKEN.map(str), one_of(-100, 5, 100), max_size=3),
    "min_tokens": st.integers(0, 6),
    "stop": STOPS,
    "stop_token_ids": st.lists(TOKEN, max_size=30),
    "ignore_eos": FLAG,
    "include_stop_str_in_output": FLAG,
    "skip_special_tokens": FLAG,
}
_CHOICES = _SAMPLING | {
    "n": st.integers(1, 6),
    "echo": FLAG,
    "prompt_logprobs": ALTERNATIVES,
    "return_token_ids": FLAG,
    "add_special_tokens": FLAG,
    "truncate_prompt_tokens": one_of(-1, 1, 16, 17),
    "stream_options": body(include_usage=FLAG, continuous_usage_stats=FLAG),
}
_NOTHING = st.just({})
_OPENAI_FORMAT = st.one_of(
    body(structured_outputs=STRUCTURED),
    body(response_format=body(type=one_of("text", "json_object"))),
    body(response_format=body(type=st.just("json_schema"), json_schema=body(schema=SCHEMA))),
)
_TURNS = st.lists(body(role=one_of("user", "assistant", "system"), content=TEXT), min_size=1, max_size=3)
_ARGUMENTS = one_of({}, {"a": 1}, {"é": [None, "x"]})


def _tools(tool, choices):
    """Two tools, which `tool` words from a name and a schema."""
    both = st.tuples(SCHEMA, SCHEMA, FLAG).map(
        lambda drawn: [tool("find", drawn[0], drawn[2]), tool("add", drawn[1], drawn[2])]
    )
    return body(tools=both, tool_choice=one_of(*choices))


def _history(tool_turns):
    """Plain turns, and sometimes a tool's call and result after them."""
    after = st.just([]) | st.builds(tool_turns, _ARGUMENTS, TEXT)
    return st.tuples(_TURNS, after).map(lambda parts: parts[0] + parts[1])


def _completions():
    prompt = st.one_of(TEXT, TOKENS, st.lists(TEXT | TOKENS, min_size=1, max_size=3))
    return merged(
        body(prompt=prompt, max_tokens=LENGTH | one_of(0, 1, None), stream=FLAG),
        some_of(_CHOICES | {"logprobs": ALTERNATIVES}, 8),
        _NOTHING | _OPENAI_FORMAT,
    )


def _chat():
    def tool(name, schema, strict):
        return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}

    def tool_turns(arguments, result):
        call = {"id": "1", "function": {"name": "find", "arguments": json.dumps(arguments)}}
        answer = {"role": "tool", "tool_call_id": "1", "content": result}
        return [{"role": "assistant", "tool_calls": [call]}, answer]

    own = {
        "continue_final_message": FLAG,
        "add_generation_prompt": FLAG,
        "parallel_tool_calls": FLAG,
        "include_reasoning": FLAG,
        "reasoning_effort": one_of("none", "high"),
    }
    choices = ["auto", "none", "required", {"type": "function", "function": {"name": "add"}}]
    return merged(
        body(messages=_history(tool_turns), max_tokens=LENGTH, stream=FLAG),
        some_of(_CHOICES | own, 8),
        _NOTHING | body(logprobs=st.just(True), top_logprobs=ALTERNATIVES),
        _NOTHING | _tools(tool, choices),
        st.booleans().flatmap(lambda constrained: _OPENAI_FORMAT if constrained else _NOTHING),
    )


def _responses():
    def tool(name, schema, strict):
        if name == "find" and strict:
            return {"type": "custom", "name": name}
        return {"type": "function", "name": name, "parameters": schema, "strict": strict}

    def tool_turns(arguments, result):
        call = {"type": "function_call", "call_id": "1", "name": "add", "arguments": json.dumps(arguments)}
        return [call, {"type": "function_call_output", "call_id": "1", "output": result}]

    own = {
        "instructions": TEXT,
        "store": FLAG,
        "parallel_tool_calls": FLAG,
        "reasoning": body(effort=one_of("none", "high")),
        "include": st.just(["message.output_text.logprobs"]),
        "top_logprobs": ALTERNATIVES,
        "text": body(format=body(type=st.just("json_schema"), schema=SCHEMA)),
        "structured_outputs": STRUCTURED,
    }
    return merged(
        body(input=TEXT | _history(tool_turns), max_output_tokens=LENGTH, stream=FLAG),
        some_of(_SAMPLING | own, 8),
        _NOTHING | _tools(tool, ["auto", "none", "required", {"type": "function", "name": "add"}]),
    )


def _messages():
    def tool(name, schema, strict):
        return {"name": name, "input_schema": schema, "strict": strict}

    def tool_turns(arguments, result):
        call = {"type": "tool_use", "id": "1", "name": "find", "input": arguments}
        answer = {"type": "tool_result", "tool_use_id": "1", "content": result}
        return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]

    own = {
        "system": TEXT,
        "stop_sequences": STOPS,
        "thinking": body(type=one_of("adaptive", "disabled")),
        "output_config": body(format=body(type=st.just("json_schema"), schema=SCHEMA)),
    }
    choices = [{"type": "auto"}, {"type": "none"}, {"type": "any"}, {"type": "tool", "name": "add"}]
    return merged(
        body(messages=_history(tool_turns), max_tokens=LENGTH, stream=FLAG),
        some_of(_BASIC | own, 6),
        _NOTHING | _tools(tool, choices),
    )


BODIES = {
    "/v1/completions": _completions(),
    "/v1/chat/completions": _chat(),
    "/v1/responses": _responses(),
    "/v1/messages": _messages(),
}
