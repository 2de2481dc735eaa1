"""A tiny checkpoint's writer for each built-in family beyond Llama's kin."""

import os
from functools import partial

from support import tiny_deepseek, tiny_hybrid, tiny_sliding, tiny_sparse
from support.checkpoints import write_checkpoint

# The slowest tests take a sample of the families, unless this is set.
EVERY_FAMILY = os.environ.get("GREENROOM_TEST_FAMILIES") == "all"
TINY = {
    **{family: partial(write_checkpoint, family=family) for family in ("mixtral", "qwen3_moe", "granitemoe")},
    **tiny_sliding.TINY,
    **tiny_deepseek.TINY,
    **tiny_sparse.TINY,
    **tiny_hybrid.TINY,
}
