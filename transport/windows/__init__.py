"""How KV bytes travel: an actor opens a window on a worker's staging memory. window.py says what one does."""

from pathlib import Path

from msgspec.structs import replace

from greenroom.spec.options import Deployment
from greenroom.transport.curve import Curve, read_link_key
from greenroom.transport.messages import StagingInfo
from greenroom.transport.staging import Staging
from greenroom.transport.windows.nixl import NixlServer, NixlWindow, confine_ucx, load_nixl
from greenroom.transport.windows.shared import SharedWindow
from greenroom.transport.windows.tcp import TcpWindow
from greenroom.transport.windows.tcp_server import TcpServer, resolve
from greenroom.transport.windows.window import Window, WritableWindow


class Windows:
    """Chooses the kind of each of one actor's windows."""

    def __init__(self, deployment: Deployment, actor: str) -> None:
        topology = deployment.topology
        self.node = topology.node_of(actor)
        self._address = topology.nodes[self.node].address.rpartition(":")[0] if self.node else None
        self._port = topology.hosts[topology.actors[actor].host].kv_port
        self._timeout_s = topology.supervision.lease_s  # what comes later could not be used
        self._uses_nixl = deployment.model_of(actor).routing.kv_transfer == "nixl"
        self._nixl_server: NixlServer | None = None
        key_file = deployment.link_key_file
        self._curve = Curve(read_link_key(Path(key_file))) if key_file else None

    def check(self) -> None:
        """Finds a missing library before the model is loaded."""
        if self._uses_nixl:
            load_nixl()

    def serve(self, staging: Staging) -> StagingInfo:
        """Lets others open windows on it, with what is returned."""
        info = staging.info
        if self._curve and self._address:
            server = TcpServer(staging, self._curve, self._address, self._port)
            info = replace(info, endpoint=f"tcp://{self._address}:{server.port}")
        if self._uses_nixl:
            confine_ucx(resolve(self._address) if self._address else "127.0.0.1")
            self._nixl_server = NixlServer(staging)
            info = replace(info, nixl=self._nixl_server.info)
        return info

    def open_to_pull(self, info: StagingInfo) -> Window:
        return NixlWindow(info, self._timeout_s) if self._uses_nixl else self.open_writable(info, epoch=0)

    def open_writable(self, info: StagingInfo, epoch: int) -> WritableWindow:
        if info.node == self.node:
            return SharedWindow(info)
        if not (self._curve and info.endpoint):
            raise OSError(f"the memory on the node {info.node!r} is not served to this one")
        return TcpWindow(info, self._curve, self._timeout_s, epoch)
