"""Pause, sleep, weight updates and adapters, on one server with two engines, two gateways and KV tiers."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from greenroom.workers.broadcast.sender import UpdateError, WeightSender
from support.adapters import write_adapter
from support.rollouts import (
    ADMIN_KEY,
    PROMPT,
    STREAM_TOKENS,
    bits,
    body,
    cached,
    complete,
    midway,
    order,
    save,
    steerable,
    trained,
    update,
)
from support.server import Server, wait_until

FLAGS = ("--served-model-name", "tiny", "--quantization", "q8_0", "--kv-cache-size", "32MB", "--threads", 1)
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def new(tiny, tmp_path_factory):
    """Other weights, with a server that was started on them and on an adapter."""
    folder = save(tiny, tmp_path_factory.mktemp("new"), tensors := trained(tiny, 1))
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"), tiny)
    with Server(folder, *FLAGS, "--enable-lora", "--lora-modules", f"first={adapter}") as fresh:
        answer = bits(complete(fresh))
        yield SimpleNamespace(folder=folder, tensors=tensors, adapter=adapter, fresh=fresh, answer=answer)


@pytest.fixture(scope="module")
def shared(tiny, tmp_path_factory):
    layout = ("--topology", "pd", "--disaggregate", "always", "--api-server-count", 2)
    folder, lora = tmp_path_factory.mktemp("shared"), ("--enable-lora", "--max-loras", 2)
    tiers = ("--kv-ram-size", "32MB", "--kv-disk-dir", folder / "kv", "--kv-read-timeout", 60)
    with steerable(folder, tiny, *FLAGS, *layout, *tiers, *lora) as running:
        running.wait_engines(2)
        running.first_answer = complete(running)
        assert running.first_answer["weight_version"] == "default"
        yield running
        assert "Traceback" not in running.log() and "with other weights" not in running.log()


@pytest.fixture
def server(shared):
    """Serving, with no adapter, whatever the test before did."""
    yield shared
    order(shared, "/wake_up")
    order(shared, "/resume")
    for model in shared.get("/v1/models")[1]["data"][1:]:
        order(shared, "/v1/unload_lora_adapter", {"lora_name": model["id"]})


def serve(server, folder, version):
    if order(server, "/weight_info", method="GET")[1]["weight_version"] != version:
        assert update(server, folder, weight_version=version)[0] == 200


@pytest.fixture
def on_old(server, tiny):
    serve(server, tiny, "default")


@pytest.fixture
def on_new(server, new):
    serve(server, new.folder, "step-1")


def copies(server, file="model.safetensors"):
    return list(server.folder.glob(f"greenroom-run-*/*/copy-*/{file}"))


def load(server, name, folder, **fields):
    return order(server, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder), **fields})


def store(server, **fields):
    """Returns once a tier has the prompt's blocks."""
    wait_until(lambda: order(server, "/reset_prefix_cache") and cached(complete(server, **fields)))


def test_each_route_needs_the_admin_key(server):
    posts = (
        "pause resume sleep wake_up reset_prefix_cache update_weights_from_disk init_weight_transfer_engine"
    )
    posts += " start_weight_update update_weights finish_weight_update update_weight_version"
    for path in (*posts.split(), "v1/load_lora_adapter", "v1/unload_lora_adapter"):
        assert server.post(f"/{path}", {})[0] == 401
    for path in ("is_paused", "is_sleeping", "weight_info", "get_world_size"):
        assert server.get(f"/{path}")[0] == 401


@pytest.mark.parametrize(
    ("path", "sent", "status", "words"),
    [
        ("/pause?mode=later", b"", 400, "later"),
        ("/pause?mod=wait", b"", 400, "mod"),
        ("/pause?model=other", b"", 404, "other"),
        ("/sleep?level=3", b"", 400, "level"),
        ("/wake_up?tags=all", b"", 400, "tags"),
        ("/reset_prefix_cache?reset_external=true", b"", 400, "tiers"),
        ("/update_weights_from_disk", {"model_path": "/no/such"}, 400, "has no config.json"),
        ("/update_weights_from_disk", {"model_path": "x", "weight_version": "a\n"}, 400, "weight_version"),
        ("/start_weight_update", b"", 409, "init_weight_transfer_engine"),
        ("/finish_weight_update", b"", 409, "start_weight_update"),
        ("/v1/load_lora_adapter", {"lora_name": "tiny", "lora_path": "x"}, 400, "name of a model"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "/no/such"}, 400, "/no/such"),
        ("/v1/unload_lora_adapter", {"lora_name": "a"}, 404, "No adapter"),
    ],
)
def test_a_mistaken_order_is_refused_with_its_cause(server, path, sent, status, words):
    got, reply = order(server, path, sent)
    assert got == status and words in reply["error"]["message"]


