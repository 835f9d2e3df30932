"""A maximum error: its test, that it holds, and that every way of routing keeps to it."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom

import tiny
from jouleroute import Gate, JouleRouteError, Router
from jouleroute.cli import main
from jouleroute.data.splitting import split
from jouleroute.data.task import Rows
from jouleroute.exits.abstaining import GATES, ErrorBound, kept_for_errors
from jouleroute.models import heads
from jouleroute.models.features import extract
from jouleroute.routing import certifying
from routers import CLASSES, TEXTS, taught, with_words

LABELS = [CLASSES[row % 3] for row in range(len(TEXTS))]
THRESHOLDS = np.array([gate.threshold for gate in GATES])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A router whose errors were counted on labelled texts that it did not learn from."""
    folder = tmp_path_factory.mktemp("abstaining")
    router = with_words(taught(folder / "model", "bert", Gate("entropy", 0)), Gate("entropy", 0))
    shares = replace(router.heads, shares=np.array([0.98, 0.01, 0.01], "f4"))
    router = Router.from_model(router.model, shares, CLASSES, router.gate)
    noisy = [CLASSES[0] if len(text) % 31 == 0 else label for text, label in zip(TEXTS, LABELS)]
    tiny.write_csv(folder / "labelled.csv", zip(TEXTS[90:], noisy[90:]))
    router.audit(TEXTS[90:], folder / "router", tolerance=0.1, labels=noisy[90:])
    return folder


def test_the_walk_tests_only_where_one_more_error_is_allowed_and_stops_at_a_failure():
    # At 5%, 59 answers may hold no error, 93 one, and 124 two.
    assert [binom.cdf(k, n, 0.05) <= 0.05 for k, n in [(0, 58), (0, 59), (1, 92), (1, 93)]] == [
        0,
        1,
    ] * 2
    thresholds, answered = [0.99, 0.9, 0.8, 0.7, 0.6, 0.5], [58, 59, 92, 93, 124, 150]
    assert ErrorBound(150, thresholds, answered, [0, 0, 1, 1, 3, 3]).threshold(0.05) == 0.7
    assert ErrorBound(150, thresholds, answered, [0, 0, 1, 1, 2, 2]).threshold(0.05) == 0.5
    with pytest.raises(
        JouleRouteError, match="of the 59 surest of 150 labelled rows, 1 were wrong"
    ):
        ErrorBound(150, thresholds, answered, [1, 1, 1, 1, 1, 1]).gate(0.05)
    with pytest.raises(JouleRouteError, match="takes 299 independent labelled rows.* are 150"):
        ErrorBound(150, thresholds, answered, [0] * 6).gate(0.01)


