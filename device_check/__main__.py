"""Checks the main ops on JAX's default device against float64 on the CPU, and times them."""

import argparse
import os
import re
import subprocess
import sys
import time

from device_check.cases import CASES
from device_check.measure import HEADER, row

BUDGET, PER_CASE = 450, 120  # Seconds.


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
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for the ops")
    names = list(filter(re.compile(parser.parse_args().filter, re.IGNORECASE).search, CASES))
    if not names:
        parser.error(f"no op matches. Choose among: {'; '.join(CASES)}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave memory for torch.
    if "cpu" not in (os.environ.get("JAX_PLATFORMS") or "cpu"):
        os.environ["JAX_PLATFORMS"] += ",cpu"

    end, failed = time.monotonic() + BUDGET, []
    setup, error = run(seconds=PER_CASE)
    if error:
        sys.exit(f"JAX did not start: {error}")
    print(f"{setup}\n{HEADER}", flush=True)
    for name in names:
        lines, error = run(name, seconds=max(min(PER_CASE, end - time.monotonic()), 0))
        lines += row(name, result=f"FAILED: {error}") + "\n" if error else ""
        print(lines, end="", flush=True)
        failed += [name] * ("FAILED" in lines)
    print(f"\nFailed: {'; '.join(failed)}." if failed else "\nAll ops agree with the CPU.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
