"""Each kind of window, on the memory of a real process. Everything listens on loopback."""

import gc
import socket
import sys
from pathlib import Path

import msgspec
import psutil
import pytest
import zmq
from msgspec.structs import replace

from greenroom.spec.errors import SetupError
from greenroom.spec.options import KV_TRANSFERS
from greenroom.transport.curve import Curve, read_link_key
from greenroom.transport.staging import Staging
from greenroom.transport.windows.nixl import NixlWindow
from greenroom.transport.windows.shared import SharedWindow
from greenroom.transport.windows.tcp import Header, TcpWindow
from support.lender import KINDS, LAYOUT, NUM_SLOTS, Lender, content, held, windows, write_key
from support.proxy import split
from support.server import free_addresses, wait_until
from support.serving import frozen

each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    return write_key(tmp_path_factory.mktemp("key") / "key")


@pytest.fixture(scope="module")
def lender(key):
    with Lender(key, "nixl") as lender:
        yield lender


@pytest.fixture
def written(key):
    with Lender(key) as lender:
        yield lender


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    """A worker confines UCX when it begins to serve, which this process does not."""
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")


def put(window, slot, data):
    (buffer,) = window.buffers([slot])
    buffer[:] = data
    window.commit([slot], [buffer])


def test_the_node_and_the_flag_choose_the_kind(key, lender):
    chosen = [type(windows(key, *KINDS[kind]).open_to_pull(lender.info)) for kind in KINDS]
    assert chosen == [SharedWindow, TcpWindow, NixlWindow]
    assert {transfer for _, transfer in KINDS.values()} == set(KV_TRANSFERS)
    assert type(windows(key, "a", "nixl").open_to_pull(lender.info)) is NixlWindow


@each_kind
def test_slots_are_read_in_the_order_asked_and_a_closed_window_holds_nothing(key, lender, kind):
    own = windows(key, *KINDS[kind])

    def use():
        window = own.open_to_pull(lender.info)
        for slots in ([3], [5, 0, 2, 1, 4, 3]):
            assert [bytes(block) for block in window.read(slots)] == list(map(content, slots))
        window.close()
        with pytest.raises(OSError, match="closed"):
            window.read([0])
        return window

    closed = [use()]  # the libraries' own threads have now started
    gc.collect()  # or what an earlier test left could be unmapped in between
    before = held()
    closed += [use() for _ in range(3)]
    wait_until(lambda: held()[0] <= before[0], 20)
    assert held()[1] == before[1]


@each_kind
@pytest.mark.parametrize("slot", [-1, NUM_SLOTS])
def test_a_slot_outside_the_memory_is_refused(key, lender, kind, slot):
    window = windows(key, *KINDS[kind]).open_to_pull(lender.info)
    with pytest.raises(OSError, match="outside the staging memory"):
        window.read([0, slot])
    window.close()


@pytest.mark.parametrize("kind", ["shared", "tcp"])
def test_the_memory_of_an_earlier_worker_is_not_mistaken_for_this_one(key, lender, kind):
    with pytest.raises(OSError, match=r"earlier worker|no longer"):
        windows(key, *KINDS[kind]).open_to_pull(replace(lender.info, name="greenroom-kv-0")).read([0])


