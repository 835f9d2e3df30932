"""Texts that a model's tokenizer does not know."""

import string
from pathlib import Path

import pytest
import transformers

import tiny
from jouleroute import EarlyExitClassifier, JouleRouteError, Run, run_study
from jouleroute.fitting.readable import DEFAULT, MULTILINGUAL
from jouleroute.report.advice import closing_words
from notebooks import composed, execute

ENGLISH = tiny.tickets(180)
THAI_WORDS = ["".join("กขคงจฉชซญด"[int(digit)] for digit in str(n)) for n in range(len(ENGLISH))]
THAI = [(f"{word}คืนเงิน{word}", label) for word, (_, label) in zip(THAI_WORDS, ENGLISH)]


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """Folders that bear the two models' names: one knows only a to z, and the other every byte."""
    monkeypatch.chdir(tmp_path)
    tiny.save(MULTILINGUAL, "bert", depth=2)
    tiny.build("bert", depth=2).save_pretrained(DEFAULT)
    signs = string.ascii_lowercase + string.digits
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *signs, *(f"##{s}" for s in signs)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(DEFAULT)


def first_notebook(rows, **parameters):
    execute("01", data=tiny.write_csv("t.csv", rows), run_dir="run", device="cpu", **parameters)
    return Run("run")


GERMAN = [
    (f"Ich warte seit einer Woche auf meine Bestellung, die Nummer ist {tiny.word(number)}", label)
    for number, (_, label) in enumerate(ENGLISH)
]


@pytest.mark.parametrize(
    "rows, language",
    [(THAI, "th"), (ENGLISH + THAI[:20], "th"), (GERMAN, "de"), (ENGLISH + GERMAN[:20], "de")],
)
def test_the_default_gives_way_and_says_so(rows, language, capsys):
    run = first_notebook(rows)
    said = run.manifest["reason"]
    assert run.settings.model == MULTILINGUAL and run.facts("task")["unknown_share"] == 0
    assert MULTILINGUAL in said and f"not English ({language}" in said
    assert said in capsys.readouterr().err


def test_english_keeps_the_default_and_whoever_names_it_for_german_is_told():
    assert "the default for texts in English" in first_notebook(ENGLISH).manifest["reason"]
    run = first_notebook(GERMAN, model=DEFAULT)
    assert run.settings.model.endswith(DEFAULT) and "knows only English" in run.manifest["reason"]


def test_the_classifier_takes_the_multilingual_model_too():
    with pytest.warns(UserWarning, match="not English"):
        fitted = EarlyExitClassifier(tolerance=0.2).fit(*zip(*GERMAN))
    assert fitted.router_.model.source.spec.name.endswith(MULTILINGUAL)


def test_a_few_emoji_leave_the_default_in_place():
    run = first_notebook(
        [(f"{tiny.word(n)} {'👍' * (n % 2)}", "ab"[n % 2]) for n in range(100, 200)]
    )
    assert run.settings.model == DEFAULT and not run.facts("task")["warnings"]
    assert run.facts("task")["unknown_share"] == pytest.approx(50 / 350)


def test_a_model_that_was_named_stops_the_run():
    with pytest.raises(JouleRouteError, match=f"100% of their tokens.*--model {MULTILINGUAL}"):
        first_notebook(THAI, model=DEFAULT)
    Path("mine.yaml").write_text(f"model: {DEFAULT}\n")
    with pytest.raises(JouleRouteError, match=f"--model {MULTILINGUAL}"):
        first_notebook(THAI, study="mine.yaml")
    assert not Path("run").exists()


def test_the_same_command_again_keeps_the_results(no_kernels):
    asked = {"data": tiny.write_csv("t.csv", THAI), "device": "cpu", "report": False}
    first = run_study(only=["01", "02"], seeds=[0], **asked)
    again = run_study(only=["01"], **asked)
    assert again.done("02") and again.facts("task") == first.facts("task")
    assert MULTILINGUAL in again.manifest["reason"] and MULTILINGUAL in closing_words(again)


def test_the_verdict_says_that_someone_elses_classifier_may_have_seen_the_rows(no_kernels):
    asked = {"data": tiny.write_csv("t.csv", ENGLISH), "only": ["01", "02"], "seeds": [0]}
    theirs = tiny.save("theirs", "bert", list(tiny.TOPICS), depth=2)
    run = run_study(model=theirs, out="a", report=False, **asked)
    for words in (closing_words(run), " ".join(composed(run).split())):
        assert "theirs was fine-tuned elsewhere" in words
    assert "fine-tuned elsewhere" not in closing_words(run_study(out="b", report=False, **asked))
