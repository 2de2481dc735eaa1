"""The program of a host's process: `python -m greenroom.actors.host_main FOLDER HOST INCARNATION FD...`."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
from pathlib import Path

import msgspec
import uvloop

from greenroom.actors.host import Host
from greenroom.actors.run_folder import DEPLOYMENT_FILE
from greenroom.spec.errors import SetupError
from greenroom.spec.logs import configure_logging
from greenroom.spec.options import Deployment
from greenroom.spec.topology import SUPERVISOR
from greenroom.transport.messages import Terminated
from greenroom.transport.tracing import start_tracing

log = logging.getLogger("greenroom.host")
_STACK_BYTES = 8 << 20  # systems differ, and compiling a grammar needs this much


def die_with_parent(lifeline: socket.socket) -> None:
    def wait() -> None:
        lifeline.recv(1)  # returns when the launcher's end closes
        os._exit(1)

    threading.Thread(target=wait, name="lifeline", daemon=True).start()


async def run_host(folder: Path, name: str, incarnation: int, listener: socket.socket | None) -> None:
    deployment = msgspec.msgpack.decode((folder / DEPLOYMENT_FILE).read_bytes(), type=Deployment)
    configure_logging(name, deployment.telemetry.log_format)
    if endpoint := deployment.telemetry.otlp_traces_endpoint:
        start_tracing(endpoint, name)
    if cores := deployment.topology.hosts[name].cores:
        if sys.platform != "linux":
            raise SetupError(f"Host {name!r} asks for `cores`, which needs Linux.", "Leave that key out.")
        os.sched_setaffinity(0, cores)
    host = Host(deployment, folder, name, incarnation, listener)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, host.send, SUPERVISOR, Terminated(name))
    await host.run()


def main(folder: str, name: str, incarnation: str, lifeline_fd: str, listener_fd: str | None = None) -> None:
    lifeline = socket.socket(fileno=int(lifeline_fd))
    threading.stack_size(_STACK_BYTES)
    die_with_parent(lifeline)
    gc.set_threshold(20_000)  # a step makes many small objects and no cycles
    listener = socket.socket(fileno=int(listener_fd)) if listener_fd else None
    try:
        uvloop.new_event_loop().run_until_complete(run_host(Path(folder), name, int(incarnation), listener))
    except SetupError as error:
        lifeline.sendall(str(error).encode())
    except MemoryError:
        lifeline.sendall(b"Ran out of memory.\nFree some, use --quantization, or lower --kv-cache-size.")
    except BaseException as error:
        if isinstance(error, OSError) and error.filename:  # such as weights that were moved before a restart
            cure = "Restore the file, or check its permissions."
            lifeline.sendall(f"Cannot use {error.filename!r}: {error.strerror}.\n{cure}".encode())
        else:
            log.exception("Crashed")
    os._exit(1)  # a job may be deep in native code, and cannot be waited for


if __name__ == "__main__":
    main(*sys.argv[1:])
