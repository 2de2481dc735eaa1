"""Drafting heads against the libraries that define them."""

import json
import shutil
import threading
from functools import cache, partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from greenroom.cli.hub import find_checkpoint, find_drafter
from greenroom.kernels.noise import gumbel_noise, noise_key
from greenroom.kv.codecs import open_codec
from greenroom.spec.errors import SetupError
from greenroom.spec.options import MOST_DRAFT_TOKENS, BatchOptions, DraftOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Losses, Submit
from greenroom.workers.blocks import marked
from support import tiny_heads
from support.checkpoints import VOCAB_SIZE, write_checkpoint
from support.devices import triton_backend
from support.engine import Engine
from support.gguf_files import Type, convert
from support.head_rounds import Rounds
from support.tiny_families import TINY
from support.tiny_heads import SLIDING, write_dflash, write_eagle3, write_peagle, write_qwen_mtp

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # transformers, of speculators

PROMPTS = [np.random.default_rng(length).integers(3, VOCAB_SIZE, length).tolist() for length in (28, 45)]
DRAFT = list(range(20, 20 + MOST_DRAFT_TOKENS))
BATCH = BatchOptions(max_num_seqs=3, max_num_batched_tokens=64)
TARGETS = TINY | {
    "llama": partial(write_checkpoint, num_hidden_layers=3),
    "qwen3": partial(write_checkpoint, family="qwen3", tie_word_embeddings=True),
    "qwen3_next": partial(TINY["qwen3_next"], mlp_only_layers=[]),  # as published
    # An MTP layer attends without its indexer, which is the same while that would choose every token.
    "deepseek_v32": partial(TINY["deepseek_v32"], index_topk=128),
    "glm_moe_dsa": partial(TINY["glm_moe_dsa"], index_topk=128),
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
    "own qwen3_next": ("qwen3_next", partial(write_qwen_mtp, is_own=True)),
    "own glm_moe_dsa": ("glm_moe_dsa", tiny_heads.write_deepseek_mtp),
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


def start(folder, draft, batch=BATCH, quantized=None, **options):
    if quantized:
        draft = DraftOptions(
            head=find_drafter(str(draft), find_checkpoint(str(folder))), quantization=quantized
        )
    options = {"threads": 1, "kv_cache_bytes": 8 << 20, "weight_cache": "off"} | options
    return Engine(folder, batch, draft=draft, **options)


def first_logits(engine):
    """Of each sequence's first guess, which no earlier pick can have led astray."""
    rounds = Rounds(engine, PROMPTS)
    rounds.verify(DRAFT[:2], accepted=(0, 1))
    return np.array([logits[0] for logits in rounds.guess((2, 2))[1]])


def relative_error(logits, expected):
    known = np.isfinite(expected)
    assert (np.isfinite(logits) == known).all()
    return np.linalg.norm(logits[known] - expected[known]) / np.linalg.norm(expected[known])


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
        np.testing.assert_allclose(own, expected, atol=5e-4)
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


def guesses_after_steps(engine, id, count):
    """Under the scheduler, once the sequence has that many more tokens: its tokens, guesses and logits."""
    while count:
        count -= sum(len(output.token_ids) for output in engine.step() if output.sequence_id == id)
    rounds, sequence = Rounds(engine, []), engine.scheduler._sequences[id]
    rounds.states = [engine.runner.seated(sequence.slot)[0]]
    assert len(sequence.tokens) % 16 in range(1, 11)  # so that its last block has room
    (chain,), (logits,), _ = rounds.guess([3])
    return sequence.tokens[:], [guess.token for guess in chain.guesses], logits


@pytest.mark.parametrize("name", ["eagle3", "dflash", "mtp of speculators"])
def test_a_heads_keys_and_values_come_with_chunks_cached_prefixes_and_resumption(written, name, monkeypatch):
    folder, draft, oracle = written(name)
    engine = start(folder, draft, BatchOptions(max_num_seqs=1, max_num_batched_tokens=13))
    sampling, states, resumed_at = SamplingParams(seed=0, logprobs=0), tiny_heads._states, []

    def states_without_those_before_a_hit(*arguments):
        """Blocks hold no hidden states, which a stepping head needs for the one entry after a hit."""
        found = states(*arguments)
        found[:, [position - 1 for position in resumed_at if name != "dflash"]] = 0
        return found

    def check(id, count):
        known, tokens, logits = guesses_after_steps(engine, id, count)
        np.testing.assert_allclose(logits, oracle(known, tokens)[0], atol=5e-4)

    monkeypatch.setattr(tiny_heads, "_states", states_without_those_before_a_hit)
    engine.submit(Submit(0, PROMPTS[1], sampling, max_tokens=20))
    check(0, 5)
    engine.submit(Submit(1, PROMPTS[1][:33], sampling, max_tokens=3, priority=-1))  # it takes the only slot
    resumed_at[:] = [32]
    check(1, 2)
    resumed_at[:] = [48]
    check(0, 2)


@pytest.mark.parametrize(
    ("name", "is_shared"),
    [
        ("eagle3", (True, False)),
        ("eagle3.1", (True, True)),
        ("eagle3 with its own tables", (False, False)),
        ("dflash of transformers", (True, True)),
        ("own deepseek_v3", (True, True)),
    ],
)
def test_a_head_uses_the_models_embedding_and_lm_head_unless_its_own_differ(written, name, is_shared):
    head = start(*written(name)[:2], quantized="q8_0").runner.head
    assert (head.embedding is head.model.embedding, head.lm_head is head.model.head) == is_shared


@pytest.mark.parametrize(("kind", "error"), [(Type.F16, 0.01), (Type.Q8_0, 0.15), (Type.Q4_0, None)])
def test_a_gguf_model_serves_its_head_and_shares_its_rounded_tables(written, kind, error, tmp_path):
    folder, draft, _ = written("eagle3.1")
    engine = start(file := convert(folder, tmp_path / "model.gguf", kind), draft)
    head = engine.runner.head
    assert head.embedding is head.model.embedding and head.lm_head is head.model.head
    if error:
        assert relative_error(first_logits(engine), first_logits(start(folder, draft))) < error

    trained = shutil.copytree(draft, tmp_path / "trained")
    tensors = load_file(draft / "model.safetensors")
    tensors["embed_tokens.weight"][tiny_heads.MASK_TOKEN] *= 1.5
    save_file(tensors, trained / "model.safetensors")
    head = start(file, trained).runner.head
    assert head.embedding is not head.model.embedding and head.lm_head is head.model.head


@pytest.mark.parametrize("name", EACH_KIND)
def test_a_quantised_head_guesses_nearly_the_same_and_leaves_the_model_exact(written, name):
    folder, draft, _ = written(name)
    whole, quantised = start(folder, draft), start(folder, draft, quantized="q8_0")
    assert 1e-4 < relative_error(first_logits(quantised), first_logits(whole)) < 0.1
    np.testing.assert_array_equal(quantised.logits(PROMPTS[0]), whole.logits(PROMPTS[0]))


def test_the_mtp_layer_of_a_checkpoint_in_fp8_is_read_with_its_scales(written, tmp_path):
    folder, stored, plain = written("own deepseek_v3")[0], {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        stored[name] = plain[name] = tensor
        if name.endswith("_proj.weight") and tensor.shape[1] % 32 == 0:
            stored[name] = (tensor * 64).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = torch.full([-(-size // 128) for size in tensor.shape], 1 / 64)
            plain[name] = stored[name].float() / 64
    for name, tensors in (("fp8", stored), ("plain", plain)):
        save_file(tensors, shutil.copytree(folder, tmp_path / name) / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    (tmp_path / "fp8/config.json").write_text(json.dumps(config))
    logits = (
        first_logits(start(tmp_path / name, "mtp", kv_cache_dtype="float32")) for name in ("fp8", "plain")
    )
    assert relative_error(*logits) < 1e-4


def test_the_mtp_layer_of_a_checkpoint_that_reads_images_is_found(written, tmp_path):
    folder, prefix = written("own qwen3_5_moe")[0], "model.language_model."
    tensors = load_file(folder / "model.safetensors")
    renamed = {name.replace(prefix, "model.").replace("model.", prefix): tensors[name] for name in tensors}
    save_file(renamed, tmp_path / "model.safetensors")
    config = {"model_type": "qwen3_5_moe", "text_config": json.loads((folder / "config.json").read_text())}
    (tmp_path / "config.json").write_text(json.dumps(config))
    np.testing.assert_array_equal(*(first_logits(start(each, "mtp")) for each in (tmp_path, folder)))


def test_a_head_and_its_model_start_again_from_their_own_packed_weights(written, monkeypatch, tmp_path):
    monkeypatch.setenv("GREENROOM_CACHE_DIR", str(tmp_path))
    folder, draft, _ = written("own deepseek_v3")  # whose tensors are in the model's file
    first = start(folder, draft, quantized="q8_0", weight_cache="map")
    for thread in threading.enumerate():
        if thread.name == "packed-cache":
            thread.join()
    assert len(list(tmp_path.glob("packed/*.packed"))) == 2
    again = start(folder, draft, quantized="q8_0", weight_cache="map")
    assert again.cache.model_key == first.cache.model_key
    np.testing.assert_array_equal(first_logits(again), first_logits(first))


def test_blocks_have_other_keys_with_each_head(written, tmp_path):
    folder, draft, _ = written("dspark")
    other_taps = changed(draft, tmp_path, aux_hidden_state_layer_ids=[2, 1])
    own, _, _ = written("own deepseek_v3")
    heads = (None, draft, other_taps, written("dflash")[1], written("dspark gated")[1])
    caches = [start(folder, each).cache for each in heads] + [
        start(own, each).cache for each in (None, "mtp")
    ]
    mixed = {marked(cache, Losses(None, True), None).model_key for cache in caches}
    exact = {cache.model_key for cache in [*caches, start(folder, draft, quantized="q8_0").cache]}
    assert (len(mixed), len(exact)) == (7, 8)
    moved = shutil.copytree(draft, tmp_path / "moved")
    fewer = DraftOptions(head=find_drafter(str(moved), find_checkpoint(str(folder))), most_tokens=2)
    assert start(folder, fewer).cache.model_key == caches[1].model_key


def test_a_heads_entries_move_with_a_block_also_through_a_codec(written):
    folder, draft, _ = written("dflash")
    rounds = Rounds(engine := start(folder, draft), PROMPTS[1:])
    executor, blocks = engine.runner.executor, list(rounds.states[0].block_tables[0])
    (expected,) = rounds.guess([1])[1]
    contents = np.zeros((len(blocks), executor.block_layout.size), np.uint8)
    executor.export_blocks(blocks, list(contents))

    def error_with(contents):
        executor.import_blocks(blocks, list(contents))
        return relative_error(rounds.guess([1])[1][0], expected)

    codec, decoded = open_codec("turboquant", executor.block_layout), np.zeros_like(contents)
    for block, target in zip(contents, decoded, strict=True):
        codec.decode(codec.encode(block.tobytes()), target.data)
    assert error_with(np.zeros_like(contents)) > 2 * error_with(decoded) > error_with(contents) == 0


@pytest.mark.parametrize("method", ["quest", "rocketkv"])
def test_a_head_leaves_sparse_attention_as_it_is(written, method):
    folder, draft, _ = written("dflash")
    options = {"sparse_attention": method, "sparse_budget": 32}
    plain, guessing = (Rounds(start(folder, each, **options), PROMPTS) for each in (None, draft))
    for _ in range(2):
        guessing.guess((5, 5))
        np.testing.assert_array_equal(guessing.verify(DRAFT[:4], (4, 1)), plain.verify(DRAFT[:4], (4, 1)))


def test_a_quantised_head_guesses_the_same_on_the_triton_back_end(tmp_path):
    model = write_checkpoint(tmp_path, num_hidden_layers=1, num_attention_heads=3, num_key_value_heads=1)
    write_eagle3(draft := tmp_path / "head", model, taps=(0, 1), **SMALL)
    logits = []
    for options in ({"backend_object": triton_backend()}, {"backend": "reference"}):
        rounds = Rounds(start(tmp_path, draft, quantized="q8_0", **options), [PROMPTS[0][:18]])
        logits.append(rounds.guess([2])[1][0])
    assert relative_error(*logits) < 1e-3


def changed(draft, tmp_path, layers=None, **fields):
    """A copy of the head. A field that is None is taken out of its configuration."""
    path = shutil.copytree(draft, tmp_path / "changed") / "config.json"
    config = json.loads(path.read_text()) | fields
    config["transformer_layer_config"] |= layers or {}
    path.write_text(json.dumps({name: value for name, value in config.items() if value is not None}))
    return path.parent


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("eagle3", {"speculators_model_type": "medusa"}, "of the kind 'medusa', which is not supported"),
        ("eagle3", {"speculators_model_type": None}, "not in the speculators format"),
        ("eagle3", {"quantization_config": {"quant_method": "fp8"}}, "is stored quantised"),
        ("eagle3", {"layers": {"hidden_size": 128}}, "its hidden size is 128, not 96"),
        ("eagle3", {"layers": {"vocab_size": 500}}, "a vocabulary of 500 tokens, not 403"),
        ("eagle3", {"layers": {"model_type": "gemma2"}}, "layers are of the type 'gemma2'"),
        ("eagle3", {"layers": {"intermediate_size": 32}}, "Cannot load the drafting head .* has the shape"),
        ("eagle3", {"target_hidden_size": 128}, "target_hidden_size .* is not supported"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [0, 1, 4]}, "the model has 3"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [0, 1]}, "fc.weight has the shape"),
        ("eagle3", {"draft_vocab_size": 100}, "needs a tensor d2t of 100 integers"),
        ("eagle3", {"fc_norm": True}, "lacks the tensor fc_norm.0.weight"),
        ("dflash", {"mask_token_id": None}, "lacks the field 'mask_token_id'"),
        ("dflash", {"mask_token_id": 403}, "is not in the vocabulary"),
        ("dflash", {"block_size": "six"}, "not a usable configuration"),
    ],
)
def test_a_head_that_cannot_run_is_refused_with_the_reason(written, name, fields, message, tmp_path):
    folder, draft, _ = written(name)
    with pytest.raises(SetupError, match=message):
        start(folder, changed(draft, tmp_path, **fields))


def test_a_model_or_back_end_that_cannot_run_a_head_is_refused(written, tmp_path):
    folder, draft, _ = written("eagle3")
    with pytest.raises(SetupError, match="has no MTP layer"):
        start(folder, "mtp")
    with pytest.raises(SetupError, match="The transformers back end cannot run a drafting head"):
        start(folder, draft, backend="transformers")
    write_checkpoint(tmp_path, "olmo2")
    with pytest.raises(SetupError, match="which runs through transformers"):
        start(tmp_path, draft)
