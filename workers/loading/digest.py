"""A hash of the weights' content, which names everything that is computed from them."""

import blake3

from greenroom.spec.checkpoint import Checkpoint


def weights_digest(checkpoint: Checkpoint, threads: int) -> bytes:
    hasher = blake3.blake3(max_threads=threads)
    for path in sorted({tensor.path for tensor in checkpoint.tensors.values()}):
        hasher.update_mmap(path)
    return hasher.digest()
