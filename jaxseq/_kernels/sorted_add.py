"""Adding rows to sorted places without drift."""

import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import in_blocks, pad_rows, put_rows, where_rows

# A float32 sum of this many terms is within 1e-5 in any order.
SAFE_TERMS = 128
# Rows are merged this many at a time. One owner's rows reach into two blocks that it shares.
FAN_IN = SAFE_TERMS // 2


def add_sorted(total: Array, owner: Array, rows: Array) -> Array:
    """Adds `rows` to `total[owner]`, dropping those out of range. `owner` never decreases.

    A block of rows with one owner is summed first, and so on for blocks of those sums. What has
    been summed is replaced by -0.0, which changes no bit where it is added, and not dropped,
    which would put the indices out of order.
    """
    while len(owner) > SAFE_TERMS and dtypes.is_inexact(rows.dtype):
        rest = len(owner) % FAN_IN
        owners, blocks = (in_blocks(x[: len(x) - rest], FAN_IN) for x in (owner, rows))
        uniform = owners[:, 0] == owners[:, -1]
        summed = pad_rows(jnp.repeat(uniform, FAN_IN), after=rest)
        total = put_rows(total, owner, where_rows(~summed, rows, -0.0), "add", ordered=True)
        owner, rows = owners[:, 0], where_rows(uniform, blocks.sum(1), -0.0)
    return put_rows(total, owner, rows, "add", ordered=True)
