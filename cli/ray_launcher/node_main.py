"""The program of a node on Ray. Its one argument is a socket's descriptor, on which a `Job` arrives."""

import argparse
import signal
import socket
import sys
from pathlib import Path

import msgspec

from greenroom.actors.host_main import die_with_parent
from greenroom.actors.run_folder import DEPLOYMENT_FILE, run_folder
from greenroom.actors.supervisor import Supervisor
from greenroom.cli import serve
from greenroom.cli.deployment import DeploymentPlan
from greenroom.cli.parts import flags_of, hosts_on
from greenroom.cli.ray_launcher.job import Job
from greenroom.cli.reservations import Reserved
from greenroom.spec.errors import SetupError
from greenroom.spec.logs import configure_logging
from greenroom.spec.options import Deployment


def run_job(job: Job) -> None:
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    arguments = parser.parse_args(job.words)
    configure_logging(f"node {job.node}", arguments.log_format)
    hosts, flags = hosts_on(job.topology, job.node), flags_of(arguments, job.topology)
    reserved = Reserved(job.topology, hosts, flags, job.num_cpus, job.machine_share)

    async def supervise(deployment: Deployment, folder: Path, listener: socket.socket | None) -> None:
        await Supervisor(reserved.fit(deployment), folder, listener).run()

    with run_folder() as folder:  # it is private, and is removed however this process ends
        (key := folder / "link.key").write_text(job.link_key)
        (folder / DEPLOYMENT_FILE).touch()  # the mark by which a later server knows an abandoned folder
        plan = DeploymentPlan(reserved.arguments(arguments), job.node, str(key), reserved.topology)
        serve.launch(arguments, plan, job.node, supervise)


def main(lifeline_fd: str) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the thread that started this one may have blocked some
    lifeline = socket.socket(fileno=int(lifeline_fd))
    with lifeline.makefile("rb") as file:
        job = msgspec.msgpack.decode(file.read(int.from_bytes(file.read(8))), type=Job)
    die_with_parent(lifeline)
    try:
        run_job(job)
    except SetupError as error:
        lifeline.sendall(str(error).encode())
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
