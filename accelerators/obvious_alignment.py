"""The obvious JAX for alignment and decoding: scans over padded arrays."""

import jax
import jax.numpy as jnp
import optax
from jax import lax

from accelerators.obvious import LONGEST, keep_only, lengths, pooled, unpadded


def padded(r, length=LONGEST):
    steps = jnp.arange(length)
    return r.values[r.offsets[:-1, None] + steps], steps < lengths(r)[:, None]


def masked_scan(step, init, xs, real, reverse=False):
    """Scans `step` along each row of `[B, T, ...]`."""

    def masked(old, inputs):
        new, y = step(old, inputs[0])
        return jax.tree.map(lambda a, b: jnp.where(inputs[1], a, b), new, old), y

    return jax.vmap(lambda init, *xs: lax.scan(masked, init, xs, reverse=reverse))(init, xs, real)


def backtrack(last, pointers, real):
    return masked_scan(lambda at, back: (back[at], at), last, pointers, real, reverse=True)[1]


def ctc_loss(logits, labels, max_labels):
    (x, frames), (ids, real) = padded(logits), padded(labels, max_labels)
    return optax.ctc_loss(x, 1.0 - frames, ids, 1.0 - real)


def ctc_align(logits, labels, max_labels):
    (x, real), ids = padded(logits), padded(labels, max_labels)[0]
    states = jnp.pad(jnp.stack([ids, 0 * ids], 2).reshape(len(ids), -1), [(0, 0), (1, 0)])
    emitted = jnp.take_along_axis(jax.nn.log_softmax(x), states[:, None], 2)
    places = jnp.arange(states.shape[1])

    def step(carry, scores):
        alpha, skips = carry
        ways = jnp.stack([jnp.where(places >= n, jnp.roll(alpha, n), -1e30) for n in range(3)])
        ways = ways.at[2].add(jnp.where(skips, 0, -1e30))
        return (ways.max(0) + scores, skips), places - ways.argmax(0)

    first = jnp.where(places == 0, 0.0 * states, -1e30), states != jnp.roll(states, 2, 1)
    (alpha, _), pointers = masked_scan(step, first, emitted, real)
    ends = jnp.where(abs(places - 2 * lengths(labels)[:, None] + 0.5) < 1, alpha, -1e30)
    path = jnp.take_along_axis(states, backtrack(ends.argmax(1), pointers, real), 1)
    return unpadded(path, logits), ends.max(1)


def ctc_greedy(logits):
    logs = jax.nn.log_softmax(logits.values)
    path = logs.argmax(1)
    keep = (path != jnp.roll(path, 1)).at[logits.offsets[:-1]].set(True) & (path != 0)
    return keep_only(logits.with_values(path), keep), pooled("sum", logits, logs.max(1))


def ctc_decode(logits, beam):
    """It keeps whole prefixes, and compares them."""
    (x, real), classes = padded(logits), logits.values.shape[1]

    def step(carry, logs):
        quiet, loud, prefixes, sizes = carry
        either, last = jnp.logaddexp(quiet, loud), prefixes[jnp.arange(beam), sizes - 1]
        longer = jnp.where(jnp.arange(classes) == last[:, None], quiet[:, None], either[:, None])
        longer = (longer + logs).at[:, 0].set(-1e30)
        parents = prefixes.at[jnp.arange(beam), sizes - 1].set(0)
        twins = (parents[:, None] == prefixes).all(2)
        joined = jnp.where(twins, longer[:, last].T, -1e30).max(1)
        longer = longer.at[twins.argmax(1), last * twins.any(1)].set(-1e30)
        quiet = jnp.append(either + logs[0], jnp.full(longer.size, -1e30))
        loud = jnp.append(jnp.logaddexp(loud + logs[last], joined), longer)
        best = lax.top_k(jnp.logaddexp(quiet, loud), beam)[1]
        source = jnp.where(best < beam, best, (best - beam) // classes)
        label = jnp.where(best < beam, 0, (best - beam) % classes)
        prefixes = prefixes[source].at[jnp.arange(beam), sizes[source]].set(label)
        return (quiet[best], loud[best], prefixes, sizes[source] + (label > 0)), None

    dead = jnp.full((len(x), beam), -1e30)
    empty = jnp.zeros((*dead.shape, LONGEST), int), jnp.zeros(dead.shape, int)
    first = dead.at[:, 0].set(0), dead, *empty
    return [y[:, 0] for y in masked_scan(step, first, jax.nn.log_softmax(x), real)[0]]


def crf_log_likelihood(emissions, tags, moves):
    (x, real), ids = padded(emissions), padded(tags)[0]

    def step(alpha, scores):
        return jax.nn.logsumexp(alpha[:, None] + moves, 0) + scores, None

    gold = jnp.take_along_axis(x, ids[..., None], 2)[..., 0].sum(1, where=real)
    gold += moves[ids[:, :-1], ids[:, 1:]].sum(1, where=real[:, 1:])
    return gold - jax.nn.logsumexp(masked_scan(step, x[:, 0], x[:, 1:], real[:, 1:])[0], 1)


def viterbi(emissions, moves):
    def step(alpha, scores):
        ways = alpha[:, None] + moves
        return ways.max(0) + scores, ways.argmax(0)

    x, real = padded(emissions)
    alpha, pointers = masked_scan(step, 0 * x[:, 0], x, real)
    return unpadded(backtrack(alpha.argmax(1), pointers, real), emissions), alpha.max(1)


def edit_distance(a, b):
    (left, real), right, places = padded(a), padded(b)[0], jnp.arange(LONGEST + 1)

    def step(row, equal):
        reached = jnp.append(row[0] + 1, jnp.minimum(row[1:] + 1, row[:-1] + ~equal))
        return lax.cummin(reached - places) + places, None

    first = jnp.broadcast_to(places, (len(a), LONGEST + 1))
    rows = masked_scan(step, first, left[:, :, None] == right[:, None], real)[0]
    return rows[jnp.arange(len(a)), lengths(b)]
