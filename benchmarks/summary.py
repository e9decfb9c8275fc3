"""The headline and the short tables, for the README and the manual."""

import collections
import statistics
import textwrap

from benchmarks import jobs
from benchmarks.report import number, table


def _mean(cases, other="peer"):
    return number(jobs.mean(jobs.ratios(cases, other)))


def _lost(cases, other="peer"):
    ratios = jobs.ratios(cases, other)
    return f"{sum(ratio > 1 for ratio in ratios)} of {len(ratios)}"


def _compile_ratio(cases):
    return number(jobs.mean(jobs.compile_ratios(cases)))


def _span(numbers):
    return " to ".join(dict.fromkeys(map(number, (min(numbers), max(numbers)))))


def steps_in_short(newest, oldest):
    def row(title, cases):
        ours, plain = zip(*jobs.compile_times(cases), strict=True)
        seconds = (f"{statistics.median(x):.1f} s" for x in (ours, plain))
        return [title, cases[0]["peer"], _span(jobs.ratios(cases)), " against ".join(seconds)]

    header = ["model", "plain JAX uses", "a step, over plain JAX", "compiling"]
    models = jobs.by_job(newest["workloads"], "Training steps")
    return table(header, [row(*model) for model in models.items()])


def no_gain(newest, oldest):
    groups = jobs.by_job(newest["workloads"])
    ratio = {title: _mean(cases, "obvious") for title, cases in groups.items()}
    items = [
        "**Sequences of one length.** A transformer's step takes "
        f"{ratio['a transformer on equal lengths']} times as long as on a dense batch. Generating "
        f"from equal prompts takes {ratio['SmolLM2, prompts of equal lengths']} times as long.",
        "**Rollouts of a fixed length**, as in recurrent PPO. A GRU's step on their episodes takes "
        f"{ratio['a GRU on rollouts of a fixed length']} of the time of a scan that resets.",
        "**A graph network that already uses `segment_sum`.** Its step takes "
        f"{ratio['a graph network']} times as long in jaxseq.",
    ]
    return "\n".join(textwrap.fill(f"- {item}", 100, subsequent_indent="  ") for item in items)


def headline(newest, oldest):
    cases, old = jobs.with_peer(newest["workloads"]), jobs.with_peer(oldest["workloads"])
    ours, plain = map(statistics.median, zip(*jobs.compile_times(cases), strict=True))
    text = (
        f"Over all benchmarks, jaxseq takes **{_mean(cases)} of the fastest peer's time**, as a "
        f"geometric mean. It is slower in {_lost(cases)} cases. It takes "
        f"{_mean(cases, 'obvious')} of plain JAX's time, and is slower in "
        f"{_lost(cases, 'obvious')}. But it takes **{_compile_ratio(cases)} times as long to trace "
        f"and compile**: a median of {number(ours)} seconds against {number(plain)}. Those "
        f"figures are for jax {newest['jax']}. On jax {oldest['jax']} the three means are "
        f"{_mean(old)}, {_mean(old, 'obvious')} and {_compile_ratio(old)}."
    )
    return textwrap.fill(text, 100)


def families(newest, oldest):
    header = ["family", "over the peer", "lost", "over plain JAX", "compiling, over plain JAX"]
    old = jobs.by_family(oldest["workloads"])
    rows = [
        [
            family,
            f"{_mean(cases)} ({_mean(old[family])})",
            _lost(cases),
            _mean(cases, "obvious"),
            _compile_ratio(cases),
        ]
        for family, cases in jobs.by_family(newest["workloads"]).items()
    ]
    header[1] += f" (on jax {oldest['jax']})"
    return table(header, rows)


def _job_table(groups):
    def row(title, cases):
        ratios = jobs.ratios(cases)
        spread = f" ({number(min(ratios))} to {number(max(ratios))})" * (len(cases) > 1)
        peer = collections.Counter(case["peer"] for case in cases).most_common(1)[0][0]
        return [title, _mean(cases) + spread, peer, _mean(cases, "obvious")]

    header = ["job", "over the peer (range)", "peer, most often", "over plain JAX"]
    return table(header, [row(*group) for group in groups.items()])


def each_family(newest, oldest):
    return "\n\n".join(
        f"### {family}\n\n{_job_table(jobs.by_job(newest['workloads'], family))}"
        for family in jobs.by_family(newest["workloads"])
        if family != "Training steps"
    )


def steps(newest, oldest):
    def row(case, old):
        seconds = " against ".join(map(number, *jobs.compile_times([case])))
        ratios = f"{_mean([case])} ({_mean([old])})"
        name = case["name"].removeprefix("step, ")
        return [name, case["peer"], ratios, f"{case['scratch_mb']:.0f}", seconds]

    header = ["model", "plain JAX", f"over it (on jax {oldest['jax']})", "scratch MB", "compile s"]
    cases = (jobs.by_family(run["workloads"])["Training steps"] for run in (newest, oldest))
    return table(header, map(row, *cases))


def bucketed(newest, oldest):
    cases = newest["workloads"]
    text = (
        f"In the recurrent and attention cases jaxseq takes {_mean(cases, 'bucketed')} of the time "
        f"of padding by length buckets, and loses {_lost(cases, 'bucketed')}."
    )
    return textwrap.fill(text, 100)


def minilm(newest, oldest):
    cases = jobs.by_job(newest["workloads"])["MiniLM embeddings"]
    usual = _mean(cases, "torch, sorted in 32s")
    return f"Beside torch alone, in its usual sorted batches of 32, MiniLM's figure is {usual}."


def machine(newest, oldest):
    return f"- Newest: {newest['setup']}\n- Oldest: {oldest['setup']}"
