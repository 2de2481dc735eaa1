"""How many engines a pool needs. `decide` is a pure function, and docs/planner.md explains it.

One model serves for both latencies. If the load keeps a share `u` of each engine's time busy, a latency is
`unloaded / (1 - u)`. `unloaded` is worked out from the latency that was observed, which corrects for
whatever the model leaves out: at the target, it always asks for the engines that there are.
"""

import math
from dataclasses import dataclass, field, replace

from greenroom.spec.topology import Role
from greenroom.transport.messages import PoolLoad

_SMOOTHING = 0.5  # the weight of the latest interval
_LEAST_UTILIZATION = 0.25  # below it, more engines would hardly help, so a target is out of reach
_MOST_UTILIZATION = 0.95  # beyond it, the model says nothing
_MOST_GROWTH = 1.5  # that a forecast may expect
_CLEARING = 2  # a backlog is to be gone in this many times an interval and a start
_SLACK_TO_SHRINK = 0.8  # fewer engines must also meet targets and limits that are this much tighter
_MOST_SHRINKAGE = 0.25  # of a pool, at once
_CATCHING_UP = 0.95  # of the last interval's sequences. With fewer, some of the work was left from then
_NAMES = ("TTFT", "ITL")

Latencies = tuple[float | None, float | None]  # to the first token, and between tokens


@dataclass(frozen=True)
class Goal:
    role: Role
    targets_s: tuple[float, float]
    least: int
    interval_s: float
    scale_down_after_s: float
    max_utilization: float


@dataclass(frozen=True)
class Observation:
    at: float
    load: PoolLoad
    serving: int
    starting: int
    most: int  # that there could be
    start_s: float  # how long an engine takes to start


@dataclass(frozen=True)
class Memory:
    serving: int = 0
    load: PoolLoad = field(default_factory=PoolLoad)
    step_s: float | None = None  # the quickest ever: what a step costs however little it has to do
    level: float | None = None  # the work that arrives, smoothed, in engines
    trend: float = 0.0  # and its growth in an interval
    unloaded_s: Latencies = (None, None)
    spare_since: float | None = None  # since when fewer engines would have done
    spare_need: int = 0  # and the most that were needed in that time


@dataclass(frozen=True)
class Decision:
    size: int
    demand: float
    reason: str = ""  # if the size is new


def decide(goal: Goal, memory: Memory, seen: Observation) -> tuple[Decision, Memory]:
    is_settled = seen.serving == memory.serving and not seen.starting
    is_catching_up = seen.load.sequences < _CATCHING_UP * memory.load.sequences
    memory, work, arrived = _learn(goal, memory, seen, is_settled)
    demand = _forecast(goal, memory, seen, arrived)
    size = seen.serving + seen.starting
    need, reason = _need(goal, memory, seen, demand, 1.0)
    missed = _missed(goal, seen, work)
    if is_catching_up:
        need = min(need, size)
    if missed and is_settled and need <= size:
        need, reason = size + 1, missed
    need = min(need, max(1, 2 * size), max(size, seen.most))
    if size < goal.least and need <= goal.least:
        need, reason = min(goal.least, seen.most), f"it has fewer than its minimum of {goal.least}"
    if need > size:
        return Decision(need, demand, reason), replace(memory, spare_since=None)

    enough = max(goal.least, _need(goal, memory, seen, demand, _SLACK_TO_SHRINK)[0])
    if enough >= size or seen.starting or missed:
        return Decision(size, demand), replace(memory, spare_since=None)
    if memory.spare_since is None:
        memory = replace(memory, spare_since=seen.at, spare_need=enough)
    memory = replace(memory, spare_need=max(memory.spare_need, enough))
    assert memory.spare_since is not None
    if seen.at - memory.spare_since < goal.scale_down_after_s:
        return Decision(size, demand), memory
    smaller = min(size, max(memory.spare_need, size - math.ceil(_MOST_SHRINKAGE * size)))
    reason = f"{memory.spare_need} would have done for the last {seen.at - memory.spare_since:.0f} s"
    if smaller <= memory.spare_need:
        memory = replace(memory, spare_since=None)
    return Decision(smaller, demand, reason if smaller < size else ""), memory


