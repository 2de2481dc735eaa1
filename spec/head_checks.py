"""Refuses a drafting head that is damaged or was made for another model, before any weights load."""

from array import array
from pathlib import Path

from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.families.foreign import TRANSFORMERS
from greenroom.spec.head_config import EMBEDDING, LM_HEAD, HeadCheckpoint
from greenroom.spec.safetensors_index import TensorInfo

_INTEGERS = {"I64": "q", "I32": "i", "BOOL": "B"}
_REDOWNLOAD = "Download or train it again."


def check_target(target: Checkpoint) -> None:
    family = target.config.family
    obstacles = {TRANSFORMERS: "runs through transformers", "deepseek_v4": "has several residual streams"}
    if obstacle := ("is an encoder" if target.encoder else obstacles.get(family)):
        raise SetupError(
            f"A drafting head cannot read the hidden states of {target.path}, which {obstacle}.",
            "Leave the head out, or use a draft model.",
        )


def check_fit(head: HeadCheckpoint, target: Checkpoint) -> None:
    own, model = head.weights.config, target.config
    count, reason = model.num_hidden_layers, None
    if own.hidden_size != model.hidden_size:
        reason = f"its hidden size is {own.hidden_size}, not {model.hidden_size}"
    elif own.vocab_size != model.vocab_size:
        reason = f"it is for a vocabulary of {own.vocab_size} tokens, not {model.vocab_size}"
    elif head.kind == "mtp" and head.taps != (count,):
        reason = f"it follows {head.taps[0]} layers, not {count}"
    elif not all(0 <= tap <= count for tap in head.taps):
        reason = f"it reads the states after {list(head.taps)} layers, and the model has {count}"
    elif not 0 <= head.switches.mask_token_id < model.vocab_size:
        reason = f"its mask_token_id, {head.switches.mask_token_id}, is not in the vocabulary"
    if reason:
        raise SetupError(
            f"The drafting head {head.path} was not made for {target.path}: {reason}.",
            "Use a head for this model, or train one with `greenroom train-drafter`.",
        )


def check_tensors(head: HeadCheckpoint) -> None:
    """Those whose shapes tie it to the model. The others are checked as they load."""
    tensors, config = head.weights.tensors, head.weights.config
    hidden = config.hidden_size
    shapes = {"fc.weight": (hidden, len(head.taps) * hidden)}
    if head.kind == "mtp":
        shapes = {f"model.layers.{head.first_layer}.eh_proj.weight": (hidden, 2 * hidden)}
    if head.token_ids or LM_HEAD in tensors:
        shapes[LM_HEAD] = (head.vocab_size, hidden)
    if EMBEDDING in tensors:
        shapes[EMBEDDING] = (config.vocab_size, hidden)
    for name, shape in shapes.items():
        if name not in tensors:
            raise SetupError(f"The drafting head {head.path} lacks the tensor {name}.", _REDOWNLOAD)
        if tensors[name].shape != shape:
            raise SetupError(
                f"In the drafting head {head.path}, {name} has the shape {tensors[name].shape}, not {shape}.",
                "Check that the weights and the configuration belong to the same head.",
            )


def read_token_ids(
    folder: Path, tensors: dict[str, TensorInfo], size: int, vocab_size: int
) -> tuple[int, ...]:
    """`d2t` has the offset from each of the head's ids to the model's, and `t2d` marks those of the model."""

    def damaged(problem: str) -> SetupError:
        return SetupError(f"The vocabulary of the drafting head {folder} is damaged: {problem}.", _REDOWNLOAD)

    def integers(name: str, count: int) -> "array[int]":
        info = tensors.get(name)
        if info and info.shape == (count,) and info.dtype in _INTEGERS:
            values = array(_INTEGERS[info.dtype])
            if count and info.end - info.start == count * values.itemsize:
                with Path(info.path).open("rb") as file:
                    file.seek(info.start)
                    values.fromfile(file, count)
                return values
        raise damaged(f"it needs a tensor {name} of {count} integers")

    token_ids = [own + offset for own, offset in enumerate(integers("d2t", size))]
    if min(token_ids) < 0 or max(token_ids) >= vocab_size:
        raise damaged("d2t leads outside the model's vocabulary")
    if len(set(token_ids)) < size:
        raise damaged("d2t gives two of its tokens the same id")
    if "t2d" in tensors:
        marked = [token for token, is_marked in enumerate(integers("t2d", vocab_size)) if is_marked]
        if marked != sorted(token_ids):
            raise damaged("d2t and t2d disagree")
    return tuple(token_ids)
