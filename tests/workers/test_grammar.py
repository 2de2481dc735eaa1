"""Grammars in the engine: the masks hold, and nothing about how a request is served changes a bit."""

import json
import random
import re
import shutil

import jsonschema
import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from greenroom.kernels.cpu.backend import CpuBackend, instruction_sets
from greenroom.kv.sizing import kv_bytes_per_token
from greenroom.spec.checkpoint import read_checkpoint
from greenroom.spec.options import BatchOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.vocabulary import load_vocabulary, read_tokenizer_json
from greenroom.transport.messages import Submit
from greenroom.workers.grammar import GrammarError
from greenroom.workers.grammar_compiler import GrammarCompiler
from support.checkpoints import EOS, VOCAB_SIZE
from support.engine import Engine

SCHEMA = {
    "type": "object",
    "properties": {
        "the_licensor": {"type": "string", "maxLength": 12},
        "contributions": {"type": "array", "items": {"enum": ["source form", 12, None]}, "maxItems": 4},
    },
    "required": ["the_licensor", "contributions"],
    "additionalProperties": False,
}
PATTERN = r"[a-f]{3,30} and the Work (is|was) [0-9]{1,20}"
GRAMMARS = [
    f"start: %json {json.dumps(SCHEMA | {'x-guidance': {'whitespace_flexible': False}})}",
    f"start: /{PATTERN}/",
    None,
]
ALONE = BatchOptions(max_num_seqs=1, enable_prefix_caching=False)


def requests(seed, count=12):
    rng = random.Random(seed)
    return [
        Submit(
            id,
            rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 40)),
            SamplingParams(
                seed=rng.getrandbits(64),
                temperature=rng.choice([0, 0.7, 1.5]),
                top_k=rng.choice([0, 5]),
                top_p=rng.choice([1.0, 0.8]),
                frequency_penalty=rng.choice([0.0, 0.5]),
                min_tokens=rng.choice([0, 30, 140]),
                stop_token_ids=(EOS,),
                logprobs=2,
                prompt_logprobs=rng.choice([None, None, 1]),
            ),
            max_tokens=150,
            grammar=GRAMMARS[id % 3],
        )
        for id in range(count)
    ]


def plain_run(folder, submits, **options):
    engine = Engine(folder, ALONE, threads=1, **options)
    engine.runner.reports_forced_tokens = False
    return engine.generate(submits)


@pytest.mark.parametrize("backend", [*instruction_sets(), "reference"])
def test_every_answer_obeys_its_grammar_and_ends(tiny, backend):
    options = {"backend": backend} if backend == "reference" else {"backend_object": CpuBackend(1, backend)}
    submits = [submit for submit in requests(0) if submit.grammar]
    for id, (tokens, _, _) in Engine(tiny, **options).generate(submits).items():
        assert tokens[-1] == EOS  # even where min_tokens asks for more than the grammar has
        text = load_vocabulary(tiny).decode(tokens[:-1])
        if id % 3:
            assert re.fullmatch(PATTERN, text)
        else:
            jsonschema.validate(json.loads(text), SCHEMA)


def test_min_tokens_holds_while_the_grammar_can_go_on(tiny):
    sampling = SamplingParams(logit_bias=((EOS, 100.0),), stop_token_ids=(EOS,), min_tokens=7)
    [(tokens, _, _)] = (
        Engine(tiny).generate([Submit(0, [5], sampling, 50, grammar="start: /[0-9]+/")]).values()
    )
    assert tokens.index(EOS) == 7


@pytest.mark.parametrize("seed", range(3))
def test_drafts_batches_and_preemption_change_no_bit(tiny, seed):
    rng, submits = random.Random(seed), requests(seed)
    expected = plain_run(tiny, submits)

    def guess(id, generated):
        right = expected[id][0][generated:][: rng.randint(0, 12)]
        return right + rng.choices([EOS, *expected[id][0]], k=rng.randint(0, 4))

    size = 192 * kv_bytes_per_token(read_checkpoint(tiny).config, "float16")
    engine = Engine(tiny, BatchOptions(max_num_batched_tokens=[9, 40, 256][seed]), kv_cache_bytes=size)
    assert engine.generate(submits, guess) == expected
    stats = engine.scheduler.take_stats()
    assert stats.preemptions > 0 and 0 < stats.accepted_tokens < stats.draft_tokens


