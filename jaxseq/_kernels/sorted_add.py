"""Adding rows to sorted places without drift."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import from_blocks, in_blocks, iota, pad_rows, put_rows, where_rows

# A float32 sum of this many terms is within 1e-5 in any order.
SAFE_TERMS = 128
# Rows are merged this many at a time. One owner's rows reach into two blocks that it shares.
FAN_IN = SAFE_TERMS // 2


def safe_terms(dtype: np.dtype) -> int:
    """How many terms float32 can add in any order, for a result in `dtype`.

    Half precision hides far more drift: this many terms lose at most a quarter of its rounding.
    """
    bits = int(jnp.finfo(dtype).nmant)  # type: ignore[no-untyped-call]  # From ml_dtypes.
    return max(int(2 ** (21 - bits)), SAFE_TERMS)


def add_sorted(total: Array, owner: Array, rows: Array, safe: int = SAFE_TERMS) -> Array:
    """Adds `rows` to `total[owner]`, dropping those out of range. `owner` never decreases.

    A block of rows with one owner is summed into its first row, and so on for blocks of blocks.
    Its other rows become -0.0, which changes no bit where it is added. Dropping them instead would
    put the indices out of order.
    """
    sums, span = rows, 1
    while len(sums) > safe and dtypes.is_inexact(rows.dtype):
        sums, span = in_blocks(sums[: len(sums) // FAN_IN * FAN_IN], FAN_IN).sum(1), span * FAN_IN
        rest = len(owner) % span
        owners = in_blocks(owner[: len(owner) - rest], span)
        summed = pad_rows(jnp.repeat(owners[:, 0] == owners[:, -1], span), after=rest)
        merged = from_blocks(where_rows(iota(span)[None] == 0, sums[:, None], -0.0))
        rows = where_rows(summed, pad_rows(merged, after=rest), rows)
    return put_rows(total, owner, rows, "add", ordered=True)
