"""The published reference run: it verifies, and the README and the docs quote it correctly."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import browser
from editing import edit
from jouleroute import Run
from jouleroute.files import BUNDLED
from jouleroute.report import display as show
from jouleroute.report import findings
from jouleroute.tables import comparisons
from jouleroute.tables.exits import majority
from jouleroute.tables.verify import verify
from notebooks import execute

EVIDENCE, REPORT = BUNDLED / "data/published", BUNDLED / "report/published/index.html"


def words(path):
    return " ".join(path.read_text().split())


def headline_figures(run):
    found = findings.of(run)
    for name in ("skips_layers", "saves_time", "loses_accuracy", "router_faster_than_rival"):
        yield str(found[name].figure)
    means = run.table("certified").mean()
    yield f"from {show.percent(means.full_accuracy)} to {show.percent(means.accuracy)}"
    yield f"commoner class scores {show.percent(majority(run))}"
    rivals = run.table("rivals").set_index("key")
    for key in ("full", "router", "rival", "best", "narrow", "narrow-cut-6", "narrow-cut-3"):
        row = rivals.loc[key]
        score = show.with_interval(row, "accuracy")
        yield f"| {score} | {row.layers:.1f} | {1000 * row.seconds:.1f} |"
    yield str(found["fastest_beats_usual"].figure)
    yield str(found["fastest_beats_best"].figure)
    verdicts, trained = run.table("banking77_guard"), run.table("intents_trained").iloc[0]
    yield f"for {(~verdicts.passed).sum()} of {len(verdicts)} seeds"
    yield (
        f"{'passed' if trained.passed else 'failed'} it, at {show.percent(trained.accuracy)} "
        f"with {show.percent(trained.blocks_skipped, 0)} of its layers skipped"
    )


def serving_figures(run):
    speeds, pairs = comparisons.speed(run).set_index("key"), comparisons.speed_comparisons(run)
    usual = pairs.query("against == 'usual'").set_index(["ours", "measure"])
    for ours in usual.index.unique("ours"):
        for measure in ("seconds", "latency_mean", "latency_p95"):
            yield show.with_interval(usual.loc[ours, measure], "speed", show.times)
    for name in (*usual.index.unique("ours"), usual.theirs.iloc[0]):
        row = speeds.loc[name]
        yield f"| {row.peak_memory_gb:.2f} | {row.load_seconds:.1f} | {row.file_mb:.0f} |"


def test_the_evidence_verifies_and_is_small_clean_and_unmetered():
    assert verify(EVIDENCE)[1] > 20
    run, files = Run(EVIDENCE), [path for path in EVIDENCE.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 15e6
    assert "dirty" not in run.manifest["commit"] and run.settings.study == "portable"
    assert run.measurement("live")["meter"] is None, "the README says that no joule was measured"


@pytest.mark.parametrize(
    ("page", "figures"), [("README.md", headline_figures), ("docs/performance.md", serving_figures)]
)
def test_the_quoted_figures_are_the_evidences(page, figures):
    text, quoted = words(BUNDLED / page), figures(Run(EVIDENCE))
    assert [figure for figure in quoted if " ".join(figure.split()) not in text] == []


def test_notebook_06_shows_the_benchmarks_ratios_and_takes_another_gate_and_rule(
    tmp_path, monkeypatch
):
    edit(monkeypatch, '"patience"]', '"confidence"]')
    edit(monkeypatch, "WORTH_CHANGING = 0.8", "WORTH_CHANGING = 0.2")
    variables = execute("06", evidence=EVIDENCE, run_dir=tmp_path)
    usual, best = variables["table"].data.replace("\xa0", " ").splitlines()[2:4]
    assert "3.24× [1.95, 5.37]" in usual and "0.59× [0.37, 0.93]" in best
    assert set(variables["curves"].kind) == {"entropy", "agreement", "confidence"}
    assert "confidence" in set(variables["candidates"].kind)
    # Unedited, the rule takes the narrow model at full depth, at 0.38 of the router's arithmetic.
    assert variables["chosen"] == ["router"]
    for name in ("rivals", "duels", "frontier_tolerances"):
        assert Run(tmp_path).table(name).equals(Run(EVIDENCE).table(name))


def test_the_tour_opens_the_evidence(capsys):
    variables = execute("recipes/tour.ipynb", run_dir=EVIDENCE)
    assert variables["outputs"].entropy.shape == (5, 872, 12)
    # Patience 3 by hand: the first head that ends a run of four equal answers, or else the last.
    answers = variables["outputs"].prediction
    agreed = np.ptp(sliding_window_view(answers, 4, axis=-1), axis=-1) == 0
    layers = np.where(agreed.any(-1), agreed.argmax(-1) + 4, 12)
    assert f"right at {layers.mean():.2f} layers" in capsys.readouterr().out


@pytest.mark.parametrize("width", [390, 1300])
def test_the_report_is_of_this_evidence_and_fits_the_screen_offline(width):
    with browser.opened(REPORT, width) as page:
        assert Run(EVIDENCE).manifest["commit"][:10] in page.find_element("tag name", "main").text
        assert not browser.network_requests(page) and not browser.overflows(page)
