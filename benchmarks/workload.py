"""What a workload is, and the data that workloads share."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxseq as js
from benchmarks.samples import make_lengths, normal
from workloads import WORKLOADS

SHAPES = ("log-normal", "uniform", "giant")
DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
# Padding that would waste more than this is left out: it takes minutes or does not fit in memory.
MAX_PADDING = 64


@dataclasses.dataclass
class Case:
    """One job in several libraries. Every contender must return the same numbers."""

    args: tuple[Any, ...]
    jaxseq: Callable[..., Any]
    obvious: Callable[..., Any] | None
    peers: dict[str, Callable[[], Any]]
    bytes: int = 0  # That must be read or written.
    flops: int = 0
    bucketed: Callable[[], Any] | None = None
    whole: Callable[[], Any] | None = None  # What is timed, if the job takes several calls.
    whole_obvious: Callable[[], Any] | None = None  # The same for the obvious JAX.
    plain_programs: Sequence[tuple] = ()  # Each a function and arguments, to time compiling.
    donated: tuple[int, ...] = ()
    shared_rows: tuple[Any, Any] = (..., ...)  # Those that must agree: ours, and the others'.
    tolerance: float = 2e-3  # Of the largest magnitude; the baselines drift by this much.


@dataclasses.dataclass
class Workload:
    name: str
    family: str
    lengths: str | None
    must: float  # The most that jaxseq's time over the peer's may be.
    build: Callable[[], Case]


BENCHMARKS: list[Workload] = []


def listed(name):
    """What a workload in `workloads.py` calls, and its size here."""
    return WORKLOADS[name].fn, WORKLOADS[name].bench


def workload(name, *, must=1.5, shapes=SHAPES, **options):
    """Registers a builder once for each distribution of lengths. `must` is for log-normal ones."""

    def register(build):
        for shape in shapes or [None]:
            given = (shape,) if shape else ()
            bound = must if shape in (None, "log-normal") else max(must, 1.5)
            family, call = build.__module__.rpartition(".")[2], partial(build, *given, **options)
            BENCHMARKS.append(Workload(name, family, shape, bound, call))
        return build

    return register


def tensor(x, grad=False):
    """The same numbers in torch, with integers as int64."""
    x = np.asarray(x)
    if x.dtype == jnp.bfloat16:
        return tensor(x.astype(np.float32)).bfloat16()
    return torch.tensor(x, device=DEVICE).requires_grad_(grad)


class Data:
    """One ragged batch in every library."""

    def __init__(self, shape, batch, mean, *row, dtype=np.float32, sigma=1):
        total = batch * mean
        self.lengths = make_lengths(shape, batch, total, sigma=sigma)
        self.offsets = np.concatenate([[0], self.lengths.cumsum()])
        self.values = normal(total, *row).astype(dtype)
        self.r = js.Ragged(self.values, self.offsets)
        self.t_values, self.t_lengths = tensor(self.values), tensor(self.lengths)
        self.t_offsets = tensor(self.offsets)
        self.longest = int(self.lengths.max())
        self.paddable = batch * self.longest <= MAX_PADDING * total

    def pieces(self):
        cuts = self.offsets.tolist()
        return map(self.values.__getitem__, map(slice, cuts, cuts[1:]))

    def buckets(self):
        """The sequences that share each next power of two, and that length."""
        widths = 2 ** np.ceil(np.log2(np.maximum(self.lengths, 8))).astype(int)
        return [(np.flatnonzero(widths == width), width) for width in np.unique(widths)]

    def t_ids(self):
        return torch.repeat_interleave(self.t_lengths, output_size=len(self.values))
