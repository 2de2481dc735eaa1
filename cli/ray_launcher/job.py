"""What the driver and its Ray actors tell each other. It travels as MessagePack."""

import msgspec

from greenroom.spec.topology import Topology


class Place(msgspec.Struct, frozen=True):
    """Where Ray has put a bundle."""

    machine: str  # Ray's id for its node
    address: str  # HOST:PORT, which is kept free for a node of ours
    gpus: list[str]
    version: str  # Greenroom's


class Job(msgspec.Struct, frozen=True):
    """One node to run."""

    node: str
    topology: Topology
    words: list[str]  # MODEL and the flags
    link_key: str  # the file's text
    num_cpus: int
    machine_share: float
    gpus: list[str]
