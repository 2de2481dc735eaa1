"""Drafting heads against the libraries that define them."""

from functools import cache, partial

import numpy as np
import pytest

from greenroom.kernels.noise import gumbel_noise, noise_key
from greenroom.spec.options import MOST_DRAFT_TOKENS, BatchOptions
from support import tiny_heads
from support.checkpoints import VOCAB_SIZE, write_checkpoint
from support.engine import Engine
from support.head_rounds import Rounds
from support.tiny_families import TINY
from support.tiny_heads import SLIDING, write_dflash, write_eagle3, write_peagle, write_qwen_mtp

PROMPTS = [np.random.default_rng(length).integers(3, VOCAB_SIZE, length).tolist() for length in (28, 45)]
DRAFT = list(range(20, 20 + MOST_DRAFT_TOKENS))
BATCH = BatchOptions(max_num_seqs=3, max_num_batched_tokens=64)
TARGETS = TINY | {
    "llama": partial(write_checkpoint, num_hidden_layers=3),
    "qwen3": partial(write_checkpoint, family="qwen3", tie_word_embeddings=True),
    # An MTP layer attends without its indexer, which is the same while that would choose every token.
    "deepseek_v32": partial(TINY["deepseek_v32"], index_topk=128),
}
SMALL = {"draft_vocab_size": 150}
QWEN = {"model_type": "qwen3", "num_hidden_layers": 2}
dspark = partial(write_dflash, kind="dspark", markov_rank=24)
HEADS = {
    "eagle3": ("llama", partial(write_eagle3, taps=(0, 1, 2), absent=["embed_tokens"], **SMALL)),
    "eagle3.1": (
        "llama",
        partial(write_eagle3, taps=(3, 1), fc_norm=True, norm_output=True, layers=QWEN | SLIDING),
    ),
    "eagle3 with its own tables": (
        "gemma3_text",
        partial(
            write_eagle3,
            own=["embed_tokens", "lm_head"],
            norm_before_fc=True,
            norm_before_residual=True,
            layers={"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 3},
        ),
    ),
    "peagle": (
        "llama",
        partial(write_peagle, own=["embed_tokens"], fc_norm=True, layers=QWEN | SLIDING, **SMALL),
    ),
    "dflash": ("llama", partial(write_dflash, layers=SLIDING)),
    "dflash from its anchor": (
        "qwen3_5",
        partial(
            write_dflash, sample_from_anchor=True, sliding_window_non_causal=True, layers=SLIDING, **SMALL
        ),
    ),
    "dflash of transformers": ("llama", tiny_heads.write_transformers_dflash),
    "dspark": ("llama", partial(dspark, **SMALL)),
    "dspark gated": ("llama", partial(dspark, markov_head_type="gated", confidence_head_with_markov=False)),
    "dspark rnn": ("llama", partial(dspark, markov_head_type="rnn", enable_confidence_head=False)),
    "dspark rnn after its anchor": (
        "llama",
        partial(dspark, markov_head_type="rnn", sample_from_anchor=False),
    ),
    "dspark without a bias": ("llama", partial(dspark, markov_rank=0, confidence_head_with_markov=False)),
    "mtp of speculators": ("qwen3", write_qwen_mtp),
    "own qwen3_5": ("qwen3_5", partial(write_qwen_mtp, is_own=True)),
    "own qwen3_5_moe": ("qwen3_5_moe", partial(write_qwen_mtp, is_own=True)),
    "own deepseek_v3": ("deepseek_v3", tiny_heads.write_deepseek_mtp),
    "own deepseek_v32": ("deepseek_v32", tiny_heads.write_deepseek_mtp),
}
EACH_KIND = ["eagle3.1", "peagle", "dflash", "dspark rnn after its anchor", "own deepseek_v3"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """From a head's name, to its model's folder, the name of the drafter, and the oracle."""

    @cache
    def target(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, TARGETS[family](folder)

    @cache
    def head(name):
        family, write = HEADS[name]
        folder, model = target(family)
        if name.startswith("own"):
            return folder, "mtp", write(folder, model)
        own = tmp_path_factory.mktemp("head")
        return folder, own, write(own, model)

    return head


def start(folder, draft, **options):
    return Engine(
        folder, BATCH, draft=draft, threads=1, kv_cache_bytes=8 << 20, weight_cache="off", **options
    )


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", HEADS)
def test_a_head_guesses_as_its_reference_does_with_the_sequences_noise(
    written, name, backend, record_property
):
    folder, draft, oracle = written(name)
    engine = start(folder, draft, backend=backend)
    rounds = Rounds(engine, PROMPTS)
    rounds.verify(DRAFT[:8] if engine.cache.tails.has_state else DRAFT, accepted=(0, 3))
    chains, logits, _ = rounds.guess((3, 5))
    worst = 0.0
    for seed, (state, chain, own) in enumerate(zip(rounds.states, chains, logits, strict=True)):
        known, tokens = state.tokens.tolist(), [guess.token for guess in chain.guesses]
        assert chain.state.tokens.tolist() == known + tokens and len(tokens) == chain.most
        expected, chances = oracle(known, tokens)
        np.testing.assert_allclose(own, expected, atol=2e-4)
        worst = max(worst, np.abs(np.nan_to_num(own) - np.nan_to_num(expected)).max())
        assert [guess.chance for guess in chain.guesses] == pytest.approx(
            chances or [None] * chain.most, abs=1e-4
        )
        for position, (guess, row) in enumerate(zip(chain.guesses, expected, strict=True), len(known)):
            assert guess.token == (row + gumbel_noise(noise_key(seed, 0), position, VOCAB_SIZE)).argmax()
            assert guess.scores.logprob == pytest.approx(
                row[guess.token] - np.logaddexp.reduce(row), abs=1e-3
            )
    record_property("largest logit difference", float(worst))


@pytest.mark.parametrize("name", EACH_KIND)
def test_guesses_change_no_bit_of_the_models_logits_or_of_later_guesses(written, name):
    folder, draft, _ = written(name)
    plain, guessing, idle = (Rounds(start(folder, each), PROMPTS) for each in (None, draft, draft))
    for accepted in ((2, 0), (0, 1)):
        guessing.guess((5, 5))
        expected = plain.verify(DRAFT[:2], accepted)
        for rounds in (guessing, idle):
            np.testing.assert_array_equal(rounds.verify(DRAFT[:2], accepted), expected)
    np.testing.assert_array_equal(guessing.guess((5, 5))[1], idle.guess((5, 5))[1])


@pytest.mark.parametrize("name", ["peagle", "dflash", "dspark"])
def test_a_parallel_head_goes_through_its_layers_once_whatever_it_is_asked_for(written, name):
    rounds = Rounds(start(*written(name)[:2]), PROMPTS)
    (_, few, _), (_, many, runs) = rounds.guess((1, 2)), rounds.guess((5, 5))
    assert runs[0] == 1
    for short, long in zip(few, many, strict=True):
        np.testing.assert_array_equal(short, long[: len(short)])


@pytest.mark.parametrize("name", EACH_KIND)
def test_a_head_writes_nothing_beyond_a_chains_room(written, name):
    engine = start(*written(name)[:2])
    rounds = Rounds(engine, [PROMPTS[1][:31]])  # two positions are left in its second block
    later = list(rounds.states[0].block_tables[0][2:])
    (chain,), _, _ = rounds.guess([2], room=2)
    contents = np.ones((len(later), engine.runner.executor.block_layout.size), np.uint8)
    engine.runner.executor.export_blocks(later, list(contents))
    assert len(chain.guesses) == 2 and not contents.any()
