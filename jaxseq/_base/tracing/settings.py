"""The settings that tracing reads, kept for code that is traced later.

A kernel is traced when its program is lowered, and a derivative rule when it is differentiated. By
then a `with jax.default_matmul_precision(...)` around the call has ended.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

forced_platform = jax.make_user_context(None)
"""Set by `platform.force`. Like the others, it is part of the key of every cache of `jit`."""

_CONTEXTS: list[Any] = [
    jax.default_matmul_precision,
    jax.enable_x64,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.threefry_partitionable,
    forced_platform,
]


class Settings(NamedTuple):
    values: tuple[Any, ...]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for context, value in zip(_CONTEXTS, self.values, strict=True):
                if context.value != value:
                    stack.enter_context(context(value))
            yield


def current() -> Settings:
    return Settings(tuple(context.value for context in _CONTEXTS))
