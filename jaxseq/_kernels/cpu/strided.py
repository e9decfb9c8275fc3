"""Strided writes on CPU, where a loop of at most one step updates a buffer in place."""

from jax import Array

from jaxseq._base import loops
from jaxseq._base.transforms import max_over_vmap
from jaxseq._kernels import box, span
from jaxseq._kernels.layout import Layout


def write_in_place(flat: Array, block: Array, start: Array, *, layout: Layout) -> Array:
    def through_span(flat: Array) -> Array:
        return span.write(flat, block, start, layout=layout)

    if not (window := layout.as_window(len(flat), start)):
        return through_span(flat)
    grid, corner, shape = window
    overhangs = max_over_vmap(box.overhangs(corner, shape, grid))

    def as_window(flat: Array) -> Array:
        return box.write(flat.reshape(grid), block.reshape(shape), corner, True).ravel()

    return loops.update_if(overhangs, through_span, loops.update_if(~overhangs, as_window, flat))
