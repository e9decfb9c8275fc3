"""`make device-check`: it passes on a right device, and notices a wrong one."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import step_models
from device_check import __main__ as command
from device_check import measure
from device_check.cases import CASES, PEERS
from device_check.report import OPS, STEPS, verdict
from tests import fused
from workloads import WORKLOADS


@pytest.fixture
def small(monkeypatch, unoptimized):
    """Shrinks every workload to 4 sequences."""
    for name in CASES:
        size = (4, 64, *WORKLOADS[name].check[2:])
        monkeypatch.setitem(WORKLOADS, name, WORKLOADS[name]._replace(check=size))


@pytest.mark.parametrize("name", CASES)
def test_each_case_has_numbers_that_a_device_could_get_wrong(name, small):
    """A reference of NaN or zeros would agree with a device that computes nothing."""
    case = CASES[name](1)
    result = jax.jit(case.fn)(*case.floats, *case.ints)
    assert np.isfinite(result).mean() > 0.9
    assert len(np.unique(result)) > 9
    for x in case.floats:
        np.testing.assert_array_equal(x.astype(jnp.bfloat16).astype(np.float32), x)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", PEERS)
def test_the_first_peer_agrees(name, small):
    """The command leaves out one that does not, and says nothing."""
    import torch

    case = CASES[name](1)
    peer = case.peers[0](torch, *(torch.tensor(x).long() for x in case.ints))
    got = peer(*map(torch.tensor, case.floats)).numpy()
    assert measure.error([got], [jax.jit(case.fn)(*case.floats, *case.ints)[: len(got)]]) < 1e-4


def test_a_wrong_value_and_an_exception_fail_only_their_rows(monkeypatch, small):
    case = CASES["cumsum"](1)

    def faulty(x, offsets):
        if x.dtype == jnp.bfloat16:
            raise RuntimeError("no such\nkernel | here")
        return case.fn(x, offsets) * (1.01 if x.dtype == np.float32 else 1)

    monkeypatch.setitem(CASES, "cumsum", lambda _: dataclasses.replace(case, fn=faulty))
    wrong, raised = measure.rows("cumsum")
    assert "FAILED: an error above" in wrong
    assert r"FAILED: RuntimeError: no such kernel \| here" in raised


def test_nan_is_an_error():
    assert measure.error([[1, np.nan]], [[1, 2]]) == np.inf


def test_the_command_goes_on_after_a_crash(monkeypatch, capsys):
    monkeypatch.setattr(command, "CASES", ["no such op", "cumsum"])
    monkeypatch.setattr(sys, "argv", ["device_check", "no such|cumsum"])
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with pytest.raises(SystemExit, match="True"):
        command.main()
    table = capsys.readouterr().out
    assert (table.count("FAILED: exit 1 KeyError"), table.count("| ok |")) == (1, 2)
    assert table.endswith("failed: no such op.\n- 2 of 3 rows give the right numbers.\n")


@pytest.mark.parametrize("kernel", ["cudnn", "splash"])
def test_the_fused_kernel_of_the_device_gets_a_row(kernel, monkeypatch, small):
    monkeypatch.setattr(measure, "fused_kernel", lambda: kernel)
    monkeypatch.setattr(measure, "torch_device", lambda: None)
    with getattr(fused, kernel)():
        text = "\n".join(measure.rows("attention, sentences"))
    found = [(row["dtype"], row["result"]) for row in OPS.parse(text)]
    assert found == [("float32", "ok"), ("bfloat16", "ok"), (f"bfloat16, {kernel}", "ok")]


@pytest.mark.parametrize(("factor", "result"), [(1, "ok"), (1.1, "FAILED: an error above 0.002")])
def test_a_step_is_checked_against_plain_jax(factor, result, monkeypatch, unoptimized):
    step = step_models.graph_network(size=4, count=3)
    changed = step._replace(ours=lambda *args: factor * step.ours(*args))
    monkeypatch.setitem(
        step_models.MODELS, "gin", step_models.Model("a GIN", 1, [{}], lambda: changed)
    )
    (row,) = STEPS.parse(*measure.rows("gin"))
    assert (row["step"], row["plain JAX"], row["result"]) == ("a GIN", "segment_sum", result)


def test_the_verdict_follows_from_the_rows():
    def op(name, dtype, forward, both, torch=""):
        return OPS.row(name, dtype, "0", "0", forward, torch, both, torch, "1", result="ok")

    rows = [
        op("attention, long", "bfloat16", "1", "8", "4"),
        op("attention, long", "bfloat16, cudnn", "9", "2"),
        op("attention, decoding", "bfloat16", "1", "9"),
        op("attention, decoding", "bfloat16, cudnn", "3", "1"),
        OPS.row("sort", "float32", result="FAILED: a | b"),
        STEPS.row("a GRU on 8", "buckets", "0", "1", "8", "1", "1", result="ok"),
        STEPS.row("a GIN on 8", "segment_sum", "0", "2", "1", "1", "1", result="ok"),
    ]
    assert verdict("a GPU.", "\n".join(rows)).split("\n- ") == [
        "Verdict for a GPU.",
        "Do not rely on these, which failed: sort float32.",
        "6 of 7 rows give the right numbers.",
        "Whole training steps take 0.50 of plain JAX's time, and are faster in 1 of 2.",
        "Use jaxseq for a GRU (0.12).",
        "Plain JAX is faster for a GIN (2.00).",
        "Single ops with their gradients take 2.00 of torch's time, and are faster in 0 of 1.",
        'For attention, long, use `implementation="cudnn"`: '
        "cudnn takes 0.25 of the default's time.",
        "For attention, decoding, keep the default: cudnn takes 3.00 of the default's time.",
    ]
