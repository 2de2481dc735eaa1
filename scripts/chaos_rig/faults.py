"""The faults, and their pacing: each waits for its own wave of streams to be part of the way through."""

import asyncio
import contextlib
import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import TextIO

import psutil
from launch import ServerError

from chaos_rig.cluster import DRAFTERS, ENGINES, OFFLOADER, Cluster
from chaos_rig.streams import Stream
from greenroom.cli.bench.client import open_session

# In hang timeouts. A short one ends before it is noticed, and a long one about then or well after.
_SHORT, _LONG = (0.1, 0.6), (1.0, 2.5)
_OPEN_WAVES = 2  # that may be unfinished when the next is sent
_POLL_S = 0.02


@dataclass(frozen=True)
class Fault:
    action: str  # kill, freeze, cut (a node from all others) or split (the engines' nodes from each other)
    host: str
    length: float  # in hang timeouts
    after: float  # this share of its wave's tokens

    @property
    def name(self) -> str:
        return self.action if not self.length else f"{'long' if self.length >= 1 else 'short'} {self.action}"


def _deal(rng: random.Random, cards: list[str]) -> Iterator[str]:
    """Like a shuffled deck, so that even a short run sees every one."""
    while True:
        yield from rng.sample(cards, len(cards))


def plan_faults(count: int, seed: int, partitions: bool) -> list[Fault]:
    rng = random.Random(f"{seed}/faults")
    kinds = ["kill", "kill", "short freeze", "long freeze"]
    kinds += ["short cut", "long cut", "short split", "long split"] if partitions else []
    engines, hosts = _deal(rng, list(ENGINES)), _deal(rng, [*ENGINES, *ENGINES, *DRAFTERS, OFFLOADER])
    faults = []
    for kind in itertools.islice(_deal(rng, kinds), count):
        span, _, action = kind.rpartition(" ")
        host = next(hosts if action in ("kill", "freeze") else engines)
        length = rng.uniform(*(_LONG if span == "long" else _SHORT)) if span else 0.0
        # Blocks are on the move when a wave begins, so that is when a fault can catch a transfer.
        is_early = rng.random() < 0.3 or host == "prefill" or action == "split"
        faults.append(Fault(action, host, length, 0.0 if is_early else rng.uniform(0, 0.4)))
    return faults


class Storm:
    def __init__(self, cluster: Cluster, patience_s: float, log: TextIO) -> None:
        self.landed: Counter[str] = Counter()
        self.num_among_streams = 0
        self._cluster, self._patience_s, self._log = cluster, patience_s, log
        self._streams: list[Stream] = []
        self._progressed = asyncio.Event()
        self._last_progress = time.monotonic()
        self._repairs: list[asyncio.Task[None]] = []
        self._is_partitioned = False

    async def run(self, streams: list[Stream], references: list[Stream], faults: list[Fault]) -> list[str]:
        """Returns what kept it from reaching the end, if anything did."""
        self._streams = streams
        readers: list[asyncio.Task[None]] = []
        edges = [len(streams) * index // len(faults) for index in range(len(faults) + 1)]
        async with open_session({}, None) as session:
            try:
                for host in (*ENGINES, *DRAFTERS, OFFLOADER):
                    await self._victim(host)  # a launcher gives up on a host that dies in its first start
                self._note()
                for fault, (first, end) in zip(faults, itertools.pairwise(edges), strict=True):
                    wave = streams[first:end]
                    await self._prepare(fault, most_open=_OPEN_WAVES * len(wave))
                    url = self._cluster.front.url
                    readers += [asyncio.create_task(each.read(session, url, self._note)) for each in wave]
                    await self._reach(wave, fault.after * sum(map(_length, wave, references[first:end])))
                    await self._strike(fault)
                await self._until(lambda: all(each.done() for each in readers), "the last streams to end")
                await asyncio.gather(*readers)
            except ServerError as error:
                return [str(error)]
            finally:
                for reader in readers:
                    reader.cancel()
                await asyncio.gather(*self._repairs)
        return []

    def _note(self) -> None:
        self._last_progress = time.monotonic()
        self._progressed.set()

    def _num_open(self) -> int:
        return sum(each.state == "open" for each in self._streams)

    async def _until(self, condition: Callable[[], object], what: str) -> None:
        while not condition():
            if time.monotonic() - self._last_progress > self._patience_s:
                raise ServerError(
                    f"Nothing happened for {self._patience_s} s while waiting for {what}. "
                    f"The engines: {list(self._cluster.engines().values())}"
                )
            self._progressed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._progressed.wait(), _POLL_S)

    async def _prepare(self, fault: Fault, most_open: int) -> None:
        """Only the victim must be well, so faults overlap, and at times no engine is up."""
        await self._until(lambda: self._num_open() <= most_open, "earlier streams to end")
        if fault.action in ("cut", "split"):
            await self._until(lambda: not self._is_partitioned, "the last partition to heal")
        await self._victim(fault.host)
        self._note()

    async def _victim(self, host: str) -> psutil.Process:
        deadline = time.monotonic() + self._patience_s
        while not (process := await asyncio.to_thread(self._cluster.running, host)):
            if time.monotonic() > deadline:
                raise ServerError(f"The host {host} did not come back within {self._patience_s} s.")
            await asyncio.sleep(5 * _POLL_S)
        return process

    async def _reach(self, wave: list[Stream], num_tokens: float) -> None:
        def is_reached() -> bool:
            has_ended = all(each.state not in ("unsent", "open") for each in wave)
            return has_ended or sum(each.num_tokens for each in wave) > num_tokens

        await self._until(is_reached, "the streams to go on")

    async def _strike(self, fault: Fault) -> None:
        network, seconds = self._cluster.network, fault.length * self._cluster.hang_timeout_s
        switch: Callable[[bool], None]
        if network and fault.action == "cut":
            switch = partial(self._partition, partial(network.cut_off, fault.host))
        elif network and fault.action == "split":
            switch = partial(self._partition, partial(network.separate, list(ENGINES)))
        else:
            switch = partial(_signal, await self._victim(fault.host), fault.action)
        switch(True)
        self.landed[fault.name] += 1
        self.num_among_streams += self._num_open() > 0
        self._write(f"{fault.name} {fault.host} for {seconds:.2f} s, with {self._num_open()} streams open")

        async def repair() -> None:
            await asyncio.sleep(seconds)
            switch(False)
            self._write(f"end of the {fault.name} {fault.host}")

        if fault.length:
            self._repairs.append(asyncio.create_task(repair()))

    def _partition(self, switch: Callable[[bool], None], is_on: bool) -> None:
        switch(is_on)
        self._is_partitioned = is_on

    def _write(self, line: str) -> None:
        print(f"{datetime.now():%H:%M:%S.%f} {line}", file=self._log, flush=True)


def _length(stream: Stream, reference: Stream) -> int:
    return min(reference.num_tokens, stream.request.hangs_up_after or reference.num_tokens)


def _signal(process: psutil.Process, action: str, is_on: bool) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):  # the supervisor kills a host that it finds frozen
        if action == "kill":
            process.kill()
        elif is_on:
            process.suspend()
        else:
            process.resume()
