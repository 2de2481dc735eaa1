"""Within an engine: between its scheduler and its worker."""

from greenroom.spec.block_layout import BlockLayout
from greenroom.spec.cache_shape import Tails
from greenroom.spec.options import CPU_STEP_TOKENS
from greenroom.spec.sampling import SamplingParams, TokenScores
from greenroom.transport.messages.base import Message, Record


class CacheInfo(Record, frozen=True):
    num_blocks: int
    block_size: int
    dtype: str
    max_model_len: int
    model_key: bytes  # covers the weights' content and the numerics id
    default_step_tokens: int = CPU_STEP_TOKENS
    steps_in_flight: int = 1  # that the worker can take
    weights_key: bytes = b""  # covers the weights' content alone
    numerics: str = ""
    tails: Tails = Tails()
    has_sparse_answers: bool = False  # so what an answer's tokens leave depends on where its prompt ended
    voters: int = 0  # a prompt's last tokens, which the worker must compute itself before the answer
    head_guesses: int = 0  # the most that the worker's drafting head makes for a sequence, if it has one
    head_positions: int = 0  # that the head then writes to, from that of the newest token on
    stages: int = 1  # of a pipeline. Its steps in flight are apart: none may go on from another's token
    is_on_gpu: bool = False


class NixlInfo(Record, frozen=True):
    agent: bytes  # its metadata
    address: int  # of the first slot, in the worker's process


class Losses(Record, frozen=True):
    """What may happen to an engine's blocks outside its cache. Its model key is marked for just these."""

    codec: str | None = None  # in the cold tiers
    mixed_numerics: bool = False  # conversion to and from other layouts


class StagingInfo(Record, frozen=True):
    path: str
    name: str
    num_slots: int
    layout: BlockLayout
    node: str = ""  # the path is of use only there
    endpoint: str | None = None  # where ZeroMQ serves it to other nodes
    nixl: NixlInfo | None = None
    losses: Losses = Losses()  # the engine decides, since an offloader on another node has flags of its own

    @property
    def blocks_at_once(self) -> int:
        """In one read or write: about 16 MB, so that a deadline means the same for any model."""
        return max(1, (16 << 20) // self.layout.size)


class WorkerReady(Message, frozen=True):
    cache: CacheInfo
    staging: StagingInfo | None = None  # if there are tiers, or other engines


class CompileGrammar(Message, frozen=True):
    number: int
    source: str


class GrammarCompiled(Message, frozen=True):
    number: int
    error: str | None


class ForgetGrammar(Message, frozen=True):
    number: int


class Admission(Record, frozen=True):
    """A sequence takes over a slot, with every token known so far."""

    slot: int
    token_ids: list[int]
    prompt_length: int
    sampling: SamplingParams
    grammar: int | None = None  # its number
    adapter: str = ""  # the id of its LoRA adapter's content


class TableUpdate(Record, frozen=True):
    """Replaces a slot's table in one cache group, from entry `first` on. No step reads a gap before it."""

    slot: int
    group: int
    first: int
    block_ids: list[int]


class Step(Message, frozen=True):
    """Carries only what the worker does not yet know. Steps run, and are answered, in order.

    A span may begin at the token that the step before is still to give.
    """

    number: int
    admissions: list[Admission]
    table_updates: list[TableUpdate]
    spans: list[tuple[int, int, int, int]]  # slot, first position, positions, output rows
    drafts: dict[int, list[int]] = {}  # by slot: guesses at the next tokens, which end its span


class StepResult(Message, frozen=True):
    number: int
    token_ids: list[int]  # one for each output row
    scores: dict[int, TokenScores]  # by output row
    model_s: float = 0.0
    since_last_s: float = 0.0  # from the end of the model's last step to the start of this one
    forced: dict[int, list[int]] = {}  # by slot: the next tokens, where its grammar leaves no choice
    errors: dict[int, str] = {}  # by slot: why its grammar could not go on
    hisparse: tuple[int, int] | None = None  # since the last: runs chosen, and those read from the host


class MoveBlocks(Message, frozen=True):
    """Copies between cache blocks and staging slots, in its turn among the steps."""

    number: int
    blocks: list[int]
    slots: list[int]
    to_cache: bool


class BlocksMoved(Message, frozen=True):
    number: int


class PullBlocks(Message, frozen=True):
    """Copies from another engine's staging slots to this one's, beside the steps. In order for one lender."""

    number: int
    lender: str  # its scheduler
    staging: StagingInfo
    their_slots: list[int]
    slots: list[int]


class BlocksPulled(Message, frozen=True):
    """Nothing writes to the slots after this."""

    number: int
    is_whole: bool


class EncodeStep(Message, frozen=True):
    """An encoder's step: whole sequences, of which nothing is kept."""

    sequences: list[tuple[list[int], int | None]]  # tokens, and Submit.second_segment


class EncodeResult(Message, frozen=True):
    vectors: list[bytes]  # little-endian float32: an embedding, or a classifier's outputs
    model_s: float


def verified(draft: list[int], sampled: list[int]) -> list[int]:
    """The sampled tokens that stand: each one that followed only right guesses."""
    right = 0
    while right < len(draft) and draft[right] == sampled[right]:
        right += 1
    return sampled[: right + 1]
