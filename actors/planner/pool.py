"""The engines of one role: which are on their way up or down, and which to move next.

All of that is read from the supervisor's roster and the router's report, so a new planner takes over at once.
"""

import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from greenroom.actors.planner.policy import Goal, Memory, Observation, decide
from greenroom.transport.messages import EngineState, HostStatus, LoadReport, PoolLoad, PoolRow

log = logging.getLogger(__name__)

_MOST_FAILED_STARTS = 3
_REST_S = 300.0  # before an engine that could not start is tried again

Phase = Literal["off", "starting", "serving", "draining", "stopping", "resting", "unusable"]
_RETIRED: tuple[Phase, ...] = ("off", "draining", "stopping", "resting")


@dataclass(eq=False)
class Member:
    name: str
    host: str  # its scheduler's
    hosts: list[str]  # those to start and stop. An engine that always runs has none
    order: Literal["start", "drain", "stop"] | None = None  # until it has been carried out
    starting_since: tuple[float, int] | None = None  # with its host's restarts at the time
    rests_until: float = float("-inf")


class Pool:
    def __init__(self, goal: Goal, members: list[Member], start_timeout_s: float) -> None:
        self.members = members
        self.retired: list[str] = []
        self._goal = goal
        self._start_timeout_s = start_timeout_s
        self._memory = Memory()
        self._start_s = goal.interval_s  # until a start has been timed
        self._added = self._removed = 0
        self._last_change = ""

    def review(self, report: LoadReport, hosts: dict[str, HostStatus], now: float) -> PoolRow:
        """Leaves its orders in the members."""
        goal, names = self._goal, {member.name for member in self.members}
        phases: dict[Phase, list[Member]] = defaultdict(list)
        for member in self.members:
            _, state = report.engines.get(member.name, (goal.role, "down"))
            phases[self._follow(member, hosts.get(member.host), state, now)].append(member)
        joined = sum(n not in names and each == (goal.role, "serving") for n, each in report.engines.items())
        serving, starting = len(phases["serving"]) + joined, len(phases["starting"])
        load = report.pools.get(goal.role, PoolLoad())
        size, spare = serving + starting, len(phases["draining"]) + len(phases["off"])
        seen = Observation(now, load, serving, starting, size + spare, self._start_s)
        decision, self._memory = decide(goal, self._memory, seen)
        if decision.size > size:
            self._grow(phases, decision.size - size, decision.reason)
        elif decision.size < size:
            self._shrink(phases, size - decision.size, decision.reason)
        self._stop_drained(phases, report)
        self.retired = [member.name for phase in _RETIRED for member in phases[phase]]
        return PoolRow(
            goal.role,
            len(phases["serving"]) + joined,
            len(phases["starting"]),
            len(phases["draining"]),
            decision.size,
            goal.least,
            len(self.members),
            round(decision.demand, 3),
            load.ttft_s,
            load.itl_s,
            self._added,
            self._removed,
            self._last_change,
        )

    def _follow(self, member: Member, host: HostStatus | None, state: EngineState, now: float) -> Phase:
        if host is None or host.state == "unreachable":
            member.order = member.starting_since = None
            return "unusable"
        if host.state == "standby" and member.order != "start":
            member.order = member.starting_since = None
            return "unusable" if not member.hosts else "off" if now >= member.rests_until else "resting"
        if member.order == "drain" and state in ("down", "standby", "refused"):
            member.order = "stop"
        if member.order in ("drain", "stop"):
            return "draining" if member.order == "drain" else "stopping"
        if state == "serving":
            if member.order == "start":  # it was ordered an interval before it was first seen starting
                self._start_s = self._goal.interval_s + now - (member.starting_since or (now, 0))[0]
            member.order = member.starting_since = None
            return "serving"
        if state in ("draining", "drained"):  # by an operator's order
            member.order = member.starting_since = None
            return "unusable"
        return self._follow_start(member, host, state, now)

    def _follow_start(self, member: Member, host: HostStatus, state: EngineState, now: float) -> Phase:
        since, restarts = member.starting_since = member.starting_since or (now, host.restarts)
        has_failed = host.restarts - restarts >= _MOST_FAILED_STARTS or now - since > self._start_timeout_s
        if state != "refused" and not has_failed:
            return "starting"
        if not member.hosts:
            return "unusable"
        log.warning("The engine %r has not come to serve. It is stopped for %g s.", member.name, _REST_S)
        member.order, member.rests_until = "stop", now + _REST_S
        return "stopping"

    def _grow(self, phases: dict[Phase, list[Member]], count: int, reason: str) -> None:
        """One that is draining is the quickest to have back."""
        resumed = phases["draining"][:count]
        started = phases["off"][: count - len(resumed)]
        for member in resumed:
            member.order = None
        for member in started:
            member.order = "start"
        _move(phases, resumed, "draining", "serving")
        _move(phases, started, "off", "starting")
        self._added += len(resumed) + len(started)
        self._note("Adding", resumed + started, reason)

    def _shrink(self, phases: dict[Phase, list[Member]], count: int, reason: str) -> None:
        chosen = [member for member in reversed(phases["serving"]) if member.hosts][:count]
        for member in chosen:
            member.order = "drain"
        _move(phases, chosen, "serving", "draining")
        self._removed += len(chosen)
        self._note("Draining", chosen, reason)

    def _stop_drained(self, phases: dict[Phase, list[Member]], report: LoadReport) -> None:
        """After the decision, which may have wanted them back."""
        drained = [each for each in phases["draining"] if report.engines[each.name][1] == "drained"]
        for member in drained:
            log.info("The engine %r has drained, and is being stopped.", member.name)
            member.order = "stop"
        _move(phases, drained, "draining", "stopping")

    def _note(self, verb: str, members: list[Member], reason: str) -> None:
        if members:
            names = ", ".join(member.name for member in members[:4])
            more = f" and {len(members) - 4} more" if len(members) > 4 else ""
            self._last_change = f"{verb} {names}{more}: {reason}."
            log.info("Pool %s. %s", self._goal.role, self._last_change)


def _move(phases: dict[Phase, list[Member]], members: list[Member], source: Phase, target: Phase) -> None:
    moved = set(members)
    phases[source] = [member for member in phases[source] if member not in moved]
    phases[target] += members
