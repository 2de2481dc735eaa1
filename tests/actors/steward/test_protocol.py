"""The steward, router and schedulers, under random orders, requests and crashes, in any order of messages."""

import errno
import json
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import save_file

from greenroom.actors.router.actor import Router
from greenroom.actors.steward.actor import Steward
from greenroom.spec import clock
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.topology import PlannerSpec
from greenroom.transport.actor import PeerUp
from greenroom.transport.messages import (
    AskLoad,
    Directive,
    Edition,
    EngineStats,
    LoadAdapter,
    LoadReport,
    Outputs,
    Pause,
    Received,
    ResetCache,
    Resume,
    Scope,
    Sleep,
    Submit,
    Trainer,
    UnloadAdapter,
    UpdateFromFolder,
    WakeUp,
)
from support.adapters import write_adapter
from support.checkpoints import SHAPE
from support.invented import next_token
from support.stewarded import STEWARD, Stewarded, mark_of

MODES = ("abort", "wait", "keep")
NOT_FINITE, UNLOADABLE = 99, -1
PREFIX = list(range(1, 14))


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    """Checkpoints that are only just enough for the checks, each named by its mark, and adapters."""
    root = tmp_path_factory.mktemp("shelf")
    for mark in (*range(4), NOT_FINITE, UNLOADABLE):
        (folder := root / str(mark)).mkdir()
        (folder / "config.json").write_text(json.dumps(SHAPE | {"model_type": "llama", "mark": mark}))
        (folder / "tokenizer.json").write_text("{}")
        weights = np.full((4, 4), np.nan if mark == NOT_FINITE else mark, np.float32)
        save_file({"model.layers.0.self_attn.q_proj.weight": weights}, folder / "model.safetensors")
    for seed in range(3):
        write_adapter(root / f"adapter{seed}", root / "0", seed)
    return root


def start(shelf, tmp_path, seed=0):
    engines = [{"a": "both"}, {"a": "both", "b": "both"}, {"p": "prefill", "d": "decode"}][seed % 3]
    return Stewarded(engines, shelf / "0", tmp_path, seed, routing={"disaggregate": "always"})


def submit(cluster, adapter="", max_tokens=12):
    id, prompt = len(cluster.submits), PREFIX + [cluster.rng.randrange(3)] * cluster.rng.randrange(9)
    cluster.submits[id] = Submit(id, prompt, SamplingParams(), max_tokens, scope=Scope(adapter=adapter))
    cluster.tokens[id], cluster.scored[id] = [], []
    cluster.actors["router"].handle(cluster.submits[id])
    return id


def done(cluster, order):
    number = cluster.ask(order)
    cluster.settle()
    return cluster.answers[number]


def assert_tokens_are_their_versions(cluster):
    """A version is named "NUMBER:MARK"."""
    for id, tokens in cluster.tokens.items():
        version = None
        for index, token in enumerate(tokens):
            version = cluster.spans[id].get(index, version)
            mark = int(version.partition(":")[2] or 0)
            assert token == next_token(cluster.submits[id].token_ids + tokens[:index], mark)


def random_order(rng, shelf, number):
    mark = rng.choice([0, 1, 2, 3, NOT_FINITE, UNLOADABLE])
    update = UpdateFromFolder(str(shelf / str(mark)), f"{number}:{mark}")
    load = LoadAdapter(rng.choice("xy"), str(shelf / f"adapter{rng.randrange(3)}"), True)
    pause, sleep = Pause(rng.choice(MODES), rng.random() < 0.5), Sleep(1, rng.choice(MODES))
    rest = [UnloadAdapter(rng.choice("xy")), ResetCache(rng.random() < 0.5), WakeUp([]), WakeUp(["weights"])]
    return rng.choice([update, update, update, load, load, pause, Resume(), Resume(), sleep, *rest])


