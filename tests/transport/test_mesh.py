"""Meshes in one event loop, over real encrypted connections on loopback."""

import asyncio
import itertools
import os
import socket

import msgspec
import pytest
import zmq

from greenroom.spec.errors import SetupError
from greenroom.spec.topology import Supervision
from greenroom.transport import links, mesh, mesh_sockets
from greenroom.transport.curve import Curve, LinkKey
from greenroom.transport.mesh import Mesh
from greenroom.transport.mesh_frames import (
    Data,
    Hello,
    Numbered,
    Refusal,
    decode_body,
    decode_frame,
    encode_frame,
)
from greenroom.transport.messages import PROTOCOL_VERSION
from support.proxy import Proxy, split
from support.server import free_addresses

KEY = LinkKey(*zmq.curve_keypair())
WRONG_KEY = "does not hold this node's link key"


async def until(predicate):
    async with asyncio.timeout(60):
        while not predicate():
            await asyncio.sleep(0.005)


class Member:
    """Notes all that its mesh tells it. Its messages are numbers."""

    def __init__(self, name, addresses, key=KEY, introduction=b"", listen=None, timeout_s=1000):
        self.events = []
        limits = Supervision(hang_timeout_s=timeout_s)
        self.mesh = Mesh(self, name, addresses, introduction, key, limits, listen)

    def objection(self, node, introduction):
        return introduction.decode() or None

    def node_up(self, node, introduction):
        self.events.append(f"+{node}")

    def node_down(self, node):
        self.events.append(f"-{node}")

    def receive(self, node, payload):
        self.events.append(msgspec.msgpack.decode(payload, type=int))

    def sees(self, node):
        return self.events.count(f"+{node}") > self.events.count(f"-{node}")


@pytest.fixture
def addresses():
    return dict(zip("ab", free_addresses(2), strict=True))


@pytest.fixture
def proxies(addresses):
    """In front of each node, if it listens at the proxy's `target`."""
    proxies = {name: Proxy(addresses[name], *free_addresses(1)) for name in addresses}
    yield proxies
    for proxy in proxies.values():
        proxy.close()


@pytest.fixture
async def start():
    members = []

    def start(*arguments, **options):
        members.append(Member(*arguments, **options))
        return members[-1]

    async def stop(member):
        members.remove(member)
        await member.mesh.close()

    start.stop = stop
    yield start
    for member in members:
        await member.mesh.close()


async def linked(a, b):
    await until(lambda: a.sees("b") and b.sees("a"))
    return a, b


@pytest.fixture
async def pair(start, addresses):
    return await linked(start("a", addresses), start("b", addresses))


@pytest.fixture
def push(addresses):
    """Opens a socket to node a."""
    curves, sockets = [], []

    def push(key=KEY, server_key=None):
        curves.append(Curve(key))
        sockets.append(client := curves[-1].client(zmq.PUSH))
        client.curve_serverkey = server_key or key.public
        client.connect(f"tcp://{addresses['a']}")
        return client

    yield push
    for curve in curves:
        curve.close()


async def assert_undisturbed(a, b):
    a.mesh.send("b", 1)
    b.mesh.send("a", 2)
    await until(lambda: len(a.events) > 1 and len(b.events) > 1)
    assert (a.events, b.events) == (["+b", 2], ["+a", 1])


async def assert_breaks_once_and_heals(a, b):
    await until(lambda: a.events.count("+b") == b.events.count("+a") == 2)
    a.mesh.send("b", -1)
    b.mesh.send("a", -2)
    await until(lambda: -2 in a.events and -1 in b.events)
    assert (a.events[-3:], b.events[-3:]) == (["-b", "+b", -2], ["-a", "+a", -1])


async def test_messages_arrive_in_order_and_all_before_a_goodbye(start, pair, caplog, monkeypatch):
    monkeypatch.setattr(mesh, "_GOODBYE_S", 60)
    a, b = pair
    for number in range(5000):
        a.mesh.send("b", number)
    a.mesh.send("nobody", 0)
    await start.stop(a)
    await until(lambda: "-a" in b.events)
    assert b.events == ["+a", *range(5000), "-a"]
    assert "Node a is down: it has left" in caplog.text


