"""How a topology is cut up for Ray and Kubernetes, and what each part reserves."""

import argparse
import re
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from greenroom.actors.topologies import find_topology
from greenroom.cli import node, serve
from greenroom.cli.deployment import DeploymentPlan
from greenroom.cli.parts import addressed, completed, divided, flags_of, free_name, hosts_on, nodes_of
from greenroom.cli.ray_launcher.driver import serve_on_ray
from greenroom.cli.ray_launcher.groups import fair_threads, groups_of, jobs_of
from greenroom.cli.ray_launcher.job import Job, Place
from greenroom.cli.replicas import seen_from, templates
from greenroom.cli.reservations import Reserved, with_devices
from greenroom.spec.errors import SetupError
from support.topologies import TWO_NODES


def parse(*words, module=serve):
    parser = argparse.ArgumentParser()
    module.add_arguments(parser)
    return parser.parse_args(list(map(str, words)))


def parts(*words, has_gpus=False):
    arguments = parse(*words)
    topology = find_topology(arguments.topology)
    flags = flags_of(arguments, topology)
    return with_devices(divided(completed(topology, flags)), flags, has_gpus), flags


def needs(*words, has_gpus=False):
    return {group.name: group.needs for group in groups_of(*parts("m", *words, has_gpus=has_gpus), 4)}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("default", {"front": ["front"], "engine": ["engine"]}),
        (
            "split",
            {"front": ["gateway", "tokenizer", "router"], "engine": ["scheduler", "worker", "drafter"]},
        ),
        ("pcd", {name: [name] for name in ("front", "cache", "prefill", "decode")}),
    ],
)
def test_the_front_and_each_engine_stay_together(name, expected):
    topology, _ = parts("m", "--topology", name)
    assert {each: hosts_on(topology, each) for each in nodes_of(topology)} == expected


@given(st.lists(st.text("aA_.-é1" * 4, max_size=40), max_size=12))
def test_any_names_give_distinct_ones_that_nodes_and_kubernetes_accept(wishes):
    names = []
    for wish in wishes:
        names.append(free_name(wish, names))
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,25}[a-z0-9])?", name) for name in names)


def test_bundles_follow_threads_cores_and_devices(tmp_path):
    (file := tmp_path / "t.toml").write_text("[engines]\na = {}\nb = {}\n[hosts.a]\ncores = [7, 8, 9]\n")
    assert needs("--topology", file) == {"a": "3 CPUs", "b": "4 CPUs"}
    assert needs("--topology", file, "--threads", 2) == {"a": "2 CPUs", "b": "2 CPUs"}
    assert needs("--topology", file, has_gpus=True) == {"a": "3 CPUs and 1 GPU", "b": "1 CPU and 1 GPU"}
    assert needs("--device", "cpu", has_gpus=True) == needs("--backend", "cpu", has_gpus=True) == needs()
    assert needs("--device", "cuda:3", "--tensor-parallel-size", 2, "--expert-parallel-size", 1) == {
        "engine": "1 CPU and 1 GPU + 1 CPU and 1 GPU",
        "experts0": "1 CPU and 1 GPU",
    }


@pytest.mark.parametrize(
    ("machines", "threads"), [([8, 8], 4), ([16, 2], 5), ([4, 4, 4], 4), ([2], 1), ([], 1)]
)
def test_workers_that_state_no_threads_divide_the_cluster(machines, threads):
    assert fair_threads(*parts("m", "--pipeline-parallel-size", 3), machines) == threads


