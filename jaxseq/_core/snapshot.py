"""Telling, without calling it, that a pure function would still trace as it did before.

A snapshot lists the function's code and everything that it can reach by name. It is only taken if
all of that is plain data or library code. Anything else, such as an object with attributes, could
have changed unseen.
"""

import dataclasses
import dis
import functools
import sys
import types
from typing import Any

import jax
import numpy as np

_LIBRARIES = frozenset({"jax", "jaxseq", "numpy", "math", "operator", "_operator", "equinox"})
_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype)
_JITTED = type(jax.jit(abs))
_CALLABLES = (types.FunctionType, types.BuiltinFunctionType, type, jax.custom_jvp, _JITTED)
_UNTRACKABLE = frozenset({"eval", "exec", "globals", "vars", "open", "__import__"})
# A cache keeps its snapshots alive. Past these sizes tracing is cheap beside the work itself.
_MAX_ELEMENTS, _MAX_OBJECTS = 2**20, 256


class _Unknown(Exception):
    """Something reachable could change unseen."""


@dataclasses.dataclass(frozen=True)
class Snapshot:
    key: tuple[Any, ...]
    fn: Any = dataclasses.field(compare=False)
    alive: list[Any] = dataclasses.field(compare=False)  # So that no id in the key is reused.


@functools.cache
def _in_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...] | None:
    """The globals that `code` reads, or None if it has other ways to reach them."""
    steps = list(dis.get_instructions(code))
    names = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    nested = [_global_names(c) for c in code.co_consts if isinstance(c, types.CodeType)]
    imports = any(step.opname == "IMPORT_NAME" for step in steps)
    draws = "random" in code.co_names  # NumPy's generator has a state of its own.
    if imports or draws or None in nested or _UNTRACKABLE & set(names):
        return None
    return tuple(dict.fromkeys(names + [name for inner in nested for name in inner or ()]))


def _is_library_code(x: Any) -> bool:
    if type(x) is types.ModuleType:
        return _in_library(x.__name__)
    if type(x) is jax.numpy.ufunc:
        return getattr(jax.numpy, getattr(x, "__name__", ""), None) is x
    if not isinstance(x, _CALLABLES):
        return False
    # Wrappers copy these names from what they wrap, so look the object itself up.
    module, name = getattr(x, "__module__", None), getattr(x, "__name__", "")
    return _in_library(module) and getattr(sys.modules.get(module or ""), name, None) is x


def _function_parts(fn: types.FunctionType) -> list[Any]:
    try:
        parts = [cell.cell_contents for cell in fn.__closure__ or ()]
    except ValueError:  # A variable that is not assigned yet.
        raise _Unknown from None
    parts += [x for x in (fn.__defaults__, fn.__kwdefaults__, fn.__dict__) if x]
    if _in_library(fn.__globals__.get("__name__")):
        return parts
    if (names := _global_names(fn.__code__)) is None:
        raise _Unknown
    return parts + [fn.__globals__.get(name) for name in names]


def _describe(x: Any) -> tuple[Any, Any, list[Any]]:
    """An object whose identity matters, a value that must stay equal, and what `x` refers to."""
    kind = type(x)
    if kind is tuple or kind is list:
        return kind, len(x), list(x)
    if kind is dict:
        return kind, len(x), [*x, *x.values()]
    if isinstance(x, _CONSTANTS) or _is_library_code(x):
        return x, None, []
    if kind is types.FunctionType:
        parts = _function_parts(x)
        return x.__code__, len(parts), parts
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        return x, None, []
    if kind is np.ndarray and x.nbytes <= 2**16 and not x.dtype.hasobject:
        return x, (x.shape, x.dtype, x.tobytes()), []
    if kind is _JITTED:
        return x, None, [x.__wrapped__]
    if kind is functools.partial:
        return kind, None, [x.func, x.args, x.keywords]
    if dataclasses.is_dataclass(kind) and _is_library_code(kind) and hasattr(x, "__dict__"):
        return kind, tuple(vars(x)), list(vars(x).values())
    raise _Unknown


def take(fn: Any) -> Snapshot | None:
    """A snapshot of `fn`, or None if it reaches something that cannot be compared."""
    key, alive, pending, size = [], [], [fn], 0
    try:
        while pending:
            identity, value, parts = _describe(pending.pop())
            key += [id(identity), value]
            alive.append(identity)
            pending += parts
            size += identity.size if isinstance(identity, jax.Array) else 0
            if size > _MAX_ELEMENTS or len(alive) > _MAX_OBJECTS:  # Ends a cycle too.
                return None
    except _Unknown:
        return None
    return Snapshot(tuple(key), fn, alive)
