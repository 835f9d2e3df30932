"""Known answers on the real data sets and weights."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import tiny
from editing import edit
from jouleroute import JouleRouteError, Router, Run, network
from jouleroute.backbones import sources
from jouleroute.backbones.loading import load_model
from jouleroute.files import BUNDLED
from jouleroute.fitting import shaping
from jouleroute.measure.probes import decoder_extraction
from jouleroute.models import features, training
from jouleroute.models.adapters import Recipe, Trainee
from jouleroute.models.heads import Heads, uncached_logits
from jouleroute.models.lexical import Lexical
from jouleroute.report import claims
from jouleroute.study import benchmarks, settings
from jouleroute.study.stages import applicable
from jouleroute.text import identity
from notebooks import composed, execute

pytestmark = pytest.mark.real
PORTABLE = settings.load("portable")


@pytest.fixture(scope="module")
def banking():
    return benchmarks.banking77()


@pytest.fixture(scope="module")
def reviews():
    return benchmarks.sst2()


def downloaded(spec):
    try:
        return sources.locate(spec.name, spec.revision, weights=True)
    except JouleRouteError as error:
        pytest.skip(str(error))


def test_the_protocols_split(banking):
    expected = {
        "train": (2464, [9242, 1083, 7085, 6129, 2460]),
        "tune": (611, [2885, 8238, 407, 7809, 2482]),
        "calibration": (601, [4893, 9572, 4319, 4130, 61]),
        "test": (3080, [2097, 1381, 1009, 2505, 2159]),
    }
    assert {
        n: (len(banking.splits[n]), banking.splits[n].ids[:5].tolist()) for n in expected
    } == expected
    used = {row for name in ("train", "tune", "calibration") for row in banking.splits[name].ids}
    assert len(set(banking.splits["fresh"].ids) - used) == 2000


def test_the_four_duplicates(banking):
    repeats = benchmarks.repeated_test_rows(banking)
    assert [len(ids) for ids in repeats.values()] == [3, 0, 1]
    assert sorted(sum(repeats.values(), [])) == [977, 1432, 1474, 2149]


def test_no_text_counts_twice_in_a_guard_or_a_certificate(banking, reviews):
    held_out = {n: rows for n, rows in (banking.splits | reviews.splits).items() if n != "train"}
    copies = {n: len(rows) - len(set(map(identity, rows.texts))) for n, rows in held_out.items()}
    assert {name: count for name, count in copies.items() if count} == {"test": 1}


def test_tfidf_scores_eighty_percent(banking):
    correct = Lexical.fit(banking.splits["train"]).score(banking.splits["test"]).correct
    assert correct.mean() == pytest.approx(0.8, abs=0.0005)


def test_held_out_sentences_leave_no_phrase_in_training(reviews):
    sizes = {name: len(rows) for name, rows in reviews.splits.items()}
    assert sizes == {"train": 58060, "tune": 800, "certify": 1821, "report": 872}
    # The shipped adapters never saw these sentences, so they must stay the ones held out.
    assert benchmarks.fingerprint(reviews.splits["tune"]).startswith("2aa051d93e5923a4")
    held_out = "\n".join(f" {text} " for text in reviews.splits["tune"].texts)
    assert not [text for text in reviews.splits["train"].texts if f" {text} " in held_out]


def test_the_hubs_form_of_sst2_passes_the_same_hashes(reviews, monkeypatch):
    folder, splits = Path(os.environ["JOULEROUTE_DATA"], "sst2"), {}
    for name, file in benchmarks.FILES.items():
        cells = [line.split("\t") for line in (folder / file).read_text().split("\n")[1:-1]]
        splits[name] = {"sentence": [row[name == "test"] for row in cells]}
        splits[name]["label"] = [-1 if name == "test" else int(row[1]) for row in cells]
    monkeypatch.delenv("JOULEROUTE_DATA")
    monkeypatch.setattr(network, "dataset", lambda *_, **__: splits)
    assert benchmarks.sst2().splits["report"].texts == reviews.splits["report"].texts
    splits["validation"]["label"][0] ^= 1
    with pytest.raises(JouleRouteError, match="hash differs"):
        benchmarks.sst2()


def test_banking77_is_downloaded_once_and_a_changed_copy_is_refused(monkeypatch, tmp_path):
    folder, asked = Path(os.environ["JOULEROUTE_DATA"], "banking77"), []
    monkeypatch.setenv("JOULEROUTE_DATA", str(tmp_path))

    def download(url, sha256, path, advice):
        asked.append(url)
        path.parent.mkdir(exist_ok=True)
        shutil.copyfile(folder / Path(url).name, path)

    monkeypatch.setattr(network, "pinned_file", download)
    assert benchmarks.banking77().classes == benchmarks.banking77().classes and len(asked) == 3
    shutil.copytree(folder, tmp_path / "banking77", copy_function=shutil.copyfile)
    (tmp_path / "banking77/test.csv").write_text("text,category\n")
    with pytest.raises(JouleRouteError, match="test.csv is not the pinned file"):
        benchmarks.banking77()


@pytest.mark.parametrize("adapter", [PORTABLE.adapter, PORTABLE.exit_adapter])
@torch.no_grad()
def test_a_shipped_adapter_is_small_and_answers_as_it_does_in_peft(adapter, reviews):
    spec, folder = PORTABLE.spec(PORTABLE.model, adapter), BUNDLED / "data/adapters" / adapter
    assert (
        sum(path.stat().st_size for path in folder.iterdir()) < 5e6
        and (folder / "README.md").exists()
    )
    base, texts = downloaded(spec), reviews.splits["tune"].texts[:16]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    batch = transformers.AutoTokenizer.from_pretrained(base)(
        texts, padding=True, return_tensors="pt"
    )
    expected = peft.PeftModel.from_pretrained(model, folder).eval()(
        **batch, output_hidden_states=True
    )
    backbone = load_model(spec, "cpu").backbone
    found = features.compute(backbone, backbone.tokenize(texts))
    np.testing.assert_allclose(found["logits"], expected.logits, atol=1e-3)
    for layer, states in enumerate(expected.hidden_states[1:], 1):
        np.testing.assert_allclose(found[f"first.{layer}"], states[:, 0], atol=1e-3)


@torch.no_grad()
def test_the_narrow_adapter_is_small_and_its_heads_read_what_peft_gives(reviews):
    folder, texts = (
        BUNDLED / "data/adapters" / PORTABLE.narrow_adapter,
        reviews.splits["tune"].texts[:8],
    )
    assert sum(path.stat().st_size for path in folder.iterdir() if path.is_file()) < 10e6
    ours, shipped = (
        load_model(PORTABLE.spec(PORTABLE.narrow_adapter), "cpu"),
        Heads.shipped_with(folder),
    )
    base = downloaded(ours.source.spec)
    theirs = peft.PeftModel.from_pretrained(
        transformers.AutoModel.from_pretrained(base), folder
    ).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    states = [theirs(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts]
    expected = (
        np.array([one.mean(0).numpy() for one in states]) @ shipped.weight[-1].T + shipped.bias[-1]
    )
    np.testing.assert_allclose(
        uncached_logits(ours.backbone, shipped, texts)[:, -1], expected, atol=1e-3
    )


def test_original_runs_on_its_real_data_with_tiny_models_in_place(
    tiny_study, reviews, tmp_path, monkeypatch
):
    monkeypatch.setattr(training, "with_steps", lambda recipe, _: replace(recipe, steps=3))
    edit(monkeypatch, "epochs=200", "epochs=20")
    edit(monkeypatch, "settings, train_rows=None", "settings, train_rows=2000")
    monkeypatch.setattr(shaping, "STRENGTHS", [0.1])
    small, exits, folder = settings.load(tiny_study), tmp_path / "exits", tmp_path / "run"
    base = tiny.save(tmp_path / "base", "bert")
    Trainee(base, reviews.classes, Recipe(steps=1)).save(exits, with_heads=True)
    shutil.copy(BUNDLED / "data/adapters" / PORTABLE.exit_adapter / "training.json", exits)
    narrow = shutil.copytree(exits, tmp_path / "narrow")
    Trainee(base, reviews.classes, Recipe(steps=1, cut=2)).save(narrow / "cut-2", with_heads=True)
    swapped = {name: getattr(small, name) for name in ("model", "decoder", "sentence_encoder")}
    swapped |= {
        "exit_base": base,
        "exit_adapter": exits,
        "narrow_adapter": narrow,
        "rival": tiny.save(tmp_path / "rival", "distilbert", "ab", depth=2),
    }
    quick = {"train_rows": 500, "seeds": [0, 1], "banking77_seeds": [17], "timing_rows": 4}
    quick |= {"meter": "none", "window_seconds": 0.02, "measure_rows": 32, "captures": 2}
    for stage in applicable(PORTABLE):
        execute(stage, study="original", run_dir=folder, **swapped, **quick)
    run = Run(folder)
    compared = claims.of_energy_study(run) + claims.of_guarded_study(run)
    verdicts = {row["Claim"]: row["Verdict"] for row in compared}
    assert verdicts["TF-IDF on BANKING77"] == "Agrees"
    assert verdicts["Energy saved there"] == "Not tested here: no meter"
    for claim in ("Qwen's full-depth head", "Layers saved at τ = 0.20"):
        assert verdicts[claim] == "Not tested here: another model"
    assert (
        run.table("intents_trained").guard_rows[0] == 10_003 - 2464 - 611 - 601 - 2000 - 1
    )  # one is a copy
    assert len(run.table("frontier_candidates")) == 9
    assert "rival" in set(run.table("rivals").key)
    assert "**The model is a substitute**" in composed(run)
    for name in ("router-best", "router-narrow"):
        assert Router.load(folder / name).classes == reviews.classes


def test_the_real_decoders_features_match_transformers(banking):
    spec = PORTABLE.spec(PORTABLE.decoder, prompt=PORTABLE.prompt)
    downloaded(spec)
    texts = [*banking.splits["train"].texts[:6], "\nWhere is my card?\n", "£5?"]
    assert decoder_extraction(spec, texts, "cpu")["largest_difference"] < 1e-3
