"""What is recorded about an op."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from workloads import WORKLOADS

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


class _Case:
    label: str  # Tells apart several cases of one op.
    record: "Record"

    @property
    def name(self):
        return f"{self.record.name} {self.label}".strip()

    def __repr__(self):
        return self.name


@dataclasses.dataclass(eq=False, repr=False)
class Small(_Case):
    """The op as a function of one batch, beside a NumPy reference for one sequence.

    Each other float argument is declared in `takes`, so that the tests trace, shard and
    differentiate it. Integer arguments are derived from the batch.
    """

    fn: Callable  # `(r, **arguments)`, where one with a row for each slot is a `Ragged`.
    reference: Callable  # `(sequence, **its arguments)` in float64 NumPy.
    dtype: Callable = lambda x: x  # The `jnp` function whose result dtype it has.
    takes: dict[str, Argument] = dataclasses.field(default_factory=dict)
    label: str = ""
    floats: bool = False  # Makes sense for floats only.
    smooth: bool = True  # Has a derivative.
    nests: bool = True  # Takes nested batches.
    padded: bool = False  # A dense op, which runs on the padded batch.
    slow: bool = False  # A recurrence, which the random tests leave out.
    basic: bool = False  # Goes through every rule in `make test`, and on every platform's kernels.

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


class Large(_Case):
    """The op at a realistic size, which is compiled for an H100 and a TPU, and never run."""

    def __init__(
        self,
        fn,
        *args,
        label="",
        smooth=True,
        recurrent=False,
        products=True,
        pairs=False,
        counted=False,
        atomics=False,
    ):
        self.fn, self.args, self.label, self.smooth = fn, args, label, smooth
        self.recurrent, self.pairs = recurrent, pairs  # These may loop, and wait for the host.
        self.counted = counted  # It may loop, for a static number of steps.
        self.products = products  # Whether each step of a recurrence holds a matrix product.
        self.atomics = atomics  # As the record's `atomics="result"`, for this case alone.


class Record:
    """A name in `jaxseq.__all__`, with its cases and traits.

    Args:
        exact: It does no arithmetic, or only such as NumPy does alike on NaN and inf.
        atomics: What may differ between runs on a GPU: the "result", or only the "gradient".
        host: It runs on the host, outside the rules on tracing, and so has no cases.
        tested_by: What tests it, if it has no small case for another reason.
        large: Options for the `Large` cases that it gets from `workloads.py`.
    """

    def __init__(
        self,
        name,
        *cases,
        exact=False,
        atomics=None,
        host=False,
        tested_by=None,
        large=(),
    ):
        for title, w in WORKLOADS.items():
            op, _, label = title.partition(", ")
            if op == name and w.large:
                cases += (Large(w.fn, *w.args(*w.large), label=label, **dict(large)),)
        self.name, self.exact, self.atomics = name, exact, atomics
        self.host, self.tested_by = host, tested_by
        self.small = [case for case in cases if isinstance(case, Small)]
        self.large = [case for case in cases if isinstance(case, Large)]
        for case in cases:
            case.record = self
