"""`make device-check`: it passes on a right device, and notices a wrong one."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from device_check import __main__ as command
from device_check import measure
from device_check.cases import CASES, PEERS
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
    monkeypatch.setattr(sys, "argv", ["device_check"])
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with pytest.raises(SystemExit, match="True"):
        command.main()
    table = capsys.readouterr().out
    assert (table.count("FAILED: exit 1 KeyError"), table.count("| ok |")) == (1, 2)
    assert table.endswith("Failed: no such op.\n")
