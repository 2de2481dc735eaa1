"""Blocks whose data follows from their keys, and a process that writes them."""

import contextlib
import itertools
import subprocess
import sys
from pathlib import Path

from blake3 import blake3

from greenroom.kv.tiers.disk import DiskTier
from greenroom.kv.tiers.tier import Block
from support.blocks import keys, read

PAGE = 4096
SIZE = PAGE - 128  # with its header, a block fills a page


def chain(name, length, size=SIZE):
    blocks, parent = [], None
    for _ in range(length):
        key = blake3((parent or b"") + f"{name} {size}".encode()).digest()
        blocks.append(Block(key, parent, blake3(key).digest(size)))
        parent = key
    return blocks


def inner(folder):
    return folder / "greenroom-kv-v1"


def path_of(folder, block):
    return inner(folder) / block.key.hex()


def block_files(folder):
    return [path for path in inner(folder).iterdir() if len(path.name) == 64]


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def stranded(folder):
    """By the files alone."""
    parents = {path.name: path.read_bytes()[44:76] for path in block_files(folder)}
    return [name for name, parent in parents.items() if any(parent) and parent.hex() not in parents]


def written_by_writer(number):
    """Writers overlap in what they write, and use two sizes of block."""
    return chain(number % 23, 1 + number % 7, SIZE if number % 3 else SIZE + 8 * PAGE)


@contextlib.contextmanager
def writer(folder, capacity, seed):
    """A process that has begun to write, and goes on until it is killed."""
    command = [sys.executable, "-m", __name__, str(folder), str(capacity), str(seed)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
            assert process.poll() is None
        finally:
            process.kill()


if __name__ == "__main__":
    tier = DiskTier(Path(sys.argv[1]), int(sys.argv[2]), lock_wait_s=60)
    for step in itertools.count():
        blocks = written_by_writer(int(sys.argv[3]) + step)
        tier.write(blocks[tier.use(keys(blocks), 0) :])
        read(tier, blocks)
        if not step:
            print("writing", flush=True)
