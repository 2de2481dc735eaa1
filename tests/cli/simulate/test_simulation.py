"""Simulated runs, against what can be worked out by hand."""

import itertools
import json
import random
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from greenroom.cli.main import main
from greenroom.cli.simulate import simulation
from greenroom.cli.simulate.costs import Cache, load_costs
from greenroom.cli.simulate.fleets import fleet_of_counts
from greenroom.cli.simulate.search import Search, Verdict
from greenroom.cli.simulate.simulation import Scenario
from greenroom.cli.simulate.trace import Arrival
from greenroom.spec.options import BatchOptions, RoutingOptions

# A step takes 10 ms, and 1 ms for each row after the first.
COSTS = """
version = 1
engine = { step_tokens = 256 }
cache = { blocks = 4096, block_size = 16, block_bytes = 1000, max_model_len = 8192 }
step = { rows = [[1, 0.010], [2, 0.011]] }
transfer = { link_bytes_per_s = 1e15, copy_bytes_per_s = 1e15 }
"""


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    def simulate(requests, *flags, costs=COSTS, action="run"):
        """A request is its seconds, input and output lengths, and perhaps its hash ids."""
        own = itertools.count(10**6)
        lines = (
            {
                "timestamp": 1000 * at,
                "input_length": length,
                "output_length": answer,
                "hash_ids": ids[0] if ids else list(itertools.islice(own, length // 512)),
            }
            for at, length, answer, *ids in requests
        )
        trace, file, result = (tmp_path / name for name in ("trace.jsonl", "costs.toml", "result.json"))
        trace.write_text("\n".join(map(json.dumps, lines)))
        file.write_text(costs)
        words = ["greenroom", "simulate", action, trace, "--costs", file, "--json", result, *flags]
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        main()
        return json.loads(result.read_text())

    return simulate


def mean_ms(result, name):
    return result["latency_ms"][name]["mean"]


def poisson(rate, count, length, answer):
    generator = random.Random(1)
    times = itertools.accumulate(generator.expovariate(rate) for _ in range(count))
    return [(at, length, answer) for at in times]


@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_lone_request_takes_the_time_of_its_steps(simulate, capsys, in_flight):
    costs = COSTS.replace("256 }", f"256, steps_in_flight = {in_flight}, gap_s = 0.002 }}")
    result = simulate([(0, 600, 5)], costs=costs + "front = { request_s = 0.1, prompt_token_s = 1e-4 }")
    assert mean_ms(result, "ttft") == pytest.approx(160 + 600 + 3 * (9 + 2))
    assert mean_ms(result, "itl") == pytest.approx(12)
    assert (result["output_tokens"], result["computed_tokens"], result["simulation"]) == (5, 600, True)
    assert capsys.readouterr().out.startswith("SIMULATION")


def test_requests_pass_the_front_in_order(simulate):
    result = simulate([(0, 200, 1), (0, 1, 1)], costs=COSTS + "front = { prompt_token_s = 1e-3 }")
    assert mean_ms(result, "ttft") == pytest.approx(200 + 209 + 10 / 2)


def test_a_queue_waits_as_long_as_theory_says(simulate):
    """Pollaczek and Khinchine: half busy with equal jobs, the mean wait is half a job."""
    result = simulate(poisson(1 / 0.05, 6000, 16, 1), "--max-num-seqs", 1)
    assert mean_ms(result, "ttft") == pytest.approx(25 * 1.5, rel=0.04)
    assert result["engines"]["both"]["busy"] == pytest.approx(0.5, rel=0.04)


def test_engines_on_one_machine_slow_each_other_only_while_both_work(simulate):
    costs = (
        COSTS.replace("256 }", "256, per_machine = 2 }")
        + "crowded_step = { rows = [[1, 0.02], [2, 0.03]] }\n"
    )
    costs += "front = { step_s = 0.004, token_s = 0.001 }"
    for second_at, engines, itl_ms in ((100, 2, 10), (0, 2, 25), (0, 4, 20)):
        result = simulate([(0, 1, 200), (second_at, 1, 200)], "--both", engines, costs=costs)
        assert result["latency_ms"]["itl"]["p50"] == pytest.approx(itl_ms)


def test_shared_prefixes_are_found_by_the_router_and_copies_share_none(simulate):
    turns = [(10 * turn + chat, 512 * turn + 100, 3, [10 * chat + i for i in range(turn + 1)])
             for turn in range(1, 4) for chat in range(3)]  # fmt: skip
    shared = 3 * (512 + 96 + 1024 + 96)
    assert simulate(turns, "--both", 4)["cached_tokens"] == shared
    assert simulate(turns, "--both", 4, "--routing", "round-robin")["cached_tokens"] < shared
    assert simulate(turns, "--no-enable-prefix-caching")["cached_tokens"] == 0
    assert simulate(turns, "--block-size", 512)["cached_tokens"] == 3 * (512 + 1024)
    copied = simulate([(0, 1024, 1, [1, 2])], "--copies", 3)
    assert (copied["completed"], copied["cached_tokens"]) == (3, 0)


def test_copies_start_at_different_places(simulate):
    requests = [(at, 10 + at, 1) for at in range(8)]
    result = simulate(requests, "--copies", 2, "--duration", 2)
    assert result["prompt_tokens"] == 10 + 11 + 14 + 15
    assert simulate(requests, "--copies", 3)["completed"] == 24


def test_a_handoff_spares_the_streams_and_waits_for_the_link(simulate):
    requests, flags = [(0, 1, 400), (0.5, 1601, 2)], ("--topology", "pd", "--disaggregate", "always")
    quick, slow = simulate(requests, *flags), simulate(requests, *flags, "--kv-bandwidth", "10kB")
    assert (quick["disaggregated"], quick["transferred_tokens"]) == (1, 1600)
    assert quick["latency_ms"]["itl"]["max"] < 12 and simulate(requests)["latency_ms"]["itl"]["max"] > 250
    # The link takes 10 s, and starts as soon as the first of the steps is done.
    assert 10_000 < slow["latency_ms"]["ttft"]["max"] < 10_600 and quick["latency_ms"]["ttft"]["max"] < 1800


@settings(max_examples=25)
@given(st.data())
def test_every_token_comes_however_tight_the_cache(data):
    request = st.tuples(st.floats(0, 0.2), st.integers(1, 3), st.integers(1, 150), st.integers(1, 60))
    drawn = sorted(data.draw(st.lists(request, min_size=1, max_size=12)))
    load = [Arrival(at, ((token, length),), length, answer) for at, token, length, answer in drawn]
    tails = data.draw(st.sampled_from([((), False), ((2,), False), ((1,), True)]))
    costs = replace(load_costs("llama-8b-h100"), cache=Cache(20, 16, 1 << 20, 224, *tails))
    scenario = Scenario(
        load, costs, BatchOptions(), RoutingOptions(ttft_target_s=0.02, itl_target_s=0.01), 80
    )
    engines = fleet_of_counts(
        data.draw(st.sampled_from([{"both": 1}, {"both": 2}, {"prefill": 1, "decode": 2}]))
    )
    result = simulation.simulate(scenario, engines)
    assert result["output_tokens"] == sum(each.max_tokens for each in load)
    assert result == simulation.simulate(scenario, engines)
    assert bool(simulation.simulate(scenario, engines, gives_up=True)["missed"]) == bool(result["missed"])


def test_a_small_cache_preempts(simulate):
    requests = [(0, 100, 200)] * 4
    assert (
        simulate(requests)["preemptions"] == 0 < simulate(requests, "--kv-cache-size", "40kB")["preemptions"]
    )


@pytest.mark.parametrize("from_file", [False, True])
def test_the_planner_follows_a_load_step_up_and_down(simulate, tmp_path, capsys, from_file):
    """For a minute and a half, the prompts need two and a half engines."""
    requests = [(at, 1000, 2) for at in (*range(0, 600, 10), *(100 + 0.4 * i for i in range(225)))]
    (file := tmp_path / "pool.toml").write_text(
        "engines.a = { replicas = 2, min_replicas = 1, max_replicas = 6 }\nplanner.interval_s = 5"
    )
    engines = ("--topology", file) if from_file else ("--both", "1..6")
    result = simulate(requests, *engines, "--start-time", 15, "--ttft-target", 5)
    assert (result["completed"], result["failed"]) == (len(requests), 0)
    rows = result["timeline"]
    assert (rows[0]["at_s"], rows[0]["serving"]) == ((5, 2) if from_file else (10, 1))
    ordered = next(row for row in rows if row["starting"])
    joined = next(row for row in rows if row["serving"] > ordered["serving"])
    assert ordered["at_s"] > 100 and 15 <= joined["at_s"] - ordered["at_s"] <= 20
    assert max(row["serving"] for row in rows) >= 3 and rows[-1]["serving"] == 1
    held = sum(row["serving"] + row["starting"] + row["draining"] for row in rows) / len(rows)
    assert result["engines"]["both"]["count"] == pytest.approx(held, rel=0.05)
    assert "Draining" in capsys.readouterr().out


def test_the_search_finds_a_fleet_that_holds_where_one_engine_fewer_does_not(simulate, capsys):
    requests, targets = poisson(6, 60, 500, 10), ("--ttft-target", 1, "--itl-target", 0.05)
    fewest = simulate(requests, *targets, action="search")["fewest"]
    for counts in fewest.values():
        for smaller in (None, *(role for role in counts if counts[role] > 1)):
            flags = [f"--{role}={count - (role == smaller)}" for role, count in counts.items()]
            assert bool(simulate(requests, *targets, *flags)["missed"]) == bool(smaller)
    with pytest.raises(SystemExit, match="no fleet of up to 256"):
        simulate(requests[:5], "--itl-target", 0.009, action="search")
    assert capsys.readouterr().out.endswith("with engines unused, so more would not help\n")


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 200))
def test_the_search_is_exact_when_each_pool_has_its_own_need(prefill, decode, most):
    needs = {"both": prefill + decode, "prefill": prefill, "decode": decode}
    search = Search(lambda counts: Verdict(all(counts[role] >= needs[role] for role in counts), False), most)
    assert search.replicas() == ({"both": needs["both"]} if needs["both"] <= most else None)
    found = search.pools()
    assert found == {"prefill": prefill, "decode": decode} or (
        found is None and most < 2 * max(prefill, decode)
    )


@pytest.mark.parametrize(
    ("requests", "flags", "cause"),
    [
        ([(0, 9000, 1)], [], "Give --fit-context 8192"),
        ([(0, 10, 1), (1, -3, 1, [])], [], "line 2"),
        ([(0, 2000, 1, [1])], [], "1 hash ids for 2000 tokens"),
        ([], [], "is empty"),
        ([(0, 10, 1)], ["--topology", "pd", "--both", 2], "both give the engines"),
        ([(0, 10, 1)], ["--decode", 2, "--no-enable-prefix-caching"], "need prefix caching"),
        ([(0, 10, 1)], ["--routing", "round-robin"], "needs several engines"),
        ([(0, 10, 1)], ["--both", 2, "--disaggregate", "never"], "needs prefill or decode"),
        ([(0, 10, 1)], ["--start-time", 5], "for the planner's engines"),
        ([(0, 10, 1)], ["--kv-cache-size", "1"], "no room"),
        ([(0, 10, 1)], ["--costs", "llama-8b"], "Did you mean 'llama-8b-h100'"),
    ],
)
def test_bad_input_is_named(simulate, requests, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        simulate(requests, *flags)
