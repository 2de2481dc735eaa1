"""A worker's head as a source of drafts."""

import time
from dataclasses import dataclass, replace

from greenroom.kernels.backend import SequenceState
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Drafts, HeadContext, ProposeFromHead
from greenroom.workers.drafting.chain import Chain, Guesser
from greenroom.workers.drafting.drafting import Drafting
from greenroom.workers.drafting.odds import drafting_params
from greenroom.workers.runner import Runner


@dataclass(slots=True)
class _Seat:
    state: SequenceState  # the runner's
    params: SamplingParams
    sampler: object
    chain: Chain | None = None  # the latest, until it is judged


class HeadDrafter:
    def __init__(self, runner: Runner, head: Guesser, vocab_size: int) -> None:
        self._runner = runner
        self._drafting = Drafting(head)
        self._vocab_size = vocab_size
        self._seats: dict[int, _Seat] = {}  # by slot

    def propose(self, request: ProposeFromHead) -> Drafts:
        began = time.perf_counter()
        self._runner.update_tables(request.table_updates)
        if not self._drafting.gain(len(request.streams), request.prices):
            return Drafts(request.round, [], is_from_head=True)
        chains = list(map(self._chain, request.streams))
        self._drafting.grow(chains, request.prices, began)
        pairs = zip(request.streams, chains, strict=True)
        drafts = [chain.draft(context.sequence_id, "head") for context, chain in pairs]
        return Drafts(request.round, drafts, is_from_head=True)

    def _chain(self, context: HeadContext) -> Chain:
        state, admission = self._runner.seated(context.slot)
        seat = self._seats.get(context.slot)
        if seat is None or seat.state is not state:
            params = drafting_params(admission.sampling, self._vocab_size)
            sampler = self._runner.backend.sampler(params, admission.prompt_length)
            seat = self._seats[context.slot] = _Seat(state, params, sampler)
        elif seat.chain:
            self._drafting.odds.judge(seat.chain, state.tokens)
        copy = replace(state, tokens=state.tokens[:], sampler=seat.sampler, masks=None, num_guesses=0)
        seat.chain = Chain(copy, len(state.tokens), context.most, context.room, params=seat.params)
        return seat.chain
