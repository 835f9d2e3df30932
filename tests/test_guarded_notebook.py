"""Notebook 05, whole, on a tiny decoder."""

from dataclasses import replace

import numpy as np
import pytest

import tiny
from editing import edit
from jouleroute import Router, Run
from jouleroute.data.task import Rows, Task
from jouleroute.study import inputs
from jouleroute.tables.verify import verify
from notebooks import execute


def topics(calibration, scramble=False):
    classes, tickets = list(tiny.TOPICS), tiny.tickets(1000)
    rows = Rows.numbered(
        [text for text, _ in tickets], [classes.index(label) for _, label in tickets]
    )
    edges = {"train": (0, 200), "tune": (200, 300), "test": (300, 400), "fresh": (400, 700)}
    edges["calibration"] = (700, 700 + calibration)
    splits = {name: rows.take(range(*edge)) for name, edge in edges.items()}
    if scramble:
        labels = np.random.default_rng(0).permutation(splits["test"].labels)
        splits["test"] = replace(splits["test"], labels=labels)
    return Task(classes, splits, {})


@pytest.fixture
def protocol(tiny_study, tmp_path_factory, monkeypatch):
    def protocol(task):
        folder = tmp_path_factory.mktemp("guarded")
        monkeypatch.setattr(inputs, "load_intents", lambda settings: task)
        variables = execute("05", study=tiny_study, run_dir=folder, prompt=tiny.PROMPT)
        return Run(folder), variables

    return protocol


def test_test_labels_change_no_head_temperature_policy_or_verdict(protocol):
    (run, variables), (scrambled, others) = protocol(topics(300)), protocol(topics(300, True))
    for ours, theirs in zip(variables["heads"], others["heads"], strict=True):
        np.testing.assert_array_equal(ours.weight, theirs.weight)
    assert run.facts("banking77")["temperatures"] == scrambled.facts("banking77")["temperatures"]
    for name in ("banking77_guard", "explore_candidates"):
        assert run.table(name).equals(scrambled.table(name))
    assert run.table("explore_result").passed[0] == scrambled.table("explore_result").passed[0]
    accuracy = [r.table("banking77_policies").accuracy[0] for r in (run, scrambled)]
    assert accuracy[0] > accuracy[1] + 0.1
    verify(run.folder)


def test_a_rejected_policy_is_served_as_full_depth_and_named_as_rejected(protocol):
    run, _ = protocol(topics(100))
    policies = run.table("banking77_policies").query("seed == 17").set_index("policy")
    assert not run.table("banking77_guard").passed.any()
    assert policies.blocks_skipped["rejected candidate"] > 0 == policies.blocks_skipped["served"]
    timing = run.table("banking77_timing").set_index("path")
    assert list(timing.index) == ["full depth", "rejected candidate"]
    assert timing.blocks_run["full depth"] == 2 * 6 * tiny.DEPTH
    decisions = Router.load(run.folder / "router-banking77")([text for text, _ in tiny.tickets(50)])
    assert {decision.layer for decision in decisions} == {tiny.DEPTH}
    assert list(run.facts("banking77_splits")) == ["train", "tune", "calibration", "test"]


def test_a_policy_that_an_edited_limit_accepts_is_served(protocol, monkeypatch):
    edit(monkeypatch, "limit = 0.01", "limit = 0.5")
    run, _ = protocol(topics(100))
    policies = run.table("banking77_policies").query("seed == 17").set_index("policy")
    assert policies.blocks_skipped["accepted candidate"] == policies.blocks_skipped["served"] > 0
    assert Router.load(run.folder / "router-banking77").threshold <= 1
    verify(run.folder)
