"""The results as Markdown tables and a chart."""

import statistics

from matplotlib.figure import Figure

HEADER = (
    "| workload | lengths | jaxseq ms | obvious ms | bucketed ms | peer ms | peer | floor ms "
    "| ratio | target | compile s | scratch MB |\n" + "| --- " * 12 + "|"
)


def number(x):
    return "" if x is None else f"{x:.0f}" if x >= 100 else f"{x:.1f}" if x >= 10 else f"{x:.2f}"


def row(result):
    ms, ratio = result["ms"], number(result["ratio"])
    cells = [
        result["name"],
        result["lengths"] or "",
        *(number(ms.get(name)) for name in ("jaxseq", "obvious", "bucketed", result["peer"])),
        result["peer"],
        number(result["floor_ms"]),
        f"**{ratio}**" if result["ratio"] > result["must"] else ratio,
        str(result["must"]),
        number(result["compile_s"]),
        f"{result['scratch_mb']:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def summary(results):
    to_peer = statistics.geometric_mean(r["ratio"] for r in results)
    pairs = [r["ms"]["jaxseq"] / r["ms"]["obvious"] for r in results if "obvious" in r["ms"]]
    to_obvious = (
        f" and {statistics.geometric_mean(pairs):.2f} of the obvious JAX's" if pairs else ""
    )
    return (
        f"Over {len(results)} cases, as a geometric mean, jaxseq takes {to_peer:.2f} of the peer's "
        f"time{to_obvious}. It is faster than the peer in {sum(r['ratio'] < 1 for r in results)}."
    )


def usability_table(results):
    columns = {
        "compile_s": "compile s",
        "vmap_ratio": "vmap / one by one",
        "eager_overhead_us": "eager overhead, µs",
        "growth_at_10x": "time at 10 times the size",
        "growth_without_faults": "the same without page faults",
    }
    header = f"| op | {' | '.join(columns.values())} |\n" + "| --- " * (len(columns) + 1) + "|"
    rows = (f"| {r['name']} | {' | '.join(number(r[key]) for key in columns)} |" for r in results)
    return "\n".join([header, *rows])


def chart(results, path):
    names = list(dict.fromkeys(result["name"] for result in results))
    figure = Figure(figsize=(9, 1.2 + 0.25 * len(names)), layout="constrained")
    axes = figure.subplots()
    for label, marker, kinds in [
        ("log-normal lengths, or dense", "o", ("log-normal", None)),
        ("uniform lengths", "|", ("uniform",)),
        ("one giant, many tiny", "x", ("giant",)),
        ("equal lengths", "+", ("equal",)),
    ]:
        chosen = [result for result in results if result["lengths"] in kinds]
        places = [names.index(result["name"]) for result in chosen]
        axes.scatter(
            [result["ratio"] for result in chosen], places, marker=marker, label=label, zorder=3
        )
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.2g}")
    axes.set_yticks(range(len(names)), names)
    axes.set(
        ylim=(len(names), -1), xlabel="jaxseq's time / the fastest peer's (left of 1 is faster)"
    )
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