async def test_nodes_that_only_know_the_first_find_each_other(start):
    first, *others = free_addresses(3)
    b, c = (start(name, {"a": first, name: own}) for name, own in zip("bc", others, strict=True))
    a = start("a", {"a": first})
    await until(lambda: all(x.sees(name) for x, names in ((a, "bc"), (b, "ac"), (c, "ab")) for name in names))
    b.mesh.send("c", 7)
    await until(lambda: 7 in c.events)
    await start.stop(c)
    await until(lambda: not a.sees("c"))
    moved = start("c", {"a": first, "c": free_addresses(1)[0]})
    await until(lambda: a.sees("c") and moved.sees("b"))


@pytest.mark.parametrize("kind", ["cut", "one way", "both ways"])
async def test_both_ends_see_a_break_and_no_old_message_follows_it(proxies, start, addresses, kind):
    timeout_s = 1000 if kind == "cut" else 0.5
    a, b = await linked(
        *(start(name, addresses, listen=proxies[name].target, timeout_s=timeout_s) for name in "ab")
    )
    numbers = itertools.count()

    def send_both_ways():
        """Each message holds the number of its sender's session."""
        for sender, to in ((a, "b"), (b, "a")):
            sender.mesh.send(to, sender.events.count(f"+{to}") * 10**6 + next(numbers))

    for name in {"cut": "", "one way": "a", "both ways": "ab"}[kind]:
        proxies[name].is_open.clear()
    send_both_ways()
    if kind == "cut":
        proxies["a"].cut()
    await until(lambda: send_both_ways() or ("-b" in a.events and "-a" in b.events))
    for proxy in proxies.values():
        proxy.is_open.set()  # and what it held now arrives
    await until(lambda: send_both_ways() or all(type(x.events[-1]) is int for x in (a, b)))
    for member, other in ((a, "b"), (b, "a")):
        after = member.events[member.events.index(f"-{other}") :]
        assert after[:2] == [f"-{other}", f"+{other}"]
        assert min(event for event in after if type(event) is int) >= 2 * 10**6


async def test_a_gap_in_the_numbers_ends_the_session(pair):
    a, b = pair
    a.mesh._links["b"]._num_sent += 1
    a.mesh.send("b", 1)
    await assert_breaks_once_and_heals(a, b)
    assert 1 not in b.events


async def test_an_unreadable_message_ends_the_session(pair, caplog):
    a, b = pair
    a.mesh.send("b", "no number")
    a.mesh.send("b", 1)
    await assert_breaks_once_and_heals(a, b)
    assert 1 not in b.events
    assert "Could not read a message from node a" in caplog.text


async def test_an_oversized_message_ends_the_session(start, addresses, monkeypatch):
    monkeypatch.setattr(links, "MAX_MESSAGE_BYTES", 1000)
    a, b = await linked(start("a", addresses), start("b", addresses))
    a.mesh.send("b", bytes(2000))
    await assert_breaks_once_and_heals(a, b)


async def test_a_full_queue_ends_the_session_without_blocking(proxies, start, addresses, monkeypatch, caplog):
    monkeypatch.setattr(links, "MAX_QUEUED_MESSAGES", 20)
    a, b = await linked(*(start(name, addresses, listen=proxies[name].target) for name in "ab"))
    proxies["b"].is_open.clear()
    for _ in range(500):
        a.mesh.send("b", bytes(100_000))
    await until(lambda: "-b" in a.events)
    proxies["b"].cut()  # which loses what it holds
    proxies["b"].is_open.set()
    await until(lambda: "-a" in b.events and a.sees("b") and b.sees("a"))
    assert "Node b is down: it does not read what it is sent" in caplog.text


