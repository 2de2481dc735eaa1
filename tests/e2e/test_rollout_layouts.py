"""Weight updates where the weights are in more processes than a worker's, and where they cannot work."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest
import zmq

from support.adapters import write_adapter
from support.checkpoints import write_checkpoint
from support.rollouts import ADMIN_KEY, bits, complete, order, save, steerable, trained, update
from support.server import Server, wait_until
from support.serving import supervised
from support.tiny_heads import write_eagle3

SIZES = ("--kv-cache-size", "32MB", "--threads", 1)
FLAGS = ("--admin-key", ADMIN_KEY, *SIZES)
POOL = "[engines.e]\nmax_replicas = 2\n[planner]\ninterval_s = 0.1\nscale_down_after_s = 600\n"


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    """Weights before and after a step, and a plain server's answer on the latter."""
    model = write_checkpoint(old := tmp_path_factory.mktemp("old"), num_hidden_layers=3)
    new = save(old, tmp_path_factory.mktemp("new"), trained(old, 1))
    with Server(new, *SIZES, "--speculative", "off") as fresh:
        return SimpleNamespace(model=model, old=old, new=new, answer=bits(complete(fresh)))


def test_every_rank_takes_weights_that_came_in_sleep(step):
    with Server(step.old, *FLAGS, "--tensor-parallel-size", 2) as server:
        statuses = order(server, "/sleep")[0], update(server, step.new)[0], order(server, "/wake_up")[0]
        tokens, scores = bits(complete(server))
        assert statuses == (200, 200, 200) and "Traceback" not in server.log()
        assert tokens == step.answer[0] and scores == pytest.approx(step.answer[1], abs=1e-3)


def test_a_head_stays_and_weights_that_do_not_load_cost_nothing_even_with_no_restarts(step, tmp_path):
    write_eagle3(head := tmp_path / "head", step.model)
    flags = ("--draft-model", head, *supervised(tmp_path, "default", max_restarts=0))
    with steerable(tmp_path, step.old, *SIZES, *flags) as server:
        before = bits(complete(server))
        with server.brake.loading_only(step.old):
            assert update(server, step.new)[0] == 500
            assert order(server, "/sleep")[0] == update(server, step.new, weight_version="bad")[0] == 200
            status, reply = order(server, "/wake_up")
            assert (
                status == 500 and "awake on 'default'. These weights do not load" in reply["error"]["message"]
            )
            reply = complete(server)
            assert (bits(reply), reply["weight_version"]) == (before, "default")

        assert update(server, step.new)[0] == 200
        assert bits(complete(server)) == step.answer != before
        assert server.log().count("Drafting head:") == 4 and "Traceback" not in server.log()


def test_a_draft_model_stays_and_kv_events_name_an_adapter(step, tmp_path):
    lora = ("--enable-lora", "--lora-modules", f"mine={write_adapter(tmp_path, step.old)}")
    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber:
        subscriber.subscribe(b"")
        subscriber.setsockopt(zmq.LINGER, 0)
        events = ("--kv-events", f"tcp://127.0.0.1:{subscriber.bind_to_random_port('tcp://127.0.0.1')}")
        with Server(step.old, *FLAGS, "--draft-model", step.old, *lora, *events) as server:
            assert update(server, step.new)[0] == 200
            assert bits(complete(server)) == step.answer
            assert server.log().count("Draft model: KV cache:") == 2
            heard, salts = {}, map(str, range(10**6))

            def hear():
                for model in (server.model, "mine"):
                    complete(server, model=model, cache_salt=next(salts), max_tokens=1)
                while subscriber.poll(20):
                    for event in msgspec.msgpack.decode(subscriber.recv_multipart()[2])[1]:
                        if event["type"] == "BlockStored":
                            heard[event["lora_name"]] = event["lora_id"]
                return len(heard) > 1

            wait_until(hear)
            assert heard.keys() == {None, "mine"} and heard[None] is None and 0 < heard["mine"] < 2**31


def test_an_engine_that_the_planner_adds_later_has_the_new_weights(step, tmp_path):
    (topology := tmp_path / "pool.toml").write_text(POOL)
    flags = ("--topology", topology, "--max-num-seqs", 2, "--ttft-target", 600, "--itl-target", 600)
    with Server(step.old, *FLAGS, *flags) as server, ThreadPoolExecutor(8) as pool:

        def placed():
            return {row["name"]: row["placed"] for row in server.get("/admin/engines")[1]["engines"]}

        def load_both():
            assert all(bits(each) == step.answer for each in pool.map(complete, [server] * 32))
            return placed().get("e-2")

        assert update(server, step.new)[0] == 200
        wait_until(load_both)
        assert update(server, step.old)[0] == 200  # now with both
        assert step.answer not in [bits(each) for each in pool.map(complete, [server] * 16)]
        assert "Traceback" not in server.log()


def test_expert_workers_take_the_new_weights_and_sleep_too(tmp_path):
    write_checkpoint(old := tmp_path / "old", "granitemoe")
    new = save(old, tmp_path / "new", trained(old, 1))
    experts = ("--expert-parallel-size", 1, "--max-expert-parallel-size", 2)
    with Server(old, *FLAGS, *experts) as server, Server(new, *FLAGS) as fresh:
        before = bits(complete(server))
        assert update(server, new)[0] == 200
        order(server, "/scale_elastic_ep", {"expert_parallel_size": 2})  # the second was on standby
        wait_until(
            lambda: {row["state"] for row in server.get("/admin/experts")[1]["workers"]} == {"serving"}
        )
        assert bits(complete(server)) == bits(complete(fresh)) != before
        order(server, "/sleep")
        assert {row["state"] for row in server.actors() if row["kind"] == "experts"} == {"asleep"}
        order(server, "/wake_up")
        assert bits(complete(server)) == bits(complete(fresh))


@pytest.mark.parametrize("path", ["/sleep", "/update_weights_from_disk"])
def test_an_engine_on_the_gateways_host_can_only_pause(one_host, tiny, path):
    status, reply = order(one_host, path, {"model_path": str(tiny)})
    assert status == 409 and "shares their host" in reply["error"]["message"]
    assert order(one_host, "/pause")[0] == order(one_host, "/resume")[0] == 200
    assert complete(one_host)["weight_version"] == "default"


@pytest.fixture(scope="module")
def one_host(tiny, tmp_path_factory):
    kinds = ("gateway", "tokenizer", "router", "scheduler", "worker")
    topology = tmp_path_factory.mktemp("topology") / "one.toml"
    topology.write_text(
        "[hosts.all]\n[actors]\n" + "".join(f'{kind} = {{ host = "all" }}\n' for kind in kinds)
    )
    with Server(tiny, *FLAGS, "--topology", topology) as server:
        yield server
