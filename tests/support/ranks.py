"""An engine whose ranks are threads of this process, joined by real gloo groups, without actors."""

import queue
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from msgspec.structs import replace

from greenroom.actors.scheduler.scheduler import Scheduler
from greenroom.cli.hub import find_checkpoint
from greenroom.kv.shards import Shards
from greenroom.spec.cache_shape import shape_cache
from greenroom.spec.options import BatchOptions, WorkerOptions
from greenroom.spec.parallel import Share
from greenroom.workers.lone_sequence import LoneSequence
from greenroom.workers.parallel.collectives import Collectives
from greenroom.workers.parallel.moves import SharedMover
from greenroom.workers.parallel.ops import on_rank
from greenroom.workers.patience import Patience
from greenroom.workers.startup import start_runner
from support.engine import Engine


class RankedEngine(Engine):
    def __init__(self, path, layout, batch=None, timeout_s=60, **options):
        self.checkpoint, self.layout = find_checkpoint(str(path)), layout
        self.batch = batch or BatchOptions()
        shares = [Share(layout, rank) for rank in range(layout.num_ranks)]
        self.groups = [Collectives(share, Patience()) for share in shares]
        self.runners, caches = zip(*map(partial(self._start, options), shares, self.groups), strict=True)
        self.runner = self.runners[0]
        self.cache = replace(caches[0], num_blocks=min(cache.num_blocks for cache in caches))
        self.scheduler = Scheduler(self.batch, self.cache)
        self._threads = [ThreadPoolExecutor(1) for _ in shares]
        store_at = ("127.0.0.1", self.groups[0].listen("127.0.0.1", 60))
        self.on_all(lambda rank: self.groups[rank].connect(store_at, "127.0.0.1", timeout_s, "cpu", True))
        self._running, self._followed = deque(), [queue.SimpleQueue() for _ in shares]
        self.most_in_flight = 0

    def _start(self, options, share, group):
        worker = WorkerOptions(**{"kv_cache_bytes": 32 << 20, "threads": 1, "share": share} | options)
        wrap = partial(on_rank, config=self.checkpoint.config, share=share, group=group)
        return start_runner(self.checkpoint, worker, self.batch, wrap=wrap)

    def on_all(self, job):
        return [each.result() for each in [thread.submit(job, n) for n, thread in enumerate(self._threads)]]

    def logits(self, tokens, chunk=100, first=0):
        def compute(rank):
            runner, rows = self.runners[rank], []
            for span in LoneSequence(runner, self.cache, tokens).spans(
                first, len(tokens), chunk, has_outputs=True
            ):
                if count := len(runner.executor.run([span])[0]):
                    rows.append(runner.executor.logits(count).copy())
            return rows

        return np.concatenate(self.on_all(compute)[0])

    def step(self, drafts=None):
        while not self.scheduler.busy and (step := self.scheduler.schedule(drafts)):
            self._tell_others(
                lambda rank, step=step: self._followed[rank].put(self.runners[rank].follow(step))
            )
            self._running.append(self._threads[0].submit(self.runner.run, step))
        self.most_in_flight = max(self.most_in_flight, len(self._running))
        if not self._running:
            return None
        result = self._running.popleft().result()
        self._tell_others(lambda rank: self.runners[rank].adopt(self._followed[rank].get_nowait(), result))
        return self.scheduler.confirm(result)

    def _tell_others(self, job):
        for rank, thread in list(enumerate(self._threads))[1:]:
            thread.submit(job, rank).add_done_callback(lambda done: done.result())

    def move(self, blocks, data=None):
        """Imports whole blocks from `data`, or else exports them."""
        config, cache = self.checkpoint.config, self.cache
        shards = Shards(
            config, shape_cache(config.cache_stores, cache.block_size, cache.dtype), self.layout, "pages"
        )
        whole = np.zeros((len(blocks), shards.layout.size), np.uint8) if data is None else data

        def move(rank):
            mover = SharedMover(self.runners[rank].executor, shards, rank, self.groups[rank])
            if rank:
                mover.follow(blocks, to_cache=data is not None)
            else:
                (mover.export_blocks if data is None else mover.import_blocks)(blocks, list(whole))

        self.on_all(move)
        return shards.layout, whole
