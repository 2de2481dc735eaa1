"""The process that `serve --launcher ray` is: the front's supervisor, and Ray's driver."""

import argparse
import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from importlib import util
from pathlib import Path

from msgspec.structs import replace

from greenroom.actors.run_folder import DEPLOYMENT_FILE, run_folder
from greenroom.actors.supervisor import Supervisor
from greenroom.actors.topologies import find_topology
from greenroom.cli import serve
from greenroom.cli.deployment import DeploymentPlan
from greenroom.cli.flag_words import flag_words
from greenroom.cli.kv_flags import disk_folder
from greenroom.cli.parts import (
    FRONT,
    Flags,
    addressed,
    completed,
    divided,
    flags_of,
    nodes_of,
)
from greenroom.cli.ray_launcher.groups import fair_threads, groups_of
from greenroom.cli.ray_launcher.job import Job
from greenroom.cli.reservations import with_devices
from greenroom.spec.errors import SetupError
from greenroom.spec.options import Deployment
from greenroom.spec.topology import Topology
from greenroom.transport.curve import write_link_key

_CONNECT_S = 5.0
_START_RAY = "Run this on a machine of a Ray cluster (`ray start`), and name its head with --ray-address."


def serve_on_ray(arguments: argparse.Namespace) -> None:
    topology, flags = _parts(arguments)
    if not util.find_spec("ray"):
        raise SetupError(
            "--launcher ray needs Ray.", "Install the extra, in the checkout: pip install '.[ray]'."
        )
    import ray

    from greenroom.cli.ray_launcher.placement import machine_cpus
    from greenroom.cli.ray_launcher.placer import RayPlacer
    from greenroom.cli.ray_launcher.ports import hold_port

    with _connected(arguments.ray_address), run_folder() as key_folder:
        write_link_key(key := key_folder / "link.key")
        (key_folder / DEPLOYMENT_FILE).touch()  # the mark by which a later server knows an abandoned folder
        holder, address = hold_port()
        topology = addressed(topology, {FRONT: address})
        # Hosts beside the gateway are outside Ray's books, and choose their devices as they would anyway.
        equipped = with_devices(topology, flags, has_gpus=bool(ray.cluster_resources().get("GPU")))
        groups = groups_of(equipped, flags, fair_threads(equipped, flags, list(machine_cpus().values())))
        template = _template(arguments, equipped, flags, key.read_text())
        plan = DeploymentPlan(arguments, FRONT, str(key), topology)

        async def supervise(deployment: Deployment, folder: Path, listener: socket.socket | None) -> None:
            placer = RayPlacer(groups, template)
            supervisor = Supervisor(deployment, folder, listener, placer=placer)
            placer.roster = supervisor.roster
            running = asyncio.create_task(supervisor.run())
            try:
                ended, _ = await asyncio.wait([running, placer.failure], return_when=asyncio.FIRST_COMPLETED)
                ended.pop().result()
            finally:
                running.cancel()
                await asyncio.wait([running])
                await placer.close()

        with holder:
            serve.launch(arguments, plan, FRONT, supervise)


def _parts(arguments: argparse.Namespace) -> tuple[Topology, Flags]:
    topology = find_topology(arguments.topology)
    if topology.nodes:
        raise SetupError(
            "The topology has nodes, and with --launcher ray it is Ray that chooses the machines.",
            "Remove [nodes] and the hosts' `node` keys, or run each node with `greenroom node`.",
        )
    flags = flags_of(arguments, topology)
    topology = divided(completed(topology, flags))
    if nodes_of(topology) == [FRONT]:
        raise SetupError(
            "Ray would have nothing to place: every engine shares a host with the front.",
            "Give the engines hosts of their own, or leave out --launcher.",
        )
    return topology, flags


@contextlib.contextmanager
def _connected(address: str | None) -> Iterator[None]:
    """Never starts a cluster: one that Ray makes by default listens on every interface."""
    import ray

    address = os.environ.get("RAY_ADDRESS", "auto") if address is None else address
    if address != "auto":
        _check_head(address)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray has no one type for them
        raise SetupError(f"Cannot join Ray at {address}: {str(error).strip()}", _START_RAY) from None
    try:
        yield
    finally:
        ray.shutdown()


def _check_head(address: str) -> None:
    """Ray itself would try for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or not 0 < int(port[:6]) < 65536:
        raise SetupError(f"Ray's address is {address!r}, which is not HOST:PORT.", _START_RAY)
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
    except (OSError, UnicodeError) as error:
        raise SetupError(f"No Ray head answers at {address}: {error}.", _START_RAY) from None


def _template(arguments: argparse.Namespace, topology: Topology, flags: Flags, link_key: str) -> Job:
    """What all jobs share. Paths are the same on every machine, and only the front needs chat templates."""
    passed = argparse.Namespace(**vars(arguments) | _absolute_paths(arguments, "model"))
    models = {
        name: {key: value for key, value in table.items() if key != "chat_template"}
        | _absolute_paths(flags[name], "path")
        for name, table in topology.models.items()
    }
    # A node is stopped only once its work has gone, and by then there may be no router to say so.
    supervision = replace(topology.supervision, drain_timeout_s=0.0)
    return Job(
        node="",
        topology=replace(topology, models=models, supervision=supervision),
        words=flag_words(passed, but=["chat_template", "api_server_count"]),
        link_key=link_key,
        num_cpus=0,
        machine_share=1.0,
        gpus=[],
    )


def _absolute_paths(flags: argparse.Namespace, model_key: str) -> dict[str, str]:
    names = {model_key: flags.model, "draft_model": flags.draft_model}
    paths = {key: Path(name).expanduser() for key, name in names.items() if name}
    paths = {key: path for key, path in paths.items() if os.path.exists(path)}  # noqa: PTH110
    if flags.kv_disk_dir:
        paths["kv_disk_dir"] = disk_folder(flags.kv_disk_dir)
    return {key: str(path.absolute()) for key, path in paths.items()}
