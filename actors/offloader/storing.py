"""The way into the tiers: they say what they lack of an offered chain, and then each gets its part."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from greenroom.actors.offloader.level import Done, Level
from greenroom.actors.offloader.passage import Passage
from greenroom.kv.keys import BlockKey
from greenroom.kv.tiers.tier import Block
from greenroom.transport.actor import Runtime
from greenroom.transport.messages import Offer, Store, Stored, TierChange, Wanted

# Of the read timeout, for the tiers to say what they lack of a chain. One that takes longer goes without it.
_POLL_SHARE = 0.5


@dataclass(eq=False)
class Poll:
    offer: Offer
    first_wanted: int
    unanswered: int
    is_open: bool = True


class Storing:
    def __init__(
        self,
        runtime: Runtime,
        levels: list[Level],
        read_timeout_s: float,
        changed: Callable[[Passage, TierChange], None],
    ) -> None:
        self._runtime = runtime
        self._levels = levels
        self._poll_s = _POLL_SHARE * read_timeout_s
        self._changed = changed

    def poll(self, offer: Offer) -> None:
        asked = [level for level in self._levels if level.can_take("use")]
        poll = Poll(offer, len(offer.chain), len(asked))
        for level in self._levels:
            if level in asked:
                level.run(
                    "use", partial(level.tier.use, offer.chain, offer.first), partial(self._hear, poll, level)
                )
            else:
                level.report(dropped_blocks=max(0, len(offer.chain) - offer.first))
        self._runtime.post(Done(partial(self._close, poll)), self._poll_s if asked else 0)

    def store(self, store: Store, passage: Passage) -> None:
        def hand_out(blocks: list[Block] | None) -> None:
            passage.tell(Stored(store.number))
            for level in self._levels:
                if blocks is None:
                    level.report(dropped_blocks=sum(level.claim(link.key) for link in store.links))
                    continue
                own = [block for block in blocks if level.claim(block.key)]
                for first in range(0, len(own), passage.blocks_at_once):
                    self._write(passage, level, own[first : first + passage.blocks_at_once])

        passage.run(partial(passage.take, store), hand_out)

    def _hear(self, poll: Poll, level: Level, held: int | None, seconds: float) -> None:
        chain = poll.offer.chain
        if held is not None and poll.is_open and level.can_take("write", size=1):
            level.want(chain[held:])
            poll.first_wanted = min(poll.first_wanted, held)
        elif held != len(chain):
            level.report(dropped_blocks=max(0, len(chain) - max(held or 0, poll.offer.first)))
        poll.unanswered -= 1
        if not poll.unanswered:
            self._close(poll)

    def _close(self, poll: Poll) -> None:
        if poll.is_open:
            poll.is_open = False
            self._runtime.send(poll.offer.scheduler, Wanted(poll.offer.number, poll.first_wanted))

    def _write(self, passage: Passage, level: Level, blocks: list[Block]) -> None:
        def written(change: tuple[list[BlockKey], list[BlockKey]] | None, seconds: float) -> None:
            if change is None:
                level.report(dropped_blocks=len(blocks))
                return
            level.report(written_bytes=len(change[0]) * passage.stored_size(level), write_s=seconds)
            self._changed(passage, TierChange(level.name, *change))

        size = sum(len(block.data) for block in blocks)
        if level.can_take("write", size):
            level.run(
                "write", lambda: (passage.write(level, blocks), level.tier.take_removed()), written, size
            )
        else:
            written(None, 0.0)
