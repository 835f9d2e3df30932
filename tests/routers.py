"""Small routers whose inputs leave at many different layers."""

import numpy as np
from sklearn.linear_model import LogisticRegression

import tiny
from jouleroute import Router
from jouleroute.backbones import forward
from jouleroute.backbones.loading import load_model
from jouleroute.backbones.sources import ModelSpec
from jouleroute.models.heads import Heads
from jouleroute.models.words import Words

CLASSES = list(tiny.TOPICS)
TEXTS = [text for text, _ in tiny.tickets(400)]
PAIRS = list(zip(TEXTS, TEXTS[7:]))


def taught(folder, kind, gate, guarantee=None, pooling="mean", own=False, pairs=False, **options):
    """Its heads are fitted to the tickets. With `own`, the top one is the model's classifier."""
    spec = ModelSpec(tiny.save(folder, kind, CLASSES if own else None, **options))
    model, texts = load_model(spec, "cpu"), (PAIRS if pairs else TEXTS)[:90]
    found = forward.compute(model.backbone, model.backbone.tokenize(texts))
    layers = tuple(range(1, tiny.DEPTH + 1))
    fits = []
    for layer in layers[:-1] if own else layers:
        features = found[f"{pooling}.{layer}"]
        mean, spread = features.mean(0), features.std(0).mean()
        fit = LogisticRegression(C=0.3).fit((features - mean) / spread, np.arange(90) % 3)
        fits.append((fit.coef_ / spread, fit.intercept_ - fit.coef_ @ mean / spread))
    weight, bias = (np.array(part, "f4") for part in zip(*fits))
    heads = Heads(pooling, layers, weight, bias)
    return Router.from_model(model, heads, CLASSES, gate, guarantee, pairs=pairs)


def with_words(router, gate, texts=TEXTS, guarantee=None):
    """The same with a weak head 0, which the early heads add to their own logits."""
    ids = [row.own for row in router.model.backbone.tokenize(texts[:90])]
    (words,) = Words.fit(ids, np.arange(90) % 3, 3, [10])
    mix = np.array([[0.8, 0.5], [1.2, 0.2], [0.9, 0], [1, 0]], "f4")
    heads = router.heads.with_words(words, mix)
    return Router.from_model(router.model, heads, CLASSES, gate, guarantee, pairs=router.pairs)
