"""Stable sorting of integer keys. `order` makes those from any dtype."""

from jax import Array, lax

from jaxseq._base.indexing import iota, take_rows
from jaxseq._base.tracing import platform
from jaxseq._base.tracing.transforms import Tree
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.sort import cpu, gpu, tpu


@platform.kernel(cpu=cpu.sort_with_indices)
def sort_with_indices(keys: Array) -> tuple[Array, Array]:
    """The sorted `[N]` keys, and their argsort."""
    return lax.sort_key_val(keys, iota(len(keys)))


@platform.kernel(tpu=tpu.sort_by)
def sort_by(keys: Array, tree: Tree) -> tuple[Array, Tree]:
    """The sorted `[N]` keys, and the rows of every leaf in that order. Not differentiable."""
    sorted_keys, indices = sort_with_indices(keys)
    return sorted_keys, take_rows(tree, indices)


@platform.kernel(cpu=cpu.segment_argsort, gpu=gpu.segment_argsort)
def segment_argsort(keys: Array, offsets: Array) -> Array:
    """The slots that sort the `[N]` keys within each sequence."""
    operands = offset_math.segment_ids(offsets, len(keys)), keys, iota(len(keys))
    return lax.sort(operands, num_keys=3, is_stable=False)[2]
