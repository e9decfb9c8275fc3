"""A function together with its backward pass."""

import jax
import jax.numpy as jnp


def _floats(tree):
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]


def with_gradient(fn, args):
    """`fn` with its VJP, and their arguments. Cotangents are given, so no loss is counted."""

    def both(args, cotangents):
        def of_floats(floats):
            given = dict(zip(map(id, _floats(args)), floats, strict=True))
            return _floats(fn(*jax.tree.map(lambda x: given.get(id(x), x), args)))

        results, vjp = jax.vjp(of_floats, _floats(args))
        return results, vjp(cotangents)

    return both, (args, _floats(jax.eval_shape(fn, *args)))
