"""Prints the workloads' estimates, and writes them to build/accelerators.md."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"  # The CUDA plugin is only a compiler here.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

HEADER = """\
| workload | MB moved | floor | GFLOP | floor | waits | estimated ms | floor |
| --- | --- | --- | --- | --- | --- | --- | --- |
"""


def pytest_terminal_summary(terminalreporter, config):
    reports = [r for group in terminalreporter.stats.values() for r in group]
    rows = {tuple(row) for r in reports for _, row in getattr(r, "user_properties", ())}
    if rows:
        table = HEADER + "".join(f"| {' | '.join(cells)} |\n" for _, *cells in sorted(rows))
        terminalreporter.write(f"\nEstimates for an H100. Nothing here was timed.\n\n{table}")
        (config.rootpath / "build").mkdir(exist_ok=True)
        (config.rootpath / "build/accelerators.md").write_text(table)
