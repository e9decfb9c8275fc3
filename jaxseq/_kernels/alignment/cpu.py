"""The CRF's pairwise marginals on CPU, where XLA materializes whatever it reduces."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base.tracing import loops
from jaxseq._kernels.alignment import log_space


def expectation(log_alpha: Array, transitions: Array, log_beta: Array, values: Array) -> Array:
    """Loops over the tag `i`, so that a step holds `[N, V]`."""

    @jax.checkpoint
    def add_tag(total: Array, tag: Any) -> tuple[Array, None]:
        log_alpha, transitions, values = tag
        log_marginals = log_alpha[:, None] + transitions[None] + log_beta
        marginals = jnp.exp(log_space.clip_to_zero(log_marginals))
        return total + jnp.dot(marginals, values, precision="highest"), None

    zeros = jnp.zeros(len(log_alpha), log_alpha.dtype)
    return loops.scan(add_tag, zeros, (log_alpha.T, transitions, values))[0]
