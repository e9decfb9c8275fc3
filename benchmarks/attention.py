"""Attention beside torch on each sequence, decoding, and the time to compile a stack of layers."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import jaxseq as js
from benchmarks.baselines import obvious_ids, obvious_padded, padded_attention, unpadded
from benchmarks.samples import normal
from benchmarks.workload import SHAPES, Case, Data, listed, tensor, workload
from workloads import WORKLOADS

SIGMA = 0.8
MAX_SCORES = 6e8  # A padded batch with more does not fit in memory with its gradient.


@dataclasses.dataclass
class Untimed:
    """A result that is put together only when it is checked."""

    assemble: Callable

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.assemble(), dtype)


def with_gradient(fn):
    """Makes `fn(qkv, *rest)` take a cotangent after `qkv`, and return the gradients."""
    return lambda qkv, cotangent, *rest: jax.vjp(lambda x: fn(x, *rest), qkv)[1](cotangent)[0]


def without_gradient(fn):
    return lambda qkv, _, *rest: [fn(qkv, *rest)]


def bucketed(data, arrays, run):
    """Pads to the next power of two and runs each bucket alone. The padding is not timed."""
    buckets = []
    for group, width in data.buckets():
        taken = [js.take(data.r.with_values(x), group) for x in arrays]
        (*qkv, cotangent), (real, *_) = zip(*(obvious_padded(r, width) for r in taken), strict=True)
        buckets.append((qkv, cotangent, real))
    order = np.concatenate([group for group, _ in data.buckets()]).argsort()

    def assemble(results):
        rows = [row for result in results for row in np.asarray(result[0])]
        return np.concatenate([rows[i][:n] for i, n in zip(order, data.lengths, strict=True)])

    def call():
        results = jax.block_until_ready([run(*bucket) for bucket in buckets])
        return Untimed(lambda: assemble(results))

    return call


def attention(shape, kind, gradient, dtype="float32"):
    fn, (batch, mean, heads, size) = listed(f"attention, {kind}")
    causal = "causal" in kind
    data = Data(shape, batch, mean, heads, size, sigma=SIGMA)
    arrays = [jnp.asarray(normal(*data.values.shape, seed=i), dtype) for i in range(4)]
    *qkv, cotangent = arrays
    t_qkv, t_cotangent = [tensor(x).requires_grad_(gradient) for x in qkv], tensor(cotangent)
    lengths, wrap = data.lengths.tolist(), with_gradient if gradient else without_gradient

    def in_torch():
        pieces = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in t_qkv), strict=True)
        outs = [scaled_dot_product_attention(*piece, is_causal=causal) for piece in pieces]
        out = torch.cat([x[0].transpose(0, 1) for x in outs])
        return torch.autograd.grad(out, t_qkv, t_cotangent) if gradient else out

    def ours(qkv, r):
        return fn(*map(r.with_values, qkv)).values

    def obvious(qkv, r):
        if shape == "equal":
            dense = (x.reshape(batch, mean, heads, size) for x in qkv)
            return jax.nn.dot_product_attention(*dense, is_causal=causal).reshape(r.values.shape)
        padded = [obvious_padded(r.with_values(x), data.longest) for x in qkv]
        return unpadded(padded_attention(*(x for x, _ in padded), padded[0][1], causal), r)

    def one_bucket(qkv, real):
        return padded_attention(*qkv, real, causal)

    pairs = (data.lengths**2).sum() / (2 if causal else 1)
    return Case(
        (qkv, cotangent, data.r),
        wrap(ours),
        wrap(obvious) if batch * heads * data.longest**2 <= MAX_SCORES else None,
        {"torch, each sequence": in_torch},
        flops=pairs * heads * size * (14 if gradient else 4),
        bucketed=bucketed(data, arrays, jax.jit(wrap(one_bucket))),
        tolerance=max(Case.tolerance, 4 * float(jnp.finfo(dtype).eps)),
    )


for kind, musts in [
    ("sentences", (1.3, 1.1)),
    ("passages", (1.3, 1.3)),
    ("causal documents", (1.1, 1.0)),
    ("long", (1.1, 1.0)),
]:
    sizes = "B={} mean {} {}x{}".format(*listed(f"attention, {kind}")[1])
    for gradient, must in zip([False, True], musts, strict=True):
        name = f"attention{' gradient' * gradient}, {kind.split()[0]} {sizes}"
        options = {"kind": kind, "gradient": gradient}
        shapes = SHAPES[:1] if kind == "long" else (*SHAPES, "equal")
        workload(name, must=must, shapes=shapes, **options)(attention)
        if kind == "passages":
            workload(f"{name} bfloat16", shapes=SHAPES[:1], dtype="bfloat16", **options)(attention)


@workload(
    "attention gradient, a bias by time, causal B=14 mean 480 8x64", must=1.6, shapes=SHAPES[:1]
)
def bias_by_time(shape):
    """The weights are zero, so that the results agree."""
    fn, (batch, mean, heads, size) = listed("attention, causal documents")
    data = Data(shape, batch, mean, heads, size, sigma=SIGMA)
    *qkv, cotangent = (jnp.asarray(normal(*data.values.shape, seed=i)) for i in range(4))
    times = data.r.with_values(np.abs(normal(batch * mean)).cumsum())

    def biased(inputs, times):
        def score_mod(score, head, i, j, query_time, key_time):
            return score + inputs[3][head] * jnp.log1p(abs(query_time - key_time))

        options = {"score_mod": score_mod, "q_data": times, "k_data": times}
        return fn(*map(times.with_values, inputs[:3]), **options).values

    def plain(inputs, r):
        return fn(*map(r.with_values, inputs[:3])).values

    args = [*qkv, jnp.zeros(heads)], cotangent, times
    peers = {"itself without the bias": functools.partial(jax.jit(with_gradient(plain)), *args)}
    return Case(args, with_gradient(biased), None, peers)


@workload("attention, 8000 slots among 2000 empty sequences", shapes=(), others=[0] * 2000)
@workload("attention, 8000 slots among 4000 sequences of 2", shapes=(), others=[2] * 4000)
def long_among_tiny(others):
    fn, (_, giant, *row) = listed("attention, one long among tiny")
    x = jnp.asarray(normal(giant + sum(others), *row))
    parts = js.from_lengths(x[:giant], [giant]), js.from_lengths(x[giant:], others)

    def attend(r):
        return fn(r, r, r).values

    apart = functools.partial(
        jax.jit(lambda *parts: jnp.concatenate([*map(attend, parts)])), *parts
    )
    whole = js.from_lengths(x, [giant, *others])
    return Case((whole,), attend, None, {"itself on the two parts apart": apart})


@workload(
    "decoding step, 16 x 2048 slots 8x64, 6% full, bfloat16",
    must=0.2,
    shapes=(),
    share=0.06,
    dtype="bfloat16",
)
@workload("decoding step, 16 x 2048 slots 8x64, 6% full", must=0.2, shapes=(), share=0.06)
@workload("decoding step, 16 x 2048 slots 8x64, 98% full", must=2.0, shapes=(), share=0.98)
def decoding(share, dtype="float32", batch=16, room=2048, heads=8, size=64):
    filled = jnp.full(batch, int(share * room))
    new = [jnp.asarray(normal(batch, heads, size, seed=i), dtype) for i in range(3)]

    def caches(*shape):
        return [jnp.asarray(normal(*shape, heads, size, seed=i), dtype) for i in (3, 4)]

    def ours(cache, new, filled):
        q, k, v = (js.from_lengths(x, np.ones(batch, int)) for x in new)
        keys, values = js.update_slice(cache[0], k, filled), js.update_slice(cache[1], v, filled)
        out = js.attention(q, keys, values, causal=True, key_lengths=filled + 1)
        return out.values, [keys, values]

    def padded(cache, new, filled):
        """Heads come before positions, which is several times as fast as the other way."""
        at = jnp.arange(batch), slice(None), filled
        cache = keys, values = [x.at[at].set(y) for x, y in zip(cache, new[1:], strict=True)]
        scores = jnp.einsum("bhd,bhsd->bhs", new[0], keys, preferred_element_type="float32")
        counts = jnp.arange(room) <= filled[:, None, None]
        weights = jax.nn.softmax(scores / size**0.5, where=counts).astype(dtype)
        return jnp.einsum("bhs,bhsd->bhd", weights, values), cache

    def in_place(step, cache):
        step = jax.jit(step, donate_argnums=0)

        def call():
            out, cache[:] = step(cache, new, filled)
            return out

        return call

    ragged = [js.from_lengths(x, np.full(batch, room)) for x in caches(batch * room)]
    dense = [x.swapaxes(1, 2) for x in caches(batch, room)]
    return Case(
        (jax.eval_shape(lambda x: x, ragged), new, filled),
        ours,
        None,
        {"a padded cache in place": in_place(padded, dense)},
        plain_programs=[(padded, jax.eval_shape(lambda x: x, dense), new, filled)],
        bytes=int(2 * share * ragged[0].values.nbytes),
        whole=in_place(ours, ragged),
        donated=(0,),
        tolerance=max(Case.tolerance, 4 * float(jnp.finfo(dtype).eps)),
    )


@workload("decoding through pages of 16, 16 x 2048 keys 8x64", must=1.15, shapes=())
def through_pages():
    fn, size = listed("attention, decoding through pages")
    q, pool, _, lengths, table = WORKLOADS["attention, decoding through pages"].args(*size)
    q = js.Ragged(normal(*q.values.shape), q.offsets)
    k, v = (jnp.asarray(normal(*pool.shape, seed=i)) for i in (2, 3))
    in_order = [js.from_lengths(x[table].reshape(-1, *x.shape[2:]), lengths) for x in (k, v)]
    peers = {"itself on keys in one run": functools.partial(jax.jit(js.attention), q, *in_order)}
    return Case((q, k, v, *jax.device_put((lengths, table))), fn, None, peers)


@workload("compiling 8 layers with gradient", must=3, shapes=SHAPES[:1], gradient=True)
@workload("compiling 8 layers", must=3, shapes=SHAPES[:1], gradient=False)
def compiling(shape, gradient, layers=8, heads=4, size=32):
    """Times tracing, compiling and one call, from empty caches."""
    data = Data(shape, 8, 64, heads * size, sigma=SIGMA)
    weights = list(jnp.asarray(normal(layers, heads * size, 3, heads, size) / 16))

    def ours(q, k, v, r):
        return js.attention(*map(r.with_values, (q, k, v)), causal=True).values

    def masked(q, k, v, r):
        same = obvious_ids(r)[:, None] == obvious_ids(r)
        return jax.nn.dot_product_attention(q, k, v, mask=same[None], is_causal=True)

    def model(attend):
        def loss(weights, r):
            x = r.values
            for w in weights:
                x += attend(*jnp.einsum("nd,dphs->pnhs", x, w), r).reshape(x.shape)
            return jnp.square(x).mean()

        return jax.grad(loss) if gradient else loss

    def from_cold(attend):
        jax.clear_caches()
        return jax.jit(model(attend))(weights, data.r)

    peers = {"a dense mask": functools.partial(from_cold, masked)}
    args, whole = (weights, data.r), functools.partial(from_cold, ours)
    return Case(
        args, model(ours), None, peers, whole=whole, plain_programs=[(model(masked), *args)]
    )
