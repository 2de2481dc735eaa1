"""The second stage: passes over the examples, with checkpoints from which they go on unchanged."""

import hashlib
import io
import json
import math
import random
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.workers.training.device import release_memory, training_dtype
from greenroom.workers.training.examples import Example
from greenroom.workers.training.head import Head
from greenroom.workers.training.lessons import Lessons, Score
from greenroom.workers.training.model_ends import ModelEnds
from greenroom.workers.training.muon import Muon
from greenroom.workers.training.priming import prime
from greenroom.workers.training.shape import HeadShape
from greenroom.workers.training.states import StateFiles
from greenroom.workers.training.work_folder import WorkFolder, write_whole

CHECKPOINT = "checkpoint.npz"
HELD_OUT_SHARE, MOST_HELD_OUT = 0.03, 256
STEPS_AN_EPOCH, LEAST_BATCH, MOST_BATCH = 192, 512, 16384  # the last two in tokens
WARM_UP_STEPS = 10
STEPS_A_RELEASE = 20
PRIMING_ROWS = 32768


@dataclass(frozen=True)
class Schedule:
    epochs: float
    learning_rate: float
    seed: int


def split(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Those to learn from, and those held out: the lowest digests, so that more data moves few."""
    digests = sorted({example.prompt_digest for example in examples})
    held = set(digests[: min(math.ceil(HELD_OUT_SHARE * len(digests)), MOST_HELD_OUT)])
    ordered = sorted(examples, key=lambda example: example.key)
    return (
        [example for example in ordered if example.prompt_digest not in held],
        [example for example in ordered if example.prompt_digest in held],
    )


class Trainer:
    """A step depends only on the weights, the momentum and its number, which are what a checkpoint has."""

    def __init__(
        self,
        folder: WorkFolder,
        checkpoint: Checkpoint,
        shape: HeadShape,
        states: StateFiles,
        examples: list[Example],
        schedule: Schedule,
        device: torch.device,
    ) -> None:
        self._path, self._schedule = folder.path / CHECKPOINT, schedule
        self.taught, self.held_out = split(examples)
        self._data = hashlib.sha256("".join(example.name for example in self.taught).encode()).hexdigest()
        tokens = sum(len(example.tokens) for example in self.taught)
        batch = min(max(tokens // STEPS_AN_EPOCH, LEAST_BATCH), MOST_BATCH)
        self.epoch_steps = min(max(1, round(tokens / batch)), len(self.taught))
        self.step, self.steps = 0, math.ceil(schedule.epochs * self.epoch_steps)
        self.has_new_data = False

        ends, dtype = ModelEnds(checkpoint), training_dtype(device)
        self.head = Head(shape, ends.embedding())
        self._optimizer = Muon(list(self.head.parameters()), dtype)
        self._saved = torch.nn.ModuleDict({"head": self.head, "optimizer": self._optimizer})
        if self._path.exists():
            self._restore()
        else:
            torch.manual_seed(schedule.seed)
            prime(self.head, ends.lm_head(), self.taught, self._sample(states))
        self._saved.to(device)
        self._lessons = Lessons(self.head, states, dtype)

    def advance(self, score: Score) -> int:
        """One step. Returns how many tokens it had."""
        epoch, index = divmod(self.step, self.epoch_steps)
        order = random.Random(f"{self._schedule.seed}/{epoch}").sample(self.taught, len(self.taught))
        batch = order[index :: self.epoch_steps]
        loss = self._lessons.loss(batch, score)
        if not loss.isfinite():
            raise SetupError("Training has diverged.", "Lower --learning-rate.")
        loss.backward()  # type: ignore[no-untyped-call]
        share = min((self.step + 1) / WARM_UP_STEPS, 1 - self.step / self.steps)
        self._optimizer.step(share * self._schedule.learning_rate)
        self.step += 1
        if self.step % STEPS_A_RELEASE == 0:
            release_memory()
        return sum(len(example.tokens) for example in batch)

    @torch.no_grad()
    def examine(self) -> Score:
        score, size = Score(), max(1, len(self.taught) // self.epoch_steps)
        for start in range(0, len(self.held_out), size):
            self._lessons.loss(self.held_out[start : start + size], score)
        return score

    def save(self) -> None:
        arrays = {name: tensor.cpu().numpy() for name, tensor in self._saved.state_dict().items()}
        np.savez(file := io.BytesIO(), progress=json.dumps([self.step, self._data]), **arrays)
        write_whole(self._path, file.getvalue())

    def _restore(self) -> None:
        try:
            with np.load(self._path) as arrays:
                step, data = json.loads(arrays["progress"].item())
                names = self._saved.state_dict()
                self._saved.load_state_dict({name: torch.from_numpy(arrays[name]) for name in names})
        except (ValueError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile):
            raise SetupError(f"{self._path} is damaged.", "Delete it, and training starts again.") from None
        self.has_new_data = data != self._data
        self.step = 0 if self.has_new_data else step

    def _sample(self, states: StateFiles) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """From where each answer begins. A first position's state is like no other."""
        before = accumulate((len(example.answer) for example in self.taught), initial=0)
        for example, rows in zip(self.taught, before, strict=False):
            if rows < PRIMING_ROWS:
                first = len(example.prompt) - 1
                yield torch.tensor(example.tokens[first:-1]), torch.from_numpy(states.read(example)[first:])
