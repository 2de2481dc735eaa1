"""The attention side's calls to expert workers.

An expert's output for a row depends on nothing else, and comes back unweighed. So it does not matter who
computes it, or how often: work that a worker drops, by dying or by giving an expert up, is just sent again.
"""

import itertools
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from greenroom.kernels.ops import Gating
from greenroom.kernels.weights import Array
from greenroom.spec.errors import SetupError
from greenroom.spec.options import Deployment
from greenroom.transport.actor import PeerDown, Runtime
from greenroom.transport.messages import ExpertCall, ExpertResults, Holding
from greenroom.workers.patience import Patience

log = logging.getLogger(__name__)

_MOST_RESULT_BYTES = 32 << 20  # in one message


@dataclass(eq=False)
class Errand:
    """One layer's work for one micro-batch. A pair is a row and one of its choices."""

    layer: int
    gating: Gating
    x: Array
    chosen: Array
    results: Array
    unsent: Array  # of the pairs
    num_out: int = 0  # calls
    done: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class Sent:
    errand: Errand
    worker: str
    rows: Array  # these two list its pairs, in the order of its results
    choices: Array


class ExpertCaller:
    """`call` is for the thread of the steps. All else happens in the actor's handler."""

    def __init__(self, runtime: Runtime, deployment: Deployment, patience: Patience) -> None:
        limits = deployment.topology.supervision
        self.numerics: str | None = None  # of the expert workers
        self.weights_key = b""  # its own, once they are loaded
        self._refused: set[str] = set()
        self._runtime = runtime
        self._patience = patience
        self._share = deployment.worker_options(runtime.name).share
        self._count = deployment.model_of(runtime.name).checkpoint.config.num_local_experts
        self._timeout_s = limits.hang_timeout_s + limits.failover_timeout_s
        self._holders: dict[int, dict[str, Array]] = {}  # by layer and worker: whether it has each expert
        self._errands: list[Errand] = []
        self._sent: dict[int, Sent] = {}
        self._numbers = itertools.count()

    @property
    def has_all(self) -> bool:
        """Whether every expert is held somewhere."""
        layers = self._holders.values()
        return bool(layers) and all(own and np.any(list(own.values()), axis=0).all() for own in layers)

    def call(self, layer: int, gating: Gating, x: Array, chosen: Array, results: Array) -> Callable[[], None]:
        unsent, ranks = np.ones(chosen.shape, bool), self._share.layout.tensor
        if ranks > 1:  # each takes some rows, and has zeros for the others
            unsent &= (np.arange(len(x)) % ranks == self._share.tensor_rank)[:, None]
            results[~unsent] = 0
        errand = Errand(layer, gating, x, chosen, results, unsent)
        self._runtime.send_from_job(self._runtime.name, errand)

        def wait() -> None:
            with self._patience.waiting():
                if not errand.done.wait(self._timeout_s):
                    raise SetupError(
                        f"No expert worker served layer {layer} for {self._timeout_s:g} s.", "See their logs."
                    )

        return wait

    def handle(self, message: object) -> None:
        match message:
            case Errand():
                self._errands.append(message)
                self._advance(message)
            case ExpertResults(number, rows) if sent := self._sent.pop(number, None):
                self._take(sent, rows)
            case Holding(worker, held=held) if self._accepts(message):
                for layer, experts in held.items():
                    self._holders.setdefault(layer, {})[worker] = np.isin(np.arange(self._count), experts)
                for errand in list(self._errands):
                    self._advance(errand)
            case PeerDown(worker):
                for holders in self._holders.values():
                    holders.pop(worker, None)
                for number in [number for number, sent in self._sent.items() if sent.worker == worker]:
                    self._take(self._sent.pop(number), None)

    def _accepts(self, news: Holding) -> bool:
        """The balancer gives experts only to workers that are alike, so the first with any will do."""
        if not any(news.held.values()):
            return True
        if news.weights_key in (b"", self.weights_key):
            self.numerics = self.numerics or news.numerics
            if news.numerics == self.numerics:
                return True
        if news.worker not in self._refused:
            self._refused.add(news.worker)
            log.error(
                "This engine cannot use %s, which has other weights or numerics than it began with",
                news.worker,
            )
        return False

    def _take(self, sent: Sent, rows: bytes | None) -> None:
        errand = sent.errand
        errand.num_out -= 1
        if rows is None:
            errand.unsent[sent.rows, sent.choices] = True
        else:
            errand.results[sent.rows, sent.choices] = np.frombuffer(rows, np.float32).reshape(
                len(sent.rows), -1
            )
        self._advance(errand)

    def _advance(self, errand: Errand) -> None:
        if errand.unsent.any():
            for worker, has in self._holders.get(errand.layer, {}).items():
                self._send(errand, worker, errand.unsent & has[errand.chosen])
        if not errand.num_out and not errand.unsent.any():
            self._errands.remove(errand)
            errand.done.set()

    def _send(self, errand: Errand, worker: str, pairs: Array) -> None:
        errand.unsent &= ~pairs
        used, most = np.flatnonzero(pairs.any(1)), max(1, _MOST_RESULT_BYTES // errand.results[0].nbytes)
        for first in range(0, len(used), most):
            rows = used[first : first + most]
            own, number = np.where(pairs[rows], errand.chosen[rows], np.int32(-1)), next(self._numbers)
            places, choices = np.nonzero(own >= 0)
            order = np.argsort(own[places, choices], kind="stable")
            self._sent[number] = Sent(errand, worker, rows[places[order]], choices[order])
            errand.num_out += 1
            data = errand.x[rows].tobytes(), own.tobytes()
            self._runtime.send(
                worker, ExpertCall(self._runtime.name, number, errand.layer, errand.gating, *data)
            )
