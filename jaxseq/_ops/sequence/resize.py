"""The same sequences in other sizes."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from jaxseq._base import checks
from jaxseq._core import bucketing
from jaxseq._core.bucketing import Offsets, Rows, Size
from jaxseq._core.concrete import host_lengths, slots_in_use
from jaxseq._core.ragged import Ragged, V, nest, unpack
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.rearrange.resize import resized


@bucketing.jit("sizes")
def _resize(x: Array, levels: Levels, sizes: tuple[int, ...]) -> Ragged[Any]:
    return nest(*resized(x, levels, sizes))


def resize(
    r: Ragged[V],
    *,
    capacity: int | Sequence[int | None] | None = None,
    num_sequences: int | None = None,
) -> Ragged[V]:
    """Changes the static sizes, and no element. Losing one is an error or, when traced, invalid.

    Args:
        r: The batch.
        capacity: The new N; for nested input, one for each level. None keeps it.
        num_sequences: The new B. Empty sequences are added to the end, or dropped from it.

    Example:
        >>> js.resize(js.from_list([[1, 2], [3]]), capacity=8, num_sequences=3)
        Ragged([[1, 2], [3], []], dtype=int32, capacity=8)
    """
    values, levels = unpack(r, "r")
    lengths = host_lengths(levels[:1])
    filled = None if lengths is None else int(lengths.nonzero()[0].max(initial=-1)) + 1
    batch = len(r) if num_sequences is None else num_sequences
    sizes = [checks.resolve_size(filled, batch, "num_sequences", "sequences")]
    old, new = offset_math.capacities(levels, len(values)), checks.per_level(capacity, len(levels))
    for needed, kept, given in zip(slots_in_use(levels), old, new, strict=True):
        sizes.append(checks.resolve_size(needed, kept if given is None else given, "capacity"))
    return _resize(Rows(values), Offsets(levels), Size(tuple(sizes)), trim_to=tuple(sizes))
