"""The one simulated part of an engine. It answers as a worker would, after the time that one would take."""

from greenroom.cli.simulate.costs import Costs, Shape
from greenroom.cli.simulate.world import Handler, World
from greenroom.spec.block_layout import BlockLayout, LayerLayout
from greenroom.transport.messages import (
    BlocksMoved,
    BlocksPulled,
    CacheInfo,
    MoveBlocks,
    PullBlocks,
    StagingInfo,
    Step,
    StepResult,
    WorkerReady,
)
from greenroom.workers.blocks import staging_slots

ANSWER_TOKEN = 0  # in no prompt, so a trace shares just what its hash ids say


def worker_ready(costs: Costs) -> WorkerReady:
    cache, engine = costs.cache, costs.engine
    info = CacheInfo(
        cache.blocks,
        cache.block_size,
        "simulated",
        cache.longest_sequence,
        b"simulated",
        engine.step_tokens,
        engine.steps_in_flight,
        tails=cache.tails,
    )
    layout = BlockLayout("rows", info.dtype, cache.block_size, (LayerLayout(0, 0, cache.block_bytes),))
    return WorkerReady(info, StagingInfo("", "", staging_slots(info, cache.block_bytes, 1), layout))


class SimulatedWorker:
    """`machine` lists the workers that share one, this among them. With `hosts_front`, so does the front."""

    def __init__(
        self, world: World, answer: Handler, costs: Costs, machine: list["SimulatedWorker"], hosts_front: bool
    ) -> None:
        self.machine = machine
        self.busy_s = 0.0
        self.free_at = -1.0  # when the device will have done all that it was given
        self._link_free_at = 0.0
        self._world = world
        self._answer = answer
        self._costs = costs
        self._hosts_front = hosts_front

    def handle(self, message: object) -> None:
        world, costs = self._world, self._costs
        match message:
            case Step():
                self._step(message)
            case MoveBlocks(number, blocks):
                self._occupy(len(blocks) * costs.cache.block_bytes / costs.transfer.copy_bytes_per_s)
                world.at(self.free_at, self._answer, BlocksMoved(number))
            case PullBlocks(number):
                seconds = len(message.slots) * costs.cache.block_bytes / costs.transfer.link_bytes_per_s
                self._link_free_at = max(self._link_free_at, world.now) + seconds
                world.at(self._link_free_at, self._answer, BlocksPulled(number, is_whole=True))

    def _step(self, step: Step) -> None:
        costs, engine, shape = self._costs, self._costs.engine, Shape.of(step.spans)
        model_s = costs.step.seconds(shape)
        crowding = self._crowding() if engine.per_machine > 1 else 1.0
        if costs.crowded_step and crowding:
            model_s += crowding * (costs.crowded_step.seconds(shape) - model_s)
        if self._hosts_front and crowding == 1:
            model_s += costs.front.step_s + costs.front.token_s * shape.output_rows
        gap_s = engine.gap_s + engine.gap_sequence_s * len(step.spans)
        self._occupy(gap_s + model_s)
        result = StepResult(step.number, [ANSWER_TOKEN] * shape.output_rows, {}, model_s, gap_s)
        self._world.at(self.free_at, self._answer, result)

    def _crowding(self) -> float:
        """The share of the machine's other places that are at work as this step begins."""
        begins = max(self.free_at, self._world.now)
        busy = sum(other.free_at >= begins for other in self.machine if other is not self)
        return busy / (self._costs.engine.per_machine - 1)

    def _occupy(self, seconds: float) -> None:
        self.free_at = max(self.free_at, self._world.now) + seconds
        self.busy_s += seconds
