"""A key that is revoked through one gateway is revoked on all."""

import asyncio
import socket
from types import SimpleNamespace

import aiohttp

from greenroom.actors.topologies import find_topology
from greenroom.gateway.actor import Gateway
from greenroom.spec.keys import key_digest
from greenroom.spec.options import AccessOptions, Deployment
from greenroom.transport.actor import PeerDown, PeerUp
from greenroom.transport.messages import HostStatus, Roster

ADMIN, OLD, NEW = (word * 8 for word in ("admin", "old", "new"))


async def test_a_reload_reaches_every_gateway_or_says_which_it_missed(tmp_path):
    (keys := tmp_path / "keys.toml").write_text(f"tenants.t.keys = ['{OLD}']")
    topology = find_topology("default").with_gateways("", 2)
    access = AccessOptions(admin_key=key_digest(ADMIN), key_file=str(keys))
    deployment, gateways = Deployment(topology=topology, models={}, access=access), {}

    def send(to, message):
        asyncio.get_running_loop().call_soon(gateways[to].handle, message)

    def roster(state):
        return Roster(
            {"gateway.2": HostStatus(1, state, 1, 0, "", {"gateway.2": topology.actors["gateway.2"]})}
        )

    async def status(gateway, method, path, key):
        async with http.request(method, gateway._site.name + path, headers={"x-api-key": key}) as response:
            return response.status

    for name in topology.gateways_on(""):
        runtime = SimpleNamespace(name=name, send=send, post=None, run_job=None, ready=lambda: None)
        runtime.listener = lambda: socket.create_server(("127.0.0.1", 0))
        gateways[name] = Gateway(runtime, deployment)
        await gateways[name].start()
    first, second = gateways.values()
    await second._site.start()
    first.handle(PeerUp("gateway.2"))
    first.handle(roster("running"))
    async with aiohttp.ClientSession() as http:
        keys.write_text(f"tenants.t.keys = ['{NEW}']")
        assert await status(second, "GET", "/v1/models", OLD) == 200
        assert await status(first, "POST", "/admin/reload_keys", ADMIN) == 200
        assert [await status(second, "GET", "/v1/models", key) for key in (OLD, NEW)] == [401, 200]
        first.handle(PeerDown("gateway.2"))
        first.handle(roster("unreachable"))
        assert await status(first, "POST", "/admin/reload_keys", ADMIN) == 503
    for gateway in gateways.values():
        await gateway._site.stop()
