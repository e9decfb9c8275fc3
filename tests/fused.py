"""Runs JAX's real wrappers of cuDNN and of splash attention without their devices.

For cuDNN only the two kernels beneath the wrapper are replaced, so its checks, its derivative and
its batching rules all apply. That reaches into JAX, as only a test may. Splash's own kernel runs in
Pallas' interpreter.
"""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as wrapper
from jax.experimental.pallas.ops.tpu import splash_attention
from jax.interpreters import mlir


def _spoilt(x, lengths):
    """NaN wherever cuDNN's result or gradient is undefined."""
    return jnp.where((jnp.arange(x.shape[1]) < lengths[:, None])[..., None, None], x, jnp.nan)


def _attend(q, k, v, queries, keys, *, scale, mask_type, sliding_window_length, **_):
    """What cuDNN documents: the masks are aligned top-left, and the window counts the diagonal."""
    assert "PADDING" in mask_type.name
    i, j = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])[None]
    mask = j < keys[:, None, None, None]
    if "CAUSAL" in mask_type.name:
        mask &= (j <= i) & (j > i - (sliding_window_length or len(i)))
    else:
        assert sliding_window_length is None
    wide = (x.astype("float32") for x in (q, k, v))
    mask = jnp.broadcast_to(mask, (len(q), 1, i.size, j.size))
    return jax.nn.dot_product_attention(*wide, mask=mask, scale=scale).astype(q.dtype)


def _forward(q, k, v, bias, queries, keys, *_, is_training, **options):
    out = _spoilt(_attend(q, k, v, queries, keys, **options), jnp.where(keys > 0, queries, 0))
    return [out, jnp.zeros((len(q), q.shape[2], q.shape[1]))][: 1 + is_training]


def _backward(q, k, v, bias, queries, keys, *others, **options):
    attend = functools.partial(_attend, queries=queries, keys=keys, **options)
    is_real = (jnp.arange(q.shape[1]) < queries[:, None])[..., None, None]
    grads = jax.vjp(attend, q, k, v)[1](jnp.where(is_real, others[6], 0))
    return list(map(_spoilt, grads, (queries, keys, keys)))


def _on_cpu(fn, ctx, *args, **options):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return mlir.lower_fun(fn)(ctx, *args, **options)


for primitive, fn in [
    (wrapper._dot_product_attention_fwd_p, _forward),
    (wrapper._dot_product_attention_bwd_p, _backward),
]:
    mlir.register_lowering(primitive, functools.partial(_on_cpu, fn), platform="cpu")


@contextlib.contextmanager
def cudnn(capability=9.0):
    """JAX takes the CPU for a GPU of this compute capability."""
    checks = {"check_cudnn_version": lambda: 91900}
    checks["check_compute_capability"] = lambda needed: capability >= float(needed)
    with mock.patch.multiple(wrapper, **checks):
        yield


@contextlib.contextmanager
def splash():
    interpreted = functools.partial(splash_attention.make_splash_mha_single_device, interpret=True)
    with mock.patch.object(splash_attention, "make_splash_mha_single_device", interpreted):
        yield
