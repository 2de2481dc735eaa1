import contextlib
import shutil
import socket
import subprocess
import sys
import threading
import time
import traceback

import pytest

from greenroom.kv.tiers.remote import RemoteTier, check_url, value_name
from greenroom.kv.tiers.tier import TierError
from greenroom.spec.errors import SetupError
from support import valkey_server
from support.blocks import chain, keys, read
from support.valkey_server import ValkeyServer, free_port, store_fixture  # noqa: F401

BLOCKS = chain("a", 4)
NAMES = [value_name(block.key) for block in BLOCKS]
SECRET = "hunter2"
TIMEOUT_S = 90  # which no stall outlasts
CALLS = [
    lambda tier: read(tier, BLOCKS),
    lambda tier: tier.use(keys(BLOCKS), 0),
    lambda tier: tier.write(BLOCKS),
    lambda tier: tier.retain(keys(BLOCKS), []),
]


def all_calls_fail(tier, match):
    for call in CALLS:
        began = time.monotonic()
        with pytest.raises(TierError, match=match) as caught:
            call(tier)
        assert time.monotonic() - began < TIMEOUT_S / 3
        assert SECRET not in "".join(traceback.format_exception(caught.value))


def expiries(store, blocks):
    return [store.client.pexpiretime(value_name(block.key)) for block in blocks]


@pytest.mark.parametrize(
    "url",
    [
        "valkey://127.0.0.1",
        "redis://me:p%40ss@127.0.0.1:1/2",
        "valkeys://[::1]:1?ssl_ca_certs=ca.pem",
        "rediss://127.0.0.1/?ssl_check_hostname=no",
        "unix:///absent/socket?db=1&password=x",
    ],
)
def test_a_good_url_is_accepted_without_connecting(url, monkeypatch):
    import valkey  # noqa: F401

    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.setattr(socket, "getaddrinfo", None)
    RemoteTier(url, 1)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "127.0.0.1:1",
        f"http://:{SECRET}@127.0.0.1",
        f"valkey://:{SECRET}@",
        f"valkey://me:{SECRET}/x@127.0.0.1",
        f"valkey://me:1/{SECRET}@127.0.0.1",
        f"valkey://me:1?{SECRET}@127.0.0.1",
        f"valkey://me:1#{SECRET}@127.0.0.1",
        "valkey://127.0.0.1:99999",
        "valkey://127.0.0.1?db=x",
        "valkey://127.0.0.1?retry_on_timeout=1",
        "valkey://127.0.0.1?ssl_ca_certs=ca.pem",
        "unix://relative/socket",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(SetupError, match="URL of the remote") as caught:
        check_url(url)
    assert SECRET not in str(caught.value)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "valkey", None)
    with pytest.raises(SetupError, match=r"greenroom\[remote\]"):
        check_url("valkey://127.0.0.1")


def test_checking_a_url_does_not_import_the_package():
    code = (
        "import sys; from greenroom.kv.tiers.remote import check_url;"
        "check_url('unix:///absent'); sys.exit('valkey' in sys.modules)"
    )
    subprocess.run([sys.executable, "-P", "-c", code], check=True)


def test_two_servers_share_large_blocks_over_tcp():
    blocks = chain("a", 6, 640_000)
    with ValkeyServer(tcp=True, password=f"{SECRET}/@#") as store:
        one, other = RemoteTier(f"{store.url}/3", TIMEOUT_S), RemoteTier(f"{store.url}/3", TIMEOUT_S)
        assert one.write(blocks[:4]) == keys(blocks[:4])
        assert other.write(blocks) == keys(blocks[4:])
        assert read(one, [blocks[0], *chain("b", 1), *blocks[1:]]) == 1
        assert read(one, blocks) == 6
        assert read(RemoteTier(store.url, TIMEOUT_S), blocks) == 0


@pytest.mark.skipif(not shutil.which("openssl"), reason="no openssl to make a certificate with")
def test_tls_checks_the_certificate_and_its_name(tmp_path):
    cert, key, port = str(tmp_path / "cert"), str(tmp_path / "key"), free_port()
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=DNS:another.invalid"]
    subprocess.run([*make.split(), *names, "-out", cert, "-keyout", key], check=True, capture_output=True)
    flags = ["--tls-port", str(port), "--tls-cert-file", cert, "--tls-key-file", key]
    with ValkeyServer(*flags, "--tls-auth-clients", "no"):
        trusting = f"valkeys://127.0.0.1:{port}?ssl_ca_certs={cert}"
        tier, blocks = RemoteTier(f"{trusting}&ssl_check_hostname=no", TIMEOUT_S), chain("a", 3, 99_999)
        assert tier.write(blocks) == keys(blocks) and read(tier, blocks) == read(tier, blocks) == 3
        for url in (trusting, f"rediss://127.0.0.1:{port}?ssl_check_hostname=no"):
            with pytest.raises(TierError, match="certificate"):
                read(RemoteTier(url, TIMEOUT_S), blocks)


@pytest.mark.parametrize(
    "damage",
    [
        lambda value, _: value[:-1] + bytes([value[-1] ^ 1]),
        lambda value, _: value[:4] + b"\2" + value[5:],
        lambda value, _: value[:-1],
        lambda value, _: value * 20_000,
        lambda value, _: b"",
        lambda _, neighbour: neighbour,
    ],
    ids=["bit", "version", "short", "long", "empty", "misnamed"],
)
def test_a_damaged_value_is_a_logged_miss_and_is_deleted(store, damage, caplog):
    tier = RemoteTier(store.url, TIMEOUT_S)
    tier.write(BLOCKS)
    store.client.set(NAMES[1], damage(*store.client.mget(NAMES[1:3])))
    assert read(tier, BLOCKS) == 1 and "damaged" in caplog.text
    assert tier.take_removed() == [BLOCKS[1].key]
    assert tier.write(BLOCKS) == [BLOCKS[1].key] and read(tier, BLOCKS) == 4


