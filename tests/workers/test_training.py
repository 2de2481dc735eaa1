"""The parts of training a head, against transformers, `speculators` and torch's own Muon."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from greenroom.cli.hub import find_checkpoint
from greenroom.cli.train_drafter.answers import Answering, answer
from greenroom.cli.train_drafter.engine import generate
from greenroom.spec.options import BatchOptions, WorkerOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Submit
from greenroom.workers.training import lessons, muon
from greenroom.workers.training.export import export
from greenroom.workers.training.lessons import POSITIONS, Lessons, Score
from greenroom.workers.training.recorder import Recorder
from greenroom.workers.training.shape import head_shape
from greenroom.workers.training.states import StateFiles
from greenroom.workers.training.trainer import Schedule, Trainer
from greenroom.workers.training.work_folder import WorkFolder
from support import tiny_heads
from support.checkpoints import VOCAB_SIZE, write_checkpoint
from support.engine import Engine
from support.head_rounds import Rounds
from support.tiny_families import TINY

OPTIONS = {"threads": 1, "weight_cache": "off", "kv_cache_bytes": 8 << 20}


def random_prompts(lengths):
    return [np.random.default_rng(seed).integers(3, 40, size).tolist() for seed, size in enumerate(lengths)]


def model_states(model, tokens, taps):
    """The last is taken before the model's norm."""
    last = []
    with torch.no_grad(), model.model.norm.register_forward_pre_hook(lambda _, x: last.append(x[0])):
        states = [*model(torch.tensor([tokens]), output_hidden_states=True).hidden_states[:-1], *last]
    return torch.stack([states[tap][0] for tap in taps], 1)


@pytest.mark.parametrize(
    ("family", "backend"), [("llama", "cpu"), ("llama", "reference"), ("qwen3_5", "cpu")]
)
def test_recorded_states_are_those_of_transformers_through_chunks_and_preemption(tmp_path, family, backend):
    model = TINY.get(family, write_checkpoint)(tmp_path)
    checkpoint, batch = (
        find_checkpoint(str(tmp_path)),
        BatchOptions(max_num_seqs=3, max_num_batched_tokens=16),
    )
    shape = head_shape(checkpoint, None)
    six_blocks = {"kv_cache_bytes": 6 * 16 * 512} if family == "llama" else {}
    recorder = Recorder(checkpoint, WorkerOptions(**OPTIONS | six_blocks, backend=backend), batch, shape)
    prompts, admissions = random_prompts([40, 20, 5]), []
    prompts.append(prompts[0][:35])
    submits = [Submit(index, prompt, SamplingParams(seed=index), 24) for index, prompt in enumerate(prompts)]

    def run(step):
        admissions.extend(step.admissions)
        return recorder.run(step)

    answers = dict(generate(run, recorder.cache, recorder.batch, submits))
    assert len(admissions) > len(prompts) or not six_blocks
    for index, submit in enumerate(submits):
        states = model_states(model, submit.token_ids + answers[index][:-1], shape.taps)
        expected = torch.rms_norm(states, [shape.hidden]).flatten(1)
        np.testing.assert_allclose(recorder.take(submit.sampling), expected, atol=5e-3)


@pytest.fixture(scope="module", params=[(300, False), (VOCAB_SIZE, True)], ids=["some tokens", "all, tied"])
def trained(request, tmp_path_factory):
    vocabulary, is_tied = request.param
    path, folder = tmp_path_factory.mktemp("model"), WorkFolder(tmp_path_factory.mktemp("head"))
    model = write_checkpoint(path, dtype="bfloat16", num_hidden_layers=4, tie_word_embeddings=is_tied)
    checkpoint = find_checkpoint(str(path))
    with folder.held("model"):
        states = StateFiles(folder, shape := head_shape(checkpoint, vocabulary))
        how = Answering(temperature=0, max_tokens=40, max_length=128, stop_ids=())
        examples = answer(folder, states, checkpoint, WorkerOptions(**OPTIONS), random_prompts([9] * 6), how)
    trainer = Trainer(folder, checkpoint, shape, states, examples, Schedule(30, 0.05, 0), torch.device("cpu"))
    while trainer.step < trainer.steps:
        trainer.advance(Score())
    export(trainer.head, folder.output, checkpoint, str(path))

    library = tiny_heads.speculators.SpeculatorModel
    config = library.config_class.from_pretrained(folder.output)
    config.transformer_layer_config._attn_implementation = "eager"
    loaded = library.from_pretrained(folder.output, config=config, dtype=torch.float32).eval()

    @torch.no_grad()
    def library_logits(tokens):
        """[guess, row, token]. Row i begins a chain after tokens[: i + 2]."""
        logits, ids = [], torch.tensor([tokens[1:]])
        inputs = model_states(model, tokens[:-1], shape.taps).flatten(1)[None]
        with loaded.lm_head.register_forward_hook(lambda _, x, y: logits.append(y[0])):
            loaded(inputs, ids, torch.zeros_like(ids), ttt_steps=POSITIONS)
        return torch.stack(logits)

    ids = torch.arange(vocabulary) + (loaded.d2t if loaded.use_draft_vocab else 0)
    return SimpleNamespace(
        path=path,
        output=folder.output,
        model=model,
        trainer=trainer,
        states=states,
        ids=ids,
        logits=library_logits,
    )


