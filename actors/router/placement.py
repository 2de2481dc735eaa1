"""Where a sequence decodes, and whether another engine lends it blocks or computes its prompt.

Every choice is the cheapest by an estimate in seconds of waiting, its own and the other streams'.
"""

import itertools
from collections import OrderedDict
from dataclasses import dataclass

from msgspec.structs import astuple

from greenroom.actors.router.engine import Engine
from greenroom.actors.router.index import BlockIndex
from greenroom.actors.router.route import Route
from greenroom.actors.router.slack import Slack
from greenroom.kv.events import DEVICE
from greenroom.kv.feed import HINT_BYTES
from greenroom.kv.keys import chain, scope_key
from greenroom.spec.options import RoutingOptions
from greenroom.transport.messages import Scope, Source

# What bringing a token costs, as a share of computing it. These are rules of thumb, and only their order
# has to be right.
_READ_SHARE = {DEVICE: 0.0, "ram": 0.03, "disk": 0.1}
_OTHER_READ_SHARE = 0.25
_LOAN_SHARE = 0.05
_SECOND_COPY_SHARE = 0.5  # a prefix that moves to another engine also takes room in both caches

_TYPICAL_ANSWER = 64  # tokens, for which a new stream and each running one will share their steps
_AFFINITY_TOKENS = 256  # a session's next turn is likely to want what only its last engine has
_HANDOFF_STEPS = 2  # of the decoder's, which the last chunk's messages and its move wait for
_UNMEASURED_TOKEN_S = 0.001
_MOST_SESSIONS = 1 << 16


@dataclass(frozen=True)
class Plan:
    engine: Engine
    lender: Engine | None = None
    source: Source | None = None
    is_disaggregated: bool = False
    wait_s: float = 0.0  # behind other prompts, where its own is computed


@dataclass(slots=True)  # not frozen, which is slow: a placement makes one for each engine
class Option:
    """One engine, as it stands to one sequence."""

    engine: Engine
    blocks: int  # of the sequence's first ones, that it has, or will have by then
    in_pool: int  # of those, the first ones that it could lend at once
    read_tokens: float  # what bringing them all to its pool costs
    token_s: float


