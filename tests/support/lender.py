"""A process that serves staging memory as a worker does, and deployments from which to reach it."""

import os
import subprocess
import sys
from pathlib import Path

import msgspec
import zmq
from blake3 import blake3

from greenroom.spec.block_layout import BlockLayout, LayerLayout
from greenroom.spec.options import Deployment, RoutingOptions, ServedModel
from greenroom.spec.topology import ActorSpec, HostSpec, NodeSpec, Supervision, Topology
from greenroom.transport.messages import StagingInfo
from greenroom.transport.staging import Staging
from greenroom.transport.windows import Windows

LAYOUT = BlockLayout("rows", "float16", 16, (LayerLayout(512, 128, 4 << 20),))  # four move at once
NUM_SLOTS = 6
KINDS = {"shared": ("a", "auto"), "tcp": ("b", "auto"), "nixl": ("b", "nixl")}  # the lender is on node a


def content(slot):
    return blake3(bytes([slot])).digest(LAYOUT.size)


def write_key(path):
    path.write_text(f'version = 1\nsecret = "{zmq.curve_keypair()[1].decode()}"\n')
    return path


def windows(key, node, kv_transfer="auto", lease_s=120.0, kv_port=None):
    topology = Topology(
        {"host": HostSpec(node=node, kv_port=kv_port)},
        {"worker": ActorSpec("worker", "host")},
        Supervision(lease_s=lease_s),
        nodes={node: NodeSpec("127.0.0.1:1")},  # only its host is used
    )
    model = ServedModel(checkpoint=None, names=(), routing=RoutingOptions(kv_transfer=kv_transfer))
    deployment = Deployment(topology=topology, models={"": model}, node=node, link_key_file=str(key))
    return Windows(deployment, "worker")


def held():
    """What this process has of windows: its descriptors, and its mappings of staging memory."""
    return len(list(Path("/proc/self/fd").iterdir())), Path("/proc/self/maps").read_text().count(
        "greenroom-kv"
    )


class Lender:
    def __init__(self, key, kv_transfer="auto"):
        self.process = subprocess.Popen(
            [sys.executable, "-P", __file__, key, kv_transfer], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.pid = self.process.pid
        self.info = msgspec.msgpack.decode(
            bytes.fromhex(self.process.stdout.readline().decode()), type=StagingInfo
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.communicate()


if __name__ == "__main__":
    staging, own = Staging.create(LAYOUT, NUM_SLOTS, "a"), windows(sys.argv[1], "a", sys.argv[2])
    for slot, view in enumerate(staging.views(list(range(NUM_SLOTS)))):
        view[:] = content(slot)
    print(msgspec.msgpack.encode(own.serve(staging)).hex(), flush=True)
    sys.stdin.read()
    os._exit(0)
