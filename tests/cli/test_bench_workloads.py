import itertools
import json
import statistics

import pytest

from greenroom.cli.bench.files import jsonl_requests, mooncake_requests
from greenroom.cli.bench.report import Outcome, summarize
from greenroom.cli.bench.workloads import Conversation, poisson_arrivals, random_requests
from greenroom.spec.errors import SetupError

TRACE = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 64, "hash_ids": [0, 1, 2]},
    {"timestamp": 5000, "input_length": 2048, "output_length": 1, "hash_ids": [0, 1, 3, 4]},
    {"timestamp": 2000, "input_length": 600, "output_length": 8, "hash_ids": [5]},
]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "input.jsonl"


def replay(file, lines=TRACE, **options):
    file.write_text("\n".join(map(json.dumps, lines)))
    defaults = {"requests": None, "speed": 1, "length_scale": 1, "fit_context": None}
    requests = mooncake_requests(file=file, **defaults | options)
    return requests, [request.prompt.token_ids(0, range(10**6)) for request in requests]


def shared(first, second):
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def test_a_trace_keeps_its_times_lengths_and_sharing(file):
    requests, prompts = replay(file, speed=2)
    assert [(each.arrival, each.max_tokens) for each in requests] == [(0, 64), (0.5, 8), (2, 1)]
    assert list(map(len, prompts)) == [1100, 600, 2048]
    assert (shared(prompts[0], prompts[2]), shared(prompts[0], prompts[1])) == (1024, 0)


@pytest.mark.parametrize("options", [{"length_scale": 0.125}, {"fit_context": 257}])
def test_a_scaled_trace_shares_in_proportion(file, options):
    requests, prompts = replay(file, **options)
    assert [each.max_tokens for each in requests] == [8, 1, 1]
    assert list(map(len, prompts)) == [138, 75, 256]
    assert shared(prompts[0], prompts[2]) == 128


def test_trace_mistakes(file):
    with pytest.raises(SetupError, match="--fit-context 5 or more"):
        replay(file, fit_context=4)
    with pytest.raises(SetupError, match="line 2 has 1 hash ids for 2048"):
        replay(file, [TRACE[0], TRACE[1] | {"hash_ids": [0]}])


def test_arrivals_are_poisson():
    requests = poisson_arrivals(random_requests(requests=5000, input_len=1, output_len=1), 20, 0)
    gaps = [after.arrival - before.arrival for before, after in itertools.pairwise(requests)]
    assert [statistics.mean(gaps), statistics.stdev(gaps)] == pytest.approx([0.05, 0.05], rel=0.06)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_form_of_line(file, encoding):
    lines = [
        '{"prompt": "caf\u00e9\u2028", "max_tokens": 3.0, "id": 1}',
        "  ",
        '{"prompt": [4, 5], "max_completion_tokens": "6"}',
        '{"prompt": ["first turn", "second turn"]}',
        '{"messages": [{"role": "user", "content": "Hi"}]}',
    ]
    file.write_bytes("\r\n".join(lines).encode(encoding))
    requests = jsonl_requests(file=file, requests=None, field="prompt", output_len=9)
    assert [(each.prompt, each.max_tokens) for each in requests] == [
        ("caf\u00e9\u2028", 3),
        ([4, 5], 6),
        ("first turn", 9),
        (Conversation([{"role": "user", "content": "Hi"}]), 9),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a"', "not valid JSON"),
        ('["a"]', "not a JSON object"),
        ('{"question": "a"}', "--field"),
        ('{"prompt": ""}', "length >= 1"),
        ('{"prompt": [1, "a"]}', "int"),
        ('{"prompt": "a", "max_tokens": 0}', "max_tokens"),
        ('{"prompt": "a", "messages": [{}]}', "both"),
    ],
)
def test_a_bad_line_is_named(file, line, message):
    file.write_text(f'{{"prompt": "fine"}}\n\n{line}\n')
    with pytest.raises(SetupError, match=f"(?s)line 3.*{message}"):
        jsonl_requests(file=file, requests=None, field="prompt", output_len=9)


def test_a_worked_summary():
    outcomes = [
        Outcome(sent=0, ended=2, arrivals=[1, 1.5, 2], prompt_tokens=10, completion_tokens=5),
        Outcome(sent=1, ended=4, arrivals=[4], prompt_tokens=30, completion_tokens=1),
        Outcome(sent=2, ended=10, arrivals=[3], error="cut"),
    ]
    summary = summarize(outcomes, {"ttft": 2000, "tpot": 250})
    means = {name: row["mean"] for name, row in summary["latency_ms"].items()}
    assert means == {"ttft": 2000, "tpot": 250, "itl": 500, "e2e": 2500}
    assert summary["latency_ms"]["ttft"]["p90"] == pytest.approx(2800)
    assert (summary["prompt_tokens_per_s"], summary["output_tokens_per_s"]) == (4, 0.6)
    assert (summary["goodput"]["requests_per_s"], summary["goodput"]["share"]) == (0.1, 1 / 3)
    assert summary["failures"] == {"cut": 1}
