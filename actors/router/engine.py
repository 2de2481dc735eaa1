"""What the router knows of one engine: what it says of itself, and the work that it has been given."""

from collections import Counter
from dataclasses import dataclass, field

from greenroom.actors.router.route import Route
from greenroom.transport.messages import AdaptersHeld, EngineRow, EngineState, EngineStats, EngineStatus

IDLE = EngineStats(0, 0, 0.0)


@dataclass(eq=False)
class Engine:
    status: EngineStatus
    down_since: float | None = None
    is_refused: bool = False
    is_current: bool = True  # its weights are those to be served, and not the last or the next
    is_draining: bool = False  # by an operator's order, which outlasts a restart
    is_retired: bool = False  # by the planner's
    is_let_go: bool = False  # it is leaving, and has been told that nothing needs it
    stats: EngineStats = IDLE
    routes: dict[int, Route] = field(default_factory=dict)  # by attempt
    trial: Route | None = None  # the suspect for which it is kept clear
    num_placed: int = 0
    adapters: set[str] = field(default_factory=set)  # that it holds, and has not been told to drop
    adapters_held: AdaptersHeld | None = None

    # Prompts that it has yet to compute or receive, its own or for another engine.
    backlog_tokens: int = 0
    expected: Counter[bytes] = field(default_factory=Counter)  # their blocks' hints
    handed_over: set[Route] = field(default_factory=set)  # its routes that wait for another's computing
    _promises: dict[Route, tuple[int, list[bytes]]] = field(default_factory=dict)
    _promised_tokens: int = 0

    @property
    def scheduler(self) -> str:
        return self.status.scheduler

    @property
    def is_up(self) -> bool:
        return self.down_since is None

    @property
    def is_serving(self) -> bool:
        is_resting = self.is_draining or self.is_retired or self.status.is_leaving
        return self.is_up and self.is_current and not (self.is_refused or is_resting)

    @property
    def state(self) -> EngineState:
        if not (self.is_up and self.is_current):
            return "standby" if self.is_retired else "down"
        if self.is_refused:
            return "refused"
        return "serving" if self.is_serving else "drained" if self.is_idle else "draining"

    @property
    def is_idle(self) -> bool:
        return not (self.routes or self._promises or self.trial)

    @property
    def num_streams(self) -> int:
        """That a prompt would stall if it were computed here next."""
        return len(self.routes) - len(self.handed_over)

    def suits(self, route: Route) -> bool:
        """Whether it could give its next token, at least."""
        tokens = min(len(route.generated) + 1, route.submit.max_tokens)
        is_alike = route.model_key in (None, self.status.cache.model_key)
        has_adapter = not (adapter := route.submit.scope.adapter) or adapter in self.adapters
        return self.is_serving and is_alike and has_adapter and self.has_context(route, tokens)

    def has_context(self, route: Route, answer_tokens: int) -> bool:
        return len(route.submit.token_ids) + answer_tokens <= self.status.cache.max_model_len

    def promise(self, route: Route, tokens: int, hints: list[bytes]) -> None:
        self._promises[route] = tokens, hints
        self._promised_tokens += tokens
        self.backlog_tokens += tokens
        self.expected.update(hints)

    def settle(self, route: Route) -> None:
        """The route's prompt is computed, or is wanted no more."""
        self.handed_over.discard(route)
        tokens, hints = self._promises.pop(route, (0, []))
        self._promised_tokens -= tokens
        self.backlog_tokens = min(self.backlog_tokens, self._promised_tokens)
        for hint in hints:
            if (left := self.expected.pop(hint) - 1) > 0:
                self.expected[hint] = left

    def heard(self, stats: EngineStats) -> None:
        self.stats = stats
        self.backlog_tokens = max(0, self.backlog_tokens - stats.computed_tokens)

    def went_down(self, now: float) -> None:
        self.down_since, self.stats, self.routes, self.trial = now, IDLE, {}, None
        self.is_let_go, self.adapters, self.adapters_held = False, set(), None
        for route in list(self._promises):
            self.settle(route)

    def row(self, known_blocks: dict[str, int]) -> EngineRow:
        status = self.status
        return EngineRow(
            status.name,
            status.role,
            self.state,
            status.cache.numerics,
            len(self.routes),
            self.num_placed,
            self.stats.kv_usage,
            self.stats.num_leases,
            known_blocks,
        )
