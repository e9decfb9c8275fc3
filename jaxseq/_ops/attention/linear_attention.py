"""Linear attention: the recurrent layer of RetNet, Mamba-2 and Gated DeltaNet."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.tracing.transforms import auto_sharded
from jaxseq._core import unpacking
from jaxseq._core.concrete import host_values
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, repack, unpack_together
from jaxseq._core.roles import PerSequence, PerSlot, Shared
from jaxseq._kernels.linear_attention import loop


def _with_heads(shape: tuple[int, ...]) -> tuple[int, ...]:
    """`[N, D]` is one head, and `[N]` one head of one feature."""
    return shape[:1] + (1,) * (3 - len(shape)) + shape[1:]


def _recur(
    inputs: loop.Inputs, state: Array | None, offsets: Array, scale: Array, precision: Any
) -> tuple[Array, Array]:
    """The kernel on `[N, heads, features]`, with the heads of v split into their groups."""
    (slots, groups, keys), (_, heads, values) = inputs.k.shape, inputs.v.shape
    shape = len(offsets) - 1, heads, keys, values
    if 0 in (slots, *shape):
        zeros = functools.partial(jnp.zeros, dtype=scale.dtype)
        return zeros(shape) if state is None else state, zeros(inputs.v.shape)

    def grouped(x: Array) -> Array:
        return x.reshape(len(x), groups, heads // groups, *x.shape[2:])

    *per_head, state = jax.tree.map(grouped, [inputs.v, inputs.log_decay, inputs.beta, state])
    final, out = loop.run(loop.Inputs(inputs.q, inputs.k, *per_head), state, offsets, precision)
    return final.reshape(shape), out.reshape(inputs.v.shape) * scale


@op
def _linear_attention(
    queries: Ragged,
    keys: PerSlot[Array],
    values: PerSlot[Array],
    log_decay: PerSlot[Array | None],
    beta: PerSlot[Array | None],
    state: PerSequence[Array | None],
    scale: Shared[Array],
    *,
    precision: Any,
) -> tuple[PerSequence[Array], PerSlot[Array]]:
    q, k, v = (x.reshape(_with_heads(x.shape)) for x in (queries.values, keys, values))
    wide, per_head = scale.dtype, v.shape[:2]
    decay = jnp.zeros_like(v, wide, shape=per_head) if log_decay is None else log_decay.astype(wide)
    decay = jnp.where(decay > 0, np.nan, decay).reshape(per_head)
    inputs = loop.Inputs(q, k, v, decay, None if beta is None else beta.reshape(per_head))
    operands = inputs, None if state is None else state.astype(wide), queries.offsets, scale
    run, heads = functools.partial(_recur, precision=precision), jax.typeof(v).sharding.spec[1]
    final, out = auto_sharded(run, operands, (None, heads))
    return final, out.reshape(values.shape).astype(dtypes.promote_to_float(q, k, v))


def _check_shapes(arrays: dict[str, Array]) -> tuple[int, int, int]:
    """Returns H, D and E."""
    got = "got " + ", ".join(f"{name} {x.shape}" for name, x in arrays.items())
    for name, x in arrays.items():
        checks.check_real(x.dtype, name)
    if max(arrays[name].ndim for name in "qkv") > 3:
        raise ValueError(f"q, k and v must be [N, heads, features]; {got}.")
    q, (_, groups, keys), (slots, heads, values) = (_with_heads(arrays[x].shape) for x in "qkv")
    if q != (slots, groups, keys):
        raise ValueError(f"q and k must both be [N, G, D]; {got}.")
    if groups == 0 or heads % groups:
        raise ValueError(
            f"The {groups} heads of q and k must divide the {heads} heads of v; {got}. "
            "The layout is [N, heads, features]."
        )
    for name in arrays.keys() - {*"qkv"}:
        if (arrays[name].shape[1:] or (1,)) != (heads,):
            raise ValueError(f"{name} must be [N, H], with a number for each head of v; {got}.")
    return heads, keys, values


def linear_attention(
    q: Ragged,
    k: Ragged,
    v: Ragged,
    *,
    log_decay: Ragged | None = None,
    beta: Ragged | None = None,
    state: Values | None = None,
    scale: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
) -> tuple[Array, Ragged]:
    """Causal linear attention: the layer of RetNet, Mamba-2 and, with `beta`, Gated DeltaNet.

    Each head has a state S of `[D, E]`, and each element t of a sequence does::

        S = exp(log_decay[t]) * S
        S += outer(k[t], v[t])                          # without beta
        S += outer(k[t], beta[t] * (v[t] - k[t] @ S))   # with it: the delta rule
        out[t] = scale * q[t] @ S

    It runs in chunks, by matrix products. Time is linear, and memory holds a state for each chunk.

    Args:
        q: `[N, G, D]`. Values `[N, D]`, here and below, are one head.
        k: `[N, G, D]`. The delta rule is stable for keys of norm 1 at most.
        v: `[N, H, E]`. Each of the G heads of `q` and `k` serves H // G consecutive ones.
        log_decay: `[N, H]`, at most 0. -inf clears the state. Under `jit`, a positive one gives NaN
            in its sequence. By default nothing decays.
        beta: `[N, H]`, the strength of each write. All five batches have equal offsets.
        state: `[B, H, D, E]`, zero by default. One that was returned continues each sequence.
        scale: Defaults to `D ** -0.5`.
        precision: Of the matrix products.

    Returns:
        The final state `[B, H, D, E]` in at least float32, and the outputs `[N, H, E]`.

    Example:
        >>> x = js.from_list([[[1.0], [2.0]], [[3.0]]])
        >>> half = x.with_values(jnp.log(jnp.full(3, 0.5)))
        >>> state, out = js.linear_attention(x, x, x, log_decay=half)
        >>> state.ravel().tolist(), out.tolist()
        ([4.5, 9.0], [[[1.0], [9.0]], [[27.0]]])
    """
    given = {"q": q, "k": k, "v": v, "log_decay": log_decay, "beta": beta}
    batches = {name: r for name, r in given.items() if r is not None or name in "qkv"}
    for name, r in batches.items():
        unpacking.unpack_flat(r, name, "linear_attention")
    values, levels = unpack_together(list(batches.values()), list(batches))
    arrays = dict(zip(batches, values, strict=True))
    shape = len(levels[0]) - 1, *_check_shapes(arrays)
    decays = None if log_decay is None else host_values(arrays["log_decay"], levels)
    if decays is not None and (decays > 0).any():
        raise ValueError(
            f"log_decay must be at most 0, got {decays[decays > 0][0]}. Pass the logarithm of a "
            "decay between 0 and 1, such as -softplus(x)."
        )
    if state is not None:
        state = coerce.as_array(state, "state")
        checks.check_real(state.dtype, "state")
        if state.shape != shape:
            raise ValueError(f"state must be [B, H, D, E], here {shape}; got shape {state.shape}.")
    common = dtypes.promote(*values, *([] if state is None else [state]))
    wide = dtypes.accumulator(dtypes.mean_dtype(common))
    scale = coerce.as_fill(max(shape[2], 1) ** -0.5 if scale is None else scale, wide, "scale")
    others = (arrays.get(name) for name in ("k", "v", "log_decay", "beta"))
    result: tuple[Array, Ragged] = _linear_attention(
        repack(arrays["q"], levels), *others, state, scale, precision=precision
    )
    return result
