"""Block keys. A key names a block's content wherever it is stored, so a collision must be impossible."""

from array import array

import msgspec
from blake3 import blake3

from greenroom.spec.cache_shape import Tails

BlockKey = bytes
_TOKENS = b"T"  # leaves room for blocks that also cover an image or a sound
_GROUP = b"G"
_ANSWER = b"A"


def identity_key(*identity: object) -> bytes:
    """Of all that decides a model's KV."""
    return blake3(msgspec.msgpack.encode(identity)).digest()


def scope_key(model_key: BlockKey, tenant: str, salt: str, adapter: str = "") -> BlockKey:
    """The parent of a sequence's first block. Nothing is shared between scopes."""
    scope = (tenant, salt, adapter) if adapter else (tenant, salt)  # so that stored blocks keep their keys
    return blake3(msgspec.msgpack.encode((model_key, *scope))).digest()


def block_key(parent: BlockKey, token_ids: list[int]) -> BlockKey:
    return blake3(parent + _TOKENS + array("i", token_ids).tobytes()).digest()


def answer_key(parent: BlockKey, prompt_length: int) -> BlockKey:
    """Stands in for the parent of an answer's first block, where answers are computed unlike prompts."""
    return blake3(parent + _ANSWER + prompt_length.to_bytes(4, "little")).digest()


def tail_key(key: BlockKey, group: int) -> BlockKey:
    """Of the block in another cache group that covers the same tokens as this one of group 0."""
    return blake3(key + _GROUP + group.to_bytes(2, "little")).digest()


def tail_keys(chain: list[BlockKey], tails: Tails) -> list[BlockKey]:
    """In a tier or a loan, these follow the chain as if they were more of it."""
    return [tail_key(chain[index], group) for group, index in tails.places(len(chain))]


def chain(root: BlockKey, token_ids: list[int], block_size: int) -> list[BlockKey]:
    """The keys of the whole blocks of a sequence that begins a scope."""
    keys = [root]
    for end in range(block_size, len(token_ids) + 1, block_size):
        keys.append(block_key(keys[-1], token_ids[end - block_size : end]))
    return keys[1:]
