"""The published reference run: it verifies, and the README and the docs quote it correctly."""

import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.stats import gmean
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

import browser
from editing import edit
from jouleroute import Run
from jouleroute.files import BUNDLED
from jouleroute.report import display as show
from jouleroute.report import findings
from jouleroute.report.comparisons import steps
from jouleroute.study.suite import departures
from jouleroute.study.suite_tasks import SOURCES
from jouleroute.tables import UpToDateRun, contenders
from jouleroute.tables.verify import verify
from notebooks import execute

EVIDENCE, REPORT = BUNDLED / "data/published", BUNDLED / "report/published/index.html"
SUITE, EXPORTS = BUNDLED / "data/suite", BUNDLED / "data/sst2-exports"


def words(path):
    return " ".join(path.read_text().split())


def suite_gains(run):
    for row in run.table("suite").itertuples():
        yield show.with_interval(row, "delta", show.points)


def suite_rows(_):
    """Each task's lines in docs/suite.md."""
    gains = Run(SUITE).table("suite").groupby("task")
    for row in Run(SUITE).table("suite_deploy").itertuples():
        speed, least, most = map(show.speed, (row.speed, row.speed_least, row.speed_most))
        cells = [SOURCES[row.task].title, f"{speed} ({least} to {most})", show.percent(row.work, 0)]
        cells += [show.percent(row.accuracy), show.with_interval(row, "change", show.points)]
        cells += [f"{1000 * row.latency_p95:.1f}", f"{1000 * row.whole_latency_p95:.1f}"]
        yield f"| {' | '.join(cells)} |"
        cells = [SOURCES[row.task].title, show.percent(row.saved_by_words, 0)]
        for gain in gains.get_group(row.task).itertuples():
            cells.append(f"{show.with_interval(gain, 'delta', show.points)}, {gain.verdict}")
        yield f"| {' | '.join(cells)} |"
    twins = Run(SUITE).table("suite_seeds").twin
    yield f"differed by at most {show.percent((twins - 1).abs().max())}"


def headline_figures(_):
    """The README's two sentences, whose claim must be true of the evidence too."""
    shipped = Run(SUITE).table("suite_deploy")
    assert ((shipped.speed > 2) == (shipped.saved_by_words > 0.5)).all()
    yield f"{show.speed(shipped.speed.min())} to {show.speed(shipped.speed.max())}"
    yield f"geometric mean of {show.speed(gmean(shipped.speed))}"
    yield f"lost at most {-100 * shipped.change.min():.1f} points"


def export_figures(_):
    for row in Run(EXPORTS).table("exports").itertuples():
        cells = [show.percent(row.accuracy), show.number(row.layers), show.milli(row, "seconds")]
        cells += [show.with_interval(row, "speed", show.times), show.milli(row, "latency_p95")]
        yield f"| {' | '.join(cells)} |"


def gate_figures(run):
    rivals = run.table("rivals").set_index("key")
    narrow, everyone = rivals.loc[["narrow-cascade", "narrow"]], contenders.of(run)
    layers = [contenders.answered(run, everyone[key]).layer for key in narrow.index]
    narrow = narrow.assign(layers_p95=np.quantile(layers, 0.95, axis=-1).ravel())
    for row in (*narrow.itertuples(), *run.table("intents_shaped").itertuples()):
        accuracy = show.with_interval(row, "accuracy", show.percent)
        yield f"| {accuracy} | {row.layers:.2f} | {row.layers_p95:.0f} |"


