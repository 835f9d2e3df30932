"""Word counts read the whole text, and the top head adds them where that helps."""

import numpy as np
import pytest

import tiny
from jouleroute import EarlyExitClassifier, Router
from jouleroute.models import words

pytestmark = pytest.mark.filterwarnings("ignore:.*cut short", "ignore:Running at full depth")
OPENING = "it was not that very " * 8
TEXTS = [OPENING + text for text, _ in tiny.tickets(500)]
LABELS = [label for _, label in tiny.tickets(500)]


@pytest.fixture(scope="module", params=[0.1, 0.001], ids=["with exits", "at full depth"])
def fitted(request, tmp_path_factory):
    """Its layers read only the opening, which all the texts share."""
    model = tiny.save(tmp_path_factory.mktemp("bert"), "bert")
    blank = EarlyExitClassifier(model, max_loss=request.param, max_tokens=16)
    return blank.fit(TEXTS[:400], LABELS[:400])


def test_words_past_the_models_limit_decide_at_full_depth_too(fitted):
    assert fitted.score(TEXTS[400:], LABELS[400:]) > 0.9
    probabilities, layers = fitted.router_.answers(TEXTS[400:], 0)
    assert set(layers) == {tiny.DEPTH}
    assert np.mean(fitted.classes_[probabilities.argmax(1)] == LABELS[400:]) > 0.9


@pytest.mark.filterwarnings("ignore:.*certif")
def test_the_saved_router_and_its_export_read_as_far_and_no_further(fitted, tmp_path):
    near, far = ("it was " * (words.WHOLE_TOKENS // part) for part in (8, 1))
    texts = [*TEXTS[400:420], "fee", near + "hotel " * 9, near, far + "hotel " * 9, far]
    fitted.router_.save(tmp_path / "router")
    expected = fitted.router_.answers(texts, 0).probabilities
    assert np.abs(expected[-4] - expected[-3]).max() > 0.1
    np.testing.assert_allclose(expected[-2], expected[-1], atol=1e-6)
    for other in (Router.load(tmp_path / "router"), fitted.router_.export(tmp_path / "served")):
        np.testing.assert_allclose(other.answers(texts, 0).probabilities, expected, atol=1e-3)


def test_the_top_head_takes_word_counts_only_if_they_say_more():
    random = np.random.default_rng(0)
    top, counts, noise = random.normal(size=(3, 2000, 3)).astype("f4")
    labels = (top + 0.5 * counts + random.gumbel(size=(2000, 3))).argmax(1)
    alike = np.ones(2000)
    assert words.top_mix(top, counts, labels, alike) == pytest.approx((1, 0.5), abs=0.12)
    assert words.top_mix(top, noise, labels, alike) == words.ALONE
