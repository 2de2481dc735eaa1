"""One simulated run, from its settings to its figures."""

import gc
from dataclasses import dataclass
from typing import Any

from greenroom.cli.simulate.clients import Clients, Targets
from greenroom.cli.simulate.cluster import Cluster, deployment
from greenroom.cli.simulate.costs import Costs
from greenroom.cli.simulate.figures import summarize
from greenroom.cli.simulate.fleets import ROUTER, TOKENIZER
from greenroom.cli.simulate.trace import Arrival
from greenroom.cli.simulate.world import World
from greenroom.spec import clock
from greenroom.spec.options import BatchOptions, RoutingOptions
from greenroom.spec.topology import Topology

START_S = 60.0  # for an engine that the planner adds
_COLLECT_EVERY = 100_000  # objects. The usual 700 would walk a fleet's token lists over and over


@dataclass(frozen=True)
class Scenario:
    """All but the engines."""

    load: list[Arrival]
    costs: Costs
    batch: BatchOptions
    routing: RoutingOptions
    percentile: float
    start_s: float = START_S

    @property
    def targets(self) -> Targets:
        return Targets(self.routing.ttft_target_s, self.routing.itl_target_s, self.percentile)


def simulate(scenario: Scenario, fleet: Topology, gives_up: bool = False) -> dict[str, Any]:
    world, thresholds = World(), gc.get_threshold()
    gc.set_threshold(_COLLECT_EVERY)
    try:
        with clock.simulated(lambda: world.now):
            plan = deployment(fleet, scenario.batch, scenario.routing)
            cluster = Cluster(world, plan, scenario.costs, scenario.start_s)
            clients = Clients(world, ROUTER, scenario.load, scenario.costs.front, scenario.targets, gives_up)
            world.handlers[TOKENIZER] = clients.handle
            world.run()
    finally:
        gc.set_threshold(*thresholds)
    assert world.is_over, "some requests were left waiting for ever"
    return summarize(clients, cluster, scenario.targets, world.now)
