"""All results of a run, as Markdown."""

from benchmarks import jobs

NOISE = 1.1  # A case counts as slower from this ratio on.
COLUMNS = [
    *("workload", "lengths", "ms", "peer", "peer ms", "ratio", "target", "plain ms", "bucketed ms"),
    *("floor ms", "compile s", "plain compile s", "scratch MB"),
]


def number(x):
    return "" if x is None else f"{x:.0f}" if x >= 100 else f"{x:.1f}" if x >= 10 else f"{x:.2f}"


def line(cells):
    return f"| {' | '.join(cells)} |"


def table(header, rows):
    return "\n".join(map(line, [header, ["---"] * len(header), *rows]))


def cells(case):
    ms, (ratio,) = case["ms"], jobs.ratios([case])
    return [
        case["name"],
        case["lengths"] or "",
        number(ms["jaxseq"]),
        case["peer"],
        number(ms[case["peer"]]),
        f"**{number(ratio)}**" if ratio > case["must"] else number(ratio),
        str(case["must"]),
        *(number(ms.get(name)) for name in ("obvious", "bucketed")),
        number(case["floor_ms"] or None),
        *(number(case[key]) for key in ("compile_s", "plain_compile_s", "scratch_mb")),
    ]


def label(case):
    return ", ".join(filter(None, [case["name"], case["lengths"]]))


def comparison(cases, saved):
    """Lists the cases that lost ground to their peer: times alone drift with the machine."""
    before = dict(zip(map(label, saved), jobs.ratios(saved), strict=True))
    now = dict(zip(map(label, cases), jobs.ratios(cases), strict=True))
    changes = {name: now[name] / before[name] for name in now if name in before}
    slower = "; ".join(f"{name} ({number(x)})" for name, x in changes.items() if x > NOISE)
    return f"Of {len(changes)} cases in both runs, over 10% slower: {slower or 'none'}."


def _workloads(cases):
    own = [case for case in cases if not jobs.has_peer(case)]
    for family, group in {**jobs.by_family(cases), "Beside itself": own}.items():
        if group:
            yield f"## {family}\n\n{table(COLUMNS, map(cells, group))}"
    if rows := [[label(case), number(case["speed_up"])] for case in cases if case["speed_up"]]:
        yield f"## Speed-up over one core\n\n{table(['workload', 'speed-up'], rows)}"


def _variants(results):
    header = ["kernel", "ms", "without it", "compile s", "without it"]
    rows = [[f"`{name}`", *map(number, figures)] for name, figures in results.items()]
    yield "## CPU variants"
    yield "A job with each variant, and with the implementation that would run without it."
    yield table(header, rows)


def _usability(results):
    columns = {
        "compile_s": "compile s",
        "vmap_ratio": "vmap / one by one",
        "eager_overhead_us": "eager overhead, µs",
        "growth_at_10x": "time at 10 times the size",
        "growth_without_faults": "the same without page faults",
    }
    rows = [[r["name"], *(number(r[key]) for key in columns)] for r in results]
    yield "## Overhead and scaling"
    yield (
        "`vmap` runs four stacked batches. Eager overhead is over a jitted call, on 32 slots.\n"
        "Growth is on giant lengths. It passes 10 mostly where a buffer outgrows the 32 MB that\n"
        "glibc reuses, and is faulted in on every call."
    )
    yield table(["op", *columns.values()], rows)


def _eager(results):
    rows = [[name, f"{seconds:.3g}", str(must)] for name, (seconds, must) in results.items()]
    yield "## Eager calls"
    yield table(["15 everyday one-liners on", "seconds", "target"], rows)


def _repeated(results):
    rows = [[name, *map(number, figures)] for name, figures in results.items()]
    yield "## Repeated eager calls"
    yield "The target is 1.5 times the jitted call, or 0.5 ms more."
    yield table(["call", "eager ms", "jitted ms", "target"], rows)


def _batches(results):
    rows = [[name, f"{round(rate, -4):,.0f}"] for name, rate in results.items()]
    yield "## Packing"
    yield "`batches` packs examples of about 16 tokens and a label into 8192 slots and 640 rows."
    yield table(["source", "examples a second"], rows)


def page(run):
    sections = {
        "workloads": _workloads,
        "variants": _variants,
        "usability": _usability,
        "eager": _eager,
        "repeated": _repeated,
        "batches": _batches,
    }
    intro = "[Performance](performance.md#method) has the method. A bold ratio misses its target."
    parts = [part for key, write in sections.items() if run.get(key) for part in write(run[key])]
    return "\n\n".join(["# Benchmark results", f"{run['setup']}\n{intro}", *parts]) + "\n"
