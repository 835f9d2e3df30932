"""Hub data sets, from stand-ins and from a cache on disk."""

import socket

import datasets
import pytest

from jouleroute import network
from jouleroute.errors import JouleRouteError
from own_data import load
from tiny import word


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    attempts = []

    def refuse(*arguments, **options):
        attempts.append(arguments)
        raise RuntimeError("no network in tests")

    monkeypatch.setattr(network, "outage", lambda url: None)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    yield
    assert not attempts


def test_without_the_hub_only_the_cache_is_read(tmp_path, monkeypatch):
    before = datasets.config.HF_HUB_OFFLINE
    monkeypatch.setattr(network, "outage", lambda url: "it is down")
    with pytest.raises(JouleRouteError, match="owner/tickets.*it is down.*Some advice"):
        network.dataset("owner/tickets", "Some advice.")

    (tmp_path / "tickets").mkdir()
    (tmp_path / "tickets" / "train.csv").write_text("text\nhello\n")
    network.dataset(str(tmp_path / "tickets"), "")
    (tmp_path / "cache" / "tickets").rename(tmp_path / "cache" / "owner___tickets")
    cached = network.dataset("owner/tickets", "", revision="0" * 40)
    assert list(cached["train"]["text"]) == ["hello"]
    assert before == datasets.config.HF_HUB_OFFLINE


def test_a_failed_download_is_a_message(monkeypatch):
    def fail(*arguments):
        raise ValueError("Config name is missing.\nPick one.")

    monkeypatch.setattr(datasets, "load_dataset", fail)
    with pytest.raises(JouleRouteError, match="Config name is missing. Pick one. Some advice"):
        network.dataset("owner/tickets", "Some advice.")


@pytest.mark.parametrize("test_labels, report", [([1, 0], "test"), ([-1, -1], "validation")])
def test_class_names_and_the_first_labelled_test_split(monkeypatch, test_labels, report):
    features = datasets.Features(
        sentence=datasets.Value("string"), label=datasets.ClassLabel(names=["spam", "ham"])
    )
    splits = {
        name: datasets.Dataset.from_dict(
            {"sentence": [f"{name} {word(i)}" for i in range(len(labels))], "label": labels},
            features,
        )
        for name, labels in {
            "train": [0, 1] * 15,
            "validation": [1, 0],
            "test": test_labels,
        }.items()
    }
    available = {("owner/mail", "en"): splits}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: available[name])
    task = load("owner/mail:en")
    rows = task.splits["report"]
    assert rows.texts == [f"{report} a", f"{report} b"]
    assert [task.classes[label] for label in rows.labels] == ["ham", "spam"]
    assert task.notes["own_test_split"]
