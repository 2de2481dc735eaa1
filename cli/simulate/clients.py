"""All that stands before the router: it sends a trace's requests, and notes when their tokens come."""

import math
from array import array
from collections import Counter
from itertools import accumulate
from typing import NamedTuple

from greenroom.cli.simulate.costs import Front
from greenroom.cli.simulate.trace import Arrival
from greenroom.cli.simulate.world import World
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Lost, Outputs, Scope, Submit

_SAMPLING = SamplingParams(temperature=0)


class Targets(NamedTuple):
    """Each is held if this share of the first tokens, or of the gaps between tokens, take no longer."""

    ttft_s: float
    itl_s: float
    percentile: float

    def spare(self, count: int) -> int:
        """How many may take longer."""
        return math.floor(count * (100 - self.percentile) / 100 + 1e-9)


class Clients:
    """With `gives_up`, the world ends as soon as a target is beyond reach."""

    def __init__(
        self, world: World, router: str, load: list[Arrival], front: Front, targets: Targets, gives_up: bool
    ) -> None:
        self.ttfts, self.itls = array("d"), array("d")
        self.tally: Counter[str] = Counter()
        self._world = world
        self._router = router
        self._load = load
        self._targets = targets
        self._gives_up = gives_up
        self._heard_at = [each.at for each in load]
        self._open = len(load)
        self._spare_ttfts = targets.spare(len(load))
        self._spare_itls = targets.spare(sum(each.max_tokens - 1 for each in load))
        # The tokenizer keeps requests in order, so a short prompt overtakes no long one.
        ready = (each.at + front.request_s + front.prompt_token_s * each.prompt_tokens for each in load)
        for number, at in enumerate(accumulate(ready, max)):
            world.at(at, self._send, number)

    @property
    def missed(self) -> list[str]:
        misses = {"TTFT": self._spare_ttfts < 0 or self.tally["failed"], "ITL": self._spare_itls < 0}
        return [name for name, is_missed in misses.items() if is_missed]

    @property
    def is_done(self) -> bool:
        return not self._open

    def handle(self, message: object) -> None:
        if isinstance(message, Outputs):
            self._hear(message)
        elif isinstance(message, Lost):
            self.tally["failed"] += 1
            self._open -= 1
        if not self._open or (self._gives_up and (self._spare_ttfts < 0 or self._spare_itls < 0)):
            self._world.is_over = True

    def _send(self, number: int) -> None:
        each = self._load[number]
        submit = Submit(number, each.token_ids(), _SAMPLING, each.max_tokens, scope=Scope(salt=each.salt))
        self._world.send(self._router, submit)

    def _hear(self, message: Outputs) -> None:
        now, heard_at, stats, tally = self._world.now, self._heard_at, message.stats, self.tally
        for output in message.outputs:
            number = output.sequence_id
            waited_s, heard_at[number] = now - heard_at[number], now
            if output.admitted:
                self.ttfts.append(waited_s)
                self._spare_ttfts -= waited_s > self._targets.ttft_s
                tally["prompt_tokens"] += self._load[number].prompt_tokens
                tally["cached_tokens"] += output.admitted.cached_tokens
            else:
                self.itls.append(waited_s)
                self._spare_itls -= waited_s > self._targets.itl_s
            if output.finish_reason:
                tally["completed"] += 1
                self._open -= 1
        if stats.computed_tokens or stats.transferred_tokens or stats.preemptions or stats.disaggregated:
            tally["computed_tokens"] += stats.computed_tokens
            tally["transferred_tokens"] += stats.transferred_tokens
            tally["preemptions"] += stats.preemptions
            tally["disaggregated"] += stats.disaggregated