@pytest.mark.parametrize("call", CALLS[:2])
def test_a_value_of_the_wrong_type_fails_once(store, call):
    tier = RemoteTier(store.url, TIMEOUT_S)
    store.client.lpush(NAMES[1], "x")
    with pytest.raises(TierError, match="WRONGTYPE"):
        call(tier)
    assert tier.write(BLOCKS) == keys(BLOCKS) and call(tier) == 4


def test_a_dead_store_fails_and_a_restarted_one_works_at_once(store):
    tier = RemoteTier(store.url, TIMEOUT_S)
    for _ in range(2):
        assert tier.write(BLOCKS) == keys(BLOCKS) and read(tier, BLOCKS) == 4
        store.restart()
    store.kill()
    all_calls_fail(tier, "cannot reach")
    store.restart()
    assert tier.write(BLOCKS) == keys(BLOCKS)


@contextlib.contextmanager
def patient(tier):
    """For the calls that are to work, although the tier's own timeout is short."""
    with pytest.MonkeyPatch.context() as patch:
        for link in (tier._reads, tier._others):
            patch.setattr(link, "_timeout_s", TIMEOUT_S)
            patch.setattr(link._connection, "socket_timeout", TIMEOUT_S)
        yield


def test_a_frozen_store_times_out_and_its_late_replies_answer_nothing():
    with ValkeyServer(password=SECRET) as store:
        tier = RemoteTier(store.url, 0.4)
        with patient(tier):
            assert tier.write(BLOCKS) == keys(BLOCKS) and read(tier, BLOCKS) == 4
        store.freeze()
        all_calls_fail(tier, "within 0.4 s")
        store.thaw()
        with patient(tier):
            assert read(tier, BLOCKS[2:]) == 2 and tier.take_removed() == []


@pytest.mark.parametrize(
    ("reply", "timeout_s", "match"),
    [(b"$104\r\n" + b"x" * 104, 0.5, "within"), (b"HTTP/1.1 400\r\n", TIMEOUT_S, "does not answer as")],
)
def test_a_trickle_or_another_protocol_fails(reply, timeout_s, match):
    def serve():
        with listener.accept()[0] as peer:
            peer.recv(4096)
            head, tail = reply.split(b"\n")
            peer.send(head + b"\n")
            for byte in tail:
                time.sleep(0.02)
                try:
                    peer.send(bytes([byte]))
                except OSError:
                    return

    with socket.create_server(("127.0.0.1", 0)) as listener:
        tier = RemoteTier(f"valkey://127.0.0.1:{listener.getsockname()[1]}", timeout_s)
        thread = threading.Thread(target=serve)
        thread.start()
        with pytest.raises(TierError, match=match):
            read(tier, BLOCKS)
        thread.join()


def test_a_wrong_or_missing_password_fails():
    with ValkeyServer(password="right") as store:
        all_calls_fail(RemoteTier(store.url.replace("right", SECRET), TIMEOUT_S), "password")
        all_calls_fail(RemoteTier(store.url.replace(":right@", ""), TIMEOUT_S), "password")


def test_a_store_that_quotes_the_password_is_not_quoted():
    with ValkeyServer("--rename-command", "AUTH", "") as store:
        all_calls_fail(RemoteTier(f"{store.url}?password={SECRET}", TIMEOUT_S), "refused")


def test_a_full_store_fails_writes_but_still_answers_reads(store):
    tier = RemoteTier(store.url, TIMEOUT_S)
    tier.write(BLOCKS)
    store.client.config_set("maxmemory", 1)
    with pytest.raises(TierError, match="out of memory"):
        tier.write(chain("b", 2))
    assert read(tier, BLOCKS) == tier.use(keys(BLOCKS), 0) == 4


def test_children_expire_before_their_parents(store):
    tier, blocks = RemoteTier(store.url, TIMEOUT_S), chain("a", 6)
    for step in (
        lambda: tier.write(blocks[:3]),
        lambda: tier.write(blocks[3:]),
        lambda: tier.use(keys(blocks), 4),
        lambda: tier.use(keys(blocks[:2]), 0),
    ):
        time.sleep(0.01)
        step()
        times = expiries(store, blocks)
        assert times == sorted(times, reverse=True) and -1 not in times


def test_a_store_that_evicts_spares_kept_blocks_until_they_are_released():
    flags = ["--maxmemory", "8mb", "--maxmemory-policy", "volatile-ttl", "--maxmemory-samples", "64"]
    with ValkeyServer(*flags) as store:
        tier, kept = RemoteTier(store.url, TIMEOUT_S), chain("kept", 4, 50_000)
        tier.write(kept[:2])
        tier.retain(keys(kept), [])
        tier.write(kept[2:])
        for name, survivors in (("a", 4), ("b", 0)):
            for number in range(80):
                tier.write(chain(f"{name}{number}", 4, 50_000))
            assert read(tier, kept) == survivors
            tier.retain([], keys(kept))


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_having_no_server_is_a_failure_only_in_ci(monkeypatch, tmp_path, ci, outcome):
    monkeypatch.setattr(valkey_server, "FETCHED", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CI", ci)
    with pytest.raises(outcome, match="fetch-valkey"):
        ValkeyServer()