async def test_malformed_frames_disturb_nothing_and_are_logged_once(pair, addresses, push, caplog):
    def frame(body, node="b", address=addresses["b"]):
        return msgspec.msgpack.encode([PROTOCOL_VERSION, node, address, body])

    stale = Numbered(1, 2, 0, Data(msgspec.Raw(b"\x07")))
    hello = Hello("a", 1, 0, 1.0, b"")
    junk = [b"", b"\xc1", frame(stale), frame(stale)[:-1], frame(stale, node="nobody"), frame(["Nothing"])]
    junk += [frame(hello, node="a\nb"), frame(hello, "c", "no port"), frame(Hello("a", 1, 0, -1.0, b""))]
    junk += [frame(msgspec.Raw(b"\x91" * 100_000 + b"\x00"))]
    with socket.create_connection(split(addresses["a"])) as plain:
        plain.sendall(b"GET / HTTP/1.1\r\n\r\n" + os.urandom(1000))
    client = push()
    client.send_multipart(junk)
    client.send(frame(Refusal("the end\nof it"), node="c"))
    await until(lambda: "refuses this node: the end\\nof it" in caplog.text)
    await assert_undisturbed(*pair)
    assert caplog.text.count("Ignored a malformed frame") == 1
    assert "Traceback" not in caplog.text


async def test_nodes_with_different_keys_both_say_so_once(start, addresses, caplog):
    a = start("a", {"a": addresses["a"]})
    b = start("b", addresses, key=LinkKey(*zmq.curve_keypair()), timeout_s=0.1)
    await until(lambda: WRONG_KEY in caplog.text and "it holds another link key" in caplog.text)
    await asyncio.sleep(0.4)  # for more attempts
    assert caplog.text.count(WRONG_KEY) == caplog.text.count("it holds another link key") == 1
    assert a.events == b.events == []


async def test_the_public_half_of_the_key_is_not_enough(pair, addresses, push, caplog):
    client = push(LinkKey(*zmq.curve_keypair()), server_key=KEY.public)
    client.send(encode_frame("b", addresses["b"], Hello("a", 1, 0, 1.0, b"")))  # it would end b's session
    await until(lambda: WRONG_KEY in caplog.text)
    await assert_undisturbed(*pair)


async def test_another_protocol_version_is_told_why_it_is_refused(
    start, addresses, push, caplog, monkeypatch
):
    monkeypatch.setattr(mesh_sockets, "_LAST_WORD_MS", 60_000)  # it asks only once, as no node would
    a, curve = start("a", {"a": addresses["a"]}), Curve(KEY)
    try:
        inbox = curve.server(zmq.PULL)
        inbox.bind(f"tcp://{addresses['b']}")
        client, later = push(), [PROTOCOL_VERSION + 1, "b", addresses["b"]]
        client.send(msgspec.msgpack.encode([*later, {"anything": "new"}]))
        await until(lambda: inbox.poll(0))
        reason = decode_body(decode_frame(inbox.recv()).body).reason
    finally:
        curve.close()
    assert (
        f"node b speaks protocol version {PROTOCOL_VERSION + 1} and node a version {PROTOCOL_VERSION}"
        in reason
    )
    assert f"Refused node b at {addresses['b']}: {reason}" in caplog.text
    client.send(msgspec.msgpack.encode([*later, Refusal("too old")]))
    await until(lambda: "refuses this node: too old" in caplog.text)
    assert a.events == []


@pytest.mark.parametrize(
    ("name", "calls_a", "introduction", "reason"),
    [
        ("c", "a", b"it is unwelcome", "it is unwelcome"),
        ("b", "a", b"", "the name b belongs to the node at"),
        ("a", "z", b"", "is a, not z"),
    ],
)
async def test_a_refusal_is_logged_on_both_sides(
    start, pair, addresses, caplog, name, calls_a, introduction, reason
):
    [own] = free_addresses(1)
    other = start(name, {calls_a: addresses["a"], name: own}, introduction=introduction)
    await until(lambda: f"Node a at {addresses['a']} refuses this node" in caplog.text)
    assert f"Refused node {name} at {own}" in caplog.text
    assert caplog.text.count(reason) == 2
    assert other.events == []
    await assert_undisturbed(*pair)


async def test_a_busy_port_is_explained(start, addresses):
    with (
        socket.create_server(split(addresses["a"])),
        pytest.raises(SetupError, match="Address already in use"),
    ):
        start("a", addresses)
