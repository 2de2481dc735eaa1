"""The real router between scripted engines. Only its own work is timed: decoding, handling and encoding."""

import itertools
import random
import time
from collections.abc import Iterable

import msgspec

from greenroom.actors.router.actor import Router
from greenroom.cli.simulate.cluster import deployment
from greenroom.cli.simulate.fleets import ROUTER, TOKENIZER, fleet_of_counts
from greenroom.cli.simulate.world import SimulatedRuntime, World
from greenroom.kv.events import DEVICE
from greenroom.kv.feed import hints
from greenroom.kv.keys import chain, scope_key
from greenroom.spec.options import BatchOptions, RoutingOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.topology import Role
from greenroom.transport.actor import PeerUp
from greenroom.transport.links import Envelope, decode_message
from greenroom.transport.messages import (
    PROTOCOL_VERSION,
    BlockChange,
    BlockEvents,
    CacheInfo,
    EngineStats,
    EngineStatus,
    Output,
    Outputs,
    Submit,
)

STREAMS = 8  # open on each engine that decodes
PROMPT, PREFIXES = 2048, 16  # half of a prompt is one of these
TITLE = (
    f"The router, for each second of its own CPU time, with {STREAMS} streams on each engine that decodes.\n"
    f"A placement is a prompt of {PROMPT:,} tokens, its cache events, and an answer of one token."
)
_CACHE = CacheInfo(1 << 16, 16, "float16", 1 << 30, b"model")
_STATS = EngineStats(STREAMS, 0, 0.5, steps=1, model_s=0.02, token_s=1e-4)
_AT_ONCE = 8  # placements between two readings of the clock


class Rig(World):
    def __init__(self, counts: dict[Role, int]) -> None:
        super().__init__()
        self.cpu_s = 0.0
        self.tokens = 0  # that have reached the tokenizer
        self._sent: list[tuple[str, object]] = []
        self._encode = msgspec.msgpack.Encoder().encode
        self._ids = itertools.count()
        self._random = random.Random(0)
        self._prefixes = [self._tokens() for _ in range(PREFIXES)]
        fleet = fleet_of_counts(counts)
        engines = {f"{name}.scheduler": (name, spec.role) for name, spec in fleet.engines.items()}
        self._event_numbers = {scheduler: itertools.count() for scheduler in engines}
        plan = deployment(fleet, BatchOptions(), RoutingOptions())
        self._router = Router(SimulatedRuntime(self, ROUTER), plan)
        for peer in (TOKENIZER, *engines):
            self._router.handle(PeerUp(peer))
        self.deliver(
            EngineStatus(each, *engine, 0.0, _CACHE, 128, lends=True) for each, engine in engines.items()
        )
        self.deliver(self._events(scheduler, []) for scheduler in engines)

        self._streams: dict[str, list[int]] = {}  # attempts, by scheduler
        self._lengths: dict[int, int] = {}
        count = STREAMS * sum(role != "prefill" for _, role in engines.values())
        for scheduler, attempt in self._submit([[token] for token in range(count)], 1 << 20):
            self._streams.setdefault(scheduler, []).append(attempt.sequence_id)
            self._lengths[attempt.sequence_id] = 0
        self.step(STREAMS)

    def send(self, to: str, message: object) -> None:
        self._frame(to, message)
        self._sent.append((to, message))

    def deliver(self, messages: Iterable[object]) -> list[tuple[str, object]]:
        frames, self._sent = [self._frame(ROUTER, message) for message in messages], []
        open_envelope, handle = msgspec.msgpack.Decoder(Envelope).decode, self._router.handle
        began = time.thread_time()
        for frame in frames:
            handle(decode_message(open_envelope(frame).body))
        self.cpu_s += time.thread_time() - began
        self.tokens += sum(len(each.outputs) for _, each in self._sent if isinstance(each, Outputs))
        return self._sent

    def place(self) -> None:
        """Some requests from start to end. Their prefixes stay in the caches, and the rest is evicted."""
        prompts = [self._random.choice(self._prefixes) + self._tokens() for _ in range(_AT_ONCE)]
        messages: list[object] = []
        for scheduler, attempt in self._submit(prompts, 1):
            keys = chain(scope_key(_CACHE.model_key, "", ""), attempt.token_ids, _CACHE.block_size)
            stored, own = BlockChange(DEVICE, True, hints(keys)), hints(keys[len(keys) // 2 :])
            for holder in {scheduler, attempt.source.scheduler if attempt.source else scheduler}:
                messages.append(self._events(holder, [stored, BlockChange(DEVICE, False, own)]))
            messages.append(Outputs([Output(attempt.sequence_id, 0, [1000], "length")], _STATS, scheduler))
        self.deliver(messages)

    def step(self, batch: int) -> None:
        """A token for every stream, `batch` in a message."""
        messages = []
        for scheduler, attempts in self._streams.items():
            outputs = [Output(attempt, self._lengths[attempt], [1000]) for attempt in attempts]
            messages += [
                Outputs(outputs[i : i + batch], _STATS, scheduler) for i in range(0, len(outputs), batch)
            ]
        self._lengths = {attempt: length + 1 for attempt, length in self._lengths.items()}
        self.deliver(messages)

    def _submit(self, prompts: list[list[int]], max_tokens: int) -> list[tuple[str, Submit]]:
        sent = self.deliver(
            Submit(next(self._ids), prompt, SamplingParams(), max_tokens) for prompt in prompts
        )
        return [(to, message) for to, message in sent if isinstance(message, Submit)]

    def _events(self, scheduler: str, changes: list[BlockChange]) -> BlockEvents:
        return BlockEvents(scheduler, next(self._event_numbers[scheduler]), changes)

    def _tokens(self) -> list[int]:
        return self._random.choices(range(50_000), k=PROMPT // 2)

    def _frame(self, to: str, message: object) -> bytes:
        return self._encode((PROTOCOL_VERSION, "host", 1, 1, 1000, to, message))


def _rate(rig: Rig, batch: int | None, seconds: float) -> float:
    """Of tokens, or with no batch, of placements."""
    rig.cpu_s, rig.tokens = 0.0, 0
    while rig.cpu_s < seconds:
        rig.step(batch) if batch else rig.place()
    return rig.tokens / rig.cpu_s


def measure(sizes: list[int], seconds: float) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for size in sizes:
        layouts: list[dict[Role, int]] = [{"both": size}, {"prefill": size // 2, "decode": size - size // 2}]
        for counts in layouts:
            rig = Rig(counts)
            rows.append(
                {
                    "Engines": ", ".join(f"{count:,} {role}" for role, count in counts.items()),
                    "Placements/s": _rate(rig, None, seconds),
                    f"Tokens/s, {STREAMS} a step": _rate(rig, STREAMS, seconds),
                    "Tokens/s, 1 a step": _rate(rig, 1, seconds),
                }
            )
    return rows
