"""Runs the benchmarks, and writes results.json, results.md and chart.png."""

import argparse
import contextlib
import json
import os
import platform
import re
from pathlib import Path

import jax
import numpy as np
import torch

from benchmarks import chart, eager, jobs, measure, report, suite, usability, variants
from benchmarks.workload import DEVICE


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "filter", nargs="?", default="", help="a regular expression for 'family name lengths'"
    )
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="where to write")
    parser.add_argument("--runs", type=int, default=3, help="of which the median counts")
    parser.add_argument("--one-core", action="store_true", help="also give the speed-up over one")
    parser.add_argument("--compare", type=Path, metavar="JSON", help="an earlier results.json")
    options = parser.parse_args()
    saved = options.compare and json.loads(options.compare.read_bytes())["workloads"]
    pattern = re.compile(options.filter, re.IGNORECASE)

    rates = measure.machine_rates()
    setup = (
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores; Python "
        f"{platform.python_version()}, jax {jax.__version__}, torch {torch.__version__}, NumPy "
        f"{np.__version__}; {rates[0] / 1e9:.0f} GB/s read, {rates[1] / 1e9:.0f} GFLOP/s."
    )
    run = {"jax": jax.__version__, "setup": setup, "workloads": []}

    def save():
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "results.json").write_text(json.dumps(run, indent=1) + "\n")
        (options.out / "results.md").write_text(report.page(run), encoding="utf-8")

    print(f"{setup}\n\n{report.table(report.COLUMNS, [])}")
    with suite.one_core() if options.one_core else contextlib.nullcontext() as pool:
        for case in suite.run(pattern, rates, options.runs, pool):
            print(report.line(report.cells(case)), flush=True)
            run["workloads"].append(case)
            save()  # An interrupted run keeps what it has.
    if options.compare:
        print(f"\n{report.comparison(run['workloads'], saved)}")
    others = {
        "variants": DEVICE == "cpu" and variants.measure_all(pattern, options.runs),
        "usability": list(usability.run_ops(pattern)),
        "eager": pattern.search("eager") and eager.measure(options.runs),
        "repeated": pattern.search("eager") and eager.measure_repeated(),
        "batches": pattern.search("batches") and usability.batcher_rates(),
    }
    if not run["workloads"] and not any(others.values()):
        parser.error(f"no benchmark matches {options.filter!r}")
    if any(others.values()):
        print(f"\n{report.page({'setup': setup, **others})}")
    run |= {name: results for name, results in others.items() if results}
    save()
    if cases := jobs.with_peer(run["workloads"]):
        print(f"\nOver the fastest peer: {jobs.mean(jobs.ratios(cases)):.2f}, as a geometric mean.")
        chart.save(cases, options.out / "chart.png")


if __name__ == "__main__":
    main()
