"""Move parts of dense arrays."""

from functools import partial

import jax.numpy as jnp

import jaxseq as js
from tests.records.helpers import DENSE, T, on_padded, pad, width
from tests.records.record import ROW, Large, Record, Small, weight
from tests.records.shapes import array, ints


def written(s, at, block):
    out = pad(s, after=2 * T)
    out[at] = block
    return out[:T]


def strided_copy(x, n, block):
    size = width(x)
    options = {"dst_strides": (2 * size, 1), "src_strides": (size, 1), "dst_offset": n // 2 * size}
    return js.strided_copy(x, block, (2, size), **options)


SQUARE, WINDOW, STRIDES = array(2048, 2048), (1024, 1024), (2048, 1)


def copy_window(dst, src, at):
    strides = {"dst_strides": STRIDES, "src_strides": STRIDES}
    return js.strided_copy(dst, src, WINDOW, dst_offset=at, src_offset=at, **strides)


RECORDS = [
    Record(
        "crop",
        Small(
            on_padded(
                lambda x, n, fill: js.crop(
                    x, jnp.stack([n - 2, 0][: x.ndim]), (3, *x.shape[1:]), fill=fill
                )
            ),
            lambda s, fill: pad(pad(s), 2, 1, fill)[len(s) : len(s) + 3],
            takes={"fill": weight()},
            **DENSE,
        ),
        Large(partial(js.crop, shape=WINDOW), SQUARE, ints(2)),
        exact=True,
    ),
    Record(
        "paste",
        Small(
            on_padded(lambda x, n, block: js.paste(x, block, jnp.stack([n, 0][: x.ndim]))),
            lambda s, block: written(s, slice(len(s), len(s) + 2), block),
            takes={"block": weight(2, ROW)},
            **DENSE,
        ),
        Large(js.paste, SQUARE, array(*WINDOW), ints(2)),
        exact=True,
    ),
    Record(
        "as_strided",
        Small(
            on_padded(lambda x, n: js.as_strided(x, (2, 2), (2, 1), offset=n // 3)),
            lambda s: pad(s).ravel()[len(s) // 3 :][:4].reshape(2, 2),
            **DENSE,
        ),
        Large(lambda x, at: js.as_strided(x, WINDOW, STRIDES, offset=at), SQUARE, ints()),
    ),
    Record(
        "strided_copy",
        Small(
            on_padded(strided_copy),
            lambda s, block: written(s, [len(s) // 2, len(s) // 2 + 2], block),
            takes={"block": weight(2, ROW)},
            **DENSE,
        ),
        Large(copy_window, SQUARE, SQUARE, ints()),
    ),
]
