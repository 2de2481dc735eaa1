"""Reading an upstream's stream, however it is cut."""

import contextlib
import itertools
import json

from hypothesis import given
from hypothesis import strategies as st

from greenroom.actors.conductor.upstream_chunks import ChunkReader, StreamError
from greenroom.transport.messages import Usage
from support.chat_models import joined
from support.scripted_upstream import chunk


def call(index, **function):
    return chunk(tool_calls=[{"index": index, "function": function}])


CHUNKS = [
    chunk(role="assistant", reasoning_content="Hm"),
    chunk(content="Grüß"),
    call(0, name="weather", arguments=""),
    call(0, arguments='{"city":'),
    call(1, name="clock", arguments='{"zone"'),
    chunk(content=" dich"),
    call(0, arguments='"Oslo"}'),
    call(1, arguments=":1}"),
    call(2, name="bare"),
    chunk("tool_calls"),
    {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 7}},
]
STREAM = b": hello\r\n\r\n" + b"".join(
    b"data: %b\r\n\r\n" % json.dumps(each, ensure_ascii=False).encode() for each in CHUNKS
)


@given(st.lists(st.integers(0, len(STREAM)), max_size=12))
def test_interleaved_calls_come_out_whole_and_in_turn(cuts):
    reader, ends = ChunkReader(1), [0, *sorted(cuts), len(STREAM)]
    deltas = [delta for start, end in itertools.pairwise(ends) for delta in reader.feed(STREAM[start:end])]
    assert joined(deltas := deltas + reader.finish()) == [
        ("reasoning", "Hm"),
        ("text", "Grüß"),
        ("call", "weather"),
        ("arguments", '{"city":"Oslo"}'),
        ("call", "clock"),
        ("arguments", '{"zone":1}'),
        ("call", "bare"),
        ("arguments", "{}"),
        ("text", " dich"),
    ]
    assert [delta.finish_reason for delta in deltas if delta.finish_reason] == ["stop"]
    assert reader.usage == Usage(5, 0, 7)


@given(st.integers(0, len(STREAM) - 1), st.binary(max_size=3))
def test_a_damaged_stream_is_refused_or_stays_in_order(at, damage):
    reader = ChunkReader(1)
    with contextlib.suppress(ValueError, StreamError):
        kinds = [
            kind for kind, _ in joined(reader.feed(STREAM[:at] + damage + STREAM[at + 1 :]) + reader.finish())
        ]
        assert all(kinds[index - 1] == "call" for index, kind in enumerate(kinds) if kind == "arguments")