def test_bad_weights_leave_the_old_ones_serving(server, on_old, tiny, new, tmp_path):
    good, broken = new.tensors, new.tensors[NORM].clone()
    broken[-1] = float("inf")
    for words, tensors, config in [
        ("NaN or an infinity", good | {NORM: broken}, {}),
        ("shape", good | {NORM: torch.ones(7)}, {}),
        ("type", good | {NORM: good[NORM].int()}, {}),
        ("lacks", {name: good[name] for name in good if name != NORM}, {}),
        ("no tensor 'extra'", good | {"extra": torch.ones(1)}, {}),
        ("rms_norm_eps", good, {"rms_norm_eps": 0.5}),
    ]:
        status, reply = update(server, save(tiny, tmp_path, tensors, **config))
        assert status == 400 and words in reply["error"]["message"]
    os.truncate(save(tiny, tmp_path, good) / "model.safetensors", 9000)
    assert f"{tmp_path}/model.safetensors is truncated" in update(server, tmp_path)[1]["error"]["message"]
    reply = complete(server)
    assert (bits(reply), reply["weight_version"]) == (bits(server.first_answer), "default")
    wait_until(lambda: len(copies(server, "config.json")) <= 1)  # the served weights, after an update


def test_an_engine_that_dies_on_the_new_weights_undoes_the_update(server, on_old, new):
    store(server)
    old = {row["pid"] for row in server.actors()}

    def new_worker():
        return next(
            (r["pid"] for r in server.actors() if r["kind"] == "worker" and r["pid"] not in old), None
        )

    with ThreadPoolExecutor() as pool:
        with server.brake.on_starts():
            updating = pool.submit(update, server, new.folder)
            os.kill(wait_until(new_worker), signal.SIGKILL)
        status, reply = updating.result()
    assert status == 500 and "could not start on the new weights" in reply["error"]["message"]
    reply = complete(server)
    assert (bits(reply), reply["weight_version"]) == (bits(server.first_answer), "default")
    assert cached(reply)


def test_an_update_equals_a_fresh_start_and_a_kept_stream_names_both_versions(server, on_old, new, tmp_path):
    assert load(server, "mine", new.adapter)[0] == 200
    for model in ("tiny", "mine"):
        store(server, model=model, cache_salt="update")
    with midway(server, prompt=PROMPT[::-1]) as stream:
        assert order(server, "/pause?mode=keep") == (200, {"status": "paused"})
    shutil.copytree(new.folder, tmp_path / "step")
    assert update(server, tmp_path / "step", weight_version="step-1")[1]["weight_version"] == "step-1"
    shutil.rmtree(tmp_path / "step")
    assert order(server, "/is_paused", method="GET")[1] == {"is_paused": True}
    # The other gateway hears of the hosts from the supervisor, and not with the order's answer.
    wait_until(lambda: server.get("/health") == (200, {"status": "ok", "resting": {"tiny": "paused"}}))
    assert order(server, "/resume") == (200, {"status": "resumed"})

    for model, wanted in (("mine", bits(complete(new.fresh, model="first"))), ("tiny", new.answer)):
        reply = complete(server, model=model, cache_salt="update")
        assert (bits(reply), reply["weight_version"], cached(reply)) == (wanted, "step-1", 0)
    assert new.answer != bits(server.first_answer) and "weight_versions" not in reply
    last = stream.read()
    before, after = last["weight_versions"]
    assert (before["weight_version"], before["first_token"]) == ("default", 0)
    assert stream.chunks[0]["weight_version"] == "default"
    assert (
        last["weight_version"] == after["weight_version"] == "step-1"
        and len(stream.token_ids) == STREAM_TOKENS
    )
    # The first token of the new version is what a fresh server samples there, from all new KV.
    split = after["first_token"]
    goes_on = complete(new.fresh, PROMPT[::-1] + stream.token_ids[:split], max_tokens=1)
    told = [score for chunk in stream.chunks for score in chunk["choices"][0]["logprobs"]["token_logprobs"]]
    assert bits(goes_on) == ([stream.token_ids[split]], [told[split]])


def test_every_dialect_names_the_version(server, on_new):
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    for path, sent in [
        ("/v1/chat/completions", chat),
        ("/v1/messages", chat),
        ("/v1/responses", {"model": "tiny", "input": "Hi", "max_output_tokens": 16}),
    ]:
        assert server.post(path, sent)[1]["weight_version"] == "step-1"
        with server.open(path, sent | {"stream": True}) as events:
            assert b'"weight_version":"step-1"' in events.read()


def test_a_pause_aborts_or_waits_and_new_requests_wait(server, on_new, new):
    with midway(server) as stream:
        order(server, "/pause")
    assert stream.read()["choices"][0]["finish_reason"] == "abort" and len(stream.token_ids) < STREAM_TOKENS
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(complete, server)
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 1)
        order(server, "/resume")
        assert bits(waiting.result()) == new.answer
        with midway(server) as stream:
            pausing = pool.submit(order, server, "/pause?mode=wait")
            wait_until(lambda: order(server, "/is_paused", method="GET")[1]["is_paused"])
            assert not pausing.done()
        assert stream.read()["choices"][0]["finish_reason"] == "length" and pausing.result()[0] == 200


