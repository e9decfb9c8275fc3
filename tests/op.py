"""The record that the table of ops has for each one."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

ROW, WIDTH = "the trailing axes of the batch", "the number of elements in a slot"


class Argument(NamedTuple):
    """A float argument beside the batch. `ROW` and `WIDTH` may stand in its shape."""

    per: str
    """It has a row for each "slot" or "sequence", or is one for the "batch", as weights are."""
    shape: tuple
    fraction: bool = False
    """It lies between 0 and 1, and so is a float beside integers too."""

    def sample(self, r, seed):
        row = r.flat_values.shape[1:]
        sizes = {ROW: row, WIDTH: [math.prod(row)]}
        first = {"slot": [len(r.flat_values)], "sequence": [len(r.levels[-1]) - 1], "batch": []}
        shape = [*first[self.per], *itertools.chain(*(sizes.get(n, [n]) for n in self.shape))]
        rng, is_float = np.random.default_rng(seed), jnp.issubdtype(r.dtype, jnp.floating)
        if self.fraction:
            return np.asarray(rng.uniform(0.2, 0.8, shape), r.dtype if is_float else np.float32)
        x = rng.normal(0, 0.5, shape) if is_float else rng.integers(0, 3, shape)
        return np.asarray(x).astype(r.dtype)


def weight(*shape, fraction=False):
    return Argument("batch", shape, fraction)


def per_slot(*shape):
    return Argument("slot", shape)


def per_sequence(*shape):
    return Argument("sequence", shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    name: str  # A name in `__all__`, and after a space the variant.
    fn: Callable  # `(r, **arguments)`, where one with a row for each slot is a `Ragged`.
    reference: Callable  # `(sequence, **its arguments)` in float64 NumPy.
    dtype: Callable = lambda x: x  # The `jnp` function whose result dtype it has.
    takes: dict[str, Argument] = dataclasses.field(default_factory=dict)
    floats: bool = False  # Makes sense for floats only.
    smooth: bool = True
    nests: bool = True
    padded: bool = False
    slow: bool = False

    def __repr__(self):
        return self.name

    def arguments(self, r, seed=0):
        """Random ones, which follow from the shape and dtype of `r` alone."""
        return {name: x.sample(r, [seed, i]) for i, (name, x) in enumerate(self.takes.items())}

    def __call__(self, r, arguments=None):
        arguments = self.arguments(r) if arguments is None else arguments
        slots = {k: r.with_flat_values(x) for k, x in arguments.items() if self.per(k) == "slot"}
        return self.fn(r, **(arguments | slots))

    def per(self, name):
        return self.takes[name].per

    def on_each(self, values, offsets, arguments):
        """The reference's result for each sequence."""
        results = []
        for i, (start, end) in enumerate(itertools.pairwise(np.asarray(offsets))):
            parts = {"slot": slice(start, end), "sequence": i, "batch": ...}
            own = {k: np.asarray(x, np.float64)[parts[self.per(k)]] for k, x in arguments.items()}
            results.append(self.reference(np.asarray(values, np.float64)[start:end], **own))
        return results

    def expected(self, r):
        """What `self(r)` should give for each innermost sequence."""
        return self.on_each(r.flat_values, r.levels[-1], self.arguments(r))
