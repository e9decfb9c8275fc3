"""Stable sorting of integer keys, which `order` makes from any dtype, and their distinct values."""

import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base.indexing import in_range, iota, put_rows, take_rows, where_rows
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


def unique_inverse(index: Array, size: int) -> tuple[Array, Array]:
    """`(unique, inverse)`, both `[n]`, such that `unique[inverse] == index`.

    `unique` ascends, and is padded with `size`. `inverse` is -1 for an entry outside `[0, size)`.
    """
    keys, order = sort_with_indices(where_rows(in_range(index, size), index, size))
    is_new = (keys != jnp.roll(keys, 1)) | (iota(len(index)) == 0)
    rank = offset_math.cumsum(is_new.astype(jnp.int32)) - 1
    unique = put_rows(jnp.full_like(index, size), rank, keys, ordered=True)
    inverse = put_rows(index, order, where_rows(keys < size, rank, -1), unique=True)
    return unique, inverse
