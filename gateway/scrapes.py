"""One set of metrics for all the gateways on a port, whichever of them a scrape reaches.

The first of them keeps the sums, and the others hand over what they have counted since it last asked. So no
counter falls when one of those restarts.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from greenroom.gateway.console.figures import figures
from greenroom.gateway.engines import Engines
from greenroom.gateway.errors import Json
from greenroom.gateway.fleet_metrics import fleet_families
from greenroom.gateway.metrics import Metrics
from greenroom.gateway.peers import Peers
from greenroom.spec.errors import RequestError

_PATIENCE_S = 2.0  # for a frozen gateway, whose counts then come with a later scrape


class _Families(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class Scrapes:
    def __init__(self, metrics: Metrics, engines: Engines, peers: Peers, on_port: list[str]) -> None:
        self._metrics = metrics
        self._engines = engines
        self._peers = peers
        self._keeper, *self._others = on_port
        self._gathered: dict[str, float] = defaultdict(float)  # from the others, by series
        self._handed_over: dict[str, float] = {}
        self._gathering: set[asyncio.Task[None]] = set()
        peers.offer(self._render, self._figures, self._hand_over)

    async def render(self) -> bytes:
        return await self._peers.call(self._keeper, self._render)

    async def figures(self) -> dict[str, Json]:
        return await self._peers.call(self._keeper, self._figures)

    async def _render(self) -> bytes:
        await self._gather_all()
        fleet = fleet_families(*await self._engines.survey())
        return generate_latest(_Families([*self._summed(), *fleet]))

    async def _figures(self) -> dict[str, Json]:
        await self._gather_all()
        return figures(self._summed())

    async def _gather_all(self) -> None:
        if asked := {asyncio.create_task(self._gather(gateway)) for gateway in self._others}:
            self._gathering = {task for task in self._gathering if not task.done()} | asked
            await asyncio.wait(asked, timeout=_PATIENCE_S)

    async def _gather(self, gateway: str) -> None:
        with contextlib.suppress(RequestError):  # it is down
            for series, count in (await self._peers.call(gateway, self._hand_over)).items():
                self._gathered[series] += count

    def _hand_over(self) -> dict[str, float]:
        counting = (family for family in self._metrics.collect() if family.type in ("counter", "histogram"))
        samples = (sample for family in counting for sample in family.samples)
        now = {
            _series(each): each.value for each in samples if each.value and not each.name.endswith("_created")
        }
        before, self._handed_over = self._handed_over, now
        return {series: count - before.get(series, 0.0) for series, count in now.items()}

    def _summed(self) -> Iterator[Metric]:
        for family in self._metrics.collect():
            if self._gathered:
                family.samples = [
                    sample._replace(value=sample.value + self._gathered.get(_series(sample), 0.0))
                    for sample in family.samples
                ]
            yield family


def _series(sample: Sample) -> str:
    return repr((sample.name, sorted(sample.labels.items())))
