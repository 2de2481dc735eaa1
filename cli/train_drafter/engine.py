"""The server's scheduler and a runner in one process, for answering many prompts at once."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from greenroom.actors.scheduler.scheduler import Scheduler
from greenroom.spec.options import BatchOptions
from greenroom.transport.messages import CacheInfo, Step, StepResult, Submit

BATCH = BatchOptions()


def generate(
    run: Callable[[Step], StepResult], cache: CacheInfo, batch: BatchOptions, submits: Iterable[Submit]
) -> Iterator[tuple[int, list[int]]]:
    """Each sequence's id and new tokens, in the order in which they finish."""
    scheduler = Scheduler(batch, cache)
    waiting, running = iter(submits), dict[int, list[int]]()
    while True:
        for submit in itertools.islice(waiting, batch.num_slots - len(running)):
            scheduler.submit(submit)
            running[submit.sequence_id] = []
        if (step := scheduler.schedule()) is None:
            return
        for output in scheduler.confirm(run(step)):
            running[output.sequence_id] += output.token_ids
            if output.finish_reason:
                yield output.sequence_id, running.pop(output.sequence_id)
