"""Texts with no token that the model knows, and heads on a sentence embedding."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import tiny
from jouleroute import Gate, Router
from jouleroute.backbones import tokenizing
from jouleroute.backbones.loading import load_model
from jouleroute.backbones.sources import ModelSpec
from jouleroute.models import features
from jouleroute.models.heads import Heads
from routers import CLASSES, TEXTS, taught

pytestmark = pytest.mark.filterwarnings("ignore:.*certified")
WORDS = sorted({word for text in TEXTS for word in text.split()})
UNREADABLE, READABLE = ["", "🙂", "สวัสดี 🙂 ครับ"], ["refund", "🙂 hotel"]
SHARES = np.array([0.9, 0.07, 0.03])


def with_unknowns(style):
    """A tokenizer that knows only the tickets' words."""
    marks = ["<s>", "<pad>", "</s>", "<unk>"]
    if style == "wordpiece":
        vocabulary = {word: number for number, word in enumerate(marks + WORDS)}
        inner = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
        inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        pieces = [*marks, "▁", *(f"▁{word}" for word in WORDS)]
        inner = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
        inner.pre_tokenizer = pre_tokenizers.Metaspace()
    inner.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    names = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), marks))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **names)


@pytest.fixture(params=["wordpiece", "sentencepiece"])
def tokenizer(request, monkeypatch):
    made = with_unknowns(request.param)
    monkeypatch.setattr(tiny, "tokenizer", lambda kind: made)
    return made


def test_a_text_or_a_pair_is_unreadable_if_no_token_is_known(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "SHARD_ROWS", 2)
    model = load_model(ModelSpec(tiny.save(tmp_path, "bert")), "cpu")
    found = features.extract(model, [*UNREADABLE, *READABLE, ("🙂", ""), ("🙂", "fee")])
    expected = [True, True, True, False, False, True, False]
    assert found.unreadable.tolist() == expected
    assert [flag for _, shard in found.by_shard() for flag in shard.unreadable] == expected


@pytest.mark.parametrize("prompt", [None, tiny.PROMPT])
def test_a_decoders_prompt_does_not_make_a_text_readable(tmp_path, monkeypatch, prompt):
    made = with_unknowns("sentencepiece")
    made.chat_template = "the {{ messages[0].content }} plot"
    monkeypatch.setattr(tiny, "tokenizer", lambda kind: made)
    backbone = load_model(ModelSpec(tiny.save(tmp_path, "llama"), prompt=prompt), "cpu").backbone
    found = backbone.unreadable(backbone.tokenize(UNREADABLE + READABLE))
    assert found.tolist() == [True, True, True, False, False]


def test_the_unknown_share_counts_no_marks(tokenizer):
    assert tokenizing.unknown_share(tokenizer, ["the 🙂 fee", ("ครับ", "hotel"), ""]) == 2 / 5
    assert tokenizing.unknown_share(tokenizer, [""]) == 0


@pytest.mark.parametrize(("threshold", "layer"), [(0.6, 1), (0.2, tiny.DEPTH)])
def test_every_engine_answers_it_with_the_shares(tokenizer, tmp_path, threshold, layer):
    gate, texts = Gate("entropy", threshold), TEXTS[:20] + UNREADABLE  # the shares' entropy is 0.39
    before = taught(tmp_path / "model", "bert", gate, own=True)
    heads, spec = replace(before.heads, shares=SHARES), before.model.source.spec
    live = [
        Router.from_model(load_model(spec, "cpu", p), heads, CLASSES, gate)
        for p in ("float32", "int8")
    ]
    exports = [live[0].export(tmp_path / p, p) for p in ("float32", "int8")]
    for router in live + exports:
        probabilities, layers = router.answers(texts)
        np.testing.assert_allclose(probabilities[20:], [SHARES] * 3, atol=1e-6)
        assert layers[20:].tolist() == [layer] * 3
    unchanged = before.answers(texts).probabilities
    assert not np.allclose(unchanged[20], SHARES, atol=0.01)
    for router in (live[0], exports[0]):
        np.testing.assert_allclose(router.answers(texts)[0][:20], unchanged[:20], atol=1e-4)


def test_unit_pooling_is_the_sentence_embedding_cached_live_and_exported(tmp_path):
    folder, texts = tiny.save(tmp_path / "model", "bert"), TEXTS[:12]
    model, theirs = load_model(ModelSpec(folder), "cpu"), tiny.build("bert")
    with torch.no_grad():
        ids = model.backbone.tokenizer(texts).input_ids
        means = np.stack([theirs(torch.tensor([row]))[0][0].mean(0) for row in ids])
    embeddings = means / np.linalg.norm(means, axis=1, keepdims=True)
    cached = features.extract(model, texts).layer("unit", tiny.DEPTH)
    np.testing.assert_allclose(cached, embeddings, atol=1e-5)

    weight = np.random.default_rng(0).normal(size=(1, 3, 32)).astype("f4")
    router = Router.from_model(
        model, Heads("unit", (tiny.DEPTH,), weight, np.ones((1, 3), "f4")), CLASSES
    )
    expected = torch.tensor(embeddings @ weight[0].T).softmax(1)
    for one in (router, router.export(tmp_path / "export")):
        np.testing.assert_allclose(one.answers(texts).probabilities, expected, atol=1e-4)
