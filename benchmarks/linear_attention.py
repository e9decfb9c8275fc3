"""The gated delta rule, beside transformers' chunked torch on each sequence."""

import jax
import jax.numpy as jnp
import torch

from benchmarks.samples import normal
from benchmarks.workload import Case, Data, listed, tensor, workload

SIZES = "B={} mean {} {}x{}".format(*listed("linear_attention, delta rule")[1])


@workload(f"gated delta rule gradient, {SIZES}", must=1.0, shapes=["log-normal"], gradient=True)
@workload(f"gated delta rule, {SIZES}", must=1.0, shapes=["log-normal"], gradient=False)
def delta_rule(shape, gradient):
    # It takes seconds to import, and few workloads need it.
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    fn, (batch, mean, heads, size) = listed("linear_attention, delta rule")
    data = Data(shape, batch, mean, heads, size, sigma=0.8)
    *inputs, cotangent = (jnp.asarray(normal(*data.values.shape, seed=i)) for i in range(4))
    inputs.append(jnp.asarray(normal(batch * mean, heads)))
    t_inputs, t_cotangent = [tensor(x, gradient) for x in inputs], tensor(cotangent)

    def ours(inputs, cotangent, r):
        out, pull = jax.vjp(lambda xs: fn(*map(r.with_values, xs)).values, inputs)
        return pull(cotangent)[0] if gradient else out

    def in_torch():
        q, k, v, gate = t_inputs
        operands = q, k * size**-0.5, v, -gate.sigmoid() / 8, gate.sigmoid()
        pieces = zip(*(x[None].split(data.lengths.tolist(), 1) for x in operands), strict=True)
        out = torch.cat([torch_chunk_gated_delta_rule(*piece)[0][0] for piece in pieces])
        return torch.autograd.grad(out, t_inputs, t_cotangent) if gradient else out

    return Case((inputs, cotangent, data.r), ours, None, {"transformers, each sequence": in_torch})
