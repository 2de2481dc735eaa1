"""Which sequences make an encoder's next step. Each goes in whole, and ends with that step."""

import heapq
import itertools
import time
from dataclasses import dataclass

from greenroom.spec.options import BatchOptions
from greenroom.transport.messages import (
    Action,
    Admitted,
    EncodeResult,
    EncodeStep,
    EngineStats,
    Output,
    Submit,
)
from greenroom.transport.tracing import record_span


@dataclass(frozen=True, slots=True)
class Queued:
    submit: Submit
    place: tuple[int, int, int]  # priority, arrival, sequence id
    arrived_at: float


class EncoderQueue:
    def __init__(self, options: BatchOptions) -> None:
        self._options = options
        self._arrivals = itertools.count()
        self._waiting: dict[int, Queued] = {}
        self._held: dict[int, Queued] = {}
        self._places: list[tuple[int, int, int]] = []  # a heap. Those not waiting go as they surface
        self._running: list[Queued] = []
        self._on_trial: int | None = None  # the one sequence that may run
        self._scheduled_at = 0.0
        self._steps = 0
        self._model_s = 0.0

    @property
    def has_steps_in_flight(self) -> bool:
        return bool(self._running)

    def submit(self, submit: Submit) -> None:
        place = (submit.priority, next(self._arrivals), submit.sequence_id)
        self._enqueue(Queued(submit, place, time.monotonic()))

    def control(self, sequence_id: int, action: Action) -> None:
        """One that is running just finishes. If it was aborted, the router drops its output."""
        queued = self._waiting.pop(sequence_id, None) or self._held.pop(sequence_id, None)
        if queued and action == "resume":
            self._enqueue(queued)
        elif queued and action == "hold":
            self._held[sequence_id] = queued

    def isolate(self, sequence_id: int | None) -> None:
        self._on_trial = sequence_id

    def abort_all(self) -> None:
        self._on_trial = None
        self._waiting.clear()
        self._held.clear()
        self._places.clear()

    def schedule(self) -> EncodeStep | None:
        """Nothing overtakes a sequence that does not fit, and one that exceeds the budget goes alone."""
        if self._running:
            return None
        sequences: list[tuple[list[int], int | None]] = []
        room, self._scheduled_at = self._options.max_num_batched_tokens, time.monotonic()
        places = self._places if self._on_trial is None else [(0, 0, self._on_trial)]
        while places and len(sequences) < self._options.max_num_seqs:
            if queued := self._waiting.get(places[0][-1]):
                submit = queued.submit
                room -= len(submit.token_ids)
                if room < 0 and sequences:
                    break
                del self._waiting[submit.sequence_id]
                self._running.append(queued)
                sequences.append((submit.token_ids, submit.second_segment))
            heapq.heappop(places)
        return EncodeStep(sequences) if sequences else None

    def confirm(self, result: EncodeResult) -> list[Output]:
        finished, self._running = self._running, []
        self._steps += 1
        self._model_s += result.model_s
        return [self._finish(queued, vector) for queued, vector in zip(finished, result.vectors, strict=True)]

    def take_stats(self) -> EngineStats:
        stats = EngineStats(
            len(self._running), len(self._waiting), 0.0, steps=self._steps, model_s=self._model_s
        )
        self._steps, self._model_s = 0, 0.0
        return stats

    def _finish(self, queued: Queued, vector: bytes) -> Output:
        submit = queued.submit
        record_span("scheduler.queue", submit.trace, queued.arrived_at, self._scheduled_at)
        record_span("engine.prefill", submit.trace, self._scheduled_at, tokens=len(submit.token_ids))
        admitted = Admitted(0, self._scheduled_at - queued.arrived_at)
        return Output(submit.sequence_id, 0, [], "stop", admitted=admitted, vector=vector)

    def _enqueue(self, queued: Queued) -> None:
        self._waiting[queued.submit.sequence_id] = queued
        heapq.heappush(self._places, queued.place)
