"""Converting any library's host data to NumPy. Masks and nulls are refused, never dropped."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxseq._base import dtypes
from jaxseq._base.checks import MAX_LEVELS, check_size, describe

_MAX_DEPTH = MAX_LEVELS + 32  # Lists may hold the levels, and the trailing axes too.
_NUMBERS = frozenset([bool, int, float])
# How Arrow, Awkward, polars and pandas export their data with the nulls preserved.
_EXPORTS = ("as_py", "to_pylist", "to_list", "tolist", "rows")


def _check_depth(depth: int, name: str) -> None:
    if depth > _MAX_DEPTH:
        raise ValueError(
            f"{name} contains itself, or nests lists over {_MAX_DEPTH} deep. jaxseq allows at most "
            f"{MAX_LEVELS} levels."
        )


def leaf_types(x: Any, name: str, depth: int = 0) -> set[type]:
    """The types inside nested lists. Refuses a list that contains itself, on which NumPy hangs."""
    if not isinstance(x, list | tuple):
        return {type(x)}
    _check_depth(depth, name)
    kinds = set(map(type, x))
    if any(issubclass(kind, list | tuple) for kind in kinds):
        return set().union(*(leaf_types(item, name, depth + 1) for item in x))
    return kinds


def _leaves(x: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(x, list | tuple):
        for i, item in enumerate(x):
            yield from _leaves(item, (*path, i))
    else:
        yield path, x


def _is_null(x: Any) -> bool:
    return x is None or type(x).__name__ == "NAType"


def is_null_list(x: Any) -> bool:
    """Whether `x` is some library's marker of a missing list. pandas also uses NaN."""
    return _is_null(x) or (type(x) is float and x != x) or getattr(x, "is_valid", None) is False


def refuse_nulls(name: str, count: int, first: str) -> NoReturn:
    """`first` says where one of the `count` nulls is."""
    raise ValueError(
        f"{name} has {count} null elements, which a batch cannot hold: {first} is None. "
        "Fill or drop them."
    )


def refuse_masked(x: Any, name: str) -> None:
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        raise ValueError(
            f"{name} has masked entries, and a batch keeps no mask. Drop them with compressed(), "
            "or replace them with filled()."
        )


def from_tensor(x: Any) -> Any:
    """Copies a torch tensor to NumPy, bfloat16 included. Anything else passes through."""
    torch = sys.modules.get("torch")  # Whoever has a tensor has imported it.
    if torch is None or not isinstance(x, torch.Tensor):
        return x
    tensor = x.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16).copy()
    return tensor.numpy().copy()


def _to_lists(x: Any, name: str, depth: int = 0) -> Any:
    """`x` as nested lists of numbers, numeric arrays and whatever else it holds, nulls included."""
    _check_depth(depth, name)
    if type(x) in _NUMBERS or isinstance(x, np.generic | str | bytes):
        return x
    if isinstance(x, list | tuple):
        plain = set(map(type, x)) <= _NUMBERS
        return x if plain else [_to_lists(item, name, depth + 1) for item in x]
    refuse_masked(x, name)
    x = from_tensor(x)
    keys = () if isinstance(x, np.ndarray | jax.Array) else _EXPORTS
    export = next((getattr(x, key) for key in keys if hasattr(type(x), key)), None)
    if export and hasattr(type(x), "as_py"):
        return export()
    try:
        array = np.asarray(x)
    except ValueError:  # It is uneven, or has nulls.
        return _to_lists(export(), name, depth + 1) if export else x
    if array.dtype == object:
        inner = export() if export else array.tolist()
        return x if inner is x else _to_lists(inner, name, depth + 1)
    if export and array.dtype.kind == "f" and np.isnan(array).any():  # They may have been nulls.
        listed = export()
        return listed if any(_is_null(leaf) for _, leaf in _leaves(listed)) else array
    return array


def as_numpy(x: Any, name: str, whole: str = "") -> np.ndarray:
    """Host data as a numeric NumPy array in its own dtype.

    If `x` is a part, `name` calls it one, as in "sequence 3", and `whole` names what it is in.
    """
    full = f"{name.capitalize()} of {whole}" if whole else name
    if type(x) is np.ndarray and x.dtype != object:
        array = x
    else:
        leaf_types(x, full)
        array = _from_lists(x, _to_lists(x, full), full, f" of {name}" * bool(whole), whole or name)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if not dtypes.is_numeric(array.dtype):
        content = "text" if array.dtype.kind in "SUT" else f"dtype {array.dtype}"
        raise TypeError(
            f"{full} must hold booleans or numbers of at most 64 bits, got {describe(x)} with "
            f"{content}. Encode it as numbers, or leave it out."
        )
    for size in array.shape:
        check_size(size, f"An axis of {full}")
    return array


class UnevenError(TypeError):
    """Lists that differ in length where an array is needed."""


def _from_lists(x: Any, lists: Any, name: str, suffix: str, whole: str) -> np.ndarray:
    uneven = None
    try:
        array = np.asarray(lists)
        if array.dtype != object:
            return array
    except ValueError as error:
        uneven = error
    if nulls := [path for path, leaf in _leaves(lists) if _is_null(leaf)]:
        refuse_nulls(whole, len(nulls), f"element {nulls[0][0]}{suffix}" if nulls[0] else "it")
    if uneven:
        raise UnevenError(f"{name} must be a rectangular array, got {describe(x)} that is not.")
    return array


def has_dtype(x: Any) -> bool:
    """Whether `x` has a dtype even when it is empty."""
    return hasattr(x, "dtype") and str(x.dtype).lower() not in ("object", "null")


def integers_among(xs: Sequence[Any], converted: np.ndarray) -> list[np.ndarray]:
    """The integers in the lists `xs`, if their conversion to floats may have rounded any."""
    if not dtypes.is_inexact(converted.dtype):
        return []
    exact = 2.0 ** (jnp.finfo(converted.dtype).nmant + 1)  # type: ignore[no-untyped-call]  # ml_dtypes.
    lists = [x for x in xs if isinstance(x, list | tuple)]
    if not lists or not (np.abs(converted) >= exact).any():
        return []
    integers = (x for _, x in _leaves(lists) if isinstance(x, int | np.integer))
    return [np.array([x for x in integers if abs(int(x)) < 2**63], np.int64)]
