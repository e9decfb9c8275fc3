"""Counts what a TPU's compiler would be handed. That compiler itself is not needed."""

import dataclasses
from collections import Counter

import jax

_ROW_BY_ROW = ("stablehlo.gather", "stablehlo.scatter", "stablehlo.sort", "chlo.top_k")


@dataclasses.dataclass(frozen=True)
class Program:
    moves: int
    """Gathers, scatters, sorts and top-ks."""
    loops: int


def count(fn, *args):
    module = jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",)).compiler_ir()
    functions = {function.name.value: function for function in module.body}

    def operations(parent):
        for region in parent.regions:
            for block in region:
                for child in block:
                    name = child.operation.name
                    yield name
                    yield from operations(
                        functions[child.callee.value] if name == "func.call" else child
                    )

    seen = Counter(operations(functions["main"]))
    return Program(sum(seen[name] for name in _ROW_BY_ROW), seen["stablehlo.while"])
