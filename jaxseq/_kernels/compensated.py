"""Running sums that do not drift, by Kahan's method."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.transforms import PyTree

SHORT = 128
"""So many terms of a plain float32 sum stay within 1e-5, even if all round the same way."""


class Sum(NamedTuple):
    total: Array
    excess: Array | None
    """What rounding has added to the total. None in a plain sum."""


def starting_at(zeros: PyTree, long: bool = True) -> PyTree:
    """A `Sum` for each leaf. Only `long` ones, of floats, pay for the method."""
    return jax.tree.map(lambda x: Sum(x, x if long and dtypes.is_inexact(x.dtype) else None), zeros)


def _add(term: Array, running: Sum) -> Sum:
    if running.excess is None:
        return Sum(running.total + term, None)
    term = term - running.excess
    total = running.total + term
    return Sum(total, jnp.where(jnp.isfinite(total), (total - running.total) - term, 0))


def add(sums: PyTree, terms: PyTree) -> PyTree:
    """Adds a pytree of arrays to one of `Sum`s."""
    return jax.tree.map(_add, terms, sums)


def totals(sums: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.total, sums, is_leaf=lambda x: isinstance(x, Sum))
