"""Stable sorting of integer keys."""

from jax import Array, lax

from jaxseq._base import platform
from jaxseq._base.indexing import iota, per_row, take_rows
from jaxseq._base.transforms import Tree
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.cpu import sort as cpu
from jaxseq._kernels.gpu import sort as gpu
from jaxseq._kernels.tpu import sort as tpu


@platform.kernel(cpu=cpu.with_places)
def with_places(keys: Array) -> tuple[Array, Array]:
    """`[N]` keys in stable order, and the place that each came from."""
    return lax.sort_key_val(keys, iota(len(keys)))


@platform.kernel(serial=cpu.by_digits)
def bounded_with_places(keys: Array, *, size: int) -> tuple[Array, Array]:
    """`with_places` for int32 keys from 0 to `size`, both included."""
    return with_places(keys)


@platform.kernel(tpu=tpu.sort_by)
def sort_by(keys: Array, tree: Tree) -> tuple[Array, Tree]:
    """`[N]` keys in stable order, and the rows of every leaf in the same. Not differentiable."""
    ordered, origin = with_places(keys)
    return ordered, take_rows(tree, origin)


@platform.kernel(cpu=cpu.sorted_slots, gpu=gpu.sorted_slots)
def sorted_slots(keys: Array, offsets: Array) -> Array:
    """The slots in stable order of their `[N]` keys within each sequence."""
    operands = offset_math.segment_ids(offsets, len(keys)), keys, iota(len(keys))
    return lax.sort(operands, num_keys=3, is_stable=False)[2]


def slots_to_positions(slots: Array, offsets: Array, cuts: Array) -> Array:
    """Turns slots of `offsets`, laid out by `cuts`, into places within their sequences."""
    starts = offset_math.expand(offsets[:-1], cuts, len(slots))
    return offset_math.without_tail(slots - per_row(starts, slots.ndim), cuts)
