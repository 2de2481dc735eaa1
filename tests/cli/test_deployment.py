import argparse
import json
import re
import shutil

import pytest

from greenroom.actors.topologies import SHIPPED
from greenroom.cli import deployment, drafter_shares, serve, worker_shares
from greenroom.spec import options
from greenroom.spec.errors import SetupError
from greenroom.spec.options import RoutingOptions
from support.encoders import write_encoder
from support.tiny_families import TINY
from support.topologies import JOINING, TWO_NODES

MB = 10**6


@pytest.fixture
def deploy(tiny, tmp_path, monkeypatch):
    """On a machine of 7 cores, 40 MB free and no GPU. `topology` is a name, or a file's text."""
    for module in (deployment, worker_shares):
        monkeypatch.setattr(module, "allowed_cpus", lambda: set(range(7)))
    for module in (drafter_shares, worker_shares):
        monkeypatch.setattr(module, "usable_cores", lambda among: len(among) or 7)
    monkeypatch.setattr(options, "may_have_gpu", lambda: False)
    monkeypatch.setattr(deployment, "free_memory", lambda: 40 * MB)

    def deploy(topology, *flags, node="", model=tiny):
        if "\n" in topology:
            (path := tmp_path / "mine.toml").write_text(topology)
            topology = path
        serve.add_arguments(parser := argparse.ArgumentParser())
        arguments = parser.parse_args([str(model), "--topology", str(topology), *flags])
        return deployment.DeploymentPlan(arguments, node).build()

    return deploy


def shares(deployment):
    return [(worker.device, worker.threads, worker.memory_share) for worker in deployment.workers.values()]


def test_engines_divide_a_machines_cores_and_memory(deploy):
    assert shares(deploy("default")) == [(None, 7, 1)]
    assert shares(deploy("pd")) == [(None, 4, 0.5), (None, 3, 0.5)]
    assert shares(deploy("replicas", "--threads", "5")) == [(None, 5, 0.5)] * 2


def test_engines_without_cores_divide_those_that_are_left(deploy):
    text = '[hosts.a]\ncores = [0, 1, 2]\n[engines]\na = {}\nb = {}\nc = {}\nd = { host = "a" }'
    assert [threads for _, threads, _ in shares(deploy(text))] == [2, 2, 2, 1]


def test_each_engine_has_its_hosts_device_and_only_a_gpu_has_the_gpu_flags(deploy):
    hosts = '[hosts]\na.device = "cuda"\nb.device = "cuda:1"\nc.device = "cpu"\n'
    text = f'mixed_numerics = true\n{hosts}[engines]\na = {{}}\nb = {{}}\nc = {{}}\nd = {{ host = "b" }}'
    built = deploy(text, "--enforce-eager")
    assert shares(built) == [("cuda:0", None, 1), ("cuda:1", None, 0.5), ("cpu", 7, 1), ("cuda:1", None, 0.5)]
    assert [worker.enforce_eager for worker in built.workers.values()] == [True, True, False, True]


def test_a_node_shares_out_its_own_machine_only(deploy):
    text = TWO_NODES.replace("kv_port", "cores = [99]\nkv_port")
    built = deploy(text, node="one")
    assert (built.node, list(built.workers), shares(built)) == ("one", ["a.worker"], [(None, 7, 1)])
    with pytest.raises(SetupError, match=r"cores \[99\]"):
        deploy(text, node="two")


def test_each_node_with_an_engine_gets_an_offloader_of_its_own(deploy):
    for node, scheduler in (("one", "a.scheduler"), ("two", "b.scheduler")):
        topology = deploy(TWO_NODES, "--kv-ram-size", "1MB", node=node).topology
        assert topology.serving("", "offloader") == [f"_.offloader.{node}"]
        assert topology.node_of(topology.offloader_of(scheduler)) == node
    assert not deploy(JOINING, "--kv-ram-size", "1MB", node="one").topology.serving("", "offloader")
    assert deploy("replicas", "--kv-ram-size", "1MB").topology.serving("", "offloader") == ["_.offloader"]


def test_a_placed_offloader_has_a_ram_tier_unless_a_flag_gives_it_another(deploy, tmp_path):
    assert deploy("pcd", "--kv-read-timeout", "3").models[""].tiers.ram_bytes == 10 * MB
    assert deploy("pcd", "--kv-disk-dir", str(tmp_path / "kv")).models[""].tiers.ram_bytes == 0
    assert not deploy("pd").models[""].tiers.any


def test_a_node_needs_no_model_that_it_has_no_actor_of(deploy):
    built = deploy(TWO_NODES + '[models.other]\npath = "/no/such/model"', node="two")
    assert list(built.models) == [""]


def test_the_routing_flags_reach_the_model(deploy):
    assert deploy("pd").models[""].routing == RoutingOptions()
    flags = ("--routing", "round-robin", "--ttft-target", "5", "--itl-target", "0.25")
    assert deploy("pd", *flags).models[""].routing == RoutingOptions(
        policy="round-robin", ttft_target_s=5, itl_target_s=0.25
    )
    assert deploy(JOINING, "--disaggregate", "always", node="one").models[""].routing.disaggregate == "always"


