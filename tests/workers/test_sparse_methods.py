"""--sparse-attention, through the scheduler."""

import logging
import random

import pytest
from msgspec.structs import replace

from greenroom.actors.scheduler.scheduler import Scheduler
from greenroom.cli.hub import find_checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.families import parse_model_config
from greenroom.spec.options import BatchOptions, WorkerOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.sparse_plan import plan_sparsity
from greenroom.transport.messages import Source, Submit
from greenroom.workers.scoring import Scorer
from support.checkpoints import SHAPE, VOCAB_SIZE, write_checkpoint
from support.engine import Engine
from support.family_checks import ALONE, requests
from support.tiny_deepseek import INDEXER, LATENT
from support.tiny_sparse import MINIMAX

SETTINGS = {
    "quest": {"sparse_budget": 64},
    "rocketkv": {"sparse_budget": 64},
    "skip-softmax": {"sparse_threshold": 50.0},
}
SELECTING = ["quest", "rocketkv"]
PROMPT = random.Random(1).choices(range(VOCAB_SIZE), k=300)
SCORED = SamplingParams(seed=1, logprobs=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_checkpoint(folder, num_hidden_layers=4)
    return folder


def engine(folder, method, batch=None, **options):
    return Engine(folder, batch, sparse_attention=method, **{"threads": 1} | SETTINGS[method] | options)


@pytest.mark.parametrize("method", SETTINGS)
def test_batching_chunks_prefixes_and_guesses_change_no_bit(folder, method):
    rng, submits = random.Random(0), requests(0, count=5, longest=700)
    expected = engine(folder, method, ALONE).generate(submits)
    assert expected != Engine(folder, threads=1).generate(submits)

    def guess(id, generated):
        return expected[id][0][generated:][: rng.randint(0, 9)] + [5] * rng.randint(0, 9)

    batched = engine(folder, method, BatchOptions(max_num_batched_tokens=27))
    assert batched.generate(submits) == batched.generate(submits[::-1], guess) == expected
    stats = batched.scheduler.take_stats()
    assert stats.prefix_hits and 0 < stats.accepted_tokens < stats.draft_tokens


@pytest.mark.parametrize("method", SETTINGS)
def test_a_full_budget_is_dense_under_another_numerics_id(folder, method, caplog):
    full = {name: 0 if "threshold" in name else 4096 for name in SETTINGS[method]}
    with caplog.at_level(logging.WARNING):
        sparse, dense = engine(folder, method, **full), Engine(folder, threads=1)
    submits = [Submit(0, PROMPT, SCORED, max_tokens=20)]
    assert sparse.generate(submits) == dense.generate(submits)
    assert method in sparse.cache.numerics and sparse.cache.model_key != dense.cache.model_key
    assert f"{method} is lossy" in caplog.text


@pytest.mark.parametrize("method", SELECTING)
def test_an_answer_is_nobodys_prefix_but_can_be_resumed(folder, method):
    warm = engine(folder, method, BatchOptions(max_num_batched_tokens=50))
    first = Submit(0, PROMPT, SCORED, max_tokens=240)
    tokens, scores, _ = warm.generate([first])[0]
    warm.scheduler.take_stats()

    next_turn = [Submit(1, PROMPT + tokens, SCORED, max_tokens=5)]
    assert warm.generate(next_turn) == engine(folder, method, ALONE).generate(next_turn)
    assert 0 < warm.scheduler.take_stats().prefix_hits <= len(PROMPT)

    replay = [replace(first, token_ids=PROMPT + tokens[:230], num_generated=230)]
    for each in (warm, engine(folder, method)):
        assert each.generate(replay)[0][:2] == (tokens[230:], scores[230:])
    assert warm.scheduler.take_stats().computed_tokens < 100

    # Another engine would compute the answer as a prompt.
    scheduler = Scheduler(warm.batch, warm.cache)
    scheduler.submit(replace(replay[0], source=Source("other", 99, computes=True)))
    assert scheduler._sequences[0].source.num_blocks == len(PROMPT) // warm.cache.block_size


@pytest.mark.parametrize("method", SELECTING)
def test_a_preempted_sequence_goes_on_as_it_would_have(folder, method):
    submits = [Submit(id, PROMPT[id:240], SCORED, max_tokens=90) for id in range(2)]
    plain = engine(folder, method, ALONE)
    size = plain.runner.executor.block_layout.size * 512 // plain.cache.block_size
    tight = engine(folder, method, kv_cache_bytes=size)
    assert tight.generate(submits) == plain.generate(submits)
    assert tight.scheduler.take_stats().preemptions


@pytest.mark.parametrize(
    ("raw", "options", "cause"),
    [
        ({"model_type": "llama"}, {"sparse_attention": "quest"}, "no layer after the first 2"),
        ({"model_type": "mistral"}, {"sparse_attention": "rocketkv"}, "whole context"),
        ({"model_type": "minimax_m3_vl_text"} | MINIMAX, {"sparse_attention": "quest"}, "plain attention"),
        ({"model_type": "llama"}, {"sparse_budget": 64}, "--sparse-budget is for"),
        (
            {"model_type": "llama"},
            {"sparse_attention": "rocketkv", "sparse_threshold": 1},
            "threshold is for",
        ),
        ({"model_type": "llama"}, {"sparse_attention": "skip-softmax", "hisparse_bytes": 1}, "selects pages"),
        ({"model_type": "deepseek_v32"} | LATENT | INDEXER, {"hisparse_bytes": 1}, "keeps latents"),
    ],
)
def test_what_would_do_nothing_is_refused(raw, options, cause):
    with pytest.raises(SetupError, match=cause):
        plan_sparsity(parse_model_config(SHAPE | raw, "it"), WorkerOptions(**options), 16, "float16")


@pytest.mark.parametrize("context", [64, 128])
def test_scoring_warns_if_the_budget_leaves_nothing_out(folder, caplog, context):
    options = WorkerOptions(sparse_attention="quest", sparse_budget=64, threads=1, max_model_len=context)
    Scorer(find_checkpoint(str(folder)), options, context)
    assert ("scores dense attention" in caplog.text) == (context == 64)


def test_hisparse_is_refused_on_a_cpu(folder):
    with pytest.raises(SetupError, match="runs on the CPU"):
        engine(folder, "quest", hisparse_bytes=1 << 20)
