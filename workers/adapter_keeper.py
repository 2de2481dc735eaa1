"""Brings the LoRA adapters of a worker or a rank into line with its orders, without holding up a step."""

import contextlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from greenroom.spec.adapter import read_adapter
from greenroom.spec.errors import SetupError
from greenroom.spec.options import Deployment
from greenroom.transport.actor import Runtime
from greenroom.transport.messages import AdaptersHeld, HoldAdapters

if TYPE_CHECKING:
    from greenroom.workers.adapters.bank import Adapters
    from greenroom.workers.adapters.prepared import Prepared


@dataclass(frozen=True)
class Read:
    order: HoldAdapters
    prepared: "list[Prepared]"
    errors: dict[str, str]


class AdapterKeeper:
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        self._runtime = runtime
        self._scheduler = deployment.topology.peer(runtime.name, "scheduler")
        self._first = deployment.model_of(runtime.name).adapters
        self._bank: Adapters | None = None
        self._orders: list[HoldAdapters] = []  # the one under way, and the latest since

    def start(self, bank: "Adapters | None") -> None:
        """Loads the command line's, so that one which does not fit the model stops the server's start."""
        self._bank = bank
        for name, adapter in self._first.items():
            if bank is not None and _is_unchanged(Path(adapter.folder), adapter.id):
                try:
                    bank.install(bank.prepare(Path(adapter.folder)))
                except SetupError as error:
                    raise SetupError(f"Cannot load the adapter {name!r} of --lora-modules. {error}") from None

    def handle(self, message: object) -> None:
        match message:
            case HoldAdapters() if self._orders:
                self._orders[1:] = [message]
            case HoldAdapters():
                self._orders = [message]
                self._runtime.run_side_job(partial(self._read, message), "adapters")
            case Read():  # behind every step that was sent before its order
                self._runtime.run_job(partial(self._install, message))
            case AdaptersHeld():
                self._runtime.send(self._scheduler, message)
                waiting, self._orders = self._orders[1:], []
                for order in waiting:
                    self.handle(order)

    def _read(self, order: HoldAdapters) -> Read:
        bank, read = self._bank, Read(order, [], {})
        for id, folder in order.folders.items():
            try:
                if bank is None:
                    raise SetupError(f"{self._runtime.name} was started without --enable-lora.")
                if id not in bank:
                    if (prepared := bank.prepare(Path(folder))).id != id:
                        raise SetupError(f"{folder} holds another adapter than the one that was loaded.")
                    read.prepared.append(prepared)
            except (SetupError, OSError) as error:
                read.errors[id] = " ".join(str(error).splitlines())
        return read

    def _install(self, read: Read) -> AdaptersHeld:
        bank, errors = self._bank, dict(read.errors)
        if bank is not None:
            for id in set(bank.ids).difference(read.order.folders):
                bank.drop(id)
            for prepared in read.prepared:
                try:
                    bank.install(prepared)
                except SetupError as error:
                    errors[prepared.id] = " ".join(str(error).splitlines())
        return AdaptersHeld(
            self._runtime.name, read.order.number, [] if bank is None else list(bank.ids), errors
        )


def _is_unchanged(folder: Path, id: str) -> bool:
    """If not, this is a restart, and the steward's order will name a copy."""
    with contextlib.suppress(SetupError, OSError):
        return read_adapter(folder).content_id() == id
    return False
