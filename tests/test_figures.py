"""The figures in the README and the manual are those of the stored benchmark runs."""

import pytest

from benchmarks import jobs, publish, report, summary

NEWEST, OLDEST = publish.runs()
PAGES = publish.pages()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_each_page_is_up_to_date(path):
    text = path.read_text(encoding="utf-8")
    assert text == PAGES[path], "Run `make results`."
    # A page that lost its markers would equal itself.
    assert path.name == "results.md" or summary.headline(NEWEST, OLDEST) in text


def test_both_runs_have_every_case_and_each_counts_once():
    labels = [report.label(case) for case in jobs.with_peer(NEWEST["workloads"])]
    for run in (NEWEST, OLDEST):
        grouped = [case for group in jobs.by_job(run["workloads"]).values() for case in group]
        assert sorted(map(report.label, grouped)) == sorted(labels)


def test_a_mean_leaves_out_only_comparisons_with_itself():
    times = {"torch": 2, "NumPy": 1 / 8, "itself, small": 99}
    cases = [{"ms": {"jaxseq": ms, peer: 1}, "peer": peer} for peer, ms in times.items()]
    assert jobs.mean(jobs.ratios(jobs.with_peer(cases))) == pytest.approx(0.5)
