"""Opens the pickles of stored formats 1 and 2, which name the classes by private modules.

Later pickles name only `jaxseq` itself, so this list is complete.
"""

import sys
import types
from typing import Any

from jaxseq._core.ragged import Ragged
from jaxseq._core.results import Decoded, TopK
from jaxseq._data.stream import Batch
from jaxseq._ops.recurrent.params import CellParams, GRUParams, LSTMParams


def _unpickle(cls: type[CellParams], state: dict[str, Any]) -> CellParams:
    params = object.__new__(cls)
    params.__setstate__(state)
    return params


_STORED_NAMES: dict[str, list[Any]] = {
    "jaxseq._core.ragged": [Ragged],
    "jaxseq._data.batching": [Batch],
    "jaxseq._nn.decoded": [Decoded],
    "jaxseq._recurrent.params": [GRUParams, LSTMParams, _unpickle],
    "jaxseq._sequence.top_k": [TopK],
}


def register() -> None:
    """Makes each of those modules importable. Python imports its package first."""
    for name, objects in _STORED_NAMES.items():
        package = name.rpartition(".")[0]
        sys.modules.setdefault(package, types.ModuleType(package))
        module = sys.modules.setdefault(name, types.ModuleType(name))
        vars(module).update({x.__name__: x for x in objects})
