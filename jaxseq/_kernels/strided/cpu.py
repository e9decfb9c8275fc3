"""Strided writes on CPU, where a loop of at most one step updates a buffer in place."""

from jax import Array

from jaxseq._base.tracing import loops
from jaxseq._base.tracing.transforms import max_over_vmap
from jaxseq._kernels.strided import box, span
from jaxseq._kernels.strided.layout import Layout


def write_in_place(flat: Array, block: Array, start: Array, *, layout: Layout) -> Array:
    """One `dynamic_update_slice` of the reshaped buffer, if the view is in bounds there."""

    def write_span(flat: Array) -> Array:
        return span.write(flat, block, start, layout=layout)

    if not (window := layout.as_window(len(flat), start)):
        return write_span(flat)
    grid, corner, shape = window
    out_of_bounds = max_over_vmap(box.is_out_of_bounds(corner, shape, grid))

    def write_window(flat: Array) -> Array:
        return box.write(flat.reshape(grid), block.reshape(shape), corner, in_bounds=True).ravel()

    flat = loops.update_if(~out_of_bounds, write_window, flat)
    return loops.update_if(out_of_bounds, write_span, flat)
