"""How a `Ragged` looks in a terminal and in a notebook. Both views are bounded in size."""

import html
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxseq._base import coerce
from jaxseq._core.levels import validate
from jaxseq._kernels.offsets import offset_math

_EDGE = 3  # Items kept at each end of a long list.
_HTML_EDGE = 6
_LINE = 80

# Colors derive from the text color, so that the view suits light and dark themes alike.
_CELL = "padding:1px 8px;border:none;background:none;text-align:right;color:inherit"
_CHIP = (
    "display:inline-block;margin:1px;padding:0 5px;border-radius:3px;"
    "background:rgba(66,133,244,.22)"
)


def _on_host(values: Any, levels: Sequence[Any]) -> tuple[np.ndarray, list[np.ndarray]] | None:
    """The leaves as NumPy arrays, or None for tracers, placeholders, stacks and invalid batches."""
    leaves = [values, *levels]
    if not all(isinstance(x, jax.Array | np.ndarray) and x.ndim for x in leaves):
        return None
    try:
        flat, *host_levels = (np.asarray(x) for x in leaves)
        for level, capacity in zip(
            host_levels, offset_math.capacities(host_levels, len(flat)), strict=True
        ):
            validate(np.asarray(coerce.as_indices(level, "", ndim=1)), capacity, "")
    except (TypeError, ValueError, IndexError, RuntimeError):
        return None
    return flat, host_levels


def _abbreviate(
    start: int, stop: int, edge: int, show: Callable[[int], str], gap: str
) -> list[str]:
    if stop - start <= 2 * edge + 1:
        return [show(i) for i in range(start, stop)]
    return [*map(show, range(start, start + edge)), gap, *map(show, range(stop - edge, stop))]


def _element(x: Any, edge: int) -> str:
    if np.ndim(x):
        return _bracket(_abbreviate(0, len(x), edge, lambda i: _element(x[i], 1), "..."))
    if x.dtype.kind in "biuc" or x.dtype == jax.dtypes.float0:
        return str(x)
    return np.array2string(np.asarray(x, np.float64), precision=4)


def _bracket(items: Sequence[str]) -> str:
    return f"[{', '.join(items)}]"


def _items(values: np.ndarray, levels: list[np.ndarray], row: int, edge: int) -> list[str]:
    """The elements of one sequence of the outermost of `levels`."""

    def show(i: int) -> str:
        inner = max(edge // 2, 2)
        if len(levels) > 1:
            return _bracket(_items(values, levels[1:], i, inner))
        return _element(values[i], 2)

    return _abbreviate(levels[0][row], levels[0][row + 1], edge, show, "...")


def _fields(values: Any, levels: Sequence[Any]) -> str:
    def leaf(x: Any) -> str:
        if isinstance(x, jax.Array | np.ndarray) and x.size > 16:
            return f"{x.dtype}{list(x.shape)}"
        return repr(x)

    inner = _fields(values, levels[1:]) if len(levels) > 1 else leaf(values)
    return f"Ragged(values={inner}, offsets={leaf(levels[0])})"


def as_text(values: Any, levels: Sequence[Any]) -> str:
    host = _on_host(values, levels)
    if host is None:
        return _fields(values, levels)
    flat, host_levels = host
    rows = _abbreviate(
        0,
        len(host_levels[0]) - 1,
        _EDGE,
        lambda i: _bracket(_items(flat, host_levels, i, _EDGE)),
        "...",
    )
    capacities = offset_math.capacities(host_levels, len(flat))
    details = f"dtype={flat.dtype}, capacity={capacities if len(host_levels) > 1 else len(flat)}"
    if "..." in rows:
        details = f"len={len(host_levels[0]) - 1}, {details}"
    separator = ", " if len(", ".join(rows)) <= _LINE else ",\n        "
    return f"Ragged([{separator.join(rows)}], {details})"


def as_html(values: Any, levels: Sequence[Any]) -> str:
    host = _on_host(values, levels)
    if host is None:
        return f"<pre>{html.escape(_fields(values, levels))}</pre>"
    flat, host_levels = host

    def table_row(index: Any, length: Any, content: str) -> str:
        labels = "".join(f'<td style="{_CELL};opacity:.7">{x}</td>' for x in (index, length))
        cell = f'<td style="{_CELL};text-align:left">{content}</td>'
        return f'<tr style="background:none">{labels}{cell}</tr>'

    def sequence(i: int) -> str:
        items = _items(
            flat, host_levels, i, _HTML_EDGE if flat.ndim == 1 and len(host_levels) == 1 else 2
        )
        chips = (
            " &hellip; " if x == "..." else f'<span style="{_CHIP}">{html.escape(x)}</span>'
            for x in items
        )
        return table_row(i, host_levels[0][i + 1] - host_levels[0][i], "".join(chips))

    batch = len(host_levels[0]) - 1
    filled = batch
    for level in host_levels:
        filled = int(level[filled])
    share = filled / len(flat) if len(flat) else 0
    nesting = f" in {len(host_levels)} levels" if len(host_levels) > 1 else ""
    element = html.escape(f"{flat.dtype}{list(flat.shape[1:]) or ''}")
    bar = (
        '<span style="display:inline-block;width:80px;height:8px;border:1px solid;margin:0 6px">'
        f'<span style="display:block;height:100%;width:{share:.0%};background:#4285f4">'
        "</span></span>"
    )
    rows = _abbreviate(0, batch, _HTML_EDGE, sequence, table_row("&vellip;", "", ""))
    return (
        f'<div style="font:13px monospace"><b>Ragged</b> {batch:,} sequences{nesting} of {element}'
        f"{bar}{filled:,} of {len(flat):,} slots ({share:.0%})"
        '<table style="border-collapse:collapse;border:none;margin:4px 0;font:inherit;'
        'color:inherit;table-layout:auto;width:auto">'
        f"{table_row('#', 'length', '')}{''.join(rows)}</table></div>"
    )
