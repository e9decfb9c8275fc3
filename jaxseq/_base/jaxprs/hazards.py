"""Refusing a user's function whose trace shows that it would give wrong numbers."""

import functools
from collections.abc import Sequence

from jax.extend import core

from jaxseq._base.jaxprs import dataflow
from jaxseq._base.jaxprs.callables import Trace, TracedFunction
from jaxseq._base.jaxprs.dataflow import Fact, Facts, Taint
from jaxseq._base.jaxprs.dependence import Dependence

_ALTERNATIVES = {
    "product": "Within each sequence use js.attention, js.gram or js.matmul.",
    "sort": "Within each sequence use js.sort, js.argsort, js.top_k or js.quantile.",
    "scan": "Within each sequence use js.cumsum, js.associative_scan or js.scan.",
    "convolution": "Within each sequence use js.conv1d.",
    "sliding reduction": "Within each sequence use js.windows.",
    "Fourier transform": "Cut frames with js.windows, and transform their own axis.",
    "matrix decomposition": "For each sequence, decompose the result of js.gram.",
    "lookup": (
        "Within each sequence use js.gather or js.spread, and call jaxseq's ops on the batch "
        "itself. To pick a feature of each slot, use jnp.take_along_axis, or make the "
        "jnp.arange(len(v)) of v[rows, labels] inside fn."
    ),
    "reduction": (
        "Within each sequence use js.softmax, or js.sum, js.mean, js.max and the like with "
        "js.broadcast. For BatchNorm take the statistics outside, by r.mean(axis=(0, 1)). To "
        "reduce the features of each slot, pass axis=-1."
    ),
    "reversal or shift": (
        "Within each sequence use js.reverse, js.shift, js.windows or js.associative_scan, or "
        "js.first with js.broadcast."
    ),
}
"""For each way of mixing slots, what to use instead. Of several, the first here is reported."""

_ARGUMENT, _CONSTANT_DRAW = Taint("argument"), Taint("draw that no argument affects")
_DRAWS = "random_bits", "random_gamma", "rng_bit_generator"


def _mixing(trace: Trace, consts: Sequence[Facts], slots: int) -> str | None:
    own = Dependence("slots")
    inputs = [*consts, *([own] for _ in trace.jaxpr.invars[len(consts) :])]
    facts = set().union(*dataflow.propagate(trace.jaxpr, inputs, slots)) - {own}
    events = {x.event for x in facts if isinstance(x, Taint)}
    return next((x for x in _ALTERNATIVES if x in events), "reversal or shift") if facts else None


_mixing_whatever_the_consts = functools.lru_cache(maxsize=256)(_mixing)


def refuse_mixing(program: TracedFunction, slots: int) -> None:
    """Raises if a slot's result depends on another slot."""
    unknown = (frozenset[Fact](),) * len(program.consts)
    if slots < 2 or not _mixing_whatever_the_consts(program.trace, unknown, slots):
        return
    # An index that it closes over may still read each row from itself, as np.arange(N) does.
    if event := _mixing(program.trace, list(map(dataflow.constant, program.consts)), slots):
        raise ValueError(
            f"fn must treat slots independently, but it has a {event} along the slot axis (axis "
            "0), which would mix the sequences with each other and with the tail. "
            + _ALTERNATIVES[event]
        )


def _taint_constant_draws(eqn: core.JaxprEqn, taints: set[Taint]) -> list[Taint]:
    return [_CONSTANT_DRAW] if eqn.primitive.name in _DRAWS and _ARGUMENT not in taints else []


@functools.lru_cache(maxsize=256)
def _has_constant_draw(trace: Trace, consts: int) -> bool:
    inputs = [[_ARGUMENT] * (i >= consts) for i in range(len(trace.jaxpr.invars))]
    results = dataflow.propagate(trace.jaxpr, inputs, 0, _taint_constant_draws)
    return any(_CONSTANT_DRAW in facts for facts in results)


def refuse_constant_draws(program: TracedFunction, name: str, unit: str, fix: str) -> None:
    """Raises if a function that runs for every `unit` uses the same random numbers each time."""
    if _has_constant_draw(program.trace, len(program.consts)):
        raise ValueError(
            f"{name} draws random numbers from a key that it closes over, so every {unit} would "
            f"get the same ones, such as one dropout mask. {fix}"
        )
