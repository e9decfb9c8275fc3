"""Checking the options of `attention`."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxseq._base import checks, dtypes
from jaxseq._base.jaxprs import callables, hazards
from jaxseq._base.jaxprs.meshless import meshless
from jaxseq._base.tracing.transforms import PyTree
from jaxseq._kernels.blockwise.tiles import Window

ScoreMod = Callable[..., ArrayLike]


def as_window(window: Any, causal: bool, queries: int, keys: int) -> Window:
    if window is None:
        window = None, None
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(
            f"window must be a pair (left, right), got {window!r}. For a query's own key and the "
            "n before it, pass (n, 0)."
        )
    sides = [
        None if side is None else checks.as_int(side, "Each side of window") for side in window
    ]
    if any(side is not None and side < 0 for side in sides):
        raise ValueError(f"window must not be negative, got {window!r}. None leaves a side open.")
    # A side that excludes nothing is open, which also keeps it within int32.
    limits = zip(sides, (keys, queries), strict=True)
    left, right = (None if side is None or side >= limit else side for side, limit in limits)
    return Window(left, 0 if causal else right)


def as_rate(dropout: Any, key: Any) -> float:
    rate = checks.concrete(dropout)
    if rate is None:
        raise TypeError("dropout must be static. Close over it or list it in static_argnames.")
    if rate.ndim or rate.dtype.kind not in "iuf" or not 0 <= rate <= 1:
        raise ValueError(f"dropout must be a probability from 0 to 1, got {dropout!r}.")
    if rate and not isinstance(key, jax.Array | np.ndarray):
        raise (ValueError if key is None else TypeError)(
            f"dropout={dropout} needs a random key, got key={key!r}. Pass key=jax.random.key(...), "
            "or dropout=0 to evaluate."
        )
    return float(rate)


def trace_score_mod(score_mod: ScoreMod, dtype: np.dtype, data: PyTree) -> callables.TracedFunction:
    def checked(*args: PyTree) -> Array:
        score: Any = score_mod(*(x for x in args if x is not None))
        is_array = isinstance(score, jax.Array | np.ndarray)
        if not (score.ndim == 0 if is_array else isinstance(score, numbers.Real)):
            raise TypeError(f"score_mod must return one score, got {checks.describe(score)}.")
        if jnp.result_type(score) == np.bool_:
            raise TypeError(
                "score_mod must return a score, got a boolean. To mask, return "
                "jnp.where(allowed, score, -jnp.inf)."
            )
        return jnp.asarray(score)

    if not callable(score_mod):
        raise TypeError(f"score_mod must be a function, got {checks.describe(score_mod)}.")
    rows = jax.tree.map(lambda x: np.zeros(x.shape[1:], dtypes.accumulator(x.dtype)), data)
    args = np.zeros((), dtype), *np.zeros(3, np.int32), *rows
    program = callables.trace(checked, args, ())[0]
    if program.trace.jaxpr.effects:
        raise TypeError(
            "score_mod must be pure, but it prints, writes, or uses a mesh axis. Call axis_index "
            "and collectives outside, and close over their results."
        )
    fix = "Pass dropout= and key=, or fold the head and the positions into the key."
    hazards.refuse_constant_draws(program, "score_mod", "pair", fix)
    return meshless(program, jax.tree.leaves(args))


def check_limits(implementation: str, limits: Mapping[str, Any]) -> None:
    """Refuses, by name, what a fused kernel cannot do. Each limit says whether it is broken."""
    for reason, is_broken in limits.items():
        if is_broken:
            raise ValueError(
                f'implementation="{implementation}" {reason}. Leave implementation out for '
                "jaxseq's own kernel, which has no such limit."
            )
