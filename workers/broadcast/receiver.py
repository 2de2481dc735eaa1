"""The receiver writes a trainer's broadcasts into a checkpoint, a tensor at a time.

It has a process of its own, so that no engine imports torch for it or waits on a trainer.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from greenroom.spec.errors import SetupError
from greenroom.spec.options import Deployment, likely_device
from greenroom.spec.safetensors_index import index_safetensors
from greenroom.spec.tensor_types import TENSOR_TYPES
from greenroom.transport.actor import Actor, Runtime
from greenroom.transport.messages import JoinTrainer, Received, ReceiveTensors, Trainer
from greenroom.workers.broadcast.group import ARRIVED, Group, as_bytes
from greenroom.workers.parallel.process_groups import C10D, join_store


class Receiver(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        topology = deployment.topology
        self._steward = topology.peer(runtime.name, "steward")
        self._card = likely_device(deployment.worker_options(topology.peer(runtime.name, "worker")))
        self._group: Group | None = None

    def handle(self, message: object) -> None:
        match message:
            case JoinTrainer(trainer):
                self.run_job(partial(_attempt, partial(self._join, trainer)), self._steward)
            case ReceiveTensors():
                self.run_job(partial(_attempt, partial(self._receive, message)), self._steward)

    def _join(self, trainer: Trainer) -> None:
        self._group = None
        device = self._card if trainer.backend == "nccl" else "cpu"
        if trainer.backend == "nccl" and (device == "cpu" or not C10D.is_nccl_available()):
            raise SetupError("NCCL needs a GPU, and this model has none. Use gloo.")
        store = join_store(trainer.address, trainer.port, trainer.timeout_s)
        store.set(ARRIVED, "")
        self._group = Group(store, trainer.rank, trainer.world_size, device, trainer.timeout_s)

    def _receive(self, order: ReceiveTensors) -> None:
        if (group := self._group) is None:
            raise SetupError("The receiver has restarted.")
        places = index_safetensors(Path(order.folder))
        for announced in order.broadcast.tensors:
            tensor = torch.empty(announced.shape, dtype=getattr(torch, announced.dtype), device=group.device)
            group.broadcast(tensor, order.broadcast.source)
            if place := places.get(announced.name):
                data = as_bytes(tensor.cpu().to(getattr(torch, TENSOR_TYPES[place.dtype].torch_name)))
                if len(data) != place.end - place.start:
                    raise SetupError(f"The model's folder has changed: {announced.name} has another size.")
                with Path(place.path).open("r+b") as file:
                    file.seek(place.start)
                    file.write(data.numpy().data)
        if group.device != "cpu":
            tensor = data = torch.empty(0)
            torch.cuda.empty_cache()  # the engines are about to measure the card


def _attempt(work: Callable[[], None]) -> Received:
    try:
        work()
    except (SetupError, RuntimeError, OSError, ValueError) as error:
        return Received(str(error).partition("\n")[0] or type(error).__name__)
    return Received()
