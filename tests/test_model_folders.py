"""Folders as people really save them: our logits are transformers' own, or we say why not."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
from jouleroute import EarlyExitClassifier, JouleRouteError
from jouleroute.backbones import reference, sources
from jouleroute.backbones.forward import compute
from jouleroute.backbones.loading import has_fingerprint, load_model, load_transformers
from jouleroute.backbones.sources import ModelSpec

CLASSES = ["no", "maybe", "yes"]
TEXTS = ["the plot <sku> was thin", "a", " ".join(tiny.sentences(12))]
LIMIT = 40
Classifier = transformers.AutoModelForSequenceClassification


def load(folder, **spec):
    return load_model(ModelSpec(str(folder), **{"max_tokens": LIMIT} | spec), "cpu")


def save(folder, model, tokenizer=None, **saving):
    model.save_pretrained(folder, **saving)
    if tokenizer:
        tokenizer.save_pretrained(folder)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def assert_same_logits(folder, model, tokenizer, limit=LIMIT):
    """`model` and `tokenizer` are the ones that were saved, so no loader of ours stands between."""
    loaded = load(folder)
    ours = compute(loaded.backbone, loaded.backbone.tokenize(TEXTS))["logits"]
    for row, text in enumerate(TEXTS):
        given = tokenizer(text, truncation=True, max_length=limit, return_tensors="pt")
        np.testing.assert_allclose(ours[row], model.eval()(**given).logits[0], atol=5e-5)
    return loaded


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("bert"), "bert", CLASSES, depth=2)


@pytest.fixture
def bert(original, tmp_path):
    """A classifier's folder to spoil, and the model and tokenizer in it."""
    folder = Path(shutil.copytree(original, tmp_path / "bert"))
    return folder, Classifier.from_pretrained(folder), tiny.tokenizer("bert")


def lora(**options):
    return peft.LoraConfig(**{"task_type": "SEQ_CLS", "init_lora_weights": False} | options)


def test_a_decoder_that_pads_with_the_eos_it_appends_is_read_before_it(tmp_path):
    model, tokenizer = tiny.build("llama", CLASSES, pad_token_id=2), tiny.tokenizer("roberta")
    loaded = assert_same_logits(save(tmp_path, model, tokenizer), model, tokenizer)
    assert reference.check(loaded, ["", *TEXTS]) < 1e-4
    edit(tmp_path / "config.json", pad_token_id=1)
    assert load(tmp_path).fingerprint != loaded.fingerprint  # heads would read another token


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_the_tokenizer_says_which_end_is_cut_and_where(kind, tmp_path):
    model, tokenizer = tiny.build(kind, CLASSES), tiny.tokenizer(kind)
    save(tmp_path, model, tokenizer)
    edit(tmp_path / "tokenizer_config.json", truncation_side="left", model_max_length=30)
    tokenizer.truncation_side = "left"
    backbone = assert_same_logits(tmp_path, model, tokenizer, limit=30).backbone
    huge, short = backbone.tokenize(["filler " * 2000 + TEXTS[2], TEXTS[2]])
    assert huge == short and huge.truncated


def test_a_prompts_text_keeps_its_end_where_the_tokenizer_says_so(tmp_path):
    tiny.save(tmp_path, "llama")
    edit(tmp_path / "tokenizer_config.json", truncation_side="left")
    backbone = load(tmp_path, prompt=tiny.PROMPT).backbone
    (row,) = backbone.tokenize([TEXTS[2]])
    kept = backbone.tokenizer.decode(row.ids[slice(*row.span)]).strip()
    assert row.truncated and 50 < len(kept) < len(TEXTS[2]) and TEXTS[2].endswith(kept)
    with pytest.raises(JouleRouteError, match="pair"):
        backbone.tokenize([("a", "b")])


def test_only_a_text_over_the_limit_is_marked_as_cut(original):
    backbone = load(original, max_tokens=5).backbone
    rows = backbone.tokenize(["the the", "the the the", "the the the the"])
    assert [(len(row.ids), row.truncated) for row in rows] == [(4, False), (5, False), (5, True)]
    with pytest.raises(JouleRouteError, match="max_tokens"):
        load(original, max_tokens=2)


@pytest.mark.parametrize("side", ["left", "right"])
def test_long_pairs_are_cut_as_transformers_cuts_them(side, original):
    backbone, tokenizer = load(original).backbone, tiny.tokenizer("bert")
    backbone.tokenizer.truncation_side = tokenizer.truncation_side = side
    texts = [TEXTS[2][:end] for end in (0, 20, 90, 300, 700, 704, None)]
    pairs = [(first, second) for first in texts for second in texts]
    theirs = tokenizer(*map(list, zip(*pairs)), truncation=True, max_length=LIMIT)
    ours = backbone.tokenize(pairs)
    assert [row.ids for row in ours] == theirs.input_ids
    assert [row.types for row in ours] == theirs.token_type_ids
    # Given whole, these two would take the tokenizer many gigabytes.
    (huge,) = backbone.tokenize([(TEXTS[2] * 100, TEXTS[2] * 100)])
    assert huge == ours[-1]


