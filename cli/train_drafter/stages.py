"""Runs the two stages, and says how they went."""

import argparse
import time
from pathlib import Path

from msgspec.structs import replace

from greenroom.cli.flags import worker_options
from greenroom.cli.hub import find_checkpoint
from greenroom.cli.results import show, writing
from greenroom.cli.train_drafter.answers import Answering, answer
from greenroom.cli.train_drafter.prompts import PromptReader
from greenroom.kv.keys import identity_key
from greenroom.kv.sizing import wanted_length
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.head_checks import check_target
from greenroom.spec.machine import usable_cores
from greenroom.spec.options import WorkerOptions
from greenroom.workers.fallback import needs_transformers
from greenroom.workers.loading.digest import weights_digest
from greenroom.workers.training.device import release_memory, training_device
from greenroom.workers.training.export import export
from greenroom.workers.training.lessons import Score
from greenroom.workers.training.meter import Meter, costs
from greenroom.workers.training.shape import head_shape
from greenroom.workers.training.states import StateFiles
from greenroom.workers.training.trainer import CHECKPOINT, Schedule, Trainer
from greenroom.workers.training.work_folder import WorkFolder, write_json


def train_drafter(arguments: argparse.Namespace) -> None:
    checkpoint = find_checkpoint(arguments.model, arguments.revision, arguments.backend)
    options = worker_options(arguments)
    _check(checkpoint, options)
    shape, reader = head_shape(checkpoint, arguments.draft_vocab_size), PromptReader(checkpoint)
    limit = wanted_length(checkpoint.config, options)
    prompts = _usable(reader.read(arguments.data, arguments.prompts), limit, arguments.data)
    options = replace(options, max_model_len=min(limit, max(map(len, prompts)) + arguments.max_tokens))
    schedule = Schedule(arguments.epochs, arguments.learning_rate, arguments.seed)

    folder = WorkFolder(arguments.output.expanduser())
    with writing(folder.output), folder.held(_identity(checkpoint, options)):
        # What can be refused is refused before the long stages.
        settings = {"--draft-vocab-size": shape.vocabulary, "--seed": schedule.seed}
        folder.agree(folder.path / CHECKPOINT, settings)
        states = StateFiles(folder, shape)
        how = Answering(arguments.temperature, arguments.max_tokens, limit, reader.stop_ids)
        examples = answer(folder, states, checkpoint, options, prompts, how)
        release_memory()
        trainer = Trainer(folder, checkpoint, shape, states, examples, schedule, training_device(options))
        _train(trainer, folder, checkpoint, arguments)


def _check(checkpoint: Checkpoint, options: WorkerOptions) -> None:
    check_target(checkpoint)
    if needs_transformers(checkpoint, options):
        raise SetupError("The transformers back end gives no hidden states.", "Leave out --backend.")
    if options.sparse_attention or options.hisparse_bytes is not None:
        raise SetupError("A head is trained with dense attention.", "Leave out the sparse attention flags.")


def _usable(prompts: list[list[int]], limit: int, path: Path) -> list[list[int]]:
    usable = [prompt for prompt in prompts if 2 <= len(prompt) < limit]
    if left_out := len(prompts) - len(usable):
        show(
            f"Left out {left_out:,} of {len(prompts):,} prompts, which do not have 2 to {limit - 1:,} tokens"
        )
    if len(set(map(tuple, usable))) < 2:
        raise SetupError(
            f"{path} has fewer than two different prompts that fit the model, and one is to be held out.",
            "Give more. A useful head takes a thousand or more.",
        )
    return usable


def _identity(checkpoint: Checkpoint, options: WorkerOptions) -> str:
    """Not how it is loaded: answers from 8 bits or another device serve as well."""
    digest = weights_digest(checkpoint, options.threads or usable_cores())
    return identity_key(digest, checkpoint.config.identity()).hex()[:16]


def _train(
    trainer: Trainer, folder: WorkFolder, checkpoint: Checkpoint, arguments: argparse.Namespace
) -> None:
    local = Path(arguments.model).expanduser()
    model_name = str(local.resolve()) if local.exists() else arguments.model
    if trainer.has_new_data:
        show(
            "The answers have changed: the head keeps its weights and vocabulary, and its epochs start again"
        )
    elif trainer.step:
        show(f"Training: {trainer.step:,} of {trainer.steps:,} steps are done from an earlier run")
    with Meter(folder, "training", "step", max(trainer.step, trainer.steps), trainer.step) as meter:
        saved, recent = time.monotonic(), Score()
        while trainer.step < trainer.steps:
            meter.add(trainer.advance(recent))
            meter.bar.set_postfix_str(_describe(recent), refresh=False)
            if time.monotonic() - saved > arguments.checkpoint_interval and trainer.step < trainer.steps:
                trainer.save()
                export(trainer.head, folder.output, checkpoint, model_name)
                meter.bar.clear()
                show(f"Step {trainer.step:,}, held out: {_describe(trainer.examine())}")
                saved, recent = time.monotonic(), Score()
        trainer.save()
        export(trainer.head, folder.output, checkpoint, model_name)
        score = trainer.examine()
    report = {
        "answers": len(trainer.taught),
        "answer_tokens": sum(len(example.answer) for example in trainer.taught),
        "steps": trainer.step,
        "held_out": {"answers": len(trainer.held_out), "loss": score.loss, "guesses": score.tried},
        "acceptance": score.acceptance,
        "costs": costs(folder),
    }
    write_json(folder.output / "report.json", report)
    for stage, cost in costs(folder).items():
        show(
            f"{stage:<10}{cost['tokens']:>12,} tokens{cost['wall_s']:>9,.0f} s{cost['cpu_s']:>9,.0f} s of CPU"
        )
    show(f"On {score.tried[0]:,} held-out tokens: {_describe(score)}")
    show(f"Serve it with: greenroom serve {arguments.model} --draft-model {folder.output}")


def _describe(score: Score) -> str:
    shares = " ".join(f"{share:.1%}" for share in score.acceptance)
    return f"loss {score.loss:.3f}, acceptance by position {shares}"
