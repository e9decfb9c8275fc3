"""What the small cases of several families share."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq as js
from tests.records.record import ROW, weight

T = 6  # The padded length, and so the longest sequence that the `padded` ops take.


def pooled(fn, default=None):
    return lambda s, empty=default: fn(s, axis=0) if len(s) else np.full(s.shape[1:], empty)


def as_int32(x):
    return x.astype(jnp.int32)


def pad(s, before=0, after=None, fill=0):
    after = T - len(s) if after is None else after
    return np.concatenate(
        [np.full((before, *s.shape[1:]), fill), s, np.full((after, *s.shape[1:]), fill)]
    )


def innermost(r):
    return innermost(r.values) if isinstance(r.values, js.Ragged) else r


def positions(r):
    return r.with_flat_values(innermost(r).positions)


def width(x):
    return int(np.prod(x.shape[1:]))


def matrix(x):
    return x.reshape(len(x), width(x))


def features(r):
    return r.with_flat_values(matrix(r.flat_values))


def on_padded(fn):
    """Maps a dense op over the padded rows and their lengths. All share the other arguments."""

    def run(r, **weights):
        return jax.vmap(partial(fn, **weights))(js.to_padded(r, T), r.lengths)

    return run


def column(r):
    return features(r)[..., 0]


DENSE = {"nests": False, "padded": True}
FLAT = {"nests": False}
RECURRENT = {"floats": True, "slow": True, **FLAT}
EMPTY, FILL = {"empty": weight(ROW)}, {"fill": weight(ROW)}
