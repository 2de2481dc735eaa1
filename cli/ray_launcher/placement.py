"""One life of a placement group: from asking Ray for room to giving it back."""

import asyncio
import contextlib
import logging
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from typing import Any, TypeVar

import msgspec
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from greenroom.cli.ray_launcher.groups import Group, amounts, jobs_of
from greenroom.cli.ray_launcher.job import Job, Place
from greenroom.cli.ray_launcher.keeper import Keeper

log = logging.getLogger(__name__)

_PATIENCE_S, _REMINDER_S = 2.0, 60.0  # before the log says that there is no room, and says it again
_STOP_S = 15.0  # for a node to flush its KV tiers
_INSTALL = "Install this release of Greenroom for Ray's Python on every machine."
_RemoteKeeper: Any = ray.remote(Keeper)
T = TypeVar("T")


@dataclass(frozen=True)
class Failure:
    problem: str
    setup_error: str = ""  # what a person must cure, where another try would fail alike


def machine_cpus() -> dict[str, float]:
    nodes: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call]
    return {
        node["NodeID"]: cpus for node in nodes if node["Alive"] and (cpus := node["Resources"].get("CPU"))
    }


class Placement:
    """Neither the group nor its actors are detached, so Ray ends them with the driver, however that ends."""

    def __init__(self, group: Group, template: Job) -> None:
        self._group = group
        self._template = template
        # Calls to Ray may block, and the supervisor's loop relays every token. One thread keeps their order.
        self._thread = ThreadPoolExecutor(1, f"ray-{group.name}")
        self._reservation: PlacementGroup | None = None
        self._keepers: list[Any] = []
        self._nodes: list[asyncio.Task[Failure]] = []

    async def run(self) -> Failure:
        """Returns when its first node has ended."""
        await self._reserve()
        try:
            await self._call(self._create_keepers)
            answers = await asyncio.gather(*(keeper.place.remote() for keeper in self._keepers))
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            if isinstance(error, RayTaskError) or getattr(error, "actor_init_failed", False):
                return Failure("could not start", f"{cause}\n{_INSTALL}")
            return Failure(f"lost its Ray actor as it started ({cause})")
        places = [msgspec.msgpack.decode(answer, type=Place) for answer in answers]
        if other := next((p for p in places if p.version != metadata.version("greenroom")), None):
            return Failure("could not start", f"{other.address} has Greenroom {other.version}.\n{_INSTALL}")
        jobs = jobs_of(self._template, self._group, places, await self._call(machine_cpus))
        for index, job in jobs.items():
            place, held = (
                places[index],
                amounts({"CPU": job.num_cpus} | ({"GPU": len(job.gpus)} if job.gpus else {})),
            )
            log.info(
                "Ray runs node %s at %s, with %s of its node %s",
                job.node,
                place.address,
                held,
                place.machine[:8],
            )
            self._nodes.append(asyncio.create_task(self._follow(self._keepers[index], job)))
        ended, _ = await asyncio.wait(self._nodes, return_when=asyncio.FIRST_COMPLETED)
        return ended.pop().result()

    async def remove(self, gently: bool) -> None:
        if gently and self._nodes:
            for keeper in self._keepers:
                keeper.terminate.remote()
            await asyncio.wait(self._nodes, timeout=_STOP_S)
        for node in self._nodes:
            node.cancel()
        await self._call(self._release)
        self._thread.shutdown(wait=False)

    async def _call(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)

    async def _reserve(self) -> None:
        """It waits for as long as it takes: a group that is pending is what makes Ray's autoscaler act."""
        warn_at = time.monotonic() + _PATIENCE_S
        while not await self._call(self._is_reserved):
            if time.monotonic() >= warn_at:
                warn_at += _REMINDER_S
                free, whole = (
                    await self._call(ray.available_resources),
                    await self._call(ray.cluster_resources),
                )
                log.warning(
                    "Ray has no room for %s, which needs %s (each amount on one machine). The cluster has %s "
                    "free, of %s. Waiting: add a Ray node, or ask for less with --threads or `cores`.",
                    *(self._group.name, self._group.needs, amounts(free), amounts(whole)),
                )

    def _is_reserved(self) -> bool:
        if self._reservation is None:
            self._reservation = placement_group([bundle.resources for bundle in self._group.bundles], "PACK")
        return self._reservation.wait(timeout_seconds=1)

    def _create_keepers(self) -> None:
        assert self._reservation
        for index, bundle in enumerate(self._group.bundles):
            options = _RemoteKeeper.options(
                num_cpus=bundle.num_cpus,
                num_gpus=bundle.num_gpus,
                max_concurrency=2,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._reservation, index),
            )
            self._keepers.append(options.remote())

    def _release(self) -> None:
        """Ray kills the actors with their group, and each node dies with its actor."""
        if self._reservation:
            with contextlib.suppress(RayError):
                remove_placement_group(self._reservation)

    async def _follow(self, keeper: Any, job: Job) -> Failure:
        """Copies a node's log to ours, in whole lines and with no prefix, so that JSON stays JSON."""
        try:
            await keeper.start.remote(msgspec.msgpack.encode(job))
            unfinished = b""
            while text := await keeper.read_log.remote():
                lines, end, unfinished = (unfinished + text).rpartition(b"\n")
                sys.stderr.buffer.write(lines + end)
                sys.stderr.buffer.flush()
            status, setup_error = await keeper.ending.remote()
        except RayError as error:
            return Failure(f"lost its Ray actor or machine ({type(error).__name__})")
        ending = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        return Failure(ending, setup_error or ("See the log above." if status > 0 else ""))