@pytest.mark.parametrize("seed", range(60))
def test_no_run_serves_weights_that_were_not_committed(shelf, tmp_path, seed):
    cluster, rng, floors = start(shelf, tmp_path, seed), random.Random(seed), {}
    sleeps = seed % 2  # those runs have no weights that fail, since waking would undo a committed update

    def committed():
        updates = (n for n, order in enumerate(cluster.asked) if isinstance(order, UpdateFromFolder))
        return max(
            (n for n in updates if (answer := cluster.answers.get(n)) and not answer.error), default=-1
        )

    def number_of(version):
        return -1 if version == "default" else int(version.partition(":")[0])

    for _ in range(120):
        chance, up = rng.random(), sorted(cluster.alive.keys() & cluster.engines)
        if chance < 0.3 and cluster.edition:
            floors[submit(cluster, rng.choice(["", *cluster.edition.adapters.values()]))] = committed()
        elif chance < 0.5:
            order = random_order(rng, shelf, len(cluster.asked))
            if not (getattr(order, "version", "").endswith(":-1") if sleeps else isinstance(order, Sleep)):
                cluster.ask(order)
        elif chance < 0.53 and up:
            cluster.crash(rng.choice(up))
        elif chance < 0.55:
            cluster.crash_front()
        elif down := sorted(set(cluster.engines) - set(up)):
            cluster.start(rng.choice(down))
        for _ in range(rng.choice([0, 3, 10, 40])):
            cluster.deliver()
    for order in (
        WakeUp([]),
        Resume(),
        WakeUp([]),
        Resume(),
    ):  # an order may wait behind a sleep, or for a pause
        cluster.ask(order)
    cluster.settle()

    assert cluster.ends.keys() == cluster.submits.keys()
    assert_tokens_are_their_versions(cluster)
    failed = {number for number, answer in cluster.answers.items() if answer and answer.error}
    for id, spans in cluster.spans.items():
        numbers = list(map(number_of, spans.values()))
        assert numbers == sorted(numbers) and numbers[0] >= floors[id] and not failed.intersection(numbers)
    last = submit(cluster)
    cluster.settle()
    assert len(cluster.tokens[last]) == 12 and number_of(cluster.spans[last][0]) >= committed()
    assert_tokens_are_their_versions(cluster)
    cluster.assert_at_rest()
    edition = cluster.edition
    wanted = bool(edition.generation) + len(set(edition.adapters.values()))
    assert len(list((tmp_path / STEWARD).glob("copy-*"))) == wanted


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_generated_from_a_pause_until_its_resumption(shelf, tmp_path, seed, mode):
    cluster = start(shelf, tmp_path, seed)
    early = submit(cluster, max_tokens=60)
    cluster.run(until=lambda: cluster.tokens[early])
    number = cluster.ask(Pause(mode, True))
    cluster.run(until=lambda: number in cluster.answers)
    count, late = len(cluster.tokens[early]), submit(cluster)
    assert (count == 60, early in cluster.ends) == (mode == "wait", mode != "keep")
    cluster.crash(cluster.engines[0])
    cluster.fire_timers("router")  # however long it lasts
    cluster.settle()
    assert (len(cluster.tokens[early]), cluster.tokens[late], late in cluster.ends) == (count, [], False)
    done(cluster, Resume())
    cluster.assert_answered([late] if mode == "abort" else [early, late])


def test_a_pause_that_waits_outlasts_an_update_that_holds_its_requests(shelf, tmp_path):
    cluster = start(shelf, tmp_path)
    id = submit(cluster, max_tokens=40)
    cluster.run(until=lambda: cluster.tokens[id])
    cluster.ask(UpdateFromFolder(str(shelf / "1"), "0:1"))
    cluster.run()
    pause = cluster.ask(Pause("wait", False))
    cluster.run()
    assert id not in cluster.ends and pause not in cluster.answers
    cluster.settle()
    assert (cluster.answers[pause].error, cluster.ends[id], len(cluster.tokens[id])) == (None, 200, 40)