def test_a_tokenizer_with_no_fast_form(tmp_path):
    letters = sorted(set("".join(TEXTS)) - {" "})
    (tmp_path / "vocab.txt").write_text("".join(f"{x} 1\n{x}@@ 1\n" for x in letters))
    (tmp_path / "bpe.codes").touch()
    tokenizer = transformers.PhobertTokenizer(f"{tmp_path}/vocab.txt", f"{tmp_path}/bpe.codes")
    model = tiny.build("roberta", CLASSES)
    loaded = assert_same_logits(save(tmp_path, model, tokenizer), model, tokenizer)
    assert [row.truncated for row in loaded.backbone.tokenize(TEXTS)] == [False, False, True]
    assert reference.check(loaded, [("a", "b")]) < 1e-4


@pytest.mark.parametrize("saved", ["shards", "bin", "bfloat16"])
def test_the_weights_outrank_a_stale_architecture(saved, bert):
    folder, model, tokenizer = bert
    (folder / "model.safetensors").unlink()
    if saved == "bin":
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    elif saved == "shards":
        model.save_pretrained(folder, max_shard_size="50KB")
    else:
        model.bfloat16().save_pretrained(folder)
    edit(folder / "config.json", architectures=["BertForMaskedLM"])
    with pytest.warns(UserWarning, match="not as BertForMaskedLM"):
        loaded = assert_same_logits(folder, model.float(), tokenizer)
    assert loaded.source.classes == CLASSES
    as_plain = load_transformers(replace(loaded.source, classes=None))[2]
    assert has_fingerprint(loaded, as_plain) and not has_fingerprint(loaded, "0" * 64)


def test_label_names_may_count_from_one_and_are_dropped_if_they_do_not_fit(bert):
    folder = bert[0]
    edit(folder / "config.json", id2label={"3": "yes", "1": "no", "2": "maybe"})
    assert assert_same_logits(*bert).source.classes == CLASSES
    for names in ({"0": "no", "1": "yes"}, {"0": "only"}, {"0": "a", "2": "b", "5": "c"}):
        edit(folder / "config.json", id2label=names)
        with pytest.warns(UserWarning, match="does not fit its 3 outputs"):
            assert assert_same_logits(*bert).source.classes == ["LABEL_0", "LABEL_1", "LABEL_2"]


def test_a_head_that_is_not_used_is_named(bert, tmp_path):
    edit(bert[0] / "config.json", architectures=["BertForTokenClassification"])
    with pytest.warns(UserWarning, match=r"classifier.bias\) is not used"):
        assert sources.inspect(ModelSpec(str(bert[0]))).classes is None
    folder = Path(tiny.save(tmp_path / "setfit", "mpnet"))
    (folder / "model_head.pkl").write_text("unpickling this would fail")
    with pytest.warns(UserWarning, match=r"model_head.pkl\) is not used"):
        assert load(folder).backbone.classify is None


def test_a_trainers_folder_names_its_checkpoints(original, tmp_path):
    for step in (1000, 500):
        shutil.copytree(original, tmp_path / f"checkpoint-{step}")
    with pytest.raises(JouleRouteError, match="checkpoint-500, checkpoint-1000"):
        load(tmp_path)


def test_damaged_weights_and_pickled_objects_are_refused_by_name(bert):
    weights = bert[0] / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(JouleRouteError, match=r"model\.safetensors"):
        load(bert[0])
    weights.unlink()
    torch.save(bert[1], bert[0] / "pytorch_model.bin")
    with pytest.raises(JouleRouteError, match="other than tensors"):
        load(bert[0])


def test_an_encoder_takes_no_prompt(original):
    with pytest.raises(JouleRouteError, match="prompt"):
        load(original, prompt=tiny.PROMPT)


def test_ids_that_the_model_has_no_row_for_are_refused(tmp_path):
    model, tokenizer = tiny.build("bert", vocab_size=900, type_vocab_size=1), tiny.tokenizer("bert")
    tokenizer.add_tokens(["<sku>"])
    backbone = load(save(tmp_path, model, tokenizer)).backbone
    assert backbone.tokenize(["the plot"])
    for text, cause in (("the <sku>", "<sku>"), (("a", "b"), "pair")):
        with pytest.raises(JouleRouteError, match=cause):
            backbone.tokenize([text])


