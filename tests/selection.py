"""Which tests `make test` runs, in five minutes on two cores, and which `make test-exhaustive`."""

import re
from pathlib import Path

import jax
import pytest

# Both lists hold a file in this folder, or a file and the start of some of its tests' names.
EXHAUSTIVE = """
contracts/test_errors.py::test_the_sequence_that_went_wrong
contracts/test_eager.py::test_a_gradient
contracts/test_eager.py::test_both
contracts/test_eager.py::test_every_op
contracts/test_eager.py::test_nested
contracts/test_fusion.py::test_an_extreme
contracts/test_fusion.py::test_argmax
contracts/test_fusion.py::test_equal_values
contracts/test_nesting.py
contracts/test_numpy_functions.py
contracts/test_properties.py
contracts/test_pytrees_and_axes.py
contracts/test_rules.py::test_every_distinct
contracts/test_settings.py
contracts/test_sharding.py
contracts/test_types.py::test_mypy
interop/test_batches.py::test_an_endless_stream
interop/test_resuming.py::test_a_grain
interop/test_resuming.py::test_an_example_goes
interop/test_stream_errors.py::test_an_interrupt
kernels/test_memory.py
kernels/test_paths.py
ops/test_alignment.py
ops/test_attention.py
ops/test_callables.py
ops/test_convolution.py
ops/test_convolution_peers.py
ops/test_dense.py
ops/test_everyday.py
ops/test_jobs.py
ops/test_large_tables.py
ops/test_linear_attention.py
ops/test_numpy.py::test_every
ops/test_ordering.py
ops/test_pad_and_repeat.py
ops/test_pages.py
ops/test_pairs.py
ops/test_recurrent.py
ops/test_traps.py
reference/test_chat.py
reference/test_golden.py
reference/test_llama.py
reference/test_minilm.py
test_device_check.py
test_docs.py
test_examples.py
test_recipes.py
"""
# `make test` runs these on the cases that are marked `basic`.
EXHAUSTIVE_UNLESS_BASIC = """
contracts/test_fusion.py::test_fused_equals_unfused
contracts/test_rules.py::test_rules_1_and_2
contracts/test_rules.py::test_rule_1_derivatives
contracts/test_rules.py::test_rule_1_vmap
contracts/test_rules.py::test_rule_1_grad_of_shard_map
contracts/test_rules.py::test_rule_1_exports
contracts/test_rules.py::test_rule_2
contracts/test_rules.py::test_rule_3_the_tail_is_inert_in_one_dimension
contracts/test_rules.py::test_rule_5_zero_sizes
contracts/test_rules.py::test_rule_6
contracts/test_rules.py::test_rule_8
"""


def prefixes(names):
    """The starts of the test IDs. A name that matches nothing would go unnoticed, so it raises."""
    for name in names.split():
        file, _, test = name.partition("::")
        if f"def {test}" not in (Path(__file__).parent / file).read_text(encoding="utf-8"):
            raise LookupError(f"tests/selection.py lists {name}, which does not exist.")
    return tuple(f"tests/{name}" for name in names.split())


_ALWAYS, _UNLESS_BASIC = prefixes(EXHAUSTIVE), prefixes(EXHAUSTIVE_UNLESS_BASIC)


def needs_of(code):
    """The libraries in a code sample that not every environment has."""
    patterns = {"torch": r"import torch|to_torch\(js", "flax.nnx": "from flax import nnx"}
    return [module for module, pattern in patterns.items() if re.search(pattern, code)]


def _op_of(item):
    params = item.callspec.params
    return params["op"] if "op" in params else params["case"][0]


def _is_exhaustive(item):
    case = item.callspec.id if hasattr(item, "callspec") else ""
    platforms = set(re.findall(r"\b[cgt]pu\b", case))
    return (
        item.nodeid.startswith(_ALWAYS)
        or (item.nodeid.startswith(_UNLESS_BASIC) and not _op_of(item).basic)
        or bool(platforms - {jax.default_backend()})
        or any("torch" in mark.args for mark in item.iter_markers("needs"))
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = [
        item
        for item in items
        if not item.get_closest_marker("unforced") or item.callspec.params["case"][1] == "cpu"
    ]
    for item in items:
        if _is_exhaustive(item):
            item.add_marker(pytest.mark.exhaustive)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        for module in mark.args:
            pytest.importorskip(module, exc_type=ImportError)