def test_deep_sleep_works_on_a_file_system_that_cannot_sync(shelf, tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr("os.fsync", refuse)
    answer = done(start(shelf, tmp_path), Sleep(2, "abort"))
    assert answer.is_sleeping and answer.error is None


def test_a_reset_forgets_the_cached_blocks(shelf, tmp_path):
    cluster = start(shelf, tmp_path)

    def hits():
        id = submit(cluster)
        cluster.run()
        return cluster.cached[id]

    assert not hits() and hits()
    for order, keeps in [
        (ResetCache(False), False),
        (Pause("wait", False), True),
        (Pause("wait", True), False),
    ]:
        done(cluster, order)
        done(cluster, Resume())
        assert bool(hits()) == keeps


def test_an_engine_that_was_down_holds_no_update_up_and_returns_on_the_new_weights(shelf, tmp_path):
    cluster = start(shelf, tmp_path, seed=1)
    cluster.crash("b")
    cluster.run()
    number = cluster.ask(UpdateFromFolder(str(shelf / "2"), "0:2"))
    cluster.run()
    cluster.tell_of_failure("b")
    cluster.start("a")
    cluster.run()
    assert cluster.answers[number].edition.weight_version == "0:2"
    cluster.crash("a")
    id = submit(cluster)
    cluster.start("b")
    cluster.run()
    assert cluster.spans[id] == {0: "0:2"}
    assert_tokens_are_their_versions(cluster)


def test_an_engine_whose_files_were_overwritten_does_not_serve_them_as_the_old_version(shelf, tmp_path):
    cluster = start(shelf, tmp_path)
    cluster.crash("a")
    super(Stewarded, cluster).start("a", model_key=b"other", weights_key=b"other")
    id = submit(cluster)
    cluster.run()
    assert not cluster.tokens[id]
    assert not done(cluster, UpdateFromFolder(str(shelf / "1"), "0:1")).error
    assert cluster.spans[id] == {0: "0:1"}


def test_weights_that_were_started_but_never_committed_serve_nothing(shelf, tmp_path):
    cluster = start(shelf, tmp_path)
    cluster.ask(UpdateFromFolder(str(shelf / "1"), "0:1"))
    cluster.run()
    cluster.start("a")
    cluster.crash_front()
    cluster.run(but=["supervisor"])  # which has yet to hear that the engine is to go back
    id = submit(cluster)
    cluster.run(but=["supervisor"])
    assert not cluster.tokens[id]
    cluster.run()
    cluster.settle()
    cluster.assert_answered([id])


def copies(cluster):
    return sorted(mark_of(copy) for copy in (cluster.folder / STEWARD).glob("copy-*"))


def update(cluster, shelf, mark):
    return done(cluster, UpdateFromFolder(str(shelf / str(mark)), f"{len(cluster.asked)}:{mark}"))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("last", [3, UNLOADABLE])
def test_weights_that_came_in_sleep_replace_the_old_only_if_they_start(shelf, tmp_path, seed, last):
    cluster = start(shelf, tmp_path, seed)
    update(cluster, shelf, 1)
    id = submit(cluster)
    cluster.run(until=lambda: cluster.tokens[id])
    done(cluster, Sleep(1, "keep"))
    assert not update(cluster, shelf, 2).error and not update(cluster, shelf, last).error
    if seed:
        cluster.crash_front()
    cluster.settle()
    assert copies(cluster) == sorted([1, last])

    woken, served = done(cluster, WakeUp([])), 3 if last == 3 else 1
    assert not woken.is_sleeping and woken.edition.weight_version.endswith(f":{served}")
    assert (last == 3) if woken.error is None else "is awake on '0:1'" in woken.error[0]
    cluster.crash_front()
    cluster.settle()
    id = submit(cluster)
    cluster.settle()
    assert cluster.spans[id] == {0: woken.edition.weight_version} and copies(cluster) == [served]
    assert_tokens_are_their_versions(cluster)


def test_an_update_in_sleep_outlasts_a_waking_that_fails_on_any_weights(shelf, tmp_path, monkeypatch):
    cluster = start(shelf, tmp_path)
    done(cluster, Sleep(1, "abort"))
    update(cluster, shelf, 2)
    with monkeypatch.context() as no_memory:
        no_memory.setattr("support.stewarded.mark_of", lambda folder: UNLOADABLE)
        assert "still asleep" in done(cluster, WakeUp([])).error[0]
    woken = done(cluster, WakeUp([]))
    assert (woken.error, woken.edition.weight_version) == (None, "1:2")


def test_waking_does_not_fall_back_on_files_that_were_overwritten(shelf, tmp_path):
    cluster = start(shelf, tmp_path)
    done(cluster, Sleep(1, "abort"))
    update(cluster, shelf, UNLOADABLE)
    cluster.ask(WakeUp([]))
    cluster.run()
    cluster.start("a")
    cluster.run()
    cluster.read_deployment()
    super(Stewarded, cluster).start("a", model_key=b"other", weights_key=b"other")
    cluster.run()
    id = submit(cluster)
    cluster.run()
    assert cluster.edition.activity == "serving" and not cluster.tokens[id]


def test_a_file_that_breaks_its_reader_fails_only_the_update(shelf, tmp_path):
    cluster, folder = start(shelf, tmp_path), shutil.copytree(shelf / "1", tmp_path / "deep")
    header = b'{"__metadata__":' + b"[" * 100_000
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert done(cluster, UpdateFromFolder(str(folder), None)).error[2] == 400
    assert not copies(cluster)


def test_the_weights_that_a_restarting_host_reads_stay_until_others_are_ordered(shelf, tmp_path):
    cluster = start(shelf, tmp_path)
    cluster.ask(UpdateFromFolder(str(shelf / "1"), None))
    cluster.run()
    runtime = cluster.runtime(STEWARD)
    runtime.run_side_job, runtime.ready = lambda job: job(), lambda: None
    next(Steward(runtime, cluster.read_deployment()).start().__await__(), None)  # and then it dies too
    assert mark_of(cluster.deployment.models[""].checkpoint.path) == 1


def test_a_planner_hears_nothing_of_a_pause_even_afterwards(shelf, tmp_path):
    cluster, now = start(shelf, tmp_path), 0.0
    topology = replace(cluster.deployment.topology, planner=PlannerSpec()).with_planner("")
    runtime, sent = cluster.runtime("router"), []
    runtime.send = lambda to, message: sent.append(message)
    with clock.simulated(lambda: now):
        router = Router(runtime, replace(cluster.deployment, topology=topology))
        router.handle(Directive(1, Edition(), "keep"))
        now = 600.0
        router.handle(AskLoad())
        router.handle(Directive(2, Edition(), "open"))
        router.handle(status := next(iter(cluster.actors["router"]._fleet)).status)
        router.handle(Outputs([], EngineStats(1, 0, 0.0, steps=1, model_s=1.0), status.scheduler))
        now = 601.0
        router.handle(AskLoad())
    [report] = (each for each in sent if isinstance(each, LoadReport))
    assert report.pools["both"].busy == 1


def test_a_trainers_short_timeout_does_not_cover_the_receivers_start(shelf, tmp_path):
    cluster = start(shelf, tmp_path)
    cluster.actors["_.receiver"] = SimpleNamespace(
        handle=lambda _: cluster.actors[STEWARD].handle(Received())
    )
    number = cluster.ask(Trainer("127.0.0.1", 1, 1, 2, "gloo", timeout_s=0.5))
    cluster.run()
    cluster.actors[STEWARD].handle(PeerUp("_.receiver"))
    cluster.run()
    assert cluster.answers[number].error is None
