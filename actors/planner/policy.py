"""How many engines a pool needs. `decide` is a pure function, and docs/planner.md explains it.

If the load keeps a share `u` of each engine's time busy, the time between tokens grows as `1 / (1 - u)`,
and a prompt's wait as `u / (1 - u)`. The factors come from the latencies that were observed, which corrects
for whatever this leaves out: at its target, a pool is asked for the engines that it has.
"""

import math
from dataclasses import dataclass, replace

from greenroom.spec.topology import Role
from greenroom.transport.messages import PoolLoad

_LEAST_WEIGHT, _MOST_WEIGHT = 0.15, 0.35  # of the latest interval, in what is smoothed
_LEAST_UTILIZATION = 0.25  # below it, more engines would hardly help, so a target is out of reach
_MOST_UTILIZATION = 0.95  # beyond it a queue only grows, and latencies say nothing of capacity
_MOST_GROWTH = 1.5  # that a forecast may expect
_CLEARING = 2  # a backlog is to be gone in this many times an interval and a start
_CATCHING_UP = 0.95  # of the last interval's sequences. With fewer, some of the work was left from then
_LEAST_WAITS, _MOST_WAITS = 20, 400  # of which a percentile is taken
_LATE_SHARE = 0.1  # of first tokens. Prompts that are late even without a wait use up at most half of it
_SLACK_TO_SHRINK = 0.8  # fewer engines must also meet targets and limits that are this much tighter
_SHRINK_PERCENTILE = 0.8  # of the recent needs, so that one busy interval does not hold a pool up
_MOST_SHRINKAGE = 0.25  # of a pool, at once


@dataclass(frozen=True)
class Goal:
    role: Role
    ttft_s: float
    itl_s: float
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
    last: Observation | None = None
    step_s: float | None = None  # the quickest ever: what a step costs however little it has to do
    level: float = 0.0  # the work that arrives, smoothed, in engines
    trend: float = 0.0  # and its growth in an interval
    unloaded_itl_s: float | None = None
    # Each recent prompt's wait, as a share of what the target left it, had the pool been half busy.
    waits: tuple[float, ...] = ()
    needs: tuple[tuple[float, int], ...] = ()  # with their times, since the pool last grew


@dataclass(frozen=True)
class Decision:
    size: int
    demand: float
    reason: str = ""  # if the size is new


def decide(goal: Goal, memory: Memory, seen: Observation) -> tuple[Decision, Memory]:
    size, last, memory = seen.serving + seen.starting, memory.last or seen, _learn(goal, memory, seen)
    demand = _forecast(goal, memory, seen)
    need, reason = _need(goal, memory, seen, demand, 1.0)
    if seen.load.sequences < _CATCHING_UP * last.load.sequences:
        need = min(need, size)
    is_slow = _is_slow(goal, seen)
    if is_slow and need <= size == seen.serving == last.serving:
        need, reason = size + 1, f"its ITL is {seen.load.itl_s:.3g} s, over the target of {goal.itl_s:g} s"
    if (need := min(need, max(1, 2 * size))) <= goal.least:
        need, reason = goal.least, f"it has fewer than its minimum of {goal.least}"
    if min(need, seen.most) > size:
        return Decision(min(need, seen.most), demand, reason), replace(memory, needs=())

    enough = max(goal.least, size * is_slow, _need(goal, memory, seen, demand, _SLACK_TO_SHRINK)[0])
    needs = (*memory.needs, (seen.at, enough))
    num_older = sum(seen.at - at >= goal.scale_down_after_s for at, _ in needs)
    memory = replace(memory, needs=needs[max(0, num_older - 1) :])
    enough = max(enough, int(_percentile([need for _, need in memory.needs], _SHRINK_PERCENTILE)))
    if not num_older or seen.starting or enough >= size:
        return Decision(size, demand), memory
    smaller = max(enough, size - math.ceil(_MOST_SHRINKAGE * size))
    return Decision(
        smaller, demand, f"{enough} would have done for the last {goal.scale_down_after_s:g} s"
    ), memory