def test_forced_tokens_are_drafts_that_are_always_right(tiny):
    submits = [replace(submit, grammar=GRAMMARS[0]) for submit in requests(5, count=3)]
    engine = Engine(tiny, ALONE)
    results = engine.generate(submits)
    assert results == plain_run(tiny, submits)
    stats, total = engine.scheduler.take_stats(), sum(len(tokens) for tokens, _, _ in results.values())
    assert stats.accepted_tokens == stats.draft_tokens > total / 3
    assert stats.steps == total - stats.accepted_tokens


def test_a_grammar_that_fails_midway_ends_only_its_own_sequence(tiny):
    # After the x, more items are open at once than llguidance allows.
    rules = [f'r{i}: "y" "{i}"' for i in range(3000)]
    grammar = "\n".join(["start: /[a-c]/ /[x-z]/ (" + " | ".join(f"r{i}" for i in range(3000)) + ")", *rules])
    bystander, engine = requests(1)[2], Engine(tiny)
    engine.submit(Submit(99, [5], SamplingParams(stop_token_ids=(EOS,)), 50, grammar=grammar))
    engine.submit(bystander)
    outputs = [output for step in iter(engine.step, None) for output in step]
    assert "3001 items" in [output for output in outputs if output.sequence_id == 99][-1].error
    tokens = [token for output in outputs if output.sequence_id == 2 for token in output.token_ids]
    assert tokens == plain_run(tiny, [bystander])[2][0]
    assert engine.scheduler.pool.num_used == 0


@pytest.mark.parametrize("config_knows_the_end", [True, False])
def test_the_files_give_the_tokenizer_that_loading_does(tiny, tmp_path, monkeypatch, config_knows_the_end):
    folder = shutil.copytree(tiny, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(path := folder / "tokenizer.json"))
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=64)
    path.write_text(tokenizer.to_str(pretty=True), encoding="utf-16")
    checkpoint, vocabulary = replace(read_checkpoint(folder), eos_token_ids=(7,)), load_vocabulary(folder)
    if config_knows_the_end:
        checkpoint = replace(checkpoint, eos_token_ids=(7, EOS, VOCAB_SIZE))
        monkeypatch.delattr("greenroom.spec.vocabulary.load_vocabulary")
    text, eos_ids = read_tokenizer_json(checkpoint)
    assert json.loads(text) == json.loads(vocabulary.to_json())
    assert eos_ids == vocabulary.eos_ids(checkpoint) == {7, EOS}


def test_a_grammar_that_would_end_the_process_is_an_error(tiny):
    compiler = GrammarCompiler(read_checkpoint(tiny))
    chain = "\n".join(["start: r0", *(f"r{i}: r{i + 1}" for i in range(40_000)), 'r40000: "a"'])
    with pytest.raises(GrammarError, match="too complex"):
        compiler.compile(chain)
    with pytest.raises(GrammarError, match="missing"):
        compiler.compile("start: missing")
    assert compiler.compile('start: "a"').matcher.compute_ff_bytes() == b"a"


def test_a_trial_is_abandoned_when_the_worker_is_gone(tiny):
    compiler = GrammarCompiler(read_checkpoint(tiny))
    compiler.compile('start: "a"')
    slow = "start: " + " ".join(f'"a{i}"?' for i in range(30_000))  # left to run, it ends by a signal
    with compiler._trials as trials:
        trials.stdin.write(json.dumps(slow).encode() + b"\n")
        trials.stdin.close()
        assert (trials.stdout.read(), trials.wait()) == (b"", 0)
