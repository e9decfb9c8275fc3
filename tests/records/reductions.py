"""Reduce each sequence."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxseq as js
from tests.records.helpers import EMPTY, as_int32, features, matrix, pooled
from tests.records.record import Large, Record, Small, weight
from tests.records.shapes import FLAGS, SCALARS, WIDE, half

RECORDS = [
    Record(
        "sum",
        Small(js.sum, pooled(np.sum), jnp.sum, EMPTY, basic=True),
        Large(js.sum, half(WIDE), label="bf16"),
        exact=True,
        atomics="result",
    ),
    Record(
        "mean",
        Small(js.mean, pooled(np.mean), jnp.mean, EMPTY),
        Large(js.mean, WIDE),
        atomics="result",
    ),
    Record(
        "prod",
        Small(js.prod, pooled(np.prod), jnp.prod, EMPTY),
        Large(js.prod, SCALARS),
        atomics="result",
    ),
    Record(
        "max",
        Small(js.max, pooled(np.max), takes=EMPTY),
        Large(js.max, half(WIDE), label="bf16"),
        exact=True,
    ),
    Record(
        "min",
        Small(js.min, pooled(np.min), takes=EMPTY),
        Large(js.min, SCALARS),
        exact=True,
    ),
    Record(
        "argmax",
        Small(js.argmax, pooled(np.argmax, -1), as_int32, smooth=False),
        Large(js.argmax, SCALARS, smooth=False),
        exact=True,
    ),
    Record(
        "argmin",
        Small(js.argmin, pooled(np.argmin, -1), as_int32, smooth=False),
        Large(js.argmin, WIDE, smooth=False),
        exact=True,
    ),
    Record(
        "first",
        Small(js.first, pooled(lambda s, axis: s[0]), takes=EMPTY),
        Large(js.first, WIDE),
        exact=True,
    ),
    Record(
        "last",
        Small(js.last, pooled(lambda s, axis: s[-1]), takes=EMPTY),
        Large(js.last, WIDE),
        exact=True,
    ),
    Record(
        "pool",
        Small(
            lambda r, empty: js.pool(r, "sqrt", empty=empty),
            pooled(lambda s, axis: s.sum(0) / len(s) ** 0.5),
            jnp.mean,
            EMPTY,
        ),
        Large(lambda r: js.pool(r, "sqrt"), WIDE),
        atomics="result",
    ),
    Record(
        "var", Small(js.var, pooled(np.var), jnp.var, EMPTY), Large(js.var, WIDE), atomics="result"
    ),
    Record(
        "std",
        Small(js.std, pooled(np.std), jnp.std, EMPTY),
        Large(js.std, SCALARS),
        atomics="result",
    ),
    Record(
        "quantile",
        Small(
            js.quantile,
            lambda s, q, empty: np.quantile(s, q, 0) if len(s) else empty,
            jnp.mean,
            {"q": weight(fraction=True), **EMPTY},
        ),
        Large(partial(js.quantile, q=0.9), SCALARS),
    ),
    Record("median", Large(js.median, SCALARS), tested_by="test_everyday"),
    Record(
        "logsumexp",
        Small(js.logsumexp, pooled(np.logaddexp.reduce), jnp.mean, EMPTY),
        Small(
            lambda r: js.logsumexp(features(r), axis=-1),
            lambda s: np.logaddexp.reduce(matrix(s), -1),
            jnp.mean,
            label="of features",
        ),
        Large(js.logsumexp, SCALARS),
        atomics="result",
    ),
    Record(
        "any",
        Small(js.any, lambda s: s.any(0), jnp.any, smooth=False),
        Large(js.any, FLAGS, smooth=False),
        exact=True,
    ),
    Record(
        "all",
        Small(js.all, lambda s: s.all(0), jnp.all, smooth=False),
        Large(js.all, FLAGS, smooth=False),
        exact=True,
    ),
]
