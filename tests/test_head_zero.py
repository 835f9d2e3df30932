"""Head 0, and a threshold for each head: in replay, live, and in the graph."""

from itertools import chain, pairwise, product

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import tiny
from jouleroute import Gate, JouleRouteError, Router, replay
from jouleroute.data.task import Rows
from jouleroute.exits.outputs import Outputs
from jouleroute.exits.selection import Certificate, ClassGuard, grid
from jouleroute.exits.shapes import Tuning
from jouleroute.measure.latency import counting_blocks
from jouleroute.models import heads, words
from jouleroute.models.features import extract
from jouleroute.models.words import Words, factors
from jouleroute.routing import certifying
from routers import CLASSES, PAIRS, TEXTS, taught, with_words

pytestmark = pytest.mark.filterwarnings("ignore:This export is uncertified")
SHAPED = Gate("entropy", 0.5, shape=(1.2, 0.6, 0, 1.5, 0))


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    return with_words(taught(tmp_path_factory.mktemp("model"), "bert", Gate("entropy", 0)), SHAPED)


@pytest.mark.parametrize("classes", [2, 4])
def test_head_0_is_scikit_learns_tfidf_of_tokens_and_their_pairs(classes):
    random = np.random.default_rng(0)
    labels = np.arange(400) % classes
    ids = [random.integers(0, 3 + label, random.integers(1, 12)).tolist() for label in labels]
    size = words.FEWEST_ROWS

    def place(first, second):
        return ((first + 1) * 1_000_003 + second) * 48_271 % (2**31 - 1) % size

    tokens = [[place(-1, token) for token in row] for row in ids]
    pairs = [[place(*pair) for pair in pairwise(row)] for row in ids]
    assert {*chain(*tokens)}.isdisjoint(chain(*pairs))
    counter = TfidfVectorizer(
        analyzer=list, lowercase=False, sublinear_tf=True, norm=None, vocabulary=range(size)
    )
    counter.fit([a + b for a, b in zip(tokens, pairs)])
    features = normalize(counter.transform(tokens) + counter.transform(pairs) / 2)
    theirs = LogisticRegression(C=10, tol=1e-8, max_iter=999).fit(features, labels)
    (ours,) = Words.fit(ids, labels, classes, [10])
    found = softmax(ours.logits(ids), axis=1)
    np.testing.assert_allclose(found, theirs.predict_proba(features), atol=0.01)


def test_it_never_gives_a_class_that_it_has_not_seen():
    (head,) = Words.fit([[1, 2]] * 3 + [[7, 8, 1]] * 9, np.repeat([0, 2], [3, 9]), 3, [100])
    assert head.logits([[1, 2], [7, 8, 1], [99]]).argmax(1).tolist() == [0, 2, 2]


def test_what_one_customer_repeats_cannot_be_read_out_of_it():
    """An attacker knows the first token of a name, and looks for the one that follows it."""
    random = np.random.default_rng(0)
    ids = (1000 + random.zipf(1.2, (3000, 15)) % 29_000).tolist()
    for row in ids[:5]:
        row += [20_001, 20_002, 20_003]
    (head,) = Words.fit(ids, np.arange(3000) % 3, 3, [10])
    assert head.terms is None
    guesses = head.features([[20_001, token] for token in range(1000, 30_000)])
    in_five_texts = head.idf <= 1 + np.log(3001 / 6) + 1e-6
    plausible = (guesses.astype(bool) @ in_five_texts.astype(int)) == guesses.astype(bool).sum(1)
    assert plausible[20_002 - 1000] and plausible.sum() > 5000


def test_factors_recover_how_two_sets_of_logits_were_added():
    random = np.random.default_rng(0)
    parts = random.normal(size=(2, 20_000, 3)).astype("f4")
    targets = (1.5 * parts[0] + 0.5 * parts[1] + random.gumbel(size=(20_000, 3))).argmax(1)
    assert factors(parts, targets, np.ones(20_000)) == pytest.approx([1.5, 0.5], abs=0.05)


def test_a_shape_multiplies_each_heads_threshold():
    logits = np.log([[[0.9, 0.1]] * 3])  # an entropy of 0.325 at every head
    outputs = Outputs.from_logits(logits, layers=[0, 1, 2])
    left = [replay(outputs, Gate("entropy", t, shape=(1, 2, 0))).layer for t in (0.16, 0.17, 0.33)]
    assert np.ravel(left).tolist() == [2, 1, 0]
    with pytest.raises(JouleRouteError, match="shape for 2 heads cannot gate 3"):
        replay(outputs, Gate("entropy", 1, shape=(1, 1)))
    with pytest.raises(JouleRouteError, match="Only an entropy gate"):
        Gate("confidence", 1, shape=(1, 1))


