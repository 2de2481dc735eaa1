"""A head's first weights. With little data it pays to begin with what it would have to discover."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from greenroom.workers.training.examples import Example
from greenroom.workers.training.head import Head, normed

RIDGE = 0.05  # of a typical variance. It bounds how much whitening magnifies a server's rounding
SHARPNESS = 1.1  # of queries and keys: a match then outweighs a few hundred other keys


@torch.no_grad()
def prime(
    head: Head, lm_head: Tensor, examples: list[Example], sample: Iterable[tuple[Tensor, Tensor]]
) -> None:
    """`sample` has the tokens and states of some of the examples, position by position."""
    shape = head.shape
    seen = np.concatenate([example.tokens for example in examples])
    counts = torch.from_numpy(np.bincount(seen, minlength=len(head.embedding)))
    # Tokenizers number common tokens first, which settles the many ties among rare ones.
    worth = counts + 1 - torch.arange(len(counts)) / len(counts)
    head.token_ids.copy_(worth.topk(shape.vocabulary).indices.sort().values)
    shares = worth[head.token_ids].sqrt()[:, None]
    shares /= shares.sum()

    embedded = normed(head.embedding[head.token_ids])
    head.embedding_basis.copy_(_whitening(embedded.T @ (shares * embedded)))
    rows = lm_head[head.token_ids]
    rows = rows - (shares * rows).sum(0)  # the same change to every logit changes nothing
    output_basis = _whitening(rows.T @ (shares * rows))

    tokens, states = (torch.cat(parts) for parts in zip(*sample, strict=True))
    states = states.float()
    head.to_output.copy_(output_basis.inverse())
    outputs = states[:, -shape.hidden :] @ head.to_output.T
    size = outputs.square().mean().sqrt()
    head.to_output /= size
    head.lm_head.copy_(rows @ output_basis * size)
    head.state_scales.copy_(torch.rsqrt(states.square().mean(0) + 1e-4))
    states *= head.state_scales
    moments = states.T @ states / len(states)
    head.state_basis.copy_(_whitening(moments))

    def fitted(wanted: Tensor) -> Tensor:
        """The matrix that best makes these rows of the whitened states, at about unit size."""
        fit = (wanted.T @ states / len(states)) @ head.state_basis
        return fit / fit.square().sum(1).mean().sqrt()

    for matrix in head.parameters():
        matrix.normal_(std=0.5 * matrix.shape[1] ** -0.5)
    head.fc.add_(0.7 * fitted(outputs.roll(-1, 0)))  # a linear guess at the model's next output
    head.out.copy_(0.5 * torch.eye(shape.hidden))
    head.down.mul_(0.2)
    copied = head.embed(head.token_ids)
    _wire_attention(head, fitted(head.embed(tokens)), (shares * rows @ output_basis).T @ copied)


def _wire_attention(head: Head, own_token: Tensor, to_logit: Tensor) -> None:
    """Most heads fetch the row's own token, which has no other way into the layer.

    The rest copy: they find the rows whose previous token is this row's, and vote for the tokens there.
    `own_token` finds a token's embedding in its states, and `to_logit` makes a vote of an embedding.
    """
    hidden, dim = head.shape.hidden, min(head.shape.head_dim, head.shape.hidden)
    head.q.mul_(0.4)
    head.k.mul_(0.4)
    code = torch.linalg.qr(torch.randn(hidden, dim)).Q.T
    head.fc[:dim] = code @ own_token
    values = torch.nn.init.orthogonal_(torch.empty(len(head.v), hidden))
    head.v[:, :hidden] = values
    for index in range(head.shape.heads):
        channels = slice(index * head.shape.head_dim, index * head.shape.head_dim + dim)
        if index % 3 == 2:
            head.q[channels, :hidden] = SHARPNESS * code
            head.k[channels, hidden : hidden + dim] = SHARPNESS * torch.eye(dim)
            head.o[:, channels] = to_logit @ values[channels].T
        else:
            own = SHARPNESS * torch.linalg.qr(torch.randn(hidden, dim)).Q.T
            head.q[channels, :hidden] = head.k[channels, :hidden] = own


def _whitening(moments: Tensor) -> Tensor:
    """The symmetric matrix that evens out the variance of all directions but the faintest, to a mean of 1."""
    variances, directions = torch.linalg.eigh(moments)
    gains = 1 / (variances.clamp(min=0) + RIDGE * variances.median().clamp(min=0.1 * variances.mean()))
    gains /= (gains * variances).mean()
    basis: Tensor = directions * gains.sqrt() @ directions.T
    return basis
