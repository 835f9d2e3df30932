"""Hub data sets, from stand-ins and from a cache on disk."""

import socket

import datasets
import pytest

from jouleroute import network
from jouleroute.data import hub, own
from jouleroute.errors import JouleRouteError
from tiny import word


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    attempts = []

    def refuse(*arguments, **options):
        attempts.append(arguments)
        raise RuntimeError("no network in tests")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    yield
    assert not attempts


def test_without_the_hub_only_the_cache_is_read(tmp_path):
    before = datasets.config.HF_HUB_OFFLINE
    for status, why in [(None, "cannot be reached"), (403, "HTTP 403")]:
        with pytest.raises(JouleRouteError, match=f"owner/tickets.*{why}.*Some advice"):
            hub.load_dataset("owner/tickets", status, "Some advice.")

    (tmp_path / "tickets").mkdir()
    (tmp_path / "tickets" / "train.csv").write_text("text\nhello\n")
    hub.load_dataset(str(tmp_path / "tickets"), None, "")
    (tmp_path / "cache" / "tickets").rename(tmp_path / "cache" / "owner___tickets")
    cached = hub.load_dataset("owner/tickets", None, "", revision="0" * 40)
    assert list(cached["train"]["text"]) == ["hello"]
    assert before == datasets.config.HF_HUB_OFFLINE


def test_a_failed_download_is_a_message(monkeypatch):
    def fail(*arguments):
        raise ValueError("Config name is missing.\nPick one.")

    monkeypatch.setattr(datasets, "load_dataset", fail)
    with pytest.raises(JouleRouteError, match="Config name is missing. Pick one. Some advice"):
        hub.load_dataset("owner/tickets", 200, "Some advice.")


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
    monkeypatch.setattr(network, "hub_status", lambda path: 200)
    available = {("owner/mail", "en"): splits}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: available[name])
    task = own.load("owner/mail:en")
    rows = task.splits["report"]
    assert rows.texts == [f"{report} a", f"{report} b"]
    assert [task.classes[label] for label in rows.labels] == ["ham", "spam"]
    assert task.notes["own_test_split"]