@pytest.mark.parametrize("copies", [1, 6])
def test_the_bound_holds_as_a_run_splits_its_rows_even_if_they_come_in_groups(copies):
    """A group's rows are all right or all wrong. Errors are twice as common as the doubt says."""
    groups, random = 2400, np.random.default_rng(0)
    named = [str(row // copies) for row in range(groups * copies)]
    texts = [tiny.word(row) for row in range(len(named))]
    rows = np.array(split(texts, [0] * len(named), [0.5, 0.1, 0.3, 0.1], 0, named)[2])
    doubt = np.linspace(0, 0.25, 10_001)[1:] ** 2 * 4
    truth = {t: 2 * doubt[1 - doubt >= t].mean() for t in THRESHOLDS if (1 - doubt >= t).any()}

    def true_errors(counted):
        for _ in range(300):
            drawn = random.choice(doubt, groups)
            wrong = (random.random(groups) < 2 * drawn)[counted // copies]
            answered = 1 - drawn[counted // copies] >= THRESHOLDS[:, None]
            yield truth.get(ErrorBound.of(answered, wrong).threshold(0.05), 0)

    errors = np.array([*true_errors(rows[kept_for_errors(np.zeros(len(rows)))])])
    assert (errors > 0.05).mean() <= 0.05 and (errors > 0.02).mean() > 0.3
    if copies > 1:  # taking every copy as a row of its own would not hold
        assert np.mean(np.array([*true_errors(np.arange(360 * copies))]) > 0.05) > 0.1


def test_counting_by_routing_agrees_with_replaying_every_head(home):
    router, texts = Router.load(home / "router"), ["", *TEXTS[:150]]
    labels = np.arange(-1, 150) % 3
    sample = certifying.Sample(texts, texts, labels, [], 0, labels)
    found = extract(router.model, texts)
    outputs = heads.score([router.heads], found, Rows.numbered(texts, sample.labels))
    expected = ErrorBound.count(outputs, ~found.unreadable)
    assert certifying.count_errors(router, sample) == expected and expected.answered[-1] == 150


def test_an_unsure_or_unreadable_text_gets_no_label_from_python_or_the_command(
    home, tmp_path, capsys
):
    router, texts = Router.load(home / "router"), ["", "the was and", *TEXTS[:90]]
    threshold, decisions = router.gate_for(max_error=0.1).threshold, router(texts, max_error=0.1)
    assert decisions[0].label is None and decisions[0].confidence > threshold  # it is unreadable
    assert all((one.label is None) == (one.confidence < threshold) for one in decisions[1:])
    assert decisions[1].label is None and sum(bool(one.label) for one in decisions) > 20
    assert all(one.label for one in router(texts))
    with pytest.raises(JouleRouteError, match="no threshold, tolerance or battery"):
        router(texts, 0.1, max_error=0.1)
    with pytest.raises(JouleRouteError, match="between 0 and 1, not 0"):
        router(texts, max_error=0)

    (tmp_path / "new.txt").write_text("\n".join(texts))
    main(["route", str(home / "router"), str(tmp_path / "new.txt"), "--max-error", "0.1"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["label"] for line in lines] == [one.label for one in decisions]
    assert lines[0]["guess"] == CLASSES[0] and all(line["guess"] for line in lines)


def test_an_export_abstains_as_its_router_does_and_its_example_runs(home, tmp_path):
    router, texts = Router.load(home / "router"), ["", "the was and", *TEXTS[:90]]
    served = router.export(tmp_path / "served", max_error=0.1)
    assert [one[:2] for one in served(texts)] == [one[:2] for one in router(texts, max_error=0.1)]
    readme = (tmp_path / "served/README.md").read_text()
    example = readme.split("```python\n")[1].split("```")[0].replace('"The first text."', '""')
    printed = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path / "served")
    assert printed.startswith(b"None ") and "does not cover other kinds of text" in readme
    with pytest.raises(JouleRouteError, match="cannot abstain.*--max-error"):
        router.export(tmp_path / "plain")(texts, max_error=0.1)


def test_int8_counts_its_own_errors_and_an_audit_tests_them(home, tmp_path, capsys):
    export = ["export", str(home / "router"), str(tmp_path / "int8"), "--precision", "int8"]
    assert main([*export, "--max-error", "0.15"]) == 1
    assert "counted on labelled texts" in capsys.readouterr().err
    assert main([*export, "--max-error", "0.15", "--data", str(home / "labelled.csv")]) == 0
    counted = json.loads(capsys.readouterr().out)["certificate"]
    assert binom.cdf(counted["wrong"], counted["answered"], 0.15) <= 0.05

    assert main(["audit", str(tmp_path / "int8"), str(home / "labelled.csv")]) == 0
    said = json.loads(capsys.readouterr().out)
    assert (said["rows"], said["differed"]) == (counted["answered"], counted["wrong"])
    assert said["verdict"] == "holds" and "answers that it gives are wrong" in said["meaning"]
    served = Router.load(tmp_path / "int8")
    assert served.audit(TEXTS[:90], labels=LABELS[1:91]).verdict == "refuted"
    assert served.audit(TEXTS[:90]).verdict == "cannot tell"
    served.audit(TEXTS, tmp_path / "again", labels=LABELS)
    assert Router.load(tmp_path / "again").gate_for().threshold <= served.threshold


def test_a_router_in_int8_abstains_once_it_is_counted_in_int8(home, tmp_path):
    router = Router.load(home / "router", precision="int8")
    with pytest.raises(JouleRouteError, match="no counts of its errors in int8.*--save"):
        router(TEXTS[:1], max_error=0.1)
    router.audit(TEXTS[90:], tmp_path / "again", labels=LABELS[90:])
    again = Router.load(tmp_path / "again", precision="int8")
    assert [one.label for one in again(["", TEXTS[0]], max_error=0.1)] == [None, LABELS[0]]
