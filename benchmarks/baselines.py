"""The obvious plain JAX for a job, as a competent user would write it."""

import jax
import jax.numpy as jnp
from jax import lax

import jaxseq as js


def obvious_ids(r):
    return jnp.repeat(jnp.arange(len(r)), jnp.diff(r.offsets), total_repeat_length=r.capacity)


def obvious_padded(r, length, fill=0):
    steps = jnp.arange(length)
    real = steps < jnp.diff(r.offsets)[:, None]
    rows = r.values[r.offsets[:-1, None] + steps]
    return jnp.where(real.reshape(real.shape + (1,) * (rows.ndim - 2)), rows, fill), real


def unpadded(x, r):
    ids = obvious_ids(r)
    return x[ids, jnp.arange(r.capacity) - r.offsets[ids]]


def padded_attention(q, k, v, real, causal):
    return jax.nn.dot_product_attention(q, k, v, mask=real[:, None, None], is_causal=causal)


def obvious_pool(r, mode):
    if mode == "mean":
        return obvious_pool(r, "sum") / jnp.maximum(jnp.diff(r.offsets), 1)[:, None]
    segment = {"sum": jax.ops.segment_sum, "max": jax.ops.segment_max}[mode]
    wide = r.values.astype(jnp.float32)
    return segment(wide, obvious_ids(r), len(r), indices_are_sorted=True).astype(r.dtype)


def obvious_sort(r, sign=1):
    return sign * jax.lax.sort((obvious_ids(r), sign * r.values), num_keys=2)[1]


def gru_step(h, projected, recurrent):
    (xz, xr, xn), (hz, hr, hn) = jnp.split(projected, 3, 1), jnp.split(recurrent, 3, 1)
    z = jax.nn.sigmoid(xz + hz)
    return (1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + z * h


def padded_scan(params, x, real):
    """The masked scan that one writes by hand; returns the final `h`."""

    def step(state, inputs):
        (h, c), (projected, real) = state, inputs
        recurrent = h @ params.recurrent_kernel + params.recurrent_bias
        if isinstance(params, js.GRUParams):
            new = gru_step(h, projected, recurrent), c
        else:
            i, f, g, o = jnp.split(projected + recurrent, 4, 1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            new = jax.nn.sigmoid(o) * jnp.tanh(c), c
        state = jax.tree.map(lambda a, b: jnp.where(real[:, None], a, b), new, state)
        return state, state[0]

    zeros = jnp.zeros((len(x), params.hidden_size))
    projected = x.swapaxes(0, 1) @ params.input_kernel + params.input_bias
    (h, _), outputs = jax.lax.scan(step, (zeros, zeros), (projected, real.T))
    return h, outputs


def padded_crf(emissions, real, tags, moves):
    def step(alpha, inputs):
        new = jax.nn.logsumexp(alpha[:, :, None] + moves, 1) + inputs[0]
        return jnp.where(inputs[1][:, None], new, alpha), None

    alpha = jax.lax.scan(step, emissions[:, 0], (emissions[:, 1:].swapaxes(0, 1), real.T[1:]))[0]
    gold = jnp.take_along_axis(emissions, tags[..., None], 2)[..., 0].sum(1, where=real)
    gold += moves[tags[:, :-1], tags[:, 1:]].sum(1, where=real[:, 1:])
    return gold - jax.nn.logsumexp(alpha, 1)


def dense_conv(x, kernel, stride=1, padding="VALID", groups=1):
    layout = {"dimension_numbers": ("NWC", "WIO", "NWC"), "feature_group_count": groups}
    return lax.conv_general_dilated(x[None], kernel, [stride], padding, **layout)[0]
