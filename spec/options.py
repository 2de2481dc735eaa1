"""The server's options, grouped by the actor that reads them."""

import msgspec
from msgspec.structs import replace

from greenroom.spec.block_layout import PAGE_TOKENS
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.head_config import HeadCheckpoint
from greenroom.spec.machine import may_have_gpu
from greenroom.spec.parallel import Share
from greenroom.spec.topology import Topology

QUANTIZATIONS = ("q8_0", "q4_0")
WEIGHT_CACHE_MODES = ("map", "copy", "off")
KV_CODECS = ("turboquant", "gear")
SPECULATION_MODES = ("auto", "off", "suffix", "model")
MOST_DRAFT_TOKENS = 24  # for one sequence in one step
ROUTING_POLICIES = ("cache-aware", "round-robin")
DISAGGREGATION_MODES = ("auto", "always", "never")
KV_TRANSFERS = ("auto", "nixl")
SPARSE_METHODS = ("quest", "rocketkv", "skip-softmax")
SPARSE_BUDGET, SPARSE_THRESHOLD = 1024, 1.0
CPU_STEP_TOKENS, GPU_STEP_TOKENS = 256, 2048  # enough to keep the arithmetic busy


class BatchOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The limits of one step, which the scheduler keeps and the worker allocates for."""

    max_num_seqs: int = 128
    max_num_batched_tokens: int = CPU_STEP_TOKENS  # 0 leaves it to the worker, which knows its device
    block_size: int = PAGE_TOKENS
    enable_prefix_caching: bool = True

    def or_step_tokens(self, default: int) -> "BatchOptions":
        return replace(self, max_num_batched_tokens=self.max_num_batched_tokens or default)

    @property
    def num_slots(self) -> int:
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    @property
    def extra_output_rows(self) -> int:
        """Rows of logits beyond one a sequence. They are wide, so scored prompts take turns."""
        return min(self.max_num_batched_tokens, 128)

    @property
    def max_output_rows(self) -> int:
        return min(self.max_num_seqs + self.extra_output_rows, self.max_num_batched_tokens)


class Neighbours(msgspec.Struct, frozen=True):
    """The other parts of a model that load into the same machine's memory as a rank."""

    free_bytes: int  # before any of them started
    ranks: tuple[Share, ...]
    experts: float  # the part of all experts


class WorkerOptions(msgspec.Struct, frozen=True, kw_only=True):
    """None means that the worker chooses."""

    device: str | None = None  # "cpu" or "cuda:N"
    backend: str | None = None
    threads: int | None = None
    dtype: str | None = None
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    kv_cache_bytes: int | None = None
    max_model_len: int | None = None
    weight_cache: str = "off"  # one of WEIGHT_CACHE_MODES
    weight_cache_bytes: int = 20 * 10**9
    memory_share: float = 1.0  # of the default KV cache or GPU budget, which a device's engines divide
    is_guest: bool = False  # in the process and on the device of a worker, which pays for their context
    exact: bool = False
    enforce_eager: bool = False
    gpu_memory_utilization: float | None = None
    sparse_attention: str | None = None  # one of SPARSE_METHODS
    sparse_budget: int | None = None  # tokens
    sparse_threshold: float | None = None
    hisparse_bytes: int | None = None  # of the host's memory
    expert_overlap_rows: int | None = None  # 0 is never
    enable_lora: bool = False
    max_loras: int = 4  # that are loaded at once
    max_lora_rank: int = 16
    share: Share = Share()
    neighbours: Neighbours | None = None
    hashes_weights: bool = True  # one that reads the same files as its worker need not


def likely_device(worker: WorkerOptions) -> str:
    """Before any back end has been opened."""
    takes_gpu = worker.backend in (None, "triton", "transformers")
    return worker.device or ("cuda:0" if takes_gpu and may_have_gpu() else "cpu")


class DraftOptions(msgspec.Struct, frozen=True, kw_only=True):
    """A model is run by the drafter, and a head by the worker. There is at most one of the two."""

    model: Checkpoint | None = None
    head: HeadCheckpoint | None = None
    quantization: str | None = None
    most_tokens: int = MOST_DRAFT_TOKENS


class TierOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Where KV blocks go beyond the device's pool."""

    ram_bytes: int = 0
    disk_dir: str | None = None
    disk_bytes: int = 20 * 10**9
    remote: str | None = None  # a URL, which may hold a password
    codec: str | None = None  # one of KV_CODECS, for the disk and remote tiers
    read_timeout_s: float = 1.0

    @property
    def any(self) -> bool:
        return bool(self.ram_bytes or self.disk_dir or self.remote)


class SessionOptions(msgspec.Struct, frozen=True, kw_only=True):
    """How the blocks of a request with a `prompt_cache_key` are kept from eviction."""

    ttl_s: float = 1800.0  # unless the request names one
    quota: float = 0.25  # the share of the pool, and of each tier, that one tenant may keep


class EventOptions(msgspec.Struct, frozen=True, kw_only=True):
    endpoint: str
    topic: str


class RoutingOptions(msgspec.Struct, frozen=True, kw_only=True):
    """How a model's engines share its work."""

    policy: str = "cache-aware"  # one of ROUTING_POLICIES
    disaggregate: str = "auto"  # one of DISAGGREGATION_MODES
    ttft_target_s: float = 2.0
    itl_target_s: float = 0.1
    kv_transfer: str = "auto"  # one of KV_TRANSFERS


class ChatOptions(msgspec.Struct, frozen=True, kw_only=True):
    """None means that the checkpoint's template decides."""

    template: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    auto_tool_choice: bool = True


class NamedAdapter(msgspec.Struct, frozen=True):
    folder: str
    id: str  # of its content, when the server started


class ServedModel(msgspec.Struct, frozen=True, kw_only=True):
    checkpoint: Checkpoint
    names: tuple[str, ...]  # in the API. The first labels its metrics
    chat: ChatOptions = ChatOptions()
    speculative: str = "auto"  # one of SPECULATION_MODES
    draft: DraftOptions = DraftOptions()
    batch: BatchOptions = BatchOptions()
    worker: WorkerOptions = WorkerOptions()
    tiers: TierOptions = TierOptions()
    sessions: SessionOptions = SessionOptions()
    kv_events: EventOptions | None = None
    routing: RoutingOptions = RoutingOptions()
    adapters: dict[str, NamedAdapter] = {}  # those of the command line, by name
    generation: int = 0  # of the checkpoint's weights, which an update replaces for hosts that start later


class AccessOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Keys are here only as digests, since this is written to a file for the hosts."""

    api_keys: tuple[bytes, ...] = ()
    admin_key: bytes | None = None
    key_file: str | None = None
    allowed_origins: tuple[str, ...] = ()


class QueueLimits(msgspec.Struct, frozen=True, kw_only=True):
    max_num_queued_reqs: int = 8192  # answers that are open, running ones included
    max_num_queued_tokens: int = 1 << 24  # prompt tokens of the requests that have had no output yet


class Telemetry(msgspec.Struct, frozen=True, kw_only=True):
    log_format: str = "text"  # one of logs.LOG_FORMATS
    access_log: bool = True
    log_requests: bool = False  # with their prompts
    otlp_traces_endpoint: str | None = None


class RecordOptions(msgspec.Struct, frozen=True, kw_only=True):
    """How many requests the recorder keeps."""

    count: int = 1000
    memory_bytes: int = 64 * 10**6
    folder: str | None = None
    folder_bytes: int = 10**9


class Deployment(msgspec.Struct, frozen=True, kw_only=True):
    """What the launcher hands to every host. Each actor takes its own part."""

    topology: Topology
    models: dict[str, ServedModel]  # by their names in the topology
    access: AccessOptions = AccessOptions()
    limits: QueueLimits = QueueLimits()
    telemetry: Telemetry = Telemetry()
    records: RecordOptions = RecordOptions()
    workers: dict[str, WorkerOptions] = {}  # by actor, where they are not just its model's
    drafters_apart: tuple[str, ...] = ()  # those that have a model, and hardware of their own to run it
    node: str = ""  # this one, if the topology has nodes
    link_key_file: str | None = None  # with nodes
    run_folder: str = ""  # the supervisor sets it

    def model_of(self, actor: str) -> ServedModel:
        return self.models[self.topology.actors[actor].model]

    def worker_options(self, actor: str) -> WorkerOptions:
        return self.workers.get(actor, self.model_of(actor).worker)
