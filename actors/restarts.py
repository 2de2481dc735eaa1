"""When a restart group that has failed may start again."""

import time

from greenroom.spec.topology import OPTIONAL_KINDS, RESTART_TOGETHER, Supervision, Topology

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 8.0  # between starts that fail
_LONGEST_BACK_OFF_S = 60.0  # beyond max_restarts


def is_expendable(topology: Topology, hosts: list[str]) -> bool:
    """Whether the server can go on without these hosts."""
    lost = {name: actor for name, actor in topology.actors.items() if actor.host in hosts}

    def has_stand_in(model: str, kind: str) -> bool:
        # With nodes, another can join at any time.
        others = (name for name in topology.serving(model, kind) if name not in lost)
        return bool(topology.nodes) or any(
            kind == "scheduler" or not topology.host_of(name).standby for name in others
        )

    return all(
        actor.kind in (*OPTIONAL_KINDS, "planner", "receiver")
        or (actor.kind == "experts" and has_stand_in(actor.model, "experts"))
        or (actor.kind == "gateway" and name != topology.gateway)
        or (actor.kind == "tokenizer" and topology.gateway_of(name) != topology.gateway)
        or (actor.kind in RESTART_TOGETHER and has_stand_in(actor.model, "scheduler"))
        for name, actor in lost.items()
    )


class Restarts:
    def __init__(self, limits: Supervision) -> None:
        self.pause_s = 0.0  # before the next start
        self._limits = limits
        self._failed_at: list[float] = []

    @property
    def are_used_up(self) -> bool:
        return len(self._failed_at) > self._limits.max_restarts

    def count_failure(self, had_started: bool) -> None:
        now = time.monotonic()
        # Only a good start lets old failures lapse, or a slow one could fail for ever.
        if had_started:
            self._failed_at = [at for at in self._failed_at if now - at < self._limits.restart_window_s]
        self._failed_at.append(now)
        if self.are_used_up:
            self.pause_s = min(max(2 * self.pause_s, 1.0), _LONGEST_BACK_OFF_S)
        elif had_started:
            self.pause_s = 0.0
        else:  # what stopped a start, such as a shortage of memory, is given time to pass
            self.pause_s = min(2 * self.pause_s or _FIRST_PAUSE_S, _LONGEST_PAUSE_S)

    def forget(self) -> None:
        self.pause_s, self._failed_at = 0.0, []

    def pardon(self, count: int) -> None:
        """The latest failures were a request's fault."""
        del self._failed_at[max(0, len(self._failed_at) - count) :]
