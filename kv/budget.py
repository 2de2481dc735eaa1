"""A GPU worker's budget: what it may take of the card, what it has taken, and what that leaves."""

from greenroom.kv.sizing import Room
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import DeviceMemory
from greenroom.spec.options import WorkerOptions
from greenroom.spec.sizes import format_size

DEFAULT_UTILIZATION = 0.9
# A step allocates nothing, but the driver loads a matrix library's kernel when a new size first needs it.
_RESERVE_SHARE, _LARGEST_RESERVE = 0.01, 256 << 20
_CURE = "Raise --gpu-memory-utilization, free some of the card"


class Budget:
    def __init__(self, options: WorkerOptions, before: DeviceMemory) -> None:
        """`before` is from before anything is loaded."""
        share = options.gpu_memory_utilization or DEFAULT_UTILIZATION * options.memory_share
        wanted = int(share * before.total) + before.context * options.is_guest
        self.size = min(wanted, before.free + before.held)
        self._origin = f"{share:.0%} of {format_size(before.total)}"
        if self.size < wanted:
            self._origin = f"all that is free, which is under {self._origin}"
        self._reserve = min(int(_RESERVE_SHARE * before.total), _LARGEST_RESERVE)
        self._before = before
        self._parts: list[tuple[int, str]] = []

    def check_weights(self, size: int) -> None:
        if self._before.held + size + self._reserve > self.size:
            raise SetupError(
                f"Too little memory: {self._limit} has no room for {format_size(size)} of weights.",
                f"{_CURE}, or use --quantization, more cards (--tensor-parallel-size) or a smaller model.",
            )

    def count(self, loaded: DeviceMemory, compiled: DeviceMemory, graphs: int) -> Room:
        """From the memory with the weights, and then with every buffer and graph too."""
        weights = min(loaded.tensors, compiled.tensors)
        self._parts = [
            (weights, "weights"),
            (compiled.tensors - weights, "peak activations and sampling"),
            (compiled.code, f"{graphs} graphs and the kernels"),
            (compiled.context + self._reserve, "the driver and a reserve"),
        ]
        left = min(self.size - compiled.held, compiled.free) - self._reserve
        reckoning = f"{self._limit}, less {self._sum(self._parts)}"
        if left < 0:
            raise SetupError(
                f"Too little memory: {reckoning}, is below nothing.",
                f"{_CURE}, use --quantization or --enforce-eager, or lower --max-num-batched-tokens "
                "or --max-num-seqs.",
            )
        return Room(left, 1.0, reckoning, _CURE)

    def explain(self, compiled: DeviceMemory, final: DeviceMemory) -> str:
        parts = [*self._parts, (final.tensors - compiled.tensors, "KV cache")]
        total = sum(size for size, _ in parts)
        return f"GPU memory: {self._sum(parts)} = {format_size(total)}, within {self._limit}"

    @property
    def _limit(self) -> str:
        return f"a budget of {format_size(self.size)} ({self._origin})"

    @staticmethod
    def _sum(parts: list[tuple[int, str]]) -> str:
        return " + ".join(f"{format_size(size)} for {name}" for size, name in parts)