def test_the_limit_below_the_top_is_the_best_that_any_search_finds():
    random = np.random.default_rng(0)
    entropy = np.c_[random.random(40), np.zeros(40)]
    risk = np.c_[entropy[:, 0] ** 3 * random.random(40), np.zeros(40)]
    tuning = Tuning(np.array([1, 6]), entropy, risk, 2, np.inf)

    def cost(limit):
        return np.where(entropy[:, 0] < limit, 1 + 30 * risk[:, 0], 6).sum()

    assert cost(tuning.at_price(30)[0]) == min(map(cost, np.linspace(0, 1.01, 2000))) < cost(2)


def test_a_head_that_is_sure_and_wrong_is_held_back_and_one_that_is_unsure_and_right_let_go():
    def rows(seed):
        random = np.random.default_rng(seed)
        top = random.choice([-1.0, 1.0], 3000)
        margins = [6 * (top + random.normal(size=3000)), top * random.uniform(0.2, 1, 3000), top]
        logits = np.stack(margins, 1)[..., None] * [0, 1]
        return Outputs.from_logits(logits, layers=[1, 2, 12])

    def certified(shape):
        counts = Certificate.count(rows(1), "entropy", grid("entropy", 2, 3), shape=shape)
        return replay(rows(2), Gate("entropy", counts.threshold(0.02), shape=shape))

    tuning = Tuning.of(rows(0), 2, guarded=False)
    layers, shape = tuning.shape(0.008)
    assert layers < 2.5 < 5 < tuning.one_threshold(0.008)
    assert certified(shape).layer.mean() < 2.5 < 5 < certified(()).layer.mean()
    assert certified(shape).disagrees.mean() < 0.02


def test_no_head_of_a_shape_may_leave_on_the_classes_shares_alone():
    gates = [Gate("entropy", t, shape=(0.1, 4, 0.1, 0)) for t in (0, 0.005, 0.006)]
    counts = Certificate.of(gates, np.zeros((3, 298), bool), np.zeros(298, int), ClassGuard(2))
    assert counts.threshold(0.02) == 0.005  # 1 in 300 has an entropy of 0.0223


def test_live_is_the_replay_and_a_text_that_leaves_at_head_0_runs_nothing(router, monkeypatch):
    outputs = heads.score([router.heads], extract(router.model, TEXTS), Rows.numbered(TEXTS))
    left, backbone, embedded = replay(outputs, SHAPED), router.model.backbone, []
    embed = backbone.embed
    monkeypatch.setattr(
        backbone, "embed", lambda i, c: embedded.append(len(c.lengths)) or embed(i, c)
    )
    with counting_blocks(backbone) as counts:
        probabilities, layers = router.answers(TEXTS)
    assert set(layers) == {0, 1, 3, 4} and layers.tolist() == left.layer[0].tolist()
    assert probabilities.argmax(1).tolist() == left.prediction[0].tolist()
    assert sum(counts) == layers.sum() and sum(embedded) == (layers > 0).sum()

    full, thresholds = outputs.prediction[0, :, -1], certifying.thresholds_of(router)
    expected = Certificate.count(outputs, "entropy", thresholds, None, ClassGuard(3), SHAPED.shape)
    assert certifying.count(router, TEXTS, full)[0] == expected


@pytest.mark.parametrize(("kind", "pairs"), list(product(["bert", "roberta"], [False, True])))
def test_the_export_answers_as_the_saved_router_in_any_batch(kind, pairs, tmp_path):
    texts = PAIRS if pairs else ["", "fee fee fee fee hotel fee fee", "東京 🙂", *TEXTS]
    plain = taught(tmp_path / "model", kind, Gate("entropy", 0), own=pairs, pairs=pairs)
    with_words(plain, SHAPED, PAIRS if pairs else TEXTS).save(tmp_path / "router")
    router = Router.load(tmp_path / "router")
    expected, served = router.answers(texts, 0.7), router.export(tmp_path / "served")
    found = served.answers(texts, 0.7)
    assert found.layer.tolist() == expected.layer.tolist() and {0, 1} < set(found.layer)
    np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=1e-4)
    int8 = router.export(tmp_path / "int8", "int8")
    alone = [int8([text], 0.7)[0] for text in texts[:40]]
    assert [one[:2] for one in int8(texts, 0.7)[:40]] == [one[:2] for one in alone]


def test_tfidf_alone_and_a_cascade_export_and_the_first_holds_no_layer(router, tmp_path):
    cascade = router.heads.top_only().with_words(router.heads.words)
    for name, chosen in {"alone": cascade.only(0), "cascade": cascade}.items():
        one = Router.from_model(router.model, chosen, CLASSES, Gate("entropy", 0.6))
        found, expected = one.export(tmp_path / name).answers(TEXTS), one.answers(TEXTS)
        assert (
            set(found.layer) == set(chosen.layers) == ({0} if name == "alone" else {0, tiny.DEPTH})
        )
        np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=1e-4)
    alone, both = ((tmp_path / name / "model.onnx").stat().st_size for name in ("alone", "cascade"))
    assert alone < both / 10
