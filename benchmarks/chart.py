"""Charts of jaxseq's time over its peers'."""

from matplotlib.figure import Figure

from benchmarks import jobs


def _dots(axes, rows, title):
    """A row of dots for each list of ratios, on a logarithmic axis."""
    for place, ratios in enumerate(rows.values()):
        colors = ["tab:blue" if ratio <= 1 else "tab:orange" for ratio in ratios]
        axes.scatter(ratios, [place] * len(ratios), 30, colors, alpha=0.7, linewidths=0, zorder=3)
    axes.axvline(1, color="gray", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if x >= 1 else f"1/{1 / x:g}")
    axes.set_yticks(range(len(rows)), rows)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel(title)
    axes.grid(alpha=0.3)


def save(cases, path):
    families = {name: jobs.ratios(group) for name, group in jobs.by_family(cases).items()}
    figure = Figure(figsize=(8, 0.9 + 0.26 * len(families)), layout="constrained")
    axes = figure.subplots()
    title = "jaxseq's time over the fastest peer's: a dot for each case, a bar at the mean"
    _dots(axes, families, title)
    means = list(map(jobs.mean, families.values()))
    axes.scatter(means, range(len(means)), 170, "black", marker="|", zorder=4)
    figure.savefig(path, dpi=110)


def save_steps(cases, path):
    models = jobs.by_job(cases, "Training steps")
    figure = Figure(figsize=(8, 1 + 0.28 * len(models)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    _dots(left, {name: jobs.ratios(group) for name, group in models.items()}, "a step")
    _dots(right, {name: jobs.compile_ratios(group) for name, group in models.items()}, "compiling")
    left.update_datalim([(1 / 4, 0), (2, 0)])  # So that both sides of 1 have a tick.
    left.autoscale(axis="x")
    figure.suptitle("jaxseq's time over plain JAX's, with a dot for each size", fontsize="medium")
    figure.savefig(path, dpi=110)
