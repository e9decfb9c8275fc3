"""The two Markdown tables, and the verdict that follows from their rows."""

import re
import statistics
from typing import NamedTuple


class Table(NamedTuple):
    columns: list[str]

    @property
    def header(self):
        return f"| {' | '.join(self.columns)} |\n" + "| --- " * len(self.columns) + "|"

    def row(self, *cells, result):
        """Cells that are not given stay empty. `result` is the last, and may be any text."""
        result = " ".join(result.split())[:200].replace("|", r"\|")
        return f"| {' | '.join([*cells, *[''] * (len(self.columns) - len(cells) - 1), result])} |"

    def parse(self, text):
        """Each row of this table in `text`, as a dict."""
        rows = (
            [x.strip() for x in re.split(r"(?<!\\)\|", line)[1:-1]] for line in text.splitlines()
        )
        return [
            dict(zip(self.columns, x, strict=True)) for x in rows if len(x) == len(self.columns)
        ]


_TIMES = ["ms", "torch ms", "with gradient", "torch with gradient"]
OPS = Table(["op", "dtype", "error", "in gradients", *_TIMES, "compile s", "result"])
STEPS = Table(["step", "plain JAX", "error", "ms", "plain ms", "compile s", "plain s", "result"])


def _ratios(rows, ours, theirs):
    return [float(x[ours]) / float(x[theirs]) for x in rows if x["result"] == "ok" and x[theirs]]


def _compared(ratios, what, other):
    wins, mean = sum(ratio < 1 for ratio in ratios), statistics.geometric_mean(ratios)
    return f"{what} take {mean:.2f} of {other}'s time, and are faster in {wins} of {len(ratios)}."


def _attention(ops):
    """Which implementation is faster for each workload that a fused kernel ran."""
    own = {x["op"]: x for x in ops if x["dtype"] == "bfloat16" and x["result"] == "ok"}
    for row in ops:
        kernel = row["dtype"].partition(", ")[2]
        if kernel and row["result"] == "ok" and row["op"] in own:
            column = "ms" if "decoding" in row["op"] else "with gradient"
            ratio = float(row[column]) / float(own[row["op"]][column])
            advice = f'use `implementation="{kernel}"`' if ratio < 1 else "keep the default"
            yield f"For {row['op']}, {advice}: {kernel} takes {ratio:.2f} of the default's time."


def verdict(setup, text):
    """A few lines to paste into a report, from the rows in `text`."""
    ops, steps = OPS.parse(text), STEPS.parse(text)
    failed = [f"{x['op']} {x['dtype']}".strip() for x in ops if x["result"] != "ok"]
    failed += [x["step"] for x in steps if x["result"] != "ok"]
    lines = [f"Do not rely on these, which failed: {'; '.join(failed)}."] if failed else []
    lines += [
        f"{len(ops + steps) - len(failed)} of {len(ops + steps)} rows give the right numbers."
    ]
    if ratios := _ratios(steps, "ms", "plain ms"):
        lines.append(_compared(ratios, "Whole training steps", "plain JAX"))
        names = [x["step"].partition(" on ")[0] for x in steps if x["result"] == "ok"]
        for advice, wins in [("Use jaxseq for", True), ("Plain JAX is faster for", False)]:
            if found := [
                f"{x} ({r:.2f})" for x, r in zip(names, ratios, strict=True) if (r < 1) == wins
            ]:
                lines.append(f"{advice} {', '.join(found)}.")
    if ratios := _ratios(ops, "with gradient", "torch with gradient"):
        lines.append(_compared(ratios, "Single ops with their gradients", "torch"))
    return "\n- ".join([f"Verdict for {setup.strip()}", *lines, *_attention(ops)])
