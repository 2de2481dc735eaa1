"""Where new weights come from. A broadcast is written as a checkpoint, so from there on it is a folder."""

from pathlib import Path

from greenroom.actors.steward.checks import check_announced, check_weights
from greenroom.actors.steward.desk import Desk, Steps
from greenroom.actors.steward.engines import Engines
from greenroom.spec.errors import RequestError, SetupError
from greenroom.spec.topology import SUPERVISOR, automatic_name
from greenroom.transport.actor import PeerDown, PeerUp
from greenroom.transport.messages import (
    Broadcast,
    FinishUpdate,
    JoinTrainer,
    Received,
    ReceiveTensors,
    SetHosts,
    Trainer,
    UpdateFromFolder,
)

_GRACE_S = 5.0  # for the receiver to report that its own deadline has passed
_LEAST_START_S = 60.0  # for its process, which imports torch, however short the trainer's own timeouts


class Updates:
    def __init__(self, desk: Desk, engines: Engines) -> None:
        self._desk = desk
        self._engines = engines
        self._receiver = automatic_name(desk.model, "receiver")  # which is also its host's name
        self._is_up = False
        self._trainer: Trainer | None = None  # whose group the receiver is in
        self._answer: Received | None = None
        self._draft: str | None = None  # a copy of the served weights, which broadcasts overwrite
        self._has_tensors = False

    def handle(self, message: object) -> None:
        match message:
            case PeerUp(self._receiver):
                self._is_up = True
            case PeerDown(self._receiver):
                self._is_up, self._trainer = False, None
            case Received():
                self._answer = message

    def from_folder(self, order: UpdateFromFolder) -> Steps[None]:
        self._check_able()
        self._drop_draft()
        folder = yield from self._copy(order.path, "model_path")
        yield from self._adopt(folder, order.path, order.version, "model_path")

    def join(self, trainer: Trainer) -> Steps[None]:
        desk = self._desk
        self._check_able()
        self._drop_draft()
        desk.runtime.send(SUPERVISOR, SetHosts([self._receiver], running=True))
        yield from desk.until(lambda: self._is_up, max(trainer.timeout_s, _LEAST_START_S))
        yield from self._ask(
            JoinTrainer(trainer), trainer.timeout_s, "The server could not join the trainer."
        )
        self._trainer = trainer

    def start(self) -> Steps[None]:
        self._joined()
        self._drop_draft()
        self._draft, self._has_tensors = (yield from self._copy(self._desk.ledger.folder, None)), False

    def receive(self, order: Broadcast) -> Steps[None]:
        try:
            trainer, draft = self._joined(), self._started()
            if order.source == trainer.rank or order.source >= trainer.world_size:
                raise SetupError(f"The rank {order.source} is not one of the trainer's.")
            check_announced(order.tensors, self._desk.served.checkpoint)
        except (SetupError, RequestError) as error:
            self.dismiss()
            raise (
                error if isinstance(error, RequestError) else RequestError(str(error), "update_info")
            ) from None
        timeout_s = trainer.timeout_s * len(order.tensors)
        yield from self._ask(ReceiveTensors(draft, order), timeout_s, "The broadcast failed.")
        self._has_tensors = True

    def finish(self, order: FinishUpdate) -> Steps[None]:
        folder = self._started()
        if not self._has_tensors:
            raise RequestError("No tensor has come. Call /update_weights first.", status=409)
        self._draft = None
        yield from self._adopt(folder, "the broadcast", order.version, None)

    def dismiss(self) -> None:
        """Ends the receiver's process, and with it the group. So no trainer is left waiting to be heard."""
        self._is_up, self._trainer = False, None
        self._drop_draft()
        self._desk.runtime.send(SUPERVISOR, SetHosts([self._receiver], running=False))

    def _check_able(self) -> None:
        self._engines.check_able()
        if self._desk.served.checkpoint.format == "gguf":
            raise RequestError("A GGUF model cannot take new weights. Serve its safetensors.", status=409)

    def _joined(self) -> Trainer:
        if self._trainer is None:
            raise RequestError(
                "The server is in no trainer's group. Call /init_weight_transfer_engine.", status=409
            )
        return self._trainer

    def _started(self) -> str:
        if self._draft is None:
            raise RequestError("No update is under way, or it failed. Call /start_weight_update.", status=409)
        return self._draft

    def _ask(self, question: object, timeout_s: float, failure: str) -> Steps[None]:
        self._answer = None
        self._desk.runtime.send(self._receiver, question)
        yield from self._desk.until(lambda: self._answer or not self._is_up, timeout_s + _GRACE_S)
        silence = "The time ran out." if self._is_up else "The receiver is not running. See the server's log."
        if problem := (self._answer or Received(silence)).error:
            self.dismiss()
            raise RequestError(f"{failure} {problem}", status=502)

    def _copy(self, source: str, param: str | None) -> Steps[str]:
        desk, served = self._desk, Path(self._desk.ledger.folder)
        return desk.job(lambda: desk.shelf.copy_weights(Path(source), served), param)

    def _adopt(self, folder: str, origin: str, version: str | None, param: str | None) -> Steps[None]:
        desk, served = self._desk, self._desk.served
        try:
            yield from desk.job(lambda: check_weights(Path(folder), served.checkpoint, served.worker.backend))
        except RequestError as error:
            desk.discard(folder)
            reason = error.message.replace(folder, origin)
            raise RequestError(f"Cannot use the weights of {origin}. {reason}", param) from None
        yield from self._engines.adopt(folder, version)

    def _drop_draft(self) -> None:
        if self._draft:
            self._desk.discard(self._draft)
        self._draft = None