@pytest.mark.parametrize("grown", [False, True])
def test_an_adapters_tokenizer_embeddings_and_bin_weights_survive_a_copy(grown, bert, tmp_path):
    _, model, tokenizer = bert
    tokenizer.add_tokens([*(f"<spare{i}>" for i in range(20 * grown)), "<sku>"])
    if grown:
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
    adapted, folder = peft.get_peft_model(model, lora()), tmp_path / "adapter"
    save(folder, adapted, tokenizer, save_embedding_layers=grown, safe_serialization=grown)
    (folder / "optimizer.pt").touch()
    first = assert_same_logits(folder, adapted, tokenizer)
    sources.copy_adapter(folder, tmp_path / "copy")
    assert not (tmp_path / "copy" / "optimizer.pt").exists()
    copy = assert_same_logits(tmp_path / "copy", adapted, tokenizer)
    assert copy.fingerprint == first.fingerprint and reference.check(copy, TEXTS) < 1e-4


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
@pytest.mark.parametrize(
    "settings",
    [
        lora(use_dora=True),
        lora(use_rslora=True, bias="all", target_modules=["word_embeddings", "query"]),
        lora(task_type=None, modules_to_save=["classifier", "pooler"]),
        peft.IA3Config(task_type="SEQ_CLS", init_ia3_weights=False),
    ],
    ids=["dora", "embeddings", "no task", "ia3"],
)
def test_other_kinds_of_adapter(settings, bert, tmp_path):
    adapted = peft.get_peft_model(bert[1], settings)
    with torch.no_grad():
        for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
            weight += 0.05 * torch.randn_like(weight)
    folder = save(tmp_path / "adapter", adapted, save_embedding_layers=False)
    assert_same_logits(folder, adapted, bert[2])


def test_an_adapter_must_hold_whatever_its_base_lacks(tmp_path):
    """peft saves DeBERTa's classifier and not the pooler under it, which was random."""
    base = tiny.save(tmp_path / "base", "deberta-v2", depth=2)
    model = Classifier.from_pretrained(base, num_labels=3)
    adapted = peft.get_peft_model(model, lora(modules_to_save=["pooler"]))
    folder = save(tmp_path / "adapter", adapted)
    assert_same_logits(folder, adapted, tiny.tokenizer("deberta-v2"))
    weights = load_file(folder / sources.ADAPTER_WEIGHTS)
    kept = {name: tensor for name, tensor in weights.items() if "pooler" not in name}
    save_file(kept, folder / sources.ADAPTER_WEIGHTS)
    with pytest.raises(JouleRouteError, match="no usable weights for pooler"):
        load(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"task_type": "TOKEN_CLS"}, "TOKEN_CLS"),
        ({"base_model_name_or_path": "/gone/base"}, "--model BASE"),
        ({"r": 3}, "does not fit"),
    ],
)
def test_an_adapter_that_cannot_run_says_why(change, cause, bert, tmp_path):
    folder = save(tmp_path / "adapter", peft.get_peft_model(bert[1], lora()))
    edit(folder / sources.ADAPTER_CONFIG, **change)
    with pytest.raises(JouleRouteError, match=cause):
        load(folder)


def test_an_adapter_that_peft_merges_wrongly_is_refused(bert, tmp_path):
    adapted = peft.get_peft_model(bert[1], lora(layer_replication=[(0, 2), (1, 2)]))
    with pytest.raises(JouleRouteError, match="merging it changes its answers"):
        load(save(tmp_path / "adapter", adapted))


def wrong_end(backbone):
    backbone.tokenizer.truncation_side = "left"


def another_token(backbone):
    backbone.tokenizer.add_tokens(["plot was"])


def no_types(backbone):
    backbone.tokenizer.model_input_names = ["input_ids"]


def broken_head(backbone):
    backbone.classify = lambda pooled: pooled[:, :3]


def wrong_pooling(backbone):
    backbone.summary = "mean"


@pytest.mark.parametrize("fault", [wrong_end, another_token, no_types, broken_head, wrong_pooling])
def test_the_self_check_catches_a_fault_anywhere_from_text_to_logits(fault, original):
    model, texts = load(original), ["the plot was thin", ("a", "b")]
    assert reference.check(model, texts) < 1e-4
    fault(model.backbone)
    with pytest.raises(JouleRouteError, match=r"differs? from transformers"):
        reference.check(model, texts)


def test_a_sentence_transformers_folder_gives_its_length_and_its_prompt(tmp_path):
    folder = tiny.save(tmp_path / "model", "bert")
    (tmp_path / "model/sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    prompts = {"prompts": {"query": "the plot: ", "other": "x"}, "default_prompt_name": "query"}
    (tmp_path / "model/config_sentence_transformers.json").write_text(json.dumps(prompts))
    texts, labels = map(list, zip(*tiny.tickets(200)))
    texts[0] *= 20
    router = EarlyExitClassifier(folder, tolerance=0.2).fit(texts, labels).router_
    plain = transformers.AutoTokenizer.from_pretrained(folder)
    expected = plain([f"the plot: {t}" for t in texts[:5]], truncation=True, max_length=20)
    assert [row.ids for row in router.model.backbone.tokenize(texts[:5])] == expected.input_ids
    served = router.export(tmp_path / "served")
    assert [one.label for one in served(texts)] == [one.label for one in router(texts)]
    assert load_model(ModelSpec(folder, max_tokens=50), "cpu").backbone.max_tokens == 50
    stored = ModelSpec.from_json({"name": folder, "max_tokens": 256})
    assert load_model(stored, "cpu").backbone.tokenize(["a"])[0].ids == plain("a").input_ids