def _learn(goal: Goal, memory: Memory, seen: Observation) -> Memory:
    load, last = seen.load, memory.last or seen
    quickest = [each for each in (memory.step_s, load.quickest_step_s) if each is not None]
    step_s = min(quickest, default=None) if goal.role != "prefill" else None
    # An engine with one stream is always in a step, and yet has room for many more.
    work = max(0.0, load.busy - load.steps_per_s * (step_s or 0.0))
    arrived = max(0.0, work + (load.backlog_s - last.load.backlog_s) / goal.interval_s)
    # It is no use following changes that are over before an engine has started.
    weight = min(_MOST_WEIGHT, max(_LEAST_WEIGHT, goal.interval_s / (goal.interval_s + seen.start_s)))
    level = _smooth(max(0.0, memory.level + memory.trend) if memory.last else None, arrived, weight)
    trend = _smooth(memory.trend, level - memory.level, weight) if memory.last else 0.0
    memory = replace(memory, last=seen, step_s=step_s, level=level, trend=trend)

    # Sequences stay where they began, so just after a change their latencies say nothing of the new size.
    if seen.serving != last.serving or max(work, level) >= _MOST_UTILIZATION * seen.serving:
        return memory
    if load.itl_s is not None and goal.role != "prefill":
        unloaded_s = min(goal.itl_s, load.itl_s * (1 - work / seen.serving))
        memory = replace(memory, unloaded_itl_s=_smooth(memory.unloaded_itl_s, unloaded_s, _MOST_WEIGHT))
    busy = max(_LEAST_UTILIZATION, work / seen.serving, level / seen.serving)
    waits = (
        wait_s / (goal.ttft_s - own_s) * (1 - busy) / busy if own_s < goal.ttft_s else math.inf
        for wait_s, own_s in load.first_tokens
    )
    return replace(memory, waits=(*memory.waits, *waits)[-_MOST_WAITS:])


def _smooth(known: float | None, latest: float, weight: float) -> float:
    return latest if known is None else known + weight * (latest - known)


def _percentile(values: list[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]


def _forecast(goal: Goal, memory: Memory, seen: Observation) -> float:
    """The work that will be arriving when an engine that is started now is ready."""
    growth = max(0.0, memory.trend) * (1 + seen.start_s / goal.interval_s)
    return min(memory.level + growth, _MOST_GROWTH * memory.level)


def _need(goal: Goal, memory: Memory, seen: Observation, demand: float, slack: float) -> tuple[int, str]:
    load, most_busy = seen.load, goal.max_utilization * slack
    clearing_s = max(_CLEARING * (goal.interval_s + seen.start_s), goal.ttft_s)
    needs = [
        (demand / most_busy, f"the load would keep {demand:.1f} busy"),
        (demand + load.backlog_s / clearing_s, f"{load.backlog_s:.3g} s of prompts are waiting"),
        (load.room / most_busy, f"its sequences would fill the slots or KV blocks of {load.room:.1f}"),
    ]

    def within(name: str, utilization: float, most: float) -> None:
        utilization = max(_LEAST_UTILIZATION, utilization)
        reason = f"the load is {demand:.1f}, and each can take {utilization:.2f} within the {name} target"
        needs.append((min(most, demand / utilization), reason))

    if len(waits := [wait for wait in memory.waits if wait < math.inf]) >= _LEAST_WAITS:
        late = _LATE_SHARE - min(_LATE_SHARE / 2, 1 - len(waits) / len(memory.waits))
        within("TTFT", 1 / (1 + _percentile(waits, 1 - late) / slack), math.inf)
    if memory.unloaded_itl_s is not None:  # a stream cannot be divided, however slow it is
        within("ITL", 1 - memory.unloaded_itl_s / (goal.itl_s * slack), round(load.sequences))
    engines, reason = max(needs, key=lambda need: need[0])
    return math.ceil(engines), reason


def _is_slow(goal: Goal, seen: Observation) -> bool:
    """Whether streams miss their target while in each other's way, so that another engine would help."""
    load = seen.load
    return goal.role != "prefill" and (load.itl_s or 0.0) > goal.itl_s and load.sequences >= 2 * seen.serving
