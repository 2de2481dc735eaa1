"""For a trainer: sends its weights to a server.

sender = WeightSender("http://127.0.0.1:8000", admin_key)
sender.send(model.state_dict(), version="step-1")
"""

import json
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from greenroom.workers.broadcast.group import ARRIVED, Group
from greenroom.workers.parallel.process_groups import serve_store

_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # the admin key goes to no proxy
_POLL_S = 0.02
_LAST_WORD_S = 5.0  # for the server to say why a collective failed


class UpdateError(RuntimeError):
    """The server refused or failed an order. Its weights are those that it had."""


class WeightSender:
    def __init__(
        self,
        url: str,
        admin_key: str,
        *,
        model: str | None = None,
        address: str = "127.0.0.1",
        port: int = 0,
        device: str = "cpu",
        timeout_s: float = 120.0,
    ) -> None:
        """The server reaches this process at `address`. A `device` such as "cuda:1" chooses NCCL."""
        self._url = url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {admin_key}", "Content-Type": "application/json"}
        self._model = model
        self._address, self._port, self._device, self._timeout_s = address, port, device, timeout_s
        self._store: Any = None
        self._group: Group | None = None

    def post(self, path: str, body: object = None, **query: object) -> Any:
        """Any of the server's orders, such as `post("/pause", mode="wait")`."""
        query |= {"model": self._model} if self._model else {}
        url = f"{self._url}{path}?{urllib.parse.urlencode(query, doseq=True)}"
        request = urllib.request.Request(url, json.dumps(body or {}).encode(), self._headers)
        try:
            with _HTTP.open(request) as response:
                return json.load(response) if response.headers.get_content_subtype() == "json" else None
        except urllib.error.HTTPError as error:
            raise UpdateError(f"{path}: {error.code} {error.read().decode(errors='replace')}") from None

    def send(self, tensors: Mapping[str, torch.Tensor], version: str | None = None) -> str:
        """Returns the version's name once it serves. Tensors that are left out keep their values.

        They are named as in the checkpoint. After an error, the next call connects afresh.
        """
        try:
            self._start()
            info = {
                "names": list(tensors),
                "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
                "shapes": [list(tensor.shape) for tensor in tensors.values()],
            }

            def broadcast(_: Future[Any]) -> None:
                assert self._group
                for tensor in tensors.values():
                    self._group.broadcast(tensor.detach().to(self._device).contiguous(), source=0)

            self._together("/update_weights", {"update_info": info}, broadcast)
            return str(self.post("/finish_weight_update", {"weight_version": version})["weight_version"])
        except BaseException:
            # No local names them, or the traceback would keep the group open and the server waiting.
            self._group = self._store = None
            raise

    def _start(self) -> None:
        if self._group:
            try:
                self.post("/start_weight_update")
            except UpdateError:  # the server may have lost the group since the last update
                self._group = None
        if not self._group:
            self._connect()
            self.post("/start_weight_update")

    def _connect(self) -> None:
        self._store = None  # which frees its port
        self._store = serve_store(self._address, self._port, self._timeout_s)
        port, backend = self._store.port, "gloo" if self._device == "cpu" else "nccl"

        def meet(answer: Future[Any]) -> None:
            while not self._store.check([ARRIVED]):
                if wait([answer], _POLL_S).done and answer.exception():
                    return
            self._group = Group(self._store, 0, 2, self._device, self._timeout_s)

        info = {"master_address": self._address, "master_port": port, "rank_offset": 1, "world_size": 2}
        info |= {"backend": backend, "timeout_s": self._timeout_s}
        self._together("/init_weight_transfer_engine", {"init_info": info}, meet)

    def _together(self, path: str, body: object, own_part: Callable[[Future[Any]], None]) -> None:
        """The server answers only once both sides have done their parts of the collectives."""
        thread = ThreadPoolExecutor(1)
        answer = thread.submit(self.post, path, body)
        thread.shutdown(wait=False)
        try:
            own_part(answer)
        except RuntimeError:
            if not (wait([answer], _LAST_WORD_S).done and answer.exception()):
                raise
        answer.result()
