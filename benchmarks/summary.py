"""The headline and the short tables, for the README and the manual."""

import collections
import statistics
import textwrap

from benchmarks import jobs
from benchmarks.report import number, table

IN_README = [
    "GRU, LSTM",
    "GRU, LSTM, with gradient",
    "`top_k` of each sequence",
    "an Adam or Adagrad step on 2M rows",
    "CTC loss, with gradient",
    "`attention` on documents",
    "`attention` on sentences",
    "`sum` of wide rows",
    "`embedding_bag`",
    "MiniLM embeddings",
    "SmolLM2, prompts of unequal lengths",
    "SmolLM2, prompts of equal lengths",
]


def _mean(cases, other="peer"):
    return number(jobs.mean(jobs.ratios(cases, other)))


def _lost(cases, other="peer"):
    ratios = jobs.ratios(cases, other)
    return f"{sum(ratio > 1 for ratio in ratios)} of {len(ratios)}"


def _compile_ratio(cases):
    return number(jobs.mean([ours / plain for ours, plain in jobs.compile_times(cases)]))


def headline(newest, oldest):
    cases, old = jobs.with_peer(newest["workloads"]), jobs.with_peer(oldest["workloads"])
    ours, plain = map(statistics.median, zip(*jobs.compile_times(cases), strict=True))
    text = (
        f"On two CPU cores with jax {newest['jax']}, jaxseq takes **{_mean(cases)} of the fastest "
        f"peer's time**, as the geometric mean of every benchmark that has a peer. It loses "
        f"{_lost(cases)}. It takes {_mean(cases, 'obvious')} of plain JAX's time, losing "
        f"{_lost(cases, 'obvious')}, but **{_compile_ratio(cases)} times as long to trace and "
        f"compile**: a median of {number(ours)} seconds against {number(plain)}. On jax "
        f"{oldest['jax']} those three means are {_mean(old)}, {_mean(old, 'obvious')} and "
        f"{_compile_ratio(old)}."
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


def some_jobs(newest, oldest):
    groups = jobs.by_job(newest["workloads"])
    return _job_table({title: groups[title] for title in IN_README})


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
