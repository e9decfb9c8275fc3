"""Runs the benchmarks, and writes results.json, results.md and chart.png."""

import argparse
import json
import os
import platform
import re
from pathlib import Path

import jax
import numpy as np
import torch

from benchmarks import measure, report, usability

# These register their workloads, in the order of the report.
from benchmarks import pooling, ordering, movement, recurrent  # noqa: F401  # isort: skip
from benchmarks import convolution, tables, alignment, pairs, model  # noqa: F401  # isort: skip
from benchmarks.workload import WORKLOADS


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "filter", nargs="?", default="", help="a regular expression for 'name lengths'"
    )
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="where to write")
    options = parser.parse_args()
    pattern = re.compile(options.filter, re.IGNORECASE)

    rates = measure.machine_rates()
    setup = (
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores; Python "
        f"{platform.python_version()}, jax {jax.__version__}, torch {torch.__version__}, NumPy "
        f"{np.__version__}; {rates[0] / 1e9:.0f} GB/s read, {rates[1] / 1e9:.0f} GFLOP/s."
    )
    lines, results = [], {"setup": setup, "workloads": []}

    def emit(text):
        lines.append(text)
        print(text, flush=True)

    emit(f"{setup}\n\n{report.HEADER}")
    for workload in WORKLOADS:
        if pattern.search(f"{workload.name} {workload.lengths or 'dense'}"):
            results["workloads"].append(measure.run_workload(workload, rates))
            emit(report.row(results["workloads"][-1]))
    if results["workloads"]:
        emit(f"\n{report.summary(results['workloads'])}")
    if ops := list(usability.run_ops(pattern)):
        results["usability"] = ops
        emit(f"\n{report.usability_table(ops)}")
    if pattern.search("batches"):
        results["batches"] = usability.batcher_rates()
        rates = "; ".join(f"{rate:,.0f} as {name}" for name, rate in results["batches"].items())
        emit(f"\n`batches`, examples a second: {rates}.")
    if len(results) == 2 and not results["workloads"]:
        parser.error(f"no benchmark matches {options.filter!r}")

    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (options.out / "results.md").write_text("\n".join(lines) + "\n")
    if results["workloads"]:
        report.chart(results["workloads"], options.out / "chart.png")


if __name__ == "__main__":
    main()
