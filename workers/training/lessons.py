"""What a head is asked in a batch, and how well it does."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from greenroom.workers.training.examples import Example
from greenroom.workers.training.head import Head
from greenroom.workers.training.states import StateFiles

POSITIONS = 3  # guesses in a row that the head practises
TEMPERATURE = 0.7  # of both distributions in the loss
UNSURE_TEMPERATURE = 1.6  # of the model's, where its token is outside the draft vocabulary
REGRESSION = 2.0  # the weight of the distance to the model's own output vector
_CHUNK = 256  # rows of logits at a time, which stay in the processor's cache
_KEPT_BYTES = 4 << 30  # of targets, which later epochs then need not work out again


@dataclass
class Score:
    """For each position: the guesses at answers' tokens that followed only right ones, and the right ones."""

    tried: list[int] = field(default_factory=lambda: [0] * POSITIONS)
    right: list[int] = field(default_factory=lambda: [0] * POSITIONS)
    surprise: float = 0.0  # the first guesses' cross-entropy with the model, summed

    @property
    def loss(self) -> float:
        return self.surprise / max(1, self.tried[0])

    @property
    def acceptance(self) -> list[float]:
        return [right / max(1, tried) for right, tried in zip(self.right, self.tried, strict=True)]


class Lessons:
    """The cross-entropy of logits W y against probabilities p is logsumexp(W y) - y . (p W).

    Since W is not trained, the short vector p W stands for the model's whole distribution.
    """

    def __init__(self, head: Head, states: StateFiles, dtype: torch.dtype) -> None:
        self._head, self._states, self._dtype = head, states, dtype
        self._lm_head = (head.lm_head / TEMPERATURE).to(dtype)
        self._targets: dict[str, Tensor] = {}
        self._room = _KEPT_BYTES

    def loss(self, examples: list[Example], score: Score) -> Tensor:
        """A chain goes on only after a right guess. No other counts in a server, and it halves the work."""
        head, device = self._head, self._lm_head.device
        tokens, following, states, wanted, targets, remaining, in_answer = (
            torch.cat(parts).to(device) for parts in zip(*map(self._rows, examples), strict=True)
        )
        with torch.autocast(device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            context = head.read(tokens, states, [len(example.tokens) - 2 for example in examples])
            chains, total = head.begin(context, in_answer.nonzero()[:, 0]), torch.zeros((), device=device)
            for depth in range(POSITIONS):
                rows, output = chains.origins + depth, head.output(chains).float()
                totals, expected, guesses = self._softmax(output.detach())
                # This has the gradient of the cross-entropy, without the logits having to be kept.
                total = total + (output * (expected - targets[rows])).sum()
                total = total + REGRESSION * (output - wanted[rows]).square().mean(1).sum()
                right = head.token_ids[guesses] == following[rows]
                score.tried[depth] += len(right)
                score.right[depth] += int(right.sum())
                if depth == 0:
                    score.surprise += float((totals - (output.detach() * targets[rows]).sum(1)).sum())
                going_on = right & (remaining[rows] > 0)
                if depth + 1 == POSITIONS or not going_on.any():
                    break
                chains = head.extend(context, chains.only(going_on))
        return total / in_answer.sum()

    def _rows(self, example: Example) -> tuple[Tensor, ...]:
        """For the positions that have a token before them and one after."""
        head, tokens, last_asked = self._head, torch.tensor(example.tokens), len(example.prompt) - 1
        states = torch.from_numpy(self._states.read(example)).to(self._lm_head.device)
        if (kept := self._targets.get(example.key)) is None:
            wanted = linear(states[last_asked:, -head.shape.hidden :].float(), head.to_output)
            # Otherwise the head would learn to be sure of the best token that it has.
            known = torch.isin(tokens[last_asked + 1 :].to(states.device), head.token_ids)[:, None]
            targets = self._softmax(wanted * torch.where(known, 1, TEMPERATURE / UNSURE_TEMPERATURE))[1]
            kept = torch.stack([wanted, targets]).half()
            if kept.nbytes <= self._room:
                self._targets[example.key], self._room = kept.cpu(), self._room - kept.nbytes
        positions = torch.arange(1, len(tokens) - 1)
        wanted, targets = pad(kept.to(states.device), (0, 0, last_asked - 1, 0))  # a prompt has none
        remaining = positions.flip(0) - 1
        return tokens[1:-1], tokens[2:], states[:-1], wanted, targets, remaining, positions >= last_asked

    def _softmax(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's logsumexp, its p W, and its best token."""
        parts = []
        for chunk in torch.split(outputs.to(self._dtype), _CHUNK if outputs.is_cpu else 16 * _CHUNK):
            logits = linear(chunk, self._lm_head)
            chances, (best, guesses) = logits.softmax(1, dtype=self._dtype), logits.max(1)
            totals = best.float() - chances.gather(1, guesses[:, None])[:, 0].float().log()
            parts.append((totals, (chances @ self._lm_head).float(), guesses))
        totals, expected, guesses = (torch.cat(each) for each in zip(*parts, strict=True))
        return totals, expected, guesses
