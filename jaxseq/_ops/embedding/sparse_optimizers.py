"""Which optimizers can step on some rows of a table, judged by their jaxprs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxseq._base.jaxprs import dataflow
from jaxseq._base.jaxprs.dataflow import Taint
from jaxseq._base.jaxprs.dependence import Dependence

_COUNT, _CYCLE = Taint("count"), Taint("count modulo a period")
_DENSE = "or update the table densely."


def _accumulation_error() -> ValueError:
    return ValueError(
        "The optimizer acts on every n-th step, as MultiSteps and apply_every do, and would lose "
        f"the gradients of rows which that step does not touch. Use a larger batch, {_DENSE}"
    )


def _is_integer(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.signedinteger))


def _taint_cycles(eqn: core.JaxprEqn, taints: set[Taint]) -> list[Taint]:
    """A cyclic schedule may compute with such a count, but does not test it for one value."""
    is_test = eqn.primitive is core.primitives.eq_p and _is_integer(eqn.invars[0].aval)
    if is_test and _CYCLE in taints:
        raise _accumulation_error()
    return [_CYCLE] if eqn.primitive is core.primitives.rem_p and _COUNT in taints else []


def _float_constants(jaxpr: Any) -> Iterator[bytes]:
    """The scalar literals in float equations. A mean divides by one that follows from a shape."""
    for eqn in jaxpr.eqns:
        if any(jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in eqn.outvars):
            literals = (x for x in eqn.invars if isinstance(x, core.Literal))
            yield from (np.asarray(x.val).tobytes() for x in literals)
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _float_constants(inner)


def check(update: Callable[..., Any], args: Any, has_rows: Sequence[bool], size: int) -> None:
    """Refuses an optimizer whose step on some rows would be wrong.

    Args:
        update: The optimizer's.
        args: `(grads, state, params)` at those rows.
        has_rows: For each leaf of `args`, whether its first axis is that of the rows.
        size: The rows of the table.
    """
    leaves, tree = jax.tree.flatten(args)

    def flat_update(*leaves: Any) -> Any:
        return update(*jax.tree.unflatten(tree, leaves))

    def trace(rows: int) -> Any:
        pairs = zip(map(jax.typeof, leaves), has_rows, strict=True)
        types = [x.update(shape=(rows, *x.shape[1:])) if is_table else x for x, is_table in pairs]
        return jax.make_jaxpr(flat_update)(*types)

    def facts(i: int, x: Any) -> list[Dependence | Taint]:
        if has_rows[i]:
            return [Dependence("gradient" if i < len(jax.tree.leaves(args[0])) else "other")]
        return [_COUNT] if _is_integer(x) else []

    few_rows = 3 if size == 2 else 2
    sparse, dense = trace(few_rows), trace(size)
    results = dataflow.propagate(
        sparse, list(map(facts, range(len(leaves)), leaves)), few_rows, _taint_cycles
    )
    for x, known in zip(sparse.out_avals, results, strict=True):
        if _CYCLE in known and _is_integer(x):
            raise _accumulation_error()
    # Rows that are not touched have no gradient, so leaving them out of its norm changes nothing.
    sources = [x.sources for known in results for x in known if isinstance(x, Taint) and x.sources]
    if any("gradient" not in inputs for inputs in sources):
        raise ValueError(
            "The optimizer takes a norm of the parameters over all rows, as LAMB, LARS and "
            "adaptive_grad_clip do, but would see only the rows that are touched. Clip with "
            f"clip_by_global_norm or clip, {_DENSE}"
        )
    if list(_float_constants(sparse)) != list(_float_constants(dense)):
        raise ValueError(
            "The optimizer's step depends on the number of rows, as that of clip_by_block_rms or "
            "Muon does, but it would see only those that are touched, and the padding. Clip "
            f"with clip_by_global_norm or clip, {_DENSE}"
        )