def test_the_evidence_verifies_and_is_small_clean_and_unmetered():
    assert verify(EVIDENCE)[1] > 20
    run, files = Run(EVIDENCE), [path for path in EVIDENCE.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 15e6
    assert "dirty" not in run.manifest["commit"] and run.settings.study == "portable"
    assert run.measurement("live")["meter"] is None, "the README says that no joule was measured"


@pytest.mark.parametrize(
    ("page", "figures"),
    [
        ("docs/suite.md", suite_rows),
        ("README.md", headline_figures),
        ("docs/performance.md", export_figures),
        ("docs/performance.md", gate_figures),
    ],
)
def test_the_quoted_figures_are_the_evidences(page, figures):
    text, quoted = words(BUNDLED / page), figures(UpToDateRun(EVIDENCE))
    assert [figure for figure in quoted if " ".join(figure.split()) not in text] == []


def test_notebook_06a_takes_another_gate(tmp_path, monkeypatch):
    edit(monkeypatch, '"patience"]', '"confidence"]')
    variables = execute("06a", evidence=EVIDENCE, run_dir=tmp_path)
    assert set(variables["curves"].kind) == {"entropy", "agreement", "confidence"}
    assert "confidence" in set(variables["candidates"].kind)
    execute("06", evidence=EVIDENCE, run_dir=tmp_path)
    edited, published = Run(tmp_path), UpToDateRun(EVIDENCE)
    for name in ("rivals", "frontier_tolerances", "duels"):  # the routers stay as they were timed
        assert edited.table(name).to_csv(index=False) == published.table(name).to_csv(index=False)


def test_the_suites_evidence_verifies_and_is_small_clean_and_as_planned(tmp_path, monkeypatch):
    assert verify(SUITE)[1] == 7 and verify(EXPORTS)[1] == 1
    assert sum(path.stat().st_size for path in SUITE.rglob("*") if path.is_file()) < 30e6
    monkeypatch.chdir(tmp_path)
    variables = execute("07")  # as under `./run lab`
    run = variables["run"]
    assert [*variables["planned"].verdict] == [*Run(SUITE).table("suite").verdict]
    assert not departures(variables["plan"], run)
    assert (variables["seeds_run"].twin - 1).abs().max() < 0.05
    for facts in map(run.facts, run.facts("suite")["runs"]):
        assert "dirty" not in facts["commit"] and facts["peak_memory_gb"] < 8


def test_the_steps_of_the_speed_up_multiply_to_the_headline():
    run = UpToDateRun(EVIDENCE)
    gained = steps(run)["width"].speed.value * steps(run)["exits"].speed.value
    assert gained == pytest.approx(findings.fastest_beats_usual(run).figure.value)


def test_the_tour_opens_the_evidence(capsys):
    variables = execute("recipes/tour.ipynb", run_dir=EVIDENCE)
    assert variables["outputs"].entropy.shape == (5, 872, 12)
    # Patience 3 by hand: the first head that ends a run of four equal answers, or else the last.
    answers = variables["outputs"].prediction
    agreed = np.ptp(sliding_window_view(answers, 4, axis=-1), axis=-1) == 0
    layers = np.where(agreed.any(-1), agreed.argmax(-1) + 4, 12)
    assert f"right at {layers.mean():.2f} layers" in capsys.readouterr().out


@pytest.fixture(scope="module")
def page():
    with browser.opened(REPORT, 1300) as opened:
        yield opened


def test_the_report_is_of_this_evidence_leads_with_the_suite_and_needs_no_network(page):
    page.get(REPORT.as_uri())
    browser.resize(page, 1366, 768)
    text = page.find_element("tag name", "main").text.replace("\xa0", " ")
    assert Run(EVIDENCE).manifest["commit"][:10] in text and not browser.network_requests(page)
    assert all(" ".join(figure.split()) in text for figure in suite_gains(Run(SUITE)))
    advice = page.find_element("css selector", "main a[href$='#sec-try']").rect
    assert advice["y"] + advice["height"] <= 768
    for file in ("README.md", "docs/suite.md"):
        assert page.find_elements("css selector", f"main a[href='../../{file}']")


def test_one_click_reaches_the_cell_that_shows_a_number_and_one_more_comes_back(page):
    page.get(REPORT.with_name("notebooks.html").as_uri())
    cells = "[...document.querySelectorAll('.cell[id]')].map(one => [one.id, one.innerText])"
    shown = dict(page.execute_script(f"return {cells}"))
    page.get(REPORT.as_uri())
    links = "[...document.querySelectorAll('a.traced')].map(a => [a.hash.slice(1), a.innerText])"
    traced = page.execute_script(f"return {links}")
    assert len(traced) > 50 and [one for one in traced if one[1] not in shown[one[0]]] == []
    unsourced = """[...document.querySelectorAll('figure')].filter(
        one => one.querySelector('a.source')?.hash != '#' + one.parentElement.id).length"""
    assert page.execute_script(f"return {unsourced}") == 0

    tile = page.find_element("css selector", ".tiles li")
    figure = tile.find_element("tag name", "strong").text
    page.execute_script("arguments[0].scrollIntoView({block: 'center', behavior: 'instant'})", tile)
    tile.click()
    cell = page.find_element("css selector", ".cell:target")
    assert figure in cell.text and "./run --evidence data/published" in cell.text
    cell.find_element("css selector", "a.back").click()
    WebDriverWait(page, 10).until(lambda _: page.current_url == REPORT.as_uri())


@pytest.mark.parametrize("width", [320, 390])
def test_on_a_phone_a_tap_on_a_number_lands_on_its_cell(width, page):
    page.get(REPORT.as_uri())
    browser.resize(page, width, 700)
    links = "[...new Set([...document.querySelectorAll('a.traced')].map(a => a.href))]"
    for address in page.execute_script(f"return {links}")[:4]:
        page.get(REPORT.as_uri())
        page.execute_script(f"[...document.links].find(a => a.href == '{address}').click()")
        landed = (
            "return document.readyState == 'complete' && document.querySelector('.cell:target')"
        )
        cell = WebDriverWait(page, 10).until(lambda _, landed=landed: page.execute_script(landed))
        top = page.execute_script("return arguments[0].getBoundingClientRect().top", cell)
        assert 0 <= top < 100, address


def test_a_notebooks_command_can_be_copied(page):
    page.get(REPORT.with_name("notebooks.html").as_uri())
    page.execute_script("navigator.clipboard.writeText = async text => { window.copied = text }")
    page.execute_script("document.querySelector('#tbl-headline button.copy').click()")
    copied = page.execute_script("return window.copied")
    assert copied == "./run --evidence data/published --out runs/published-again"


def test_at_full_depth_the_sliders_show_no_signed_zero(page):
    page.get(REPORT.as_uri())
    page.find_element("id", "route-tau").send_keys(Keys.HOME)
    shown = page.find_element("id", "route").text
    assert "Full depth" in shown and not re.search(r"[-−+]0(\.0+)?[% ]", shown)


@pytest.mark.parametrize("name", ["index.html", "notebooks.html"])
def test_no_table_leaves_its_column_at_any_width(name, page):
    page.get(REPORT.with_name(name).as_uri())
    outside = """const right = one => one.getBoundingClientRect().right;
        return [...document.querySelectorAll('td, th')].filter(
            one => right(one) > right(one.closest('main, body')) + 1).length"""
    # Steps of 80 pixels, and both sides of each width at which the layout changes.
    for width in sorted({*range(320, 1441, 80), 390, 641, 767, 768, 844, 991, 992, 1199}):
        browser.resize(page, width, 390 if width == 844 else 900)
        assert not page.execute_script(outside) and not browser.overflows(page), width


@pytest.mark.parametrize("size", [(320, 568), (390, 844), (844, 390)])
def test_on_a_phone_the_sliders_are_on_screen_with_any_readout(size, page):
    page.get(REPORT.as_uri())
    browser.resize(page, *size)
    covered = """arguments[0].scrollIntoView({block: 'end', behavior: 'instant'});
        return [arguments[0], ...document.querySelectorAll('#route input')].filter(one => {
            const box = one.getBoundingClientRect();
            return document.elementFromPoint(box.x + 5, box.y + box.height / 2) != one;
        }).length"""
    for readout in page.find_elements("css selector", "#route dd"):
        assert not page.execute_script(covered, readout), readout.get_attribute("id")


def test_the_interval_for_a_change_is_the_paired_one_which_allows_for_few_changes():
    run = UpToDateRun(EVIDENCE)
    printed, paired = (
        run.table(name).set_index("point") for name in ("intervals", "paired_changes")
    )
    np.testing.assert_allclose(printed.change_low, paired.change_low[printed.index])
    np.testing.assert_allclose(printed.change_high, paired.change_high[printed.index])
    assert (printed.change_high - printed.change_low).min() > 3 / 872