def test_the_library_and_the_server_read_the_head_that_was_trained(trained):
    head, example = trained.trainer.head, trained.trainer.held_out[0]
    tokens, known = example.tokens, 30
    states = torch.from_numpy(trained.states.read(example))
    with torch.no_grad():
        context = head.read(torch.tensor(tokens[1:]), states, [len(states)])
        chains = [head.begin(context, torch.arange(len(states) - POSITIONS))]
        while len(chains) < POSITIONS:
            chains.append(head.extend(context, chains[-1]))
        own = torch.stack([head.output(each) @ head.lm_head.T for each in chains])
    assert torch.equal(trained.ids, head.token_ids)
    error = trained.logits(tokens)[:, :-POSITIONS] - own
    assert error.std() < 0.02 * own.std()  # the weights are written in bfloat16

    options = OPTIONS | {"kv_cache_dtype": "float32"}
    engine = Engine(trained.path, BatchOptions(max_num_seqs=2), draft=trained.output, **options)
    (chain,), (served,), _ = Rounds(engine, [tokens[:known]]).guess([POSITIONS])
    expected = trained.logits(chain.state.tokens.tolist())[:, known - 2]
    np.testing.assert_allclose(served[:, trained.ids], expected, atol=2e-3)
    assert np.isfinite(served).sum() == expected.numel()


def test_the_score_is_what_the_librarys_logits_give(trained):
    examples, score, expected = trained.trainer.taught[:3], Score(), Score()
    with torch.no_grad():
        Lessons(trained.trainer.head, trained.states, torch.float32).loss(examples, score)
        for example in examples:
            tokens, logits = example.tokens, trained.logits(example.tokens)
            taught = trained.model(torch.tensor([tokens])).logits[0][:, trained.ids]
            for first in range(len(example.prompt), len(tokens)):  # the first token that a chain guesses
                is_known = tokens[first] in trained.ids
                chances = taught[first - 1] / (
                    lessons.TEMPERATURE if is_known else lessons.UNSURE_TEMPERATURE
                )
                own = logits[0, first - 2] / lessons.TEMPERATURE
                expected.surprise += float(torch.nn.functional.cross_entropy(own, chances.softmax(0)))
                for depth, token in enumerate(tokens[first : first + POSITIONS]):
                    expected.tried[depth] += 1
                    if trained.ids[logits[depth, first - 2].argmax()] != token:
                        break
                    expected.right[depth] += 1
    assert expected.right[-1] > 0 and score.tried[0] == expected.tried[0]
    assert score.right == pytest.approx(expected.right, abs=3)  # rounding may turn a near tie
    assert score.loss == pytest.approx(expected.loss, rel=0.01)


@pytest.mark.parametrize("shape", [(24, 64), (64, 24)])
def test_muon_steps_as_torchs_does(shape):
    torch.manual_seed(0)
    first = torch.randn(shape)
    own, theirs = torch.nn.Parameter(first.clone()), torch.nn.Parameter(first.clone())
    optimizer = muon.Muon([own], torch.float32)
    oracle = torch.optim.Muon([theirs], lr=0.1, momentum=muon.MOMENTUM, weight_decay=muon.DECAY)
    for gradient in torch.randn(4, *shape):
        own.grad, theirs.grad = gradient.clone(), gradient.clone()
        optimizer.step(0.1)
        oracle.step()
    assert (own - theirs).norm() < 0.03 * (theirs - first).norm()
