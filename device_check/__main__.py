"""Checks the main ops on JAX's default device against float64 on the CPU, and times them.

Then it times whole training steps beside plain JAX, and ends with a verdict.
"""

import argparse
import os
import re
import subprocess
import sys
import time

from benchmarks.step_models import MODELS
from device_check.cases import CASES
from device_check.report import OPS, STEPS, verdict

BUDGET, PER_CASE = 900, 120  # Seconds.


def run(*args, seconds):
    """The lines of `measure`, and why it failed. A crash or a hang ends only that one process."""
    command = [sys.executable, "-u", "-m", "device_check.measure", *args]
    try:
        done = subprocess.run(command, capture_output=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired as late:
        return (late.stdout or b"").decode(errors="replace"), f"out of time after {seconds:.0f} s"
    last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    error = f"exit {done.returncode} {last}" if done.returncode else ""
    return done.stdout.decode(errors="replace"), error


def main():
    parser = argparse.ArgumentParser(prog="python -m device_check", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for the rows")
    pattern = re.compile(parser.parse_args().filter, re.IGNORECASE)
    titles = {name: f"step, {model.title.partition(' on ')[0]}" for name, model in MODELS.items()}
    ops = list(filter(pattern.search, CASES))
    steps = [name for name in MODELS if pattern.search(titles[name])]
    if not ops + steps:
        parser.error(f"nothing matches. Choose among: {'; '.join([*CASES, *titles.values()])}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave memory for torch.
    if "cpu" not in (os.environ.get("JAX_PLATFORMS") or "cpu"):
        os.environ["JAX_PLATFORMS"] += ",cpu"

    end, text = time.monotonic() + BUDGET, ""
    setup, error = run(seconds=PER_CASE)
    if error:
        sys.exit(f"JAX did not start: {error}")
    print(setup, end="")
    for table, names in [(OPS, ops), (STEPS, steps)]:
        if names:
            print(f"\n{table.header}", flush=True)
        for name in names:
            lines, error = run(name, seconds=max(min(PER_CASE, end - time.monotonic()), 0))
            if error:
                lines += table.row(titles.get(name, name), result=f"FAILED: {error}") + "\n"
            print(lines, end="", flush=True)
            text += lines
    print(f"\n{verdict(setup, text)}")
    sys.exit("FAILED" in text)


if __name__ == "__main__":
    main()