@pytest.mark.parametrize(
    ("topology", "flags", "expected"),
    [
        ("default", "--disaggregate always", "--disaggregate needs several engines"),
        ("split", "--routing round-robin", "--routing needs several engines"),
        ("default", "--kv-transfer nixl", "--kv-transfer needs several engines"),
        ("replicas", "--disaggregate always", "needs an engine whose `role`"),
        ("replicas", "--itl-target 1", "needs an engine whose `role`"),
        ("pd", "--disaggregate never --ttft-target 1", "--ttft-target is only for --disaggregate auto"),
        ("pd", "--no-enable-prefix-caching", "`role` needs prefix caching"),
        ("pcd", "--no-enable-prefix-caching", "an offloader, which needs prefix caching"),
        ("replicas", "--kv-events ipc://events", "--kv-events describes one engine"),
    ],
)
def test_a_flag_that_cannot_work_is_refused(deploy, topology, flags, expected):
    with pytest.raises(SetupError, match=re.escape(expected)):
        deploy(topology, *flags.split())


@pytest.mark.parametrize(
    ("topology", "node", "expected"),
    [
        (TWO_NODES, "", "greenroom node"),
        (TWO_NODES, "twoo", "Did you mean 'two'?"),
        ("pd", "one", "no nodes"),
    ],
    ids=["none", "misspelt", "needless"],
)
def test_a_wrong_node_is_refused(deploy, topology, node, expected):
    with pytest.raises(SetupError, match=re.escape(expected)):
        deploy(topology, node=node)


@pytest.mark.parametrize(
    ("topology", "flags", "expected"),
    [
        ("pd", (), "`role` in [engines.prefill]"),
        ("pcd", (), "The topology's offloader"),
        ("replicas", ("--kv-transfer", "auto"), "--kv-transfer"),
    ],
)
def test_an_encoder_has_no_kv_to_hand_over(deploy, tmp_path, topology, flags, expected):
    write_encoder(encoder := tmp_path / "encoder")
    with pytest.raises(SetupError, match=re.escape(f"{expected} does not apply")):
        deploy(topology, *flags, model=encoder)


APART = (SHIPPED["split"].read_text().replace("[hosts.worker]", "[hosts.worker]\ncores = [0, 1, 2]")).replace(
    "[hosts.drafter]", "[hosts.drafter]\n{}"
)


@pytest.mark.parametrize(
    ("key", "device", "is_apart"),
    [
        ("", None, False),
        ("cores = [2, 3]", None, False),
        ("cores = [3]", None, True),
        ('device = "cuda:1"', "cuda:1", True),
    ],
)
def test_a_draft_model_drafts_ahead_only_on_hardware_of_its_own(deploy, tiny, key, device, is_apart):
    deployed = deploy(APART.replace("{}", key), "--draft-model", str(tiny))
    drafter = deployed.workers["drafter"]
    assert (drafter.device, drafter.quantization, bool(deployed.drafters_apart)) == (device, "q8_0", is_apart)
    assert drafter.memory_share == deployed.workers["worker"].memory_share == (1 if device else 0.5)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--speculative off --draft-model x", "--draft-model does nothing with --speculative off"),
        ("--speculative off --num-speculative-tokens 2", "--num-speculative-tokens does nothing"),
        ("--speculative suffix --draft-model x", "--draft-model does nothing with --speculative suffix"),
        ("--speculative model", "--speculative model needs --draft-model"),
        ("--draft-quantization q4_0", "--draft-quantization needs --draft-model"),
        ("--draft-model /no/such/folder", "With --draft-model: .*/no/such/folder"),
        ("--draft-model mtp", "With --draft-model: .*MTP"),
    ],
)
def test_draft_flags_that_cannot_work_are_refused(deploy, flags, cause):
    with pytest.raises(SetupError, match=cause):
        deploy("default", *flags.split())


def test_a_draft_model_needs_a_drafter_and_a_drafters_gpu_needs_a_draft_model(deploy, tiny):
    alone = SHIPPED["default"].read_text().replace('drafter = { host = "engine" }', "")
    with pytest.raises(SetupError, match="A draft model needs a drafter"):
        deploy(alone, "--draft-model", str(tiny))
    with pytest.raises(SetupError, match="'drafter' has a GPU, but its drafter has no model"):
        deploy(APART.replace("{}", 'device = "cuda:1"'))