def _latencies(goal: Goal, load: PoolLoad) -> Latencies:
    return load.ttft_s, None if goal.role == "prefill" else load.itl_s


def _learn(goal: Goal, memory: Memory, seen: Observation, is_settled: bool) -> tuple[Memory, float, float]:
    """Also returns the work that was done and that arrived. Work is the engines' time without what each
    step costs anyway: an engine with one stream is always in a step, and yet has room for many more.
    """
    load = seen.load
    quickest = [each for each in (memory.step_s, load.quickest_step_s) if each is not None]
    step_s = min(quickest, default=None) if goal.role != "prefill" else None
    work = max(0.0, load.busy - load.steps_per_s * (step_s or 0.0))
    arrived = max(0.0, work + (load.backlog_s - memory.load.backlog_s) / goal.interval_s)
    level = _smooth(None if memory.level is None else memory.level + memory.trend, arrived)
    trend = _smooth(memory.trend, 0.0 if memory.level is None else level - memory.level)
    unloaded_s = memory.unloaded_s
    # Streams stay where they began, so just after a change their latency says nothing of the new size.
    if is_settled and max(work, arrived) < _MOST_UTILIZATION * seen.serving:
        idle = 1 - work / seen.serving
        ttft_s, itl_s = (
            known if latency is None else _smooth(known, latency * idle)
            for known, latency in zip(unloaded_s, _latencies(goal, load), strict=True)
        )
        unloaded_s = ttft_s, itl_s
    learnt = replace(memory, serving=seen.serving, load=load, step_s=step_s, level=level, trend=trend)
    return replace(learnt, unloaded_s=unloaded_s), work, arrived


def _smooth(known: float | None, latest: float) -> float:
    return latest if known is None else known + _SMOOTHING * (latest - known)


def _forecast(goal: Goal, memory: Memory, seen: Observation, arrived: float) -> float:
    """The work that will be arriving when an engine that is started now is ready."""
    ahead = (memory.level or 0.0) + memory.trend * (1 + seen.start_s / goal.interval_s)
    return min(max(arrived, ahead), _MOST_GROWTH * arrived)


def _need(goal: Goal, memory: Memory, seen: Observation, demand: float, slack: float) -> tuple[int, str]:
    load, most_busy = seen.load, goal.max_utilization * slack
    clearing_s = max(_CLEARING * (goal.interval_s + seen.start_s), goal.targets_s[0])
    needs = [
        (demand + load.backlog_s / clearing_s, f"{load.backlog_s:.3g} s of prompts are waiting"),
        (demand / most_busy, f"the load would keep {demand:.1f} busy"),
        (load.room / most_busy, f"its sequences would fill the slots or KV blocks of {load.room:.1f}"),
    ]
    limits = math.inf, round(load.sequences)  # a stream cannot be divided, however slow it is
    for name, unloaded_s, target_s, limit in zip(
        _NAMES, memory.unloaded_s, goal.targets_s, limits, strict=True
    ):
        if unloaded_s is not None:
            utilization = max(_LEAST_UTILIZATION, 1 - unloaded_s / (target_s * slack))
            reason = f"the load is {demand:.1f}, and each can take {utilization:.2f} within the {name} target"
            needs.append((min(limit, demand / utilization), reason))
    engines, reason = max(needs, key=lambda need: need[0])
    return math.ceil(engines), reason


def _missed(goal: Goal, seen: Observation, work: float) -> str | None:
    """A target that is missed while sequences are in each other's way, so that another engine would help."""
    crowded = work > _LEAST_UTILIZATION * seen.serving, seen.load.sequences >= 2 * seen.serving
    latencies = _latencies(goal, seen.load)
    for name, latency, target_s, is_crowded in zip(_NAMES, latencies, goal.targets_s, crowded, strict=True):
        if is_crowded and latency is not None and latency > target_s:
            return f"its {name} is {latency:.3g} s, over the target of {target_s:g} s"
    return None
