import os
from dataclasses import replace

import numpy as np
import pytest
import torch

import tiny
from jouleroute.backbones import sources
from jouleroute.backbones.loading import load_model, load_transformers
from jouleroute.backbones.sources import ModelSpec
from jouleroute.data.task import Rows
from jouleroute.models import adapters, features
from jouleroute.models.adapters import Recipe, Trainee, cross_entropies, joint
from jouleroute.models.heads import Heads, uncached_logits
from test_router import CLASSES, ROWS

RECIPE = Recipe(steps=60, early_rank=12, early_layers=2, learning_rate=0.01, batch=16, warm_up=5)


def test_training_learns_resumes_and_saves_what_it_learnt(tmp_path, monkeypatch):
    base = tiny.save(tmp_path / "base", "bert")

    def stopping(logits, labels, step, progress):
        if str(step) == os.getenv("STOP_AT"):  # a variable would count as an edit
            raise KeyboardInterrupt
        return cross_entropies(logits, labels).mean()

    whole = Trainee(base, CLASSES, RECIPE)
    whole.fit(ROWS, stopping, tmp_path / "whole")
    logits = whole.predict(ROWS.texts)
    assert (logits.argmax(-1) == ROWS.labels[:, None]).mean() > 0.8

    monkeypatch.setenv("STOP_AT", "55")
    with pytest.raises(KeyboardInterrupt):
        Trainee(base, CLASSES, RECIPE).fit(ROWS, stopping, tmp_path / "resumed")
    monkeypatch.setenv("STOP_AT", "0")
    resumed = Trainee(base, CLASSES, RECIPE)
    resumed.fit(ROWS, stopping, tmp_path / "resumed")
    np.testing.assert_allclose(resumed.predict(ROWS.texts), logits, atol=1e-3)

    whole.save(tmp_path / "adapter", with_heads=True)
    cached = features.extract(load_model(ModelSpec(str(tmp_path / "adapter"))), ROWS.texts)
    np.testing.assert_allclose(
        Heads.shipped_with(tmp_path / "adapter").logits(cached), logits, atol=0.05
    )


@pytest.mark.parametrize("kind", tiny.ENCODERS)
def test_every_encoder_learns_pairs_and_reloads_as_it_was_trained(kind, tmp_path):
    pairs = Rows.numbered([(text, "my note") for text in ROWS.texts], ROWS.labels)
    recipe = replace(RECIPE, steps=12, own_top=False, bfloat16=kind in ("bert", "deberta-v2"))
    trainee = Trainee(tiny.save(tmp_path / "base", kind, depth=2), CLASSES, recipe)
    losses = trainee.fit(pairs, joint, tmp_path)
    assert losses[-4:].mean() < losses[:4].mean()
    assert_reloads(trainee, tmp_path / "saved", pairs.texts[:20])
    assert all(weight.grad.abs().max() > 0 for weight in trainee.weights)


@pytest.mark.parametrize(("rank", "cut"), [(0, None), (0, 2), (8, 2)])
def test_every_weight_and_cut_models_train_only_what_they_should(rank, cut, tmp_path):
    recipe = replace(RECIPE, steps=8, rank=rank, early_rank=rank, cut=cut, own_top=False)
    base = tiny.save(tmp_path / "base", "bert")
    trainee = Trainee(base, CLASSES, recipe)
    trainee.fit(ROWS, joint, tmp_path)
    model = assert_reloads(trainee, tmp_path / "saved", ROWS.texts[:20])
    before = load_transformers(sources.inspect(ModelSpec(base)))[0].state_dict()
    after = load_transformers(model.source)[0].state_dict()
    moved = [name for name in before if not torch.equal(before[name], after[name])]
    layers = {int(name.split(".")[2]) for name in moved if name.startswith("encoder.")}
    assert layers == set(range(cut or tiny.DEPTH))
    assert not any("word_embeddings" in name for name in moved)
    assert any("LayerNorm" in name for name in moved) == (rank == 0)


def test_a_users_adapter_is_copied_and_trained_on(tmp_path):
    first = Trainee(tiny.save(tmp_path / "base", "bert"), CLASSES, replace(RECIPE, steps=8))
    first.fit(ROWS, joint, tmp_path)
    first.save(tmp_path / "theirs", with_heads=False)
    before = {path: path.read_bytes() for path in (tmp_path / "theirs").iterdir()}
    second = Trainee(str(tmp_path / "theirs"), CLASSES, replace(RECIPE, steps=4))
    texts = ROWS.texts[:20]
    np.testing.assert_allclose(second.predict(texts)[:, -1], first.predict(texts)[:, -1], atol=0.02)
    second.fit(ROWS, joint, tmp_path)
    assert assert_reloads(second, tmp_path / "ours", texts).source.classes == CLASSES
    assert before == {path: path.read_bytes() for path in before}


def test_a_batch_in_parts_takes_the_same_steps_as_a_whole_one(tmp_path, monkeypatch):
    base, recipe, losses = tiny.save(tmp_path / "base", "bert"), replace(RECIPE, steps=4), []
    for tokens in (2048, 50):
        monkeypatch.setattr(adapters, "TOKENS_AT_ONCE", tokens)
        losses.append(Trainee(base, CLASSES, recipe).fit(ROWS, joint, tmp_path / str(tokens)))
    np.testing.assert_allclose(*losses, rtol=1e-3)


def assert_reloads(trainee, folder, texts):
    trainee.save(folder, with_heads=True)
    model = trainee.load_saved(folder)
    reloaded = uncached_logits(model.backbone, Heads.shipped_with(folder), texts)
    np.testing.assert_allclose(reloaded, trainee.predict(texts), atol=0.06)
    return model
