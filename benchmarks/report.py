"""The results as Markdown tables and a chart."""

import statistics

from matplotlib.figure import Figure

HEADER = (
    "| workload | lengths | jaxseq ms | obvious ms | bucketed ms | peer ms | peer | floor ms "
    "| ratio | target | speed-up | compile s | scratch MB |\n" + "| --- " * 13 + "|"
)
NOISE = 1.1  # A row counts as slower from this ratio on.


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
        number(result["speed_up"]),
        number(result["compile_s"]),
        f"{result['scratch_mb']:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def _label(result):
    return ", ".join(filter(None, [result["name"], result["lengths"]]))


def _over(results, other):
    """jaxseq's time over the `other` contender's, in each case that has it."""
    return {_label(r): r["ms"]["jaxseq"] / r["ms"][other] for r in results if other in r["ms"]}


def _group(name, results):
    def mean(ratios):
        return number(statistics.geometric_mean(ratios) if ratios else None)

    def losses(ratios):
        return f"{sum(ratio > 1 for ratio in ratios)} of {len(ratios)}" if ratios else ""

    to_peer, seconds = ([r[key] for r in results] for key in ("ratio", "compile_s"))
    to_obvious, to_buckets = (list(_over(results, x).values()) for x in ("obvious", "bucketed"))
    compiling = f"{number(statistics.median(seconds))}, {number(max(seconds))}"
    means = map(
        mean, (to_peer, to_obvious, to_buckets, [*filter(None, (r["speed_up"] for r in results))])
    )
    return [name, *means, losses(to_peer), losses(to_buckets), compiling]


def _listed(title, ratios, bar):
    found = [f"{name} ({number(ratio)})" for name, ratio in ratios.items() if ratio > bar]
    return f"{title}: {'; '.join(found) or 'none'}."


def summary(results):
    """Geometric means overall, by family and by lengths, and the losses to plain JAX."""
    groups = {"all": results}
    for key in ("family", "lengths"):
        for result in results:
            groups.setdefault(result[key] or "dense", []).append(result)
    header = ["cases", "over the peer", "over obvious", "over bucketed", "speed-up"]
    header += ["lost to the peer", "lost to bucketed", "compile s: median, most"]
    parts = [
        table(header, [_group(*group) for group in groups.items()]),
        _listed("Slower than bucketed padding", _over(results, "bucketed"), 1),
        _listed("Over 10% slower than the obvious JAX", _over(results, "obvious"), NOISE),
    ]
    return "\n\n".join(parts)


def comparison(results, saved):
    """Lists the rows that lost ground to their peer: times alone drift with the machine."""
    before = {_label(result): result["ratio"] for result in saved}
    changes = {_label(r): r["ratio"] / before[_label(r)] for r in results if _label(r) in before}
    title = f"Of {len(changes)} cases in the saved run too, over 10% slower beside their peer"
    return _listed(title, changes, NOISE)


def variants_table(results, on_one_core):
    header = ["kernel", "ms", "without it", "compile s", "without it", "speed-up", "without it"]
    rows = []
    for name, figures in results.items():
        alone = on_one_core.get(name)
        speed_ups = [alone and alone[i] / figures[i] for i in range(2)]
        rows.append([f"`{name}`", *map(number, [*figures, *speed_ups])])
    return table(header, rows)


def usability_table(results):
    columns = {
        "compile_s": "compile s",
        "vmap_ratio": "vmap / one by one",
        "eager_overhead_us": "eager overhead, µs",
        "growth_at_10x": "time at 10 times the size",
        "growth_without_faults": "the same without page faults",
    }
    rows = [[r["name"], *(number(r[key]) for key in columns)] for r in results]
    return table(["op", *columns.values()], rows)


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
