"""A model's LoRA adapters. One gets its name only once every engine that is up holds it.

Sequences name an adapter by its content. So those under way keep theirs when its name passes to another,
and it leaves the engines after the last of them.
"""

from pathlib import Path

from greenroom.actors.steward.desk import Desk, Steps
from greenroom.spec.adapter import read_adapter
from greenroom.spec.errors import RequestError, SetupError
from greenroom.spec.options import NamedAdapter
from greenroom.transport.messages import AdaptersHeld, LoadAdapter, UnloadAdapter

_HANDOVER_S = 0.5  # for requests that a gateway took in just before an adapter was replaced


class Adapters:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._has_nodes = bool(desk.deployment.topology.nodes)

    def copy_first(self) -> dict[str, NamedAdapter]:
        """A job. With nodes, each loads those of its own command line."""
        given = self._desk.served.adapters
        if self._has_nodes:
            return given
        folders = {adapter.id: adapter.folder for adapter in given.values()}
        try:
            copies = {id: self._copy(folder) for id, folder in folders.items()}
        except RequestError as error:
            raise SetupError(f"Cannot keep the adapters of --lora-modules. {error.message}") from None
        return {name: copies[adapter.id] for name, adapter in given.items()}

    def load(self, order: LoadAdapter) -> Steps[None]:
        desk = self._desk
        self._check_loadable(order)
        copy = yield from desk.job(lambda: self._copy(order.path), "lora_path")
        yield lambda: desk.is_heard  # and so those that are no longer used have made room
        new = NamedAdapter(desk.adapter_folders.get(copy.id, copy.folder), copy.id)
        if new != copy:
            desk.discard(copy.folder)
        old = desk.ledger.adapters.get(order.name)
        desk.unnamed |= {each.id: each.folder for each in (old, new) if each}
        desk.retiring.discard(new.id)
        try:
            yield from self._distribute(new, order.path)
            desk.commit(adapters=desk.ledger.adapters | {order.name: new})
            if old and old != new:
                yield from desk.until(lambda: False, _HANDOVER_S)
        finally:
            self._retire()

    def unload(self, order: UnloadAdapter) -> None:
        desk = self._desk
        if (old := desk.ledger.adapters.get(order.name)) is None:
            raise RequestError(f"No adapter is named {order.name!r}.", "lora_name", 404)
        desk.unnamed[old.id] = old.folder
        try:
            desk.commit(adapters={name: a for name, a in desk.ledger.adapters.items() if name != order.name})
        finally:
            self._retire()

    def release_unused(self) -> None:
        desk = self._desk
        if desk.is_heard and (unused := desk.retiring.difference(desk.report.adapters_in_use)):
            desk.retiring -= unused
            for id in unused:
                desk.discard(desk.unnamed.pop(id))
            desk.direct()

    def _check_loadable(self, order: LoadAdapter) -> None:
        ledger = self._desk.ledger
        if self._has_nodes:
            raise RequestError(
                "Nodes share no folder, so they load no adapter while they run. Give each --lora-modules.",
                status=409,
            )
        if ledger.asleep:
            raise RequestError("The model is asleep, so no engine can check an adapter. Wake it.", status=409)
        if order.name in ledger.adapters and not order.may_replace:
            raise RequestError(
                f"An adapter is already named {order.name!r}. Set `load_inplace` to replace it.", "lora_name"
            )

    def _copy(self, source: str) -> NamedAdapter:
        shelf = self._desk.shelf
        read_adapter(Path(source))  # whose errors say most, and name the caller's folder
        folder = shelf.copy_adapter(Path(source))
        try:
            return NamedAdapter(folder, read_adapter(Path(folder)).content_id())
        except (SetupError, OSError):
            shelf.discard(folder)
            raise

    def _distribute(self, new: NamedAdapter, origin: str) -> Steps[None]:
        desk, most = self._desk, self._desk.served.worker.max_loras
        if len(desk.adapter_folders) > most:
            del desk.unnamed[new.id]
            desk.discard(new.folder)
            raise RequestError(
                f"The engines hold {most} adapters (--max-loras), with any that requests are still using. "
                "Unload one first. Replacing one needs room for both.",
                status=409,
            )
        desk.direct()
        if not (yield from desk.until(self._answers, desk.start_timeout_s)):
            raise RequestError("No engine was there to load the adapter.", status=503)
        for answer in self._answers():
            if new.id not in answer.ids:
                raise RequestError(answer.errors[new.id].replace(new.folder, origin), "lora_path")

    def _answers(self) -> list[AdaptersHeld]:
        """Those of all the engines that are up, or none."""
        report = self._desk.report
        is_whole = self._desk.is_heard and report.adapters.keys() == report.generations.keys()
        return list(report.adapters.values()) if is_whole else []

    def _retire(self) -> None:
        desk = self._desk
        for adapter in desk.ledger.adapters.values():
            desk.unnamed.pop(adapter.id, None)
        desk.retiring = set(desk.unnamed)
        desk.direct()
