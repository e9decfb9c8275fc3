"""Asking whether a `Ragged` is valid."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax import Array
from jax.experimental import checkify

from jaxseq._base import checks, coerce
from jaxseq._base.tracing.transforms import jit
from jaxseq._core.ragged import Ragged, unpack
from jaxseq._kernels.offsets import validity
from jaxseq._kernels.offsets.offset_math import capacities

_all_valid = jit("capacity")(validity.all_valid)


def is_valid(r: Ragged[Any]) -> Array:
    """Whether the offsets of every level start at 0, never decrease and fit the capacity.

    Traced code cannot raise, so there an op that gets bad input returns an invalid batch, and
    every later op keeps it invalid.

    Args:
        r: A batch of any depth.

    Returns:
        A boolean scalar. Traceable.

    Example:
        >>> build = jax.jit(lambda lengths: js.from_lengths(jnp.ones(3), lengths))
        >>> print(js.is_valid(build(jnp.array([2, 1]))), js.is_valid(build(jnp.array([2, 2]))))
        True False
    """
    values, levels = unpack(r, "r", validate=False)
    if all(map(coerce.is_on_host, levels)):  # There a new size compiles nothing.
        sizes = capacities(levels, len(values))
        hosts = zip(map(np.asarray, levels), sizes, strict=True)
        result = all(x[0] == 0 and x[-1] <= n and (x[1:] >= x[:-1]).all() for x, n in hosts)
        return coerce.on_device(np.asarray(result), like=levels[0])
    return _all_valid(levels, len(values))


def check(r: Ragged[Any]) -> None:
    """Raises `ValueError` if `r` is invalid.

    On traced offsets this is a `checkify.debug_check`: inert, unless under `checkify.checkify`.

    Args:
        r: A batch of any depth.

    Example:
        >>> js.check(js.Ragged.unchecked(jnp.ones(3), jnp.array([0, 5])))
        Traceback (most recent call last):
        ValueError: r.offsets end at 5, past the capacity of 3. ...
    """
    _, levels = unpack(r, "r")
    if any(checks.concrete(level) is None for level in levels):
        message = (
            "Invalid Ragged: its offsets must start at 0, never decrease and fit the capacity."
        )
        checkify.debug_check(is_valid(r), message)
