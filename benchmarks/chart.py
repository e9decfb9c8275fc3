"""Every case's time over its peer's, with a line for each family."""

from matplotlib.figure import Figure

from benchmarks import jobs


def save(cases, path):
    families = {name: jobs.ratios(group) for name, group in jobs.by_family(cases).items()}
    figure = Figure(figsize=(8, 0.9 + 0.26 * len(families)), layout="constrained")
    axes = figure.subplots()
    for place, ratios in enumerate(families.values()):
        colors = ["tab:blue" if ratio <= 1 else "tab:orange" for ratio in ratios]
        axes.scatter(ratios, [place] * len(ratios), 22, colors, alpha=0.6, linewidths=0, zorder=3)
        axes.scatter(jobs.mean(ratios), place, 170, "black", marker="|", zorder=4)
    axes.axvline(1, color="gray", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if x >= 1 else f"1/{1 / x:g}")
    axes.set_yticks(range(len(families)), families)
    axes.set_ylim(len(families) - 0.4, -0.6)
    axes.set_xlabel("jaxseq's time over the fastest peer's: a dot for each case, a bar at the mean")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
