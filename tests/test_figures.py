"""The figures in the README and the manual are those of the stored benchmark runs."""

import pytest

from benchmarks import jobs, publish, report, summary

NEWEST, OLDEST = publish.runs()
PAGES = publish.pages()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_each_page_is_up_to_date(path):
    text = path.read_text(encoding="utf-8")
    assert text == PAGES[path], "Run `make results`."
    assert path.name == "results.md" or summary.headline(NEWEST, OLDEST) in text


def test_both_runs_have_every_case_and_each_counts_once():
    labels = [report.label(case) for case in jobs.with_peer(NEWEST["workloads"])]
    for run in (NEWEST, OLDEST):
        grouped = [case for group in jobs.by_job(run["workloads"]).values() for case in group]
        assert sorted(map(report.label, grouped)) == sorted(labels)


def test_every_job_that_loses_has_its_cause():
    page = (publish.ROOT / "docs/performance.md").read_text(encoding="utf-8")
    causes = page.partition("## Where it loses")[2].partition("\n## ")[0]
    for title, cases in jobs.by_job(NEWEST["workloads"]).items():
        means = [jobs.mean(jobs.ratios(cases, other)) or 0 for other in ("peer", "obvious")]
        assert max(means) <= report.NOISE or title in causes


def test_the_headline_leaves_out_only_comparisons_with_itself():
    def case(ours, peer, **more):
        seconds = {"compile_s": 3, "plain_compile_s": 1 if more else None}
        return {"ms": {"jaxseq": ours, peer: 1, **more}, "peer": peer, **seconds}

    cases = [case(2, "torch", obvious=20), case(1 / 8, "NumPy"), case(99, "itself, small")]
    run = {"jax": "1.0", "workloads": cases}
    text = " ".join(summary.headline(run, run).split())
    for figure in ["0.50 of the fastest", "loses 1 of 2", "0.10 of plain", "3.00 times as long"]:
        assert figure in text
