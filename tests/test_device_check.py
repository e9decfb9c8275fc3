"""`make device-check`: it passes on a right device, and notices a wrong one."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from device_check import __main__ as command
from device_check import measure
from device_check.cases import CASES


def test_it_prints_a_table():
    done = subprocess.run(
        [sys.executable, "-m", "device_check", "cumsum"], capture_output=True, text=True, check=True
    )
    cells = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| cumsum")]
    assert [(row[1], row[-1]) for row in cells] == [("float32", "ok |"), ("bfloat16", "ok |")]


@pytest.mark.parametrize("name", CASES)
def test_each_case_has_a_result(name):
    case = CASES[name](1)
    assert jax.eval_shape(case.fn, *case.floats, *case.ints).size


def test_a_wrong_value_and_an_exception_fail_only_their_rows(monkeypatch):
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


def test_a_crash_does_not_stop_the_rest(monkeypatch, capsys):
    monkeypatch.setattr(command, "CASES", ["no such op", "cumsum"])
    monkeypatch.setattr(sys, "argv", ["device_check"])
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with pytest.raises(SystemExit, match="True"):
        command.main()
    table = capsys.readouterr().out
    assert (table.count("FAILED: exit 1 KeyError"), table.count("| ok |")) == (1, 2)
