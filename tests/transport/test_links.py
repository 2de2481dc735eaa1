import asyncio
import tempfile
from pathlib import Path

import msgspec
import pytest
import zmq

from greenroom.transport import links
from greenroom.transport.links import Links, inbox_address
from greenroom.transport.messages import PROTOCOL_VERSION, ControlSequence, Terminated


def note(number):
    return ControlSequence(number, "hold")


def frame(sequence, message, *, sender="a", incarnation=1, receiver=1, version=PROTOCOL_VERSION):
    return msgspec.msgpack.encode([version, sender, incarnation, receiver, sequence, "actor", message])


class End:
    """A host's links, and a queue of all that they report."""

    def __init__(self, folder, name, incarnation):
        self.events = asyncio.Queue()
        self.links = Links(
            folder,
            name,
            incarnation,
            lambda host, to, message: self.events.put_nowait(message),
            lambda host: self.events.put_nowait(f"broken: {host}"),
        )

    async def take(self, count):
        return [await asyncio.wait_for(self.events.get(), 60) for _ in range(count)]


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # short enough for a socket
        yield Path(name)


@pytest.fixture
async def open_end(folder):
    ends = []

    def open_end(name, incarnation=1):
        ends.append(End(folder, name, incarnation))
        return ends[-1]

    yield open_end
    for end in ends:
        end.links.close()


@pytest.fixture
async def feed(folder, open_end):
    """Puts frames into host b's inbox, and returns what b, which knows of host a, reported of them."""
    b = open_end("b")
    b.links.connect("a", 1)
    with zmq.Context() as context, context.socket(zmq.PUSH) as push:
        push.linger = 0
        push.connect(inbox_address(folder, "b", 1))

        async def feed(*frames):
            feed.calls += 1
            b.links.connect("marker", feed.calls)
            for data in (*frames, frame(0, Terminated("end"), sender="marker", incarnation=feed.calls)):
                push.send(data)
            events = []
            while (event := (await b.take(1))[0]) != Terminated("end"):
                events.append(event)
            return events

        feed.calls, feed.links = 0, b.links
        yield feed


async def test_messages_arrive_in_order_even_if_sent_before_the_inbox_exists(open_end):
    a = open_end("a")
    a.links.connect("b", 1)
    for number in range(5000):
        a.links.send("b", "actor", note(number))
    b = open_end("b")
    b.links.connect("a", 1)
    assert await b.take(5000) == [note(number) for number in range(5000)]


async def test_a_full_queue_drops_without_blocking_and_the_receiver_notices(open_end, monkeypatch):
    monkeypatch.setattr(links, "MAX_QUEUED_MESSAGES", 2)
    a = open_end("a")
    a.links.connect("b", 1)
    for number in range(5):
        a.links.send("b", "actor", note(number))
    b = open_end("b")
    b.links.connect("a", 1)
    assert await b.take(2) == [note(0), note(1)]
    async with asyncio.timeout(60):
        while b.events.empty():
            a.links.send("b", "actor", note(5))
            await asyncio.sleep(0.01)
    assert await b.take(1) == ["broken: a"]


@pytest.mark.parametrize("second", [frame(2, note(2)), frame(0, note(0)), frame(1, ["NoSuchMessage"])])
async def test_a_gap_a_repeat_or_an_unreadable_body_breaks_the_link_once(feed, second):
    assert await feed(frame(0, note(0)), second, frame(1, note(1))) == [note(0), "broken: a"]


async def test_messages_from_or_for_another_incarnation_are_ignored(feed):
    feed.links.connect("a", 2)
    stale = [frame(0, note(7)), frame(0, note(8), incarnation=2, receiver=0)]
    assert await feed(*stale, frame(0, note(9), incarnation=2)) == [note(9)]


async def test_a_dead_hosts_last_messages_are_ignored(feed):
    feed.links.disconnect("a")
    assert await feed(frame(0, note(0))) == []


async def test_an_early_message_waits_for_the_news_of_its_sender(feed):
    assert await feed(frame(0, note(0), incarnation=2), frame(0, note(5), sender="c")) == []
    feed.links.connect("a", 2)
    assert await feed(frame(1, note(1), incarnation=2)) == [note(0), note(1)]
    feed.links.connect("c", 1)
    assert await feed() == [note(5)]


@pytest.mark.parametrize(
    "junk",
    [
        b"",
        b"\xc1",
        frame(0, note(7))[:-1],
        frame(0, note(7)).replace(b"actor", b"\xff" * 5),
        frame(0, note(7), version=PROTOCOL_VERSION + 1),
        frame(0, msgspec.Raw(b"\x91" * 100_000 + b"\x00")),
    ],
    ids=["empty", "reserved byte", "cut short", "not UTF-8", "version", "nested too deep"],
)
async def test_a_malformed_frame_disturbs_nothing(feed, junk):
    assert await feed(junk, frame(0, note(0))) == [note(0)]


async def test_an_oversized_frame_costs_only_its_own_connection(folder, open_end, monkeypatch):
    monkeypatch.setattr(links, "MAX_MESSAGE_BYTES", 1000)
    a, b = open_end("a"), open_end("b" * 76)  # as long as the name of a node's own offloader can be
    a.links.connect("b" * 76, 1)
    b.links.connect("a", 1)
    with zmq.Context() as context, context.socket(zmq.PUSH) as push:
        push.linger = 0
        with push.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            push.connect(inbox_address(folder, "b" * 76, 1))
            push.send(frame(0, Terminated("x" * 2000)))
            assert monitor.poll(60_000)
            push.disable_monitor()
    a.links.send("b" * 76, "actor", note(0))
    assert await b.take(1) == [note(0)]
