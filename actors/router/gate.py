"""The router's side of its steward's directives: which sequences may run, and which adapters engines hold."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterable

from greenroom.actors.router.engine import Engine
from greenroom.actors.router.fleet import Fleet
from greenroom.actors.router.route import Route
from greenroom.transport.messages import AdaptersHeld, Directive, Edition, FleetReport, HoldAdapters


class Gate:
    """With no steward it is always open. With one, it is shut until the first directive."""

    def __init__(
        self, steward: str | None, has_lora: bool, fleet: Fleet, send: Callable[[str, object], None]
    ) -> None:
        self.directive = Directive(0, Edition(), "keep" if steward else "open")
        self._steward = steward
        self._has_lora = has_lora
        self._fleet = fleet
        self._send = send
        self._order = HoldAdapters(secrets.randbits(62), {})  # no answer to an earlier router's may match
        self._users: Counter[str] = Counter()  # sequences, by adapter

    @property
    def is_open(self) -> bool:
        return self.directive.flow == "open"

    def lets_run(self, route: Route) -> bool:
        return self.is_open or (self.directive.flow == "wait" and route.has_begun)

    def admit(self, adapter: str) -> bool:
        if adapter not in self.directive.adapter_folders or adapter in self.directive.retiring:
            return False
        self._users[adapter] += 1
        return True

    def let_go(self, route: Route) -> bool:
        """It has ended. Returns whether the steward may be waiting for that."""
        if adapter := route.submit.scope.adapter:
            self._users -= Counter([adapter])
        is_last = adapter in self.directive.retiring and adapter not in self._users
        return is_last or self.directive.flow == "wait"

    def follow(self, directive: Directive) -> None:
        is_first, self.directive = not self.directive.number, directive
        folders = directive.adapter_folders
        names = {
            id: name for name, id in reversed(directive.edition.adapters.items())
        }  # the first of several
        if is_first or (folders, names) != (self._order.folders, self._order.names):
            self._order = HoldAdapters(self._order.number + 1, folders, names)
            for engine in self._fleet:
                self.brief(engine)

    def brief(self, engine: Engine) -> None:
        if self._has_lora and engine.is_up and self.directive.number:
            engine.adapters &= self._order.folders.keys()
            self._send(engine.scheduler, self._order)

    def heard(self, engine: Engine, held: AdaptersHeld) -> None:
        if held.number == self._order.number:
            engine.adapters, engine.adapters_held = set(held.ids), held

    def report(self, routes: Iterable[Route]) -> None:
        if self._steward:
            up, number = [engine for engine in self._fleet if engine.is_up], self._order.number
            report = FleetReport(
                self.directive.number,
                {engine.scheduler: engine.status.generation for engine in up},
                next((engine.status.cache for engine in up if engine.is_serving), None),
                self.directive.flow == "keep" or not any(route.has_begun for route in routes),
                list(self._users),
                {e.scheduler: held for e in up if (held := e.adapters_held) and held.number == number},
            )
            self._send(self._steward, report)
