import json
import random
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import tiny
from jouleroute import Gate, JouleRouteError, Router, replay
from jouleroute.backbones import forward
from jouleroute.backbones.loading import load_model
from jouleroute.backbones.sources import ModelSpec
from jouleroute.data.task import Rows, Task
from jouleroute.exits.selection import Certificate
from jouleroute.fitting.experiment import Experiment
from jouleroute.measure.latency import counting_blocks, time_queries
from jouleroute.models import heads
from jouleroute.routing import saved as saved_files
from jouleroute.routing.engine import Answers, Engine
from jouleroute.routing.guarantee import Guarantee

CLASSES = list(tiny.TOPICS)
FULL_BATCH = heads.Schedule(learning_rate=0.01, batch=None, epochs=200)
TICKETS = tiny.tickets(320)
ROWS = Rows.numbered([text for text, _ in TICKETS], [CLASSES.index(label) for _, label in TICKETS])
TASK = Task(CLASSES, {"train": ROWS.take(range(200)), "tune": ROWS.take(range(200, 320))}, {})
TEXTS = TASK.splits["tune"].texts


def fitted(folder, kind="bert", prompt=None):
    work = Experiment.build(
        TASK, load_model(ModelSpec(tiny.save(folder, kind), prompt=prompt), "cpu")
    )
    return work, replace(work, recipe=replace(work.recipe, calibrate=False)).fit("mean")[0]


@pytest.fixture(scope="module", params=[("bert", None), ("qwen2", tiny.PROMPT)], ids=str)
def trained(request, tmp_path_factory):
    return fitted(tmp_path_factory.mktemp("model"), *request.param)


@pytest.fixture(scope="module")
def _saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    work, fit = fitted(folder / "model")
    guarantee = Guarantee(0.02, {"float32": Certificate(1000, [0, 0.3, 0.6, 0.9], [0, 5, 30, 90])})
    Router.from_model(work.model, fit, CLASSES, Gate("entropy", 0.3), guarantee).save(
        folder / "router"
    )
    return folder


@pytest.fixture
def saved(_saved, tmp_path):
    return shutil.copytree(_saved / "router", tmp_path / "router")


def edit(router, **changes):
    path = router / "router.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "gate", [Gate("entropy", 0.7), Gate("agreement", 0.6), Gate("patience", 2)], ids=str
)
def test_live_decisions_are_the_cached_ones_in_any_batch_and_order(trained, gate):
    work, fit = trained
    cached = replay(work.score([fit], "tune"), gate)
    expected = [(CLASSES[p], layer) for p, layer in zip(cached.prediction[0], cached.layer[0])]
    assert len(set(cached.layer[0])) > 1
    router = Router.from_model(work.model, fit, CLASSES, gate, chunk_tokens=64)
    order = random.Random(0).sample(range(len(TEXTS)), len(TEXTS))
    assert [d[:2] for d in router(TEXTS[i] for i in order)] == [expected[i] for i in order]
    assert [router([text])[0][:2] for text in TEXTS[:20]] == expected[:20]


def test_no_block_runs_past_an_exit(trained):
    work, fit = trained
    with counting_blocks(work.model.backbone) as counts:
        decisions = Router.from_model(work.model, fit, CLASSES)(TEXTS, threshold=0.7)
    assert counts == [sum(d.layer > block for d in decisions) for block in range(tiny.DEPTH)]
    assert counts[-1] < counts[0]


def test_chunks_are_refilled_and_memory_is_bounded(trained, monkeypatch):
    work, fit = trained
    advance, seen = forward.Live.advance, []

    def watched(live):
        seen.append(
            (
                len(live.hidden) if live.layer else live.lengths.sum(),
                [chunk.tokens for chunk in live.chunks],
                live.lengths.max(),
            )
        )
        advance(live)

    monkeypatch.setattr(forward.Live, "advance", watched)
    monkeypatch.setattr("jouleroute.backbones.forward.window_tokens", lambda chunk_tokens: 4000)
    assert (
        len(Router.from_model(work.model, fit, CLASSES, chunk_tokens=256)(TEXTS * 10, 0.7)) == 1200
    )
    assert 3500 < max(held for held, _, _ in seen) <= 4000
    assert all(256 - longest < size <= 256 for _, sizes, longest in seen for size in sizes[:-1])


def test_timing_fails_when_a_live_answer_differs_from_the_cache(trained):
    work, fit = trained
    cached = replay(work.score([fit], "tune"), Gate("entropy", 9))
    with pytest.raises(JouleRouteError, match="from the cache"):
        paths = {"full": (Router.from_model(work.model, fit, CLASSES), cached)}
        time_queries(work.model.backbone, paths, TASK.splits["tune"].take(range(2)))


