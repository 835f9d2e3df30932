"""The command, through papermill and Quarto, on tiny models."""

import csv
import html
import os
import re
import shutil
import subprocess
import sys

import pandas as pd
import papermill
import pytest
from selenium.webdriver.common.keys import Keys

import browser
import known_power
import tiny
from jouleroute import Gate, JouleRouteError, Router, Run, replay, run_study
from jouleroute.cli import main
from jouleroute.exits.battery import threshold_at
from jouleroute.files import BUNDLED
from jouleroute.report import rendering as report
from jouleroute.tables import costs
from jouleroute.tables.verify import verify
from notebooks import composed, execute, traced

LABELS = ["<b>", "$x$", "{{< var a >}}", "=1+1", "007", "退款 --x...", "@fig-a | *b* </script> ```"]


def command(*arguments):
    """As on many servers, the caller has asked matplotlib to show nothing."""
    words = [sys.executable, "-m", "jouleroute", *map(str, arguments)]
    environment = os.environ | {"MPLBACKEND": "agg"}
    return subprocess.run(words, capture_output=True, text=True, env=environment)


def prose(folder):
    page = re.sub(r"(?s)<(script|style).*?</\1>", "", (folder / "index.html").read_text())
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())


def printed(folder):
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext is not on PATH")
    return " ".join(
        subprocess.check_output(["pdftotext", folder / "index.pdf", "-"], text=True).split()
    )


@pytest.fixture(scope="module")
def finished(tiny_study, tmp_path_factory, needs_quarto):
    folder = tmp_path_factory.mktemp("a space") / "run"
    result = command("run", tiny_study, "--out", folder)
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"{folder / 'index.html'}\n"
    return folder


def test_the_report_says_what_the_run_found(finished):
    run, text = Run(finished), prose(finished)
    saved = 1 - run.table("certified").layers[0] / tiny.DEPTH
    for sentence in (
        f"which skips {saved:.1%} of them",
        "No energy was measured",
        "no policy can pass at all",
    ):
        assert sentence in text and sentence in printed(finished)
    assert "mJ" not in text and "guard passed the" not in text and not re.search(r"\bnan\b|«", text)
    assert not re.search("\u200b|/tmp/|/var/folders/", (finished / "index.html").read_text())
    assert "Contents" in printed(finished)
    verify(finished)


def test_every_figure_in_the_prose_leads_to_a_cell(finished, tmp_path, no_kernels):
    assert traced(Run(finished), tmp_path)[1] == []


def test_on_a_phone_nothing_is_cut_off_and_every_exhibit_leads_to_its_cell(finished):
    cells = (finished / "notebooks.html").read_text()
    assert str(finished.parent) not in cells
    with browser.opened(finished / "index.html", width=390) as page:
        images, links = (page.find_elements("css selector", s) for s in ("main img", "a.source"))
        assert len(images) > 8 and all(image.get_attribute("alt") for image in images)
        anchors = [link.get_attribute("href").partition("#")[2] for link in links]
        assert len(anchors) > len(images) and all(f'id="{name}"' in cells for name in anchors)
        edges = "[...document.querySelectorAll('td')].map(c => c.getBoundingClientRect().right)"
        assert max(page.execute_script(f"return {edges}")) <= 390
        assert any(
            a.is_displayed() for a in page.find_elements("css selector", "a[href='index.pdf']")
        )


def test_the_sliders_follow_the_python_gate_by_keyboard_and_offline(finished):
    run = Run(finished)
    outputs, taus = run.outputs("report").seed(0), run.table("curve").threshold.unique()
    cost, shown, seen = costs.head_costs(run, "seconds").mean(0), run.outputs("examples"), set()
    with browser.opened(finished / "index.html", width=375) as page:

        def part(name):
            return page.find_element("id", f"route-{name}")

        for rank, tau_step, drained in [
            (0, 0, 0),
            (5, 70, 0),
            (20, 90, 0),
            (30, 60, 85),
            (39, 99, 0),
            (10, 0, 100),
        ]:
            part("difficulty").send_keys(Keys.HOME + Keys.RIGHT * rank)
            part("tau").send_keys(Keys.HOME + Keys.RIGHT * tau_step)
            part("battery").send_keys(Keys.END + Keys.LEFT * drained)
            tau = threshold_at(1 - drained / 100, taus[tau_step], 0.5)
            exits = replay(outputs, Gate("entropy", tau))
            row = shown.by_difficulty()[rank]
            layer = replay(shown, Gate("entropy", tau)).layer[0, row]
            assert part("exit").text == f"layer {layer} of {tiny.DEPTH}"
            assert run.facts("examples")["texts"][row] in part("text").text
            extra = float(part("extra").text.split()[0].replace("−", "-"))
            assert extra == pytest.approx(2000 * (cost[-1] / cost[exits.head].mean() - 1), abs=0.51)
            assert ("not certified" in part("effective").text) == (
                tau > run.table("certified").threshold[0]
            )
            seen |= {part("mode").text, part("exit").text}
        assert seen >= {"Full depth", "Adaptive", "Saving battery", "layer 1 of 4", "layer 4 of 4"}
        assert not browser.network_requests(page) and not browser.overflows(page)
        before = [part(name).text for name in ("difficulty-value", "battery-value", "exit")]
        page.get((finished / "notebooks.html").as_uri())
        page.back()
        page.refresh()  # or the browser may only wake the page that it kept
        assert [part(name).text for name in ("difficulty-value", "battery-value", "exit")] == before


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("@fig-nowhere {{< var nothing >}} [@nobody]", "nowhere.*nothing.*nobody"),
        ("« nothing »", "nothing"),
    ],
)
def test_a_broken_reference_or_variable_fails_the_build(
    finished, mistake, named, tmp_path, monkeypatch
):
    monkeypatch.setattr(report, "executed", lambda *_: {})
    source = shutil.copytree(
        report.SOURCE, tmp_path / "report", ignore=shutil.ignore_patterns("published")
    )
    (source / "index.qmd").write_text(f"---\ntitle: A report\n---\n\nSee {mistake} here.\n")
    monkeypatch.setattr(report, "SOURCE", source)
    with pytest.raises(JouleRouteError, match=named):
        report.render(finished)
    assert "Honest limits" in prose(finished)


