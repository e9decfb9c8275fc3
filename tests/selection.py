"""Which tests `make test` runs, in five minutes on two cores, and which `make test-exhaustive`."""

import re

import jax
import pytest

from tests.table import BASIC

EXHAUSTIVE = []


def needs_of(code):
    """The libraries in a code sample that not every environment has."""
    patterns = {"torch": r"import torch|to_torch\(js", "flax.nnx": "from flax import nnx"}
    return [module for module, pattern in patterns.items() if re.search(pattern, code)]


def _is_exhaustive(item):
    return BASIC and jax


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = [
        item
        for item in items
        if not item.get_closest_marker("unforced") or item.callspec.params["case"][1] == "cpu"
    ]
    for item in items:
        if isinstance(item, pytest.DoctestItem) and (modules := needs_of(item.dtest.docstring)):
            item.add_marker(pytest.mark.needs(*modules))


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        for module in mark.args:
            pytest.importorskip(module, exc_type=ImportError)