def test_heads_are_as_good_as_scikit_learns_and_follow_their_seed(trained):
    work, fit = trained
    train, tune = (work.features[split].layer("mean", 1) for split in TASK.splits)
    scale = train.std(0).clip(0.05)
    reference = LogisticRegression(max_iter=1000).fit(train / scale, TASK.splits["train"].labels)
    second, first = work.train("mean", [1], [1, 0], FULL_BATCH)
    accuracy = work.score([first], "tune").correct.mean()
    assert accuracy >= reference.score(tune / scale, TASK.splits["tune"].labels) - 0.05
    np.testing.assert_array_equal(first.weight, work.train("mean", [1], [0], FULL_BATCH)[0].weight)
    assert not np.array_equal(first.weight, second.weight)


def test_the_temperature_has_the_lowest_tuning_loss(trained):
    work, fit = trained
    losses = [
        work.score([heads.Heads("mean", fit.layers, fit.weight / t, fit.bias / t)], "tune")
        .nll[0]
        .mean(0)
        for t in heads.TEMPERATURES
    ]
    calibrated, temperatures = work.calibrate(fit)
    assert temperatures == [heads.TEMPERATURES[best] for best in np.argmin(losses, axis=0)]
    np.testing.assert_allclose(
        work.score([calibrated], "tune").nll[0].mean(0), np.min(losses, 0), 1e-5
    )


def test_any_engine_makes_a_router():
    class ByLength(Engine):
        arithmetic, layers = "float32", (1,)

        def encode(self, texts):
            return [len(text) for text in texts]

        def run(self, inputs, gate):
            return Answers(np.eye(2)[[int(n > 3) for n in inputs]], np.ones(len(inputs), int))

    router = Router(ByLength(), ["short", "long"])
    assert router([" ab  ", "abcd"] * 600) == [("short", 1, 1), ("long", 1, 1)] * 600


def test_tolerance_and_battery_set_the_threshold(saved):
    router = Router.load(saved)
    with warnings.catch_warnings(action="error"):
        assert router(TEXTS) == router(TEXTS, 0.3) == router(TEXTS, battery=1)
        looser = router(TEXTS, tolerance=0.05)
    with pytest.warns(UserWarning, match="not certified"):
        assert looser == router(TEXTS, 0.6) != router(TEXTS, 0.3)
        assert router(TEXTS, battery=0) == router(TEXTS, router.battery_threshold) != looser
    with pytest.warns(UserWarning, match="takes 2,995 independent rows"):
        assert {decision.layer for decision in router(TEXTS, tolerance=0.001)} == {tiny.DEPTH}


@pytest.mark.parametrize(
    ("texts", "cause"), [("one text", "list of texts"), (["a", None], "Text 2")]
)
def test_what_is_not_a_list_of_texts_is_refused(saved, texts, cause):
    with pytest.raises(JouleRouteError, match=cause):
        Router.load(saved)(texts)


def test_a_moved_backbone_can_be_named_and_other_weights_are_refused(saved, tmp_path):
    expected = Router.load(saved)(TEXTS)
    edit(saved, model={"name": str(tmp_path / "gone"), "max_tokens": 256})
    with pytest.raises(JouleRouteError, match="--model"):
        Router.load(saved)
    assert Router.load(saved, tiny.save(tmp_path / "moved", "bert"))(TEXTS) == expected
    with pytest.raises(JouleRouteError, match="different weights"):
        Router.load(saved, tiny.save(tmp_path / "other", "bert", seed=1))


def test_a_newer_or_damaged_router_is_refused(saved):
    (saved / "heads.safetensors").write_bytes(b"junk")
    with pytest.raises(JouleRouteError, match="heads.safetensors is missing or damaged"):
        Router.load(saved)
    edit(saved, format=99)
    with pytest.raises(JouleRouteError, match="format 99.*Upgrade"):
        Router.load(saved)


def test_route_answers_each_line_of_a_pipe_at_once_and_imports_neither_onnx_nor_peft(saved):
    texts = [TEXTS[0], "", TEXTS[1]]
    code = "import sys; from jouleroute.cli import main; assert main(sys.argv[1:]) == 0; "
    code += "assert not {'onnx', 'peft'} & set(sys.modules)"
    command = [sys.executable, "-c", code, "route", saved, "--threshold", "0"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as route:
        for text, expected in zip(texts, Router.load(saved)(texts, 0)):
            print(text, file=route.stdin, flush=True)
            assert json.loads(route.stdout.readline()) == pytest.approx(
                expected._asdict(), abs=1e-5
            )
        route.stdin.close()
        assert (route.stdout.read(), route.wait()) == ("", 0)


def test_a_router_loads_whole_while_it_is_being_replaced(saved, monkeypatch):
    router, read, calls = Router.load(saved), saved_files.file_hash, []

    def replaced_meanwhile(path):
        if not calls:
            calls.append(path)
            replace_heads = replace(router.heads, bias=router.heads.bias + 1)
            Router.from_model(router.model, replace_heads, router.classes, router.gate).save(saved)
        return read(path)

    monkeypatch.setattr(saved_files, "file_hash", replaced_meanwhile)
    np.testing.assert_array_equal(Router.load(saved).heads.bias, router.heads.bias + 1)
