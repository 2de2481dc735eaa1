"""Between an engine's worker and its other ranks, which are also passed each step, result and block move."""

from greenroom.transport.messages.base import Message


class RankLoaded(Message, frozen=True):
    rank: str
    num_blocks: int
    max_model_len: int
    terms: str  # on which all ranks must agree


class Meet(Message, frozen=True):
    """Where the worker keeps the store through which torch.distributed connects them."""

    address: str
    port: int
