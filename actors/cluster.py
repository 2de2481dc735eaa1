"""The supervisor's view of the other nodes: their hosts for the roster, and the relay of messages.

    host --Relay--> its supervisor --Carried--> the other supervisor --the message--> host

Rosters travel on the same ordered links. So a host hears that a peer is up before the peer's first
message, and gets none after hearing that it is down.
"""

import itertools
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from greenroom.actors.introduction import (
    Introduction,
    declared_actors,
    introduce,
    missing_actor,
    model_mismatch,
    name_clash,
)
from greenroom.spec.options import Deployment
from greenroom.transport.curve import read_link_key
from greenroom.transport.links import decode_message
from greenroom.transport.mesh import Mesh
from greenroom.transport.messages import HostStatus, Relay, Roster, SetHosts


class OwnHosts(msgspec.Struct, array_like=True, tag=True):
    hosts: dict[str, HostStatus]


class Carried(msgspec.Struct, array_like=True, tag=True, gc=False):
    host: str
    incarnation: int  # as the host's own node counts
    to: str
    body: msgspec.Raw


_decode_payload = msgspec.msgpack.Decoder(OwnHosts | Carried | SetHosts).decode
_decode_introduction = msgspec.msgpack.Decoder(Introduction).decode


class RemoteHost(msgspec.Struct, frozen=True):
    status: HostStatus
    # Its incarnation in this node's roster. It is new after a break as after a restart, so that what a
    # host sent before it heard of either goes nowhere.
    alias: int


class Cluster:
    """`changed()` is told when `hosts()` has changed, and `deliver(host, actor, body)` gets what arrives.

    `obey(order)` gets the other nodes' orders for this node's hosts.
    """

    def __init__(
        self,
        deployment: Deployment,
        listen: str | None,
        changed: Callable[[], None],
        deliver: Callable[[str, str, msgspec.Raw], None],
        obey: Callable[[SetHosts], None],
    ) -> None:
        assert deployment.link_key_file, "nodes never talk without a key"
        topology = deployment.topology
        self._node = deployment.node
        self._changed = changed
        self._deliver = deliver
        self._obey = obey
        self._orders: dict[str, bool] = {}  # for hosts whose node is away
        self._own = introduce(deployment)
        self._declared = {node: declared_actors(topology, node) for node in topology.nodes}
        self._linked: dict[str, Introduction] = {}
        self._own_hosts: dict[str, HostStatus] = {}
        self._remote_hosts: dict[str, RemoteHost] = {}
        self._aliases = itertools.count(1)
        self._mesh = Mesh(
            self,
            self._node,
            {name: node.address for name, node in topology.nodes.items()},
            msgspec.msgpack.encode(self._own),
            read_link_key(Path(deployment.link_key_file)),
            topology.supervision,
            listen,
        )

    async def close(self) -> None:
        await self._mesh.close()

    def hosts(self) -> dict[str, HostStatus]:
        """Those of the other nodes. A node that joined leaves no trace when it goes."""
        hosts: dict[str, HostStatus] = {}
        heard = {self._node, *(host.status.node for host in self._remote_hosts.values())}
        for node, actors in self._declared.items():
            for name, actor in actors.items() if node not in heard else ():
                hosts.setdefault(actor.host, HostStatus(0, "unreachable", None, 0, node)).actors[name] = actor
        for name, host in self._remote_hosts.items():
            hosts[name] = replace(host.status, incarnation=host.alias)
        return hosts

    def announce(self, hosts: dict[str, HostStatus]) -> None:
        if hosts != self._own_hosts:
            self._own_hosts = hosts
            for node in self._linked:
                self._mesh.send(node, OwnHosts(hosts))

    def relay(self, relay: Relay) -> None:
        if (host := self._remote_hosts.get(relay.host)) and host.alias == relay.incarnation:
            self._mesh.send(
                host.status.node, Carried(relay.host, host.status.incarnation, relay.to, relay.body)
            )

    def order(self, order: SetHosts) -> None:
        """One for a declared node that is away waits for it."""
        known = self.hosts()
        self._orders |= {host: order.running for host in order.hosts if host in known}
        self._send_orders()

    def _send_orders(self) -> None:
        for name in [name for name in self._orders if name in self._remote_hosts]:
            self._mesh.send(self._remote_hosts[name].status.node, SetHosts([name], self._orders.pop(name)))

    # The rest is what the mesh calls.

    def objection(self, node: str, introduction: bytes) -> str | None:
        theirs = _decode_introduction(introduction)
        others = [*self._declared.items(), *((name, other.actors) for name, other in self._linked.items())]
        return (
            model_mismatch(self._node, self._own, node, theirs)
            or missing_actor(self._node, self._own, node, theirs)
            or name_clash(node, theirs.actors, others)
        )

    def node_up(self, node: str, introduction: bytes) -> None:
        self._linked[node] = _decode_introduction(introduction)
        self._mesh.send(node, OwnHosts(self._own_hosts))

    def node_down(self, node: str) -> None:
        del self._linked[node]
        self._remote_hosts = {name: h for name, h in self._remote_hosts.items() if h.status.node != node}
        self._changed()

    def receive(self, node: str, payload: msgspec.Raw) -> None:
        match _decode_payload(payload):
            case Carried(host, incarnation, to, body):
                # Read here, where a bad one costs the link. In the host it would cost the process.
                if isinstance(decode_message(body), Roster):
                    raise msgspec.ValidationError("a roster is not for an actor to send")
                own = self._own_hosts.get(host)
                if own and own.incarnation == incarnation and own.state == "running":
                    self._deliver(host, to, body)
            case OwnHosts(hosts):
                self._update(node, hosts)
                self._send_orders()
            case SetHosts() as order:
                self._obey(order)

    def _update(self, node: str, hosts: dict[str, HostStatus]) -> None:
        introduced = self._linked[node].actors  # only these names were checked for clashes
        for name, status in hosts.items():
            actors = {actor: spec for actor, spec in introduced.items() if spec.host == name}
            if actors:
                known = self._remote_hosts.get(name)
                is_same = known and known.status.incarnation == status.incarnation
                alias = known.alias if known and is_same else next(self._aliases)
                self._remote_hosts[name] = RemoteHost(replace(status, node=node, actors=actors), alias)
        self._changed()
