"""The deployment file, which each host reads as it starts. It names the weights that engines are to load.

The supervisor rewrites it and kills a model's engines in one turn of its loop, so no two hosts that are
alive together differ in their weights.
"""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from greenroom.actors.run_folder import DEPLOYMENT_FILE
from greenroom.spec.errors import SetupError
from greenroom.spec.options import Deployment
from greenroom.spec.relaunching import relaunched_hosts
from greenroom.spec.safetensors_index import index_safetensors
from greenroom.transport.messages import Relaunch


class Launches:
    def __init__(self, deployment: Deployment, folder: Path) -> None:
        self._first = self._deployment = replace(deployment, run_folder=str(folder))
        self._path = folder / DEPLOYMENT_FILE
        self._orders: dict[str, Relaunch] = {}  # by model
        self._write(self._first)

    def apply(self, order: Relaunch) -> set[str]:
        """Returns the hosts that must now end. After an error, nothing has changed."""
        known = self._orders.get(order.model, Relaunch(order.model, 0, "", False))
        if (order.generation, order.is_asleep) == (known.generation, known.is_asleep):
            return set()
        if order.generation != known.generation:
            self._write(self._with_weights(order))
        self._orders[order.model] = order
        return relaunched_hosts(self._first, order.model)

    def of_host(self, host: str) -> Relaunch | None:
        orders = self._orders.values()
        return next((order for order in orders if host in relaunched_hosts(self._first, order.model)), None)

    def _with_weights(self, order: Relaunch) -> Deployment:
        first, now = self._first, self._deployment
        model, parts = first.models[order.model], first.topology.serving(order.model, "worker", "rank")
        workers = {name: first.worker_options(name) for name in parts}
        if order.generation:
            tensors = index_safetensors(Path(order.folder))
            checkpoint = replace(model.checkpoint, path=order.folder, tensors=tensors)
            model = replace(model, checkpoint=checkpoint, generation=order.generation)
            # Each version would leave a packed copy, and push other models' out.
            workers = {name: replace(options, weight_cache="off") for name, options in workers.items()}
        return replace(now, models=now.models | {order.model: model}, workers=now.workers | workers)

    def _write(self, deployment: Deployment) -> None:
        try:
            (draft := self._path.with_suffix(".new")).write_bytes(msgspec.msgpack.encode(deployment))
            draft.replace(self._path)
        except OSError as error:
            raise SetupError(f"Cannot write {self._path}: {error.strerror}.", "Free some space.") from None
        self._deployment = deployment
