"""Weight updates where the weights are in more processes than a worker's, and where they cannot work."""

import pytest

from support.checkpoints import write_checkpoint
from support.rollouts import ADMIN_KEY, bits, complete, order, save, trained, update
from support.server import Server, wait_until

FLAGS = ("--admin-key", ADMIN_KEY, "--kv-cache-size", "32MB", "--threads", 1)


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