class Placement:
    def __init__(self, options: RoutingOptions, index: BlockIndex) -> None:
        self.ttft = Slack(options.ttft_target_s)
        self.itl = Slack(options.itl_target_s)
        self._options = options
        self._index = index
        self._turns = itertools.count()
        self._homes: OrderedDict[tuple[Scope, str], Engine] = OrderedDict()  # by session, the latest last
        self._latest: tuple[list[int], Engine] | None = None

    def plan(self, route: Route, engines: list[Engine], now: float) -> Plan:
        """Also promises the work to those that will do it, so that the next choice allows for it."""
        tokens, cache = route.token_ids, engines[0].status.cache
        size, hints = cache.block_size, []
        if any(engine.status.lends for engine in engines) and not route.scores_prompt:
            root = scope_key(cache.model_key, *astuple(route.submit.scope))
            hints = [key[:HINT_BYTES] for key in chain(root, tokens[:-1], size)]
        speeds = [engine.stats.token_s for engine in engines if engine.stats.token_s]
        # One that is yet to be measured is taken to be the quickest, or it might never be tried.
        quickest_s = min(speeds, default=_UNMEASURED_TOKEN_S)
        options = [self._option(engine, hints, quickest_s) for engine in engines]

        own = self._decoder(route, options, len(tokens), size)
        others = [each for each in options if each is not own and each.engine.status.lends]
        others = others if own.engine.status.lends else []
        holder = max(others, key=lambda each: each.blocks, default=own)
        if self._options.policy == "round-robin" or not self._copy_pays(own, holder, size):
            holder = own
        # A sequence that may have killed an engine is not given the chance to kill two.
        helper = None if route.deaths else self._helper(own, holder, others, len(hints), size, now)

        lender, blocks = (helper, len(hints)) if helper else (holder, holder.blocks)
        wait_s = (helper or own).engine.backlog_tokens * (helper or own).token_s
        own.engine.promise(route, len(tokens) - blocks * size, hints[own.blocks :])
        if lender is own:
            return Plan(own.engine, wait_s=wait_s)
        if helper:
            own.engine.handed_over.add(route)
        first = max(own.blocks, lender.blocks)
        lender.engine.promise(route, (blocks - first) * size, hints[lender.blocks : blocks])
        # Only a sequence of its own makes a lender read its tiers, or wait for what it is computing.
        source = Source(lender.engine.scheduler, blocks, computes=lender.in_pool < blocks)
        return Plan(own.engine, lender.engine, source, bool(helper), wait_s)

    def _option(self, engine: Engine, hints: list[bytes], default_s: float) -> Option:
        status, holds, token_s = engine.status, self._index.holds, engine.stats.token_s or default_s
        if not hints or not (
            hints[0] in engine.expected
            or holds(status.scheduler, hints[0])
            or holds(status.offloader, hints[0])
        ):
            return Option(engine, 0, 0, 0.0, token_s)
        places = self._index.places(status.scheduler, status.offloader)
        pool = places.pop(DEVICE, set())
        tiers = [(_READ_SHARE.get(place, _OTHER_READ_SHARE), held) for place, held in places.items()]
        blocks = in_pool = next((i for i, hint in enumerate(hints) if hint not in pool), len(hints))
        read_blocks = 0.0
        for hint in itertools.islice(hints, in_pool, None):
            if hint not in pool and hint not in engine.expected:
                if (share := min((share for share, held in tiers if hint in held), default=None)) is None:
                    break
                read_blocks += share
            blocks += 1
        return Option(engine, blocks, in_pool, read_blocks * status.cache.block_size, token_s)

    def _decoder(self, route: Route, options: list[Option], length: int, size: int) -> Option:
        """A role is a preference: with no other engine, a prefill engine decodes too."""
        submit = route.submit
        decoders = [each for each in options if each.engine.status.role != "prefill"] or options
        if self._latest and submit.sampling.choice and self._latest[0] == submit.token_ids:
            # A request's choices stay together, where their prompt is computed and stored once.
            for each in decoders:
                if each.engine is self._latest[1]:
                    return each
        session = submit.session and (submit.scope, submit.session.key)
        home = self._homes.pop(session, None) if session else None
        most_blocks = max((each.blocks for each in options if each.engine.status.lends), default=0)
        shared_steps = 2 * min(_TYPICAL_ANSWER, submit.max_tokens + 1)

        def cost(option: Option) -> tuple[float, int]:
            engine = option.engine
            copied = max(0, most_blocks - option.blocks) * size if engine.status.lends else 0
            prompt = length - option.blocks * size - copied * (1 - _SECOND_COPY_SHARE) + option.read_tokens
            sharing = len(engine.routes) * shared_steps
            crowding = 1 / (1 - min(0.9, engine.stats.kv_usage))  # a full pool makes sequences wait
            tokens = engine.backlog_tokens + prompt + sharing * crowding - _AFFINITY_TOKENS * (engine is home)
            return tokens * option.token_s + engine.status.link_cost_s, engine.num_placed

        if self._options.policy == "round-robin":
            best = decoders[next(self._turns) % len(decoders)]
        else:
            best = min(decoders, key=cost)
        self._latest = submit.token_ids, best.engine
        if session:
            self._homes[session] = best.engine
            if len(self._homes) > _MOST_SESSIONS:
                self._homes.popitem(last=False)
        return best

    def _copy_pays(self, own: Option, holder: Option, size: int) -> bool:
        saved_s = (holder.blocks - own.blocks) * size * own.token_s * (1 - _LOAN_SHARE)
        queue_s = holder.engine.backlog_tokens * holder.token_s * (holder.in_pool < holder.blocks)
        # What is queued may be this very prefix, which would take as long to compute here.
        return saved_s > max(0.0, queue_s - saved_s) + _links_s(own, holder)

    def _helper(
        self, own: Option, holder: Option, others: list[Option], blocks: int, size: int, now: float
    ) -> Option | None:
        """The engine to compute the rest of its prompt, unless that is best done where it decodes."""
        mode, role = self._options.disaggregate, own.engine.status.role
        roles = {"prefill": (), "both": ("prefill",), "decode": ("prefill", "both")}[role]
        helpers = [each for each in others if each.engine.status.role in roles]
        if mode == "never" or not helpers or holder.blocks == blocks:
            return None
        waiting, stalling = self.ttft.pressure(now), self.itl.pressure(now)
        steps_s = _HANDOFF_STEPS * self.itl.recent_s(now, 0.5)

        def cost(option: Option, has: int, extra_s: float) -> float:
            """The prompt waits for the backlog and for itself, and every stream there waits for it."""
            compute_s = (blocks - has) * size * option.token_s
            first_token_s = option.engine.backlog_tokens * option.token_s + compute_s + extra_s
            return waiting * first_token_s + stalling * compute_s * option.engine.num_streams

        def remote_cost(helper: Option) -> float:
            moved = (max(0, own.blocks - helper.blocks) + blocks - own.blocks) * size
            handoff_s = moved * _LOAN_SHARE * own.token_s + steps_s
            return cost(helper, max(own.blocks, helper.blocks), handoff_s + _links_s(own, helper))

        best = min(helpers, key=remote_cost)
        return best if mode == "always" or remote_cost(best) < cost(own, holder.blocks, 0.0) else None


def _links_s(one: Option, other: Option) -> float:
    return one.engine.status.link_cost_s + other.engine.status.link_cost_s
