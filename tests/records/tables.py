"""Look up and update tables."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxseq as js
from tests.records.helpers import DENSE, FLAT, T, column, matrix, on_padded, pad, pooled, positions
from tests.records.record import ROW, Large, Record, Small, per_sequence, per_slot, weight
from tests.records.shapes import IDS, NARROW, ROWS, TABLE, B, N, array, batch, half, ints


def bag(mode):
    """Each slot looks itself up, so the table is the values, and the tail is never read."""

    def run(r):
        ids = r.with_flat_values(np.arange(len(r.flat_values)))
        return js.embedding_bag(r.flat_values, ids, mode=mode)

    return run


def spread(mode):
    def reference(s, dst):
        out, combine = dst.copy(), {"set": lambda a, b: b, "add": np.add, "max": np.maximum}[mode]
        for to, source in zip([len(s) // 2, 0, 0], pad(s)[:3], strict=True):
            out[to] = combine(out[to], source)
        return out

    run = on_padded(lambda x, n, dst: js.spread(dst, x[:3], jnp.stack([n // 2, 0, 0]), mode=mode))
    return Small(run, reference, label=mode, takes={"dst": weight(4, ROW)}, **DENSE)


def looked_up(r):
    """Slot t of each sequence reads its slot t // 2, through the distinct rows."""
    flat = r.flat_values
    ids = r.with_flat_values(np.arange(len(flat), dtype=np.int32)) - (positions(r) + 1) // 2
    rows, local = js.unique_ids(ids, len(flat))
    return js.gather(js.gather(flat, rows, fill=0), local)


class Squaring:
    """An optimizer with a state for each row, and a count."""

    def __init__(self, rate):
        self.rate = rate

    def update(self, grads, state, params):
        total = state[0] + grads * grads
        return params * total * self.rate, (total, state[1] + 1)


def stepped(x, n, state, grads, rate):
    """The padded sequence is a table, of which one row gets two gradients."""
    rows = jnp.stack([n // 2, T + 0 * n, n // 2])
    return js.update_rows(Squaring(rate), x, (state, 0), rows, grads)[0]


def reference_stepped(s, state, grads, rate):
    out = pad(s)
    out[len(s) // 2] *= 1 + (state[len(s) // 2] + (grads[0] + grads[2]) ** 2) * rate
    return out


ADAM, LARGE_TABLE = optax.adam(0.01), array(2_000_000, 32)


def neighbors(r):
    """Two indices for each slot, of which the first slot's -1 is out of range."""
    own = positions(r).flat_values
    return r.with_flat_values(jnp.stack([own - 1, own // 2], 1))


def spread_within(mode):
    """Slot t writes to slot t // 2 + 1, which for a lone element lies in the next sequence."""

    def reference(s, dst):
        out, combine = dst.copy(), {"set": lambda a, b: b, "add": np.add, "max": np.maximum}[mode]
        for t in range(len(s) if len(s) > 1 else 0):
            out[t // 2 + 1] = combine(out[t // 2 + 1], s[t])
        return out

    def run(r, dst):
        return js.spread(dst, r, positions(r) // 2 + 1, mode=mode, drop=True)

    return Small(run, reference, takes={"dst": per_slot(ROW)}, label=f"{mode} within")


def large_spreads():
    many, few = (TABLE, ROWS), (array(10**7, 64), array(B, 64))
    for label, (dst, src) in {
        "add": many,
        "add bf16": half(many),
        "add scalars": (array(100_000), array(4 * N)),
        "add 10M rows": few,
        "add 10M rows bf16": half(few),
        "set": many,
        "set 10M rows": few,
        "max": many,
        "max bf16": half(many),
        "max 10M rows bf16": half(few),
    }.items():
        mode = label.split()[0]
        fn = partial(js.spread, mode=mode)
        yield Large(fn, dst, src, ints(len(src)), label=label, atomics=mode == "add")


RECORDS = [
    Record(
        "embedding_bag",
        Small(bag("mean"), pooled(np.mean, 0), jnp.mean, label="mean", basic=True),
        Small(bag("max"), pooled(np.max, 0), label="max"),
        Small(
            lambda r, table: js.embedding_bag(table, positions(r) % 3, weights=column(r)),
            lambda s, table: matrix(s)[:, 0] @ table[np.arange(len(s)) % 3],
            label="weighted",
            takes={"table": weight(4, 2)},
            floats=True,
        ),
        Large(js.embedding_bag, half(TABLE), IDS, label="bf16"),
        Large(js.embedding_bag, array(10**7, 64), IDS, label="10M rows"),
        Large(
            lambda table, ids, w: js.embedding_bag(table, ids, weights=ids.with_values(w)),
            TABLE,
            IDS,
            array(N),
            label="weighted",
        ),
        Large(partial(js.embedding_bag, mode="mean", padding_idx=0), TABLE, IDS, label="padded"),
        Large(partial(js.embedding_bag, mode="max"), TABLE, IDS, label="max"),
        atomics="result",
    ),
    Record(
        "gather",
        Small(
            lambda r, fill: js.gather(r, neighbors(r), fill=fill),
            lambda s, fill: np.stack([pad(s, 1, 0, fill)[: len(s)], s[np.arange(len(s)) // 2]], 1),
            label="within",
            takes={"fill": weight()},
        ),
        Large(js.gather, NARROW, IDS, label="within"),
        Small(
            lambda r: js.gather(r.flat_values, r.with_flat_values(np.arange(len(r.flat_values)))),
            lambda s: s,
            label="ragged",
        ),
        Small(
            on_padded(lambda x, n, fill: js.gather(x, jnp.stack([n - 1, 0]), run=2, fill=fill)),
            lambda s, fill: pad(pad(s), 1, 1, fill)[[len(s), len(s) + 1, 1, 2]],
            takes={"fill": weight()},
            **DENSE,
        ),
        Large(js.gather, TABLE, ints(N)),
        Large(js.gather, half(TABLE), ints(N), label="bf16"),
        exact=True,
        atomics="gradient",
    ),
    Record(
        "spread",
        *map(spread, ["set", "add", "max"]),
        *map(spread_within, ["set", "add", "max"]),
        Large(partial(js.spread, mode="add"), NARROW, NARROW, IDS, label="within", atomics=True),
        *large_spreads(),
    ),
    Record(
        "scatter_add",
        Small(
            lambda r, x: js.scatter_add(x, positions(r) % 2, r),
            lambda s, x: x + np.stack([s[::2].sum(0), s[1::2].sum(0)]),
            takes={"x": per_sequence(2, ROW)},
            floats=True,
            **FLAT,
        ),
        Large(
            lambda x, ids, updates: js.scatter_add(x, ids, ids.with_values(updates)),
            array(B, 1000),
            IDS,
            array(N),
        ),
        atomics="result",
    ),
    Record(
        "unique_ids",
        Small(looked_up, lambda s: s[np.arange(len(s)) // 2]),
        Large(
            partial(js.unique_ids, num_rows=2_000_000),
            batch(1024, 20_480, dtype="int32"),
            smooth=False,
        ),
    ),
    Record(
        "update_rows",
        Small(
            on_padded(stepped),
            reference_stepped,
            takes={"state": weight(T, ROW), "grads": weight(3, ROW), "rate": weight()},
            floats=True,
            **DENSE,
        ),
        Large(
            partial(js.update_rows, ADAM),
            LARGE_TABLE,
            jax.eval_shape(ADAM.init, LARGE_TABLE),
            ints(20_480),
            array(20_480, 32),
            smooth=False,
        ),
        atomics="result",
    ),
]