def test_adapters_are_models_with_their_own_blocks_and_outlast_their_use(server, on_new, tiny, new, tmp_path):
    wanted = bits(complete(new.fresh, model="first"))
    assert load(server, "mine", new.adapter)[0] == 200
    store(server, cache_salt="adapters")
    reply = complete(server, model="mine", cache_salt="adapters")
    assert (bits(reply), reply["model"], cached(reply)) == (wanted, "mine", 0) and wanted != new.answer
    assert cached(complete(server, model="mine", cache_salt="adapters"))
    assert bits(complete(server)) == new.answer
    assert [(m["id"], m.get("parent")) for m in server.get("/v1/models")[1]["data"]][1:] == [("mine", "tiny")]

    status, reply = load(server, "mine", write_adapter(tmp_path / "wide", tiny, rank=64), load_inplace=True)
    assert status == 400 and "--max-lora-rank" in reply["error"]["message"]
    other = write_adapter(tmp_path / "other", tiny, seed=1)
    assert load(server, "mine", other)[0] == 400
    with midway(server, model="mine") as stream:
        order(server, "/pause?mode=keep")
    assert load(server, "mine", other, load_inplace=True)[0] == 200
    assert (
        load(server, "third", write_adapter(tmp_path / "third", tiny, seed=2))[0] == 409
    )  # the old one is in use
    order(server, "/resume")
    stream.read()
    assert stream.token_ids == bits(complete(new.fresh, model="first", max_tokens=STREAM_TOKENS))[0]
    assert bits(complete(server, model="mine")) not in (wanted, new.answer)

    assert order(server, "/v1/unload_lora_adapter", {"lora_name": "mine"})[0] == 200
    assert server.post("/v1/completions", body(model="mine"))[0] == 404


def test_sleep_ends_the_engines_and_all_that_was_ordered_outlives_every_actor(server, on_new, new, tmp_path):
    assert load(server, "kept", shutil.copytree(new.adapter, tmp_path / "kept"))[0] == 200
    shutil.rmtree(tmp_path / "kept")
    engines = {row["pid"] for row in server.actors() if row["kind"] == "worker"}
    assert order(server, "/sleep?level=2")[0] == 200
    assert not any(map(psutil.pid_exists, engines))
    asleep = (200, {"status": "ok", "resting": {"tiny": "asleep"}})
    assert server.get("/health") == asleep

    old = {row["pid"] for row in server.actors()} - {None}
    for pid in old:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(psutil.pid_exists, old)))
    wait_until(lambda: server.get("/health") == asleep)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(complete, server, model="kept")
        assert order(server, "/wake_up?tags=weights")[1] == {"status": "sleeping"}
        assert order(server, "/is_sleeping", method="GET")[1] == {"is_sleeping": True}
        assert order(server, "/wake_up?tags=kv_cache")[1] == {"status": "awake"}
        assert bits(waiting.result()) == bits(complete(new.fresh, model="first"))
    reply = complete(server)
    assert (bits(reply), reply["weight_version"]) == (new.answer, "step-1")
    wait_until(lambda: len(copies(server)) == len(copies(server, "adapter_config.json")) == 1)


def test_a_broadcast_is_atomic(server, on_new, tiny, new):
    first = load_file(tiny / "model.safetensors")
    sender = WeightSender(server.url, ADMIN_KEY, timeout_s=3600)
    with pytest.raises(UpdateError, match="NaN"):
        sender.send(first | {NORM: torch.full((96,), torch.nan)})

    class Dying(dict):
        """A trainer that goes after half of its tensors."""

        calls = 0

        def values(self):
            self.calls += 1
            for count, tensor in enumerate(super().values()):
                if self.calls == 3 and count == len(self) // 2:
                    raise KeyboardInterrupt
                yield tensor

    with pytest.raises(KeyboardInterrupt) as kept:  # its traceback must not hold the group open
        sender.send(Dying(first))
    assert order(server, "/finish_weight_update")[0] == 409 and kept.tb
    reply = complete(server)
    assert (bits(reply), reply["weight_version"]) == (new.answer, "step-1")

    version = sender.send({name: tensor.float() for name, tensor in first.items()})
    reply = complete(server)
    assert (bits(reply), reply["weight_version"]) == (
        bits(server.first_answer),
        version,
    ) and version.isdigit()
    [weights] = wait_until(lambda: len(found := copies(server)) == 1 and found)
    assert weights.read_bytes() == (tiny / "model.safetensors").read_bytes()  # and so has the same model key