@pytest.mark.parametrize("kind", ["tcp", "nixl"])
def test_a_frozen_lender_times_out_and_its_late_answer_is_not_taken_for_the_next(key, kind, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")  # as between machines
    with Lender(key, KINDS[kind][1]) as lender:
        hasty = windows(key, *KINDS[kind], lease_s=0.3).open_to_pull(lender.info)
        with frozen(lender.pid), pytest.raises(OSError, match=r"no answer in 0\.3 s"):
            hasty.read([1])
        hasty._timeout_s = 120
        window = hasty if kind == "tcp" else windows(key, *KINDS[kind]).open_to_pull(lender.info)
        assert bytes(window.read([2])[0]) == content(2)
        window.close()


@each_kind
def test_a_dead_lender_is_an_error(key, kind):
    with Lender(key, KINDS[kind][1]) as lender:
        pass
    with pytest.raises(OSError):
        windows(key, *KINDS[kind], lease_s=0.2).open_to_pull(lender.info).read([0])


@pytest.mark.parametrize("node", ["a", "b"])
def test_what_is_committed_is_in_the_slots(key, written, node):
    window, slots = windows(key, node).open_writable(written.info, 1), [4, 0, 5, 2, 3]
    for buffer, slot in zip(buffers := window.buffers(slots), slots, strict=True):
        buffer[:] = content(slot + 10)
    window.commit(slots, buffers)
    found = Staging.open(written.info).views(list(range(NUM_SLOTS)))
    assert [bytes(view) for view in found] == list(map(content, [10, 1, 12, 13, 14, 15]))
    window.close()


def test_a_write_never_lands_after_a_later_one(key, written):
    own = windows(key, "b")
    old, new, delayed = (own.open_writable(written.info, epoch) for epoch in (1, 2, 2))
    put(old, 0, content(20))
    put(new, 0, content(21))
    put(new, 1, content(22))
    for overtaken in (old, delayed):
        with pytest.raises(OSError, match="overtaken"):
            put(overtaken, 0, content(23))
    assert bytes(old.read([0])[0]) == content(21)
    for window in (old, new, delayed):
        window.close()


def test_another_key_can_neither_read_nor_write(written, tmp_path):
    window = windows(write_key(tmp_path / "other"), "b", lease_s=0.3).open_writable(written.info, 1)
    with pytest.raises(TimeoutError):
        window.read([0])
    with pytest.raises(TimeoutError):
        put(window, 0, content(9))
    assert bytes(Staging.open(written.info).views([0])[0]) == content(0)


def test_a_malformed_request_is_answered_with_its_fault_and_changes_nothing(key, lender):
    def header(*fields):
        return msgspec.msgpack.encode(Header(lender.info.name, *fields))

    curve = Curve(read_link_key(key))
    with curve.client(zmq.DEALER) as client:
        client.connect(lender.info.endpoint)
        for request, fault in [
            ([b""], b"truncated"),
            ([b"\x01", b"more"], b"Expected `array`"),
            ([header([0] * 5)], b"too many slots"),
            ([header([0], (1, 1)), b"short"], b"one block for each slot"),
            ([header([0, 1], (1, 1)), content(9)], b"one block for each slot"),
            ([header([-1], (1, 1)), content(9)], b"outside"),
        ]:
            client.send_multipart(request)
            (answer,) = client.recv_multipart()
            assert fault in answer
        client.send(header([0]))
        assert client.recv_multipart() == [b"", content(0)]
    curve.close()


def test_a_worker_listens_at_its_kv_port_or_says_why_not(key):
    staging = Staging.create(LAYOUT, 1, "a")
    host, port = split(*free_addresses(1))
    with (
        socket.create_server((host, port)),
        pytest.raises(SetupError, match=rf"127\.0\.0\.1:{port}: Address already in use(?s:.*)kv_port"),
    ):
        windows(key, "a", kv_port=port).serve(staging)
    assert windows(key, "a", kv_port=port).serve(staging).endpoint == f"tcp://127.0.0.1:{port}"


def test_a_lender_listens_only_at_its_nodes_address_and_sleeps_when_idle(key, monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES")
    with Lender(key, "nixl") as lender:
        process = psutil.Process(lender.pid)
        listening = [each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"]
        assert len(listening) >= 2 and set(listening) == {"127.0.0.1"}
        threads = [Path(f"/proc/{lender.pid}/task/{thread.id}/stat") for thread in process.threads()]
        wait_until(lambda: all(path.read_text().rpartition(")")[2].split()[0] == "S" for path in threads), 20)


def test_nixl_says_what_is_missing(key, written, monkeypatch):
    with pytest.raises(OSError, match="started without --kv-transfer nixl"):
        windows(key, "b", "nixl").open_to_pull(written.info)
    for package in ("nixl_cu12", "nixl_cu13"):
        monkeypatch.setitem(sys.modules, f"{package}._bindings", None)
    with pytest.raises(SetupError, match=r'pip install "\.\[nixl\]"'):
        windows(key, "a", "nixl").check()