def test_bundles_on_one_machine_are_one_node_that_sees_all_their_gpus():
    topology, flags = parts("m", "--device", "cuda:2", "--tensor-parallel-size", 3)
    [group] = groups_of(topology, flags, 1)
    template = Job("", addressed(topology, {"front": "f:1"}), [], "", 0, 1.0, [])
    places = [Place(machine, f"{machine}:{gpu}", [gpu], "") for machine, gpu in ("x5", "y7", "x6")]
    jobs = jobs_of(template, group, places, {"x": 8, "y": 1})
    assert {i: (job.node, job.gpus, job.machine_share) for i, job in jobs.items()} == {
        0: ("engine", ["5", "6"], 0.25),
        1: ("engine_1", ["7"], 1.0),
    }
    seen = jobs[1].topology
    hosts = map(seen.host_of, seen.ranks_of("worker"))
    assert [(host.node, host.device) for host in hosts] == [
        ("engine", "cuda:0"),
        ("engine_1", "cuda:0"),
        ("engine", "cuda:1"),
    ]
    assert {name: each.address for name, each in seen.nodes.items()} == {
        "front": "f:1",
        "engine": "x:5",
        "engine_1": "y:7",
    }


def test_a_node_keeps_to_its_reservation_whatever_the_machine_has(tiny, tmp_path):
    text = '[engines]\na = { pipeline_parallel_size = 2, rank_hosts = ["far"] }\n'
    text += "[hosts.far]\ncores = [900, 901]\n"
    (file := tmp_path / "t.toml").write_text(text)
    topology, flags = parts(tiny, "--topology", file)
    topology = addressed(topology, {"front": "f:1", "a": "a:1"})
    reserved = Reserved(topology, hosts_on(topology, "a"), flags, 7, machine_share=0.5)
    planned = DeploymentPlan(reserved.arguments(parse(tiny)), "a", "key", reserved.topology).build()
    workers = reserved.fit(planned).workers
    assert {name: each.threads for name, each in workers.items()} == {"a.worker": 5, "a.rank1": 2}
    assert sum(each.memory_share for each in workers.values()) == 0.5


def test_copies_of_a_node_share_no_name():
    topology = find_topology("default")
    topology = templates(topology, flags_of(parse("m", "--pipeline-parallel-size", 2), topology))
    claims = []
    for pod in ("x" * 40 + "-one", "x" * 40 + "-two"):
        copy, name = seen_from(topology, "engine", "a:1", {"front": "f:1"}, pod)
        hosts = hosts_on(copy, name)
        actors = [actor for host in hosts for actor in copy.actors_on(host)]
        assert len(name) <= 32 and len(copy.ranks_of(actors[0])) == 2
        claims.append({name, *hosts, *actors, *(copy.engine_of(actor)[0] for actor in actors)})
    assert claims[0].isdisjoint(claims[1])
    assert list(seen_from(topology, "front", "f:1", {}, None)[0].hosts) == ["front"]


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("--name cach --address a:1", "Did you mean 'cache'"),
        ("--name cache --address a:1 --peer frnot=f:1", "Did you mean 'front'"),
        ("--name cache --address a:1", "--peer front=HOST:PORT"),
        ("--name cache --address a:1 --peer front=f:1 --replica x", "whole engines"),
        ("--name cache --peer front=f:1", "--peer needs --address"),
    ],
)
def test_a_mistake_in_a_nodes_flags_is_named(words, problem):
    with pytest.raises(SetupError, match=problem):
        node.own_topology(parse("pcd", "m", *words.split(), module=node))


def test_what_ray_cannot_run_is_refused_with_the_reason(tmp_path):
    (nodes := tmp_path / "nodes.toml").write_text(TWO_NODES)
    (single := tmp_path / "single.toml").write_text('[engines.a]\nhost = "front"\n')
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for words, problem in (
            (("--topology", nodes), "it is Ray that chooses"),
            (("--topology", single), "nothing to place"),
            (("--ray-address", "ray://127.0.0.1:1"), "not HOST:PORT"),
            (("--ray-address", f"127.0.0.1:{closed.getsockname()[1]}"), "No Ray head answers"),
        ):
            with pytest.raises(SetupError, match=problem):
                serve_on_ray(parse("m", "--launcher", "ray", *words))
