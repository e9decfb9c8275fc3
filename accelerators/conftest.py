"""Prints the counts that the tests took, and writes them to build/accelerators.md."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"  # The CUDA plugin is only a compiler here.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

HEADER = """
| op | H100 launches | with gradient | sorts | scratch MB | TPU moves | with gradient |
| --- | --- | --- | --- | --- | --- | --- |
""".lstrip()


def pytest_terminal_summary(terminalreporter, config):
    reports = [r for group in terminalreporter.stats.values() for r in group]
    cells = [cell for r in reports for _, cell in getattr(r, "user_properties", ())]
    found = {(cell["place"], cell["gradient"]): cell for cell in cells}
    lines = []
    for place in sorted({place for place, _ in found}):
        plain, both = (found.get((place, gradient), {}) for gradient in (False, True))
        most = both or plain
        row = [most["name"], plain.get("launches"), both.get("launches"), most["sorts"]]
        row += [most["scratch"], plain.get("moves"), both.get("moves")]
        lines.append(f"| {' | '.join(text or '' for text in row)} |\n")
    if lines:
        table = HEADER + "".join(lines)
        terminalreporter.write(f"\njaxseq / the obvious JAX. Nothing here was timed.\n\n{table}")
        (config.rootpath / "build").mkdir(exist_ok=True)
        (config.rootpath / "build/accelerators.md").write_text(table)
