"""Which experts a row goes to."""

import torch
from torch import Tensor
from torch.nn import functional

from greenroom.kernels.ops import Routing


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts, and their weights. Ties go to the lowest."""

    def best(values: Tensor, count: int) -> Tensor:
        return values.argsort(dim=-1, descending=True, stable=True)[:, :count]

    if routing.scoring == "softmax":
        scores, merits = logits.softmax(-1), logits
    else:
        scores = logits.sigmoid() if routing.scoring == "sigmoid" else functional.softplus(logits).sqrt()
        merits = scores if routing.bias is None else scores + routing.bias
    if routing.top_groups < routing.groups:
        runs = torch.unflatten(merits, -1, (routing.groups, -1))
        worths = runs.topk(2).values.sum(-1)
        is_shut = torch.ones_like(worths, dtype=torch.bool).scatter(
            1, best(worths, routing.top_groups), False
        )
        merits = runs.masked_fill(is_shut[..., None], -torch.inf).flatten(1)
    weights = scores.gather(-1, chosen := best(merits, routing.top_k))
    return chosen, weights / (weights.sum(-1, keepdim=True) + 1e-20) if routing.normalized else weights
