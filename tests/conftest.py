import os
import shutil

import matplotlib
import pytest
import yaml
from papermill.engines import papermill_engines

import tiny
from jouleroute import JouleRouteError, network
from jouleroute.files import cache_folder
from jouleroute.report import quarto
from jouleroute.study import benchmarks
from kernelless import Kernelless
from notebooks import execute

matplotlib.use("Agg")
USERS_QUARTO = cache_folder() / f"quarto-{quarto.VERSION}"


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail any test that would be skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"Skipped under --no-skips: {report.longrepr}"
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("real") and not os.environ.get("JOULEROUTE_DATA"):
        pytest.skip("JOULEROUTE_DATA is not set")


@pytest.fixture(scope="session", autouse=True)
def fixtures_cache(tmp_path_factory):
    """The cache of fixtures that outlive a test, so that they leave the user's alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JOULEROUTE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def nothing_left_by_other_tests(request, monkeypatch, tmp_path_factory):
    """Which tests share a process depends on their speed, so each starts with an empty cache."""
    monkeypatch.setenv("JOULEROUTE_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(network, "_OUTAGES", {})
    if "needs_quarto" in request.fixturenames:
        link_quarto()


def link_quarto():
    if USERS_QUARTO.exists():
        (cache_folder() / USERS_QUARTO.name).symlink_to(USERS_QUARTO)


@pytest.fixture(scope="session")
def needs_quarto():
    """Quarto is large, so the tests share the one in the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JOULEROUTE_CACHE", str(USERS_QUARTO.parent))
        try:
            quarto.command()
        except JouleRouteError as error:
            pytest.skip(str(error))
    link_quarto()


@pytest.fixture
def no_kernels(monkeypatch):
    """papermill runs notebooks in this process. The command's own tests keep real kernels."""
    monkeypatch.setitem(papermill_engines._engines, None, Kernelless)


@pytest.fixture(scope="session")
def tiny_study(tmp_path_factory):
    """A settings file that differs from `original` only in naming tiny models and sample data."""
    folder, train = (
        tmp_path_factory.mktemp("tiny study"),
        benchmarks.sentiment_sample().splits["train"],
    )
    settings = {
        "extends": "sample",
        "model": tiny.save_trained(
            folder / "bert", ["LABEL_0", "LABEL_1"], list(zip(train.texts, train.labels))
        ),
        "adapter": None,
        "decoder": tiny.save(folder / "qwen", "qwen2"),
        "sentence_encoder": tiny.save(folder / "sentences", "bert", depth=2),
        "seeds": [0, 1],
        "calibrate": False,
        "tolerance": 0.2,
        "meter": "none",
        "depths": None,
        "window_seconds": 0.02,
        "timing_rows": 6,
        "device": "cpu",
    }
    (folder / "tiny.yaml").write_text(yaml.safe_dump(settings))
    return str(folder / "tiny.yaml")


@pytest.fixture(scope="session")
def _heads_run(tiny_study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads") / "run"
    for stage in ("01", "02"):
        execute(stage, study=tiny_study, run_dir=folder)
    return folder


@pytest.fixture
def heads_run(_heads_run, tmp_path):
    """A run of notebooks 01 and 02 that a test may change."""
    return shutil.copytree(_heads_run, tmp_path / "run")
