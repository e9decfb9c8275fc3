"""Compute within each sequence."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxseq as js
from tests.records.helpers import FILL, features, matrix, pad, positions, width
from tests.records.record import ROW, WIDTH, Large, Record, Small, per_slot, weight
from tests.records.shapes import IDS, NARROW, SCALARS, TEXT, WIDE, B, array, batch, half


def log_softmax(s):
    return s - np.logaddexp.reduce(s, axis=0, initial=-np.inf)


def windows(s, size, start, fill=0):
    wide = pad(s, -start, size, fill)
    return np.stack([wide[j : j + len(s)] for j in range(size)], 1)


def compounded(r, rate):
    """Associative, as `1 + rate * result` is the product of all `1 + rate * x`."""
    return js.associative_scan(lambda a, b: a + b + rate.astype(a.dtype) * a * b, r)


def strided_conv(r, kernel):
    options = {"stride": 2, "dilation": 2, "padding": (2, 1), "groups": width(r.flat_values)}
    return js.conv1d(features(r), kernel, **options)


def reference_strided_conv(s, kernel):
    wide = pad(matrix(s), 2, 1)
    return (wide[:-2] * kernel[0] + wide[2:] * kernel[1])[::2][: 9 * len(s)]


def image(x):
    """Each slot's numbers as a row of pixels with one channel."""
    return matrix(x)[..., None]


def reference_conv2d(s, kernel):
    """A stride of 2 along the sequence, with one zero before it and one after each row."""
    wide = np.pad(image(s), [(1, 1), (0, 1), (0, 0)])
    taps = np.ndindex(kernel.shape[:2])
    return sum(wide[i : i + len(s) : 2, j : j + width(s)] @ kernel[i, j] for i, j in taps)


def reference_transposed(s, kernel):
    """A stride of 2, and a padding of 1."""
    result = np.zeros((2 * len(s) + len(kernel) - 2, kernel.shape[2]))
    for t, x in enumerate(matrix(s)):
        result[2 * t : 2 * t + len(kernel)] += x @ kernel
    return result[1:-1][: 9 * len(s)]


def with_zero(r):
    """Adds a feature, so that a softmax over one is not constant."""
    return r.with_flat_values(jnp.pad(matrix(r.flat_values), [(0, 0), (0, 1)]))


RECORDS = [
    Record(
        "map",
        Small(
            lambda r, other: js.map(lambda a, b: {"y": a / (2 + jnp.cos(b))}, r, other)["y"],
            lambda s, other: s / (2 + np.cos(other)),
            takes={"other": per_slot(ROW)},
            floats=True,
        ),
        Large(lambda r, w: js.map(lambda x: jnp.tanh(x @ w), r), WIDE, array(128, 128)),
    ),
    Record(
        "where",
        Small(
            lambda r, a: js.where(positions(r) == 1, a, r),
            lambda s, a: np.concatenate([s[:1], np.broadcast_to(a, s[1:2].shape), s[2:]]),
            takes={"a": weight(ROW)},
        ),
        Large(lambda r: js.where(r > 0, r, 0), NARROW),
    ),
    Record(
        "broadcast",
        Small(lambda r: js.broadcast(js.last(r), r), lambda s: s[-1:].repeat(len(s), 0)),
        Large(js.broadcast, array(B, 128), IDS),
        exact=True,
        atomics="gradient",
    ),
    Record(
        "softmax",
        Small(js.softmax, lambda s: np.exp(log_softmax(s)), jnp.mean, basic=True),
        Small(
            lambda r: js.softmax(with_zero(r), axis=-1),
            lambda s: np.exp(log_softmax(np.pad(matrix(s), [(0, 0), (0, 1)]).T)).T,
            jnp.mean,
            label="of features",
        ),
        Large(js.softmax, half(NARROW), label="bf16"),
        atomics="result",
    ),
    Record(
        "log_softmax",
        Small(js.log_softmax, log_softmax, jnp.mean),
        Large(js.log_softmax, SCALARS),
        atomics="result",
    ),
    Record(
        "cumsum",
        Small(js.cumsum, lambda s: s.cumsum(0), jnp.sum, basic=True),
        Small(
            lambda r: js.cumsum(r, reverse=True, exclusive=True),
            lambda s: pad(s[:0:-1].cumsum(0), 1, 0)[: len(s)][::-1],
            jnp.sum,
            label="back",
        ),
        Large(js.cumsum, WIDE, label="wide"),
        exact=True,
    ),
    Record(
        "associative_scan",
        Small(lambda r: js.associative_scan(jnp.multiply, r), lambda s: s.cumprod(0)),
        Small(
            compounded,
            lambda s, rate: ((1 + rate * s).cumprod(0) - 1) / rate,
            label="weighted",
            takes={"rate": weight(fraction=True)},
            floats=True,
        ),
        Large(partial(js.associative_scan, jnp.maximum), SCALARS),
    ),
    Record(
        "windows",
        Small(
            lambda r, fill: js.windows(r, 3, start=-1, fill=fill),
            lambda s, fill: windows(s, 3, -1, fill),
            takes=FILL,
        ),
        Small(
            lambda r: js.windows(r, 2, stride=2, padding="valid"),
            lambda s: s[: len(s) // 2 * 2].reshape(len(s) // 2, 2, *s.shape[1:]),
            label="strided",
        ),
        Large(partial(js.windows, size=5, start=-2), NARROW),
        exact=True,
        atomics="gradient",
    ),
    Record(
        "conv1d",
        Small(
            lambda r, kernel: js.conv1d(features(r), kernel),
            lambda s, kernel: np.einsum("tkd,kdf->tf", windows(matrix(s), 3, -1), kernel),
            takes={"kernel": weight(3, WIDTH, 2)},
            floats=True,
        ),
        Small(
            strided_conv,
            reference_strided_conv,
            label="strided",
            takes={"kernel": weight(2, 1, WIDTH)},
            floats=True,
        ),
        Large(js.conv1d, TEXT, array(3, 128, 128), label="K=3"),
        Large(js.conv1d, TEXT, array(31, 128, 128), label="K=31"),
        Large(
            partial(js.conv1d, stride=2, padding="valid"),
            TEXT,
            array(3, 128, 128),
            label="stride 2",
        ),
        Large(partial(js.conv1d, groups=128), TEXT, array(31, 1, 128), label="depthwise K=31"),
        atomics="gradient",
    ),
    Record(
        "conv2d",
        Small(
            lambda r, kernel: js.conv2d(
                r.with_flat_values(image(r.flat_values)),
                kernel,
                stride=(2, 1),
                padding=((1, 0), (0, 1)),
            ),
            reference_conv2d,
            takes={"kernel": weight(2, 2, 1, 2)},
            floats=True,
        ),
        Large(partial(js.conv2d, stride=2), batch(32, 6400, 40, 32), array(3, 3, 32, 32)),
        atomics="gradient",
    ),
    Record(
        "conv_transpose1d",
        Small(
            lambda r, kernel: js.conv_transpose1d(features(r), kernel, stride=2, padding=1),
            reference_transposed,
            takes={"kernel": weight(4, WIDTH, 2)},
            floats=True,
        ),
        Large(partial(js.conv_transpose1d, stride=8, padding=4), TEXT, array(16, 128, 64)),
        atomics="result",
    ),
]