def test_a_draft_model_must_spell_as_its_target_does_and_be_able_to_undo_a_guess(deploy, tiny, tmp_path):
    shutil.copytree(tiny, other := tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(SetupError, match=r"another tokenizer: its token \d+ is .*b.*, not .*a"):
        deploy("default", "--draft-model", str(other))
    TINY["qwen3_5"](recurrent := tmp_path / "recurrent")
    with pytest.raises(SetupError, match="recurrent or compressed layers"):
        deploy("default", "--draft-model", str(recurrent))


def test_ranks_divide_the_cores_and_memory_and_restart_together(deploy):
    deployed = deploy("default", "--tensor-parallel-size", "2", "--pipeline-parallel-size", "2")
    assert shares(deployed) == [(None, 2, 0.25)] * 3 + [(None, 1, 0.25)]
    assert [(own.share.stage, own.share.tensor_rank) for own in deployed.workers.values()] == [
        (1, 0),
        (1, 1),
        (0, 0),
        (0, 1),
    ]
    assert deployed.topology.restart_group("engine") == {
        "engine",
        "engine.rank1",
        "engine.rank2",
        "engine.rank3",
    }


def test_ranks_and_expert_workers_take_the_next_free_cards(deploy, tmp_path):
    TINY["mixtral"](tmp_path)
    sizes = ("--tensor-parallel-size", "2", "--expert-parallel-size", "1", "--max-expert-parallel-size", "2")
    deployed = deploy("default", *sizes, "--device", "cuda:2", model=tmp_path)
    assert [own.device for own in deployed.workers.values()] == ["cuda:2", "cuda:3", "cuda:4", "cuda:5"]
    assert [host.standby for host in deployed.topology.hosts.values()][-2:] == [False, True]
    assert not deployed.workers["worker"].share.has_experts


def test_the_rows_for_overlap_reach_the_attention_worker(deploy, tmp_path):
    TINY["mixtral"](tmp_path)
    deployed = deploy("default", "--expert-parallel-size", "1", "--expert-overlap-rows", "64", model=tmp_path)
    assert deployed.workers["worker"].expert_overlap_rows == 64


@pytest.mark.parametrize(
    ("hosts", "flags", "cards"),
    [('[hosts]\na.device = "cuda:0"\nb.device = "cuda:1"\n', (), "0213"), ("", ("--device", "cuda"), "0123")],
)
def test_several_engines_ranks_share_no_card(deploy, hosts, flags, cards):
    workers = deploy(f"{hosts}[engines.a]\n[engines.b]\n", "--tensor-parallel-size", "2", *flags).workers
    assert (
        "".join(workers[name].device[-1] for name in ("a.worker", "a.rank1", "b.worker", "b.rank1")) == cards
    )


def test_engines_of_a_model_with_windows_need_one_layout(deploy, tmp_path):
    TINY["gemma3_text"](tmp_path)
    with pytest.raises(SetupError, match="Give the engines the same sizes"):
        deploy("[engines.a]\npipeline_parallel_size = 2\n[engines.b]\n", model=tmp_path)


def test_context_parallelism_takes_its_tensor_ranks_and_longer_blocks(deploy):
    deployed = deploy("default", "--decode-context-parallel-size", "2")
    assert len(deployed.workers) == 2 and deployed.models[""].batch.block_size == 32


@pytest.mark.parametrize(
    ("topology", "flags", "words"),
    [
        ("default", "--tensor-parallel-size 4", "is 4, which does not divide .* 6 .*\nChoose from 1, 2, 6."),
        ("default", "--tensor-parallel-size 3", "2 KV heads.\nChoose from 1, 2, 6."),
        (
            '[hosts]\na.device = "cuda:1"\nb.device = "cuda:1"\n'
            '[engines.a]\ntensor_parallel_size = 2\nrank_hosts = ["b"]\n',
            "",
            "both are on cuda:1",
        ),
        ("[engines.a]\ntensor_parallel_size = 5\n", "", r"`tensor_parallel_size` in \[engines.a\] is 5"),
        ("default", "--tensor-parallel-size 6 --decode-context-parallel-size 4", "Choose from 1, 2, 3, 6."),
        ("default", "--pipeline-parallel-size 3", "2 layers make at most 2 stages"),
        ("default", "--pipeline-parallel-size 200 --tensor-parallel-size 2", "400 ranks"),
        ("default", "--expert-parallel-size 2", "has no experts"),
        ("default", "--max-expert-parallel-size 2", "needs an --expert-parallel-size"),
        ("default", "--expert-overlap-rows 8", "needs expert workers"),
        ("default", "--expert-overlap-rows 0 --expert-parallel-size 2 --tensor-parallel-size 2", "one rank"),
        ("default", "--pipeline-parallel-size 2 --sparse-attention rocketkv", "--sparse-attention"),
        ("default", "--pipeline-parallel-size 2 --backend transformers", "transformers back end"),
        ("[engines.a]\npipeline_parallel_size = 2\n", "--tensor-parallel-size 2", "does nothing"),
        ("[engines.a]\ntensor_parallel_size = 2\n[engines.b]\n", "", "mixed_numerics = true"),
        ("[engines.a]\ntensor_parallel_size = 2\nrank_hosts = []\n", "", "has 0 hosts"),
    ],
)
def test_a_layout_that_cannot_be_is_refused_with_those_that_can(deploy, topology, flags, words):
    with pytest.raises(SetupError, match=words):
        deploy(topology, *flags.split())
