"""Where transformers calls us: once to make each kind of mask, and once for each layer's attention."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import transformers
from torch import Tensor

from greenroom.kernels.transformers.vetting import UnservableError

IMPLEMENTATION = "greenroom"
_OWN_MASK = "it makes an attention mask or bias of its own, as ALiBi does"
# Arguments that do not change attention's result. Any that we do not know might, so it is refused.
_IDLE_ARGUMENTS = {
    "cache_position",
    "dropout",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "use_cache",
}


class _MaskReadError(UnservableError, AttributeError):
    """An AttributeError too, so that transformers may still ask whether a mask has an attribute."""


@dataclass(frozen=True)
class Mask:
    """Stands in for a mask's tensor, which would cover only the step's rows and not the cache."""

    rule: Callable[[int, int, Tensor, Tensor], Tensor] | None  # of (batch, head, query, key), by position
    window: int | None  # the most tokens that a query sees, itself included

    def __getattr__(self, name: str) -> NoReturn:
        raise _MaskReadError(_OWN_MASK)

    def __getitem__(self, index: object) -> NoReturn:
        raise UnservableError(_OWN_MASK)


@dataclass(frozen=True)
class AttentionCall:
    """Its tensors are [row][head][channel]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Mask
    scale: float
    softcap: float | None
    sinks: Tensor | None  # a logit for each head, which takes a share of the softmax and has no value


Attend = Callable[[AttentionCall], Tensor]
_attend: ContextVar[Attend] = ContextVar("attend")  # not every model hands its arguments down to its layers


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def _mask(mask_function: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Mask:
    if use_vmap:  # which transformers sets for a rule of the model's own
        raise UnservableError("its attention mask is not a causal one")
    return Mask(mask_function, local_size)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if unknown := [name for name in others.keys() - _IDLE_ARGUMENTS if others[name] is not None]:
        raise UnservableError(f"its attention takes {min(unknown)!r}")
    mask = Mask(None, None) if attention_mask is None else attention_mask
    if not isinstance(mask, Mask):
        raise UnservableError(_OWN_MASK)
    if mask.rule is None and not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise UnservableError("its attention is not causal")
    if len(query) != 1 or key.shape[2] != query.shape[2]:
        raise UnservableError("its attention does not have one key for each token")
    queries, keys, values = (heads[0].transpose(0, 1) for heads in (query, key, value))
    mask = Mask(mask.rule, mask.window or sliding_window)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return _attend.get()(AttentionCall(queries, keys, values, mask, scale, softcap, s_aux))[None], None


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)
