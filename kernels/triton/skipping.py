"""Skip-softmax: one step of attention's loop, in which each query drops the pages far below its peak."""

import triton
import triton.language as tl

from greenroom.kernels.triton.numerics import Scalar, Tile, dot
from greenroom.kernels.triton.softmax import LOG2_E
from greenroom.spec.block_layout import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)


@triton.jit
def kept_scores(peak: Tile, queries: Tile, keys: Tile, visible: Tile, scale: Scalar, least: Tile) -> Tile:
    """Those of a page whose peak has under `least` of the weight of the peak so far are -infinity.

    Also returns the new peak, which AMD's compiler cannot find within the branch that needs it.
    """
    QUERIES: tl.constexpr = visible.shape[0]
    PAGES: tl.constexpr = visible.shape[1] // _PAGE
    scores = tl.where(visible, dot(queries, tl.trans(keys), None) * (scale * LOG2_E), float("-inf"))
    by_page = tl.reshape(scores, (QUERIES, PAGES, _PAGE))
    peaks, pages = tl.max(by_page, 2), tl.arange(0, PAGES)
    so_far = tl.where(pages[None, None, :] <= pages[None, :, None], peaks[:, None, :], float("-inf"))
    keeps = tl.exp2(peaks - tl.maximum(peak[:, None], tl.max(so_far, 2))) >= least[:, None]
    kept = tl.reshape(tl.where(keeps[:, :, None], by_page, float("-inf")), (QUERIES, PAGES * _PAGE))
    return kept, tl.maximum(peak, tl.max(scores, 1))


@triton.jit
def extend_by_scores(
    peak: Tile, weight: Tile, sums: Tile, new_peak: Tile, scores: Tile, values: Tile
) -> Tile:
    shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    sums = dot(shares.to(values.dtype), values, sums * decay[:, None])
    return new_peak, weight * decay + tl.sum(shares, 1), sums
