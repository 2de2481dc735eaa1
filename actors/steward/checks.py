"""Whether new weights can stand in for those that are served."""

from collections.abc import Iterable
from pathlib import Path

from greenroom.spec.checkpoint import Checkpoint, read_checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.safetensors_index import TensorInfo
from greenroom.spec.tensor_types import CONVERTIBLE, TENSOR_TYPES, TORCH_NAMES
from greenroom.transport.messages import Announced

_HEAD = "lm_head.weight"
_CHUNK_BYTES = 8 << 20


def check_weights(folder: Path, served: Checkpoint, backend: str | None) -> None:
    new = read_checkpoint(folder, backend)
    theirs, ours = new.config.identity(), served.config.identity()
    for field in (field for field in ours | theirs if theirs.get(field) != ours.get(field)):
        given, known = getattr(new.config, field), getattr(served.config, field)
        raise SetupError(f"Its configuration has {field} = {given!r:.100}, and the model's {known!r:.100}.")
    if new.quantization != served.quantization:
        raise SetupError("It is not quantised as the model's checkpoint is.")
    for name in served.tensors.keys() - new.tensors.keys():
        if not (_is_tied_head(name, served) or "mtp" in name.split(".")):  # which trainers leave out
            raise SetupError(f"It lacks the tensor {name}.")
    for name, tensor in new.tensors.items():
        _check_form(name, tensor.dtype, tensor.shape, served)
        _check_values(name, tensor)


def check_announced(tensors: Iterable[Announced], served: Checkpoint) -> None:
    for tensor in tensors:
        if tensor.dtype not in TORCH_NAMES:
            raise SetupError(f"The tensor {tensor.name!r:.200} has the unknown type {tensor.dtype!r:.50}.")
        _check_form(tensor.name, TORCH_NAMES[tensor.dtype], tensor.shape, served)


def _is_tied_head(name: str, served: Checkpoint) -> bool:
    return name == _HEAD and served.config.tie_word_embeddings


def _check_form(name: str, dtype: str, shape: tuple[int, ...], served: Checkpoint) -> None:
    if known := served.tensors.get(name):
        wanted_dtype, wanted_shape = known.dtype, known.shape
    elif _is_tied_head(name, served):
        wanted_dtype, wanted_shape = "F32", (served.config.vocab_size, served.config.hidden_size)
    else:
        raise SetupError(f"The model's checkpoint has no tensor {name!r:.200}.")
    if shape != wanted_shape:
        raise SetupError(f"The tensor {name} has the shape {list(shape)!s:.200}, not {list(wanted_shape)}.")
    if dtype != wanted_dtype and not {dtype, wanted_dtype} <= CONVERTIBLE:
        raise SetupError(f"The tensor {name} has the type {dtype:.50}, not {wanted_dtype}.")


def _check_values(name: str, tensor: TensorInfo) -> None:
    import numpy as np  # here, so that no server's start waits for it

    if (kind := TENSOR_TYPES.get(tensor.dtype)) is None:
        return
    if (size := tensor.end - tensor.start) != tensor.elements * kind.size:
        raise SetupError(f"The tensor {name} is damaged: its shape does not fit its {size:,} bytes.")
    with Path(tensor.path).open("rb") as file:
        file.seek(tensor.start)
        for done in range(0, size if kind.not_finite else 0, _CHUNK_BYTES):
            bits = np.frombuffer(file.read(min(_CHUNK_BYTES, size - done)), f"<u{kind.size}")
            if ((bits & kind.not_finite) == kind.not_finite).any():
                raise SetupError(f"The tensor {name} holds a NaN or an infinity.")