def test_from_starts_a_new_folder_with_what_new_seeds_leave_valid(finished, tmp_path, no_kernels):
    changes = ["-p", "seeds", "[7]", "--only", "02,04", "--no-report"]
    assert main(["run", "--from", str(finished), "--out", str(tmp_path), *changes]) == 0
    run = Run(tmp_path)
    assert [run.done(stage) for stage in ("01", "03", "04", "05", "06")] == [
        True,
        False,
        True,
        True,
        False,
    ]
    assert set(run.table("curve").seed) == {7} and Run(finished).settings.seeds == [0, 1]
    assert "Not timed" in composed(run) and list((tmp_path / "logs").glob("depths-*"))
    verify(tmp_path)


def test_the_report_with_a_meter_gives_joules(finished, tmp_path, monkeypatch, no_kernels):
    folder = shutil.copytree(finished, tmp_path / "run")
    parameters = {"run_dir": str(folder), "meter": "powermetrics"}
    with known_power.install(tmp_path / "world", "powermetrics", monkeypatch.setattr):
        for name in ("03_energy.ipynb", "04_stats.ipynb", "06_frontier.ipynb"):
            source, target = (parent / "notebooks" / name for parent in (BUNDLED, folder))
            papermill.execute_notebook(source, target, parameters, progress_bar=False)
    text, unlinked = traced(Run(folder), tmp_path)
    assert "raw powermetrics log" in text and "of the metered net energy saved" in text
    assert "Net energy, mJ" in text and not unlinked
    assert "not measured" not in text and "No energy" not in text
    assert (Run(folder).table("rivals").gross_joules > 0).all()
    verify(folder)


def test_own_data_from_a_dataframe_keeps_labels_as_text_and_texts_out(
    tmp_path, needs_quarto, no_kernels
):
    rows = tiny.tickets(420, LABELS)
    frame, folder = (
        pd.DataFrame([*rows, ("", "<b>"), ("no label", None)], columns=["Text", "Label"]),
        tmp_path / "run",
    )
    quick = {"seeds": [0], "window_seconds": 0.02, "captures": 1, "meter": "none", "tolerance": 0.1}
    run = run_study(
        data=frame, out=folder, model=tiny.save(tmp_path / "model", "xlm-roberta"), **quick
    )
    text, pdf = prose(folder), printed(folder)
    assert all(label in text for label in LABELS)
    letters = pdf.replace(" ", "").replace("U+9000U+6B3E", "退款")  # where no font has them
    assert all(label.replace(" ", "") in letters for label in LABELS)
    assert "Ship the folder deploy." in text and "1 with no text" in text and "used too: 1." in text
    assert "with the text from “Text”" in text
    assert not re.search(r"SST|BANKING|DistilBERT|\bnan\b|ublished", text) and not run.done("05")
    with open(folder / "results/by_class.csv", newline="") as file:
        assert "'=1+1" in [row["label"] for row in csv.DictReader(file)]
    assert (
        sorted(run.table("by_class").label)
        == sorted(LABELS)
        == Router.load(folder / "router").classes
    )
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert not [text for text, _ in rows if len(text) > 20 and text.encode() in stored]
    assert traced(run, tmp_path)[1] == []
    with browser.opened(folder / "index.html") as page:
        assert any(label in page.find_element("id", "route-answer").text for label in LABELS)
    verify(folder)


def test_the_tour_routes_a_sentence_and_exports_a_router_that_answers_alike(heads_run, capsys):
    variables = execute("recipes/tour.ipynb", run_dir=heads_run)
    (expected,) = Router.load(heads_run / "router")([variables["sentence"]])
    assert str(expected) in capsys.readouterr().out
    assert variables["served"] == [(*expected[:2], pytest.approx(expected.confidence, abs=1e-4))]
