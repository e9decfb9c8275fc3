"""Running a Python function as a recurrent cell."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base import checks
from jaxseq._base.jaxprs import callables
from jaxseq._kernels.recurrence import derivatives
from jaxseq._kernels.recurrence.loop import Cell


def trace_cell(
    f: Cell, init: Any, xs: Any, offsets: Array
) -> tuple[callables.TracedFunction, Any, Any]:
    """Traces `f` on one carry and one element, and returns it with `init` and `xs` to match."""

    def checked(carry: Any, x: Any) -> Any:
        result = f(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"f must return a pair (carry, y), got {checks.describe(result)}.")
        callables.check_like(result[0], carry, "f must return a carry like one row of init")
        return jax.tree.map(jnp.asarray, tuple(result))

    cell, (init, xs) = callables.trace_loop(checked, (init, xs), offsets, callables.row_type)
    return cell, init, xs


def scan_values(
    f: Cell, init: Any, xs: Any, offsets: Array, reverse: bool = False
) -> tuple[Any, Any]:
    """The public `scan` on flat values and offsets."""
    return derivatives.run(*trace_cell(f, init, xs, offsets), offsets, reverse)
