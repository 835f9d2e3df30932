"""The packed forward pass against transformers' own."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import tiny
from jouleroute import JouleRouteError
from jouleroute.backbones import linear, reference, sources
from jouleroute.backbones.architectures import ARCHITECTURES
from jouleroute.backbones.decoder import Decoder
from jouleroute.backbones.encoder import Encoder
from jouleroute.backbones.forward import Live
from jouleroute.backbones.loading import load_model
from jouleroute.backbones.packing import cut
from jouleroute.backbones.sources import ModelSpec
from jouleroute.models import features

# A leading space or line break, or none, changes how tokens merge at the prompt's boundary.
TEXTS = [*tiny.sentences(12), "a", " the spaced", "\nnew line", "?!", "naïve 🙂", ""]
CLASSES = ["no", "maybe", "yes"]
LIMIT, LONG = 100, " ".join(tiny.sentences(12))
HARD = [
    *TEXTS[8:-1],
    " " * 7000 + "after a long gap",
    LONG,
    (LONG, LONG[:500]),
    "a <pad> inside, and at the end <pad> too",
    ("is it good?", "it is"),
    ("short", LONG),
    "?",
]


def ours(spec, texts=TEXTS):
    backbone = load_model(spec, "cpu").backbone
    return features.compute(backbone, backbone.tokenize(texts))


@torch.no_grad()
def theirs(model, ids):
    return model(torch.tensor([ids]), output_hidden_states=True)


@pytest.fixture(scope="module", params=tiny.ENCODERS + tiny.DECODERS)
def classifier(request, tmp_path_factory):
    """Each architecture's folder, as transformers loads it and as we do."""
    folder = tiny.save(tmp_path_factory.mktemp("model"), request.param, CLASSES)
    return (
        transformers.AutoModelForSequenceClassification.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
        load_model(ModelSpec(folder, max_tokens=LIMIT), "cpu").backbone,
    )


def raw(tokenizer, text):
    sides = [[text]] if isinstance(text, str) else [[side] for side in text]
    return tokenizer(*sides, truncation=True, max_length=LIMIT, return_tensors="pt")


@torch.no_grad()
def test_every_layer_and_the_classifier_match_transformers(classifier):
    model, tokenizer, backbone = classifier
    found = features.compute(backbone, backbone.tokenize(HARD))
    for row, text in enumerate(HARD):
        output = model(**raw(tokenizer, text), output_hidden_states=True)
        np.testing.assert_allclose(found["logits"][row], output.logits[0], atol=2e-5)
        for layer in range(1, tiny.DEPTH + 1):
            states = output.hidden_states[layer][0]
            if model.config.model_type in tiny.ENCODERS:
                expected = {"first": states[0], "mean": states.mean(0)}
            else:
                expected = {"last": states[-1], "mean": states[1:].mean(0)}
            for pooling, vector in expected.items():
                np.testing.assert_allclose(found[f"{pooling}.{layer}"][row], vector, atol=3e-5)


def leaving_by_turns(backbone, inputs, chunk_tokens):
    """Each layer's answers by row, while about a third of the rows leave after each."""
    chance, answers = np.random.default_rng(len(inputs)), []
    with torch.inference_mode():
        live = Live(backbone, inputs, chunk_tokens)
        while len(live.rows) and live.layer < backbone.depth:
            live.advance()
            answers += [
                live.rows,
                live.read(backbone.summary, backbone.classify),
                live.read("mean"),
            ]
            live.keep(chance.random(len(live.rows)) < 0.7)
    return answers


def test_rounded_shapes_give_the_same_answers(classifier, monkeypatch):
    backbone = classifier[2]
    inputs = backbone.tokenize(HARD)
    exact = leaving_by_turns(backbone, inputs, 80)  # some rows are longer than a chunk
    monkeypatch.setattr(backbone, "rounds_shapes", True)
    assert any(chunk.size > chunk.tokens for chunk in Live(backbone, inputs, 80).chunks)
    for chunk_tokens in (80, 8192):
        rounded = leaving_by_turns(backbone, inputs, chunk_tokens)
        for found, expected in zip(rounded, exact, strict=True):
            np.testing.assert_allclose(found, expected, atol=3e-5)


class Shapes(TorchDispatchMode):
    """Each operation with its inputs' shapes: what MPS compiles a graph for."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and operation is not torch.ops.aten.to.dtype_layout:
            shapes = (x.shape for x in tree_leaves(args) if isinstance(x, torch.Tensor))
            self.seen.add((operation, *shapes))
        return operation(*args, **kwargs or {})


def test_fresh_text_brings_few_new_shapes_once_they_are_rounded(tmp_path):
    backbone = load_model(ModelSpec(tiny.save(tmp_path, "bert", CLASSES)), "cpu").backbone
    inputs, new = backbone.tokenize([text for text, _ in tiny.tickets(1600)]), {}
    for backbone.rounds_shapes in (False, True):
        with Shapes() as shapes:
            counts = []
            for start in range(0, len(inputs), 100):
                leaving_by_turns(backbone, inputs[start : start + 100 - start // 100], 8192)
                counts.append(len(shapes.seen))
        new[backbone.rounds_shapes] = counts[-1] - counts[7]
    assert new[False] > 300 and new[True] < new[False] / 20


@pytest.mark.parametrize("rounded", [False, True])
def test_gradients_through_live_match_transformers(classifier, rounded):
    model, tokenizer, _ = classifier
    wrap = Encoder if model.config.model_type in tiny.ENCODERS else Decoder
    backbone = wrap(
        model, tokenizer, LIMIT, lambda *linears: lambda x: torch.cat([f(x) for f in linears], -1)
    )
    backbone.rounds_shapes, texts, weights = rounded, HARD[-4:], list(model.parameters())
    live = Live(backbone, backbone.tokenize(texts), 1024)
    for _ in range(backbone.depth):
        live.advance()
    losses = (
        backbone.classify(live.pool(backbone.summary)).square().sum(),
        sum(model(**raw(tokenizer, text)).logits.square().sum() for text in texts),
    )
    found, expected = (torch.autograd.grad(one, weights, materialize_grads=True) for one in losses)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)


def test_the_table_names_every_linear_of_a_block_and_counts_their_arithmetic(classifier):
    model, _, backbone = classifier
    row = ARCHITECTURES[model.config.model_type]
    layer = model.base_model.get_submodule(row.layers)[0]
    linears = {name: m for name, m in layer.named_modules() if isinstance(m, torch.nn.Linear)}
    assert sorted([*row.qkv, row.mix, *row.up, row.down]) == sorted(linears)
    with FlopCounterMode(display=False) as counter:
        for module in linears.values():
            module(torch.zeros(1, module.in_features))
    assert backbone.operations == counter.get_total_flops()


def test_every_architecture_has_a_tiny_model():
    assert set(ARCHITECTURES) == {*tiny.ENCODERS, *tiny.DECODERS}


def test_modernberts_classifier_may_read_the_first_token(tmp_path):
    folder = tiny.save(tmp_path, "modernbert", CLASSES, classifier_pooling="cls")
    model = load_model(ModelSpec(folder), "cpu")
    assert model.backbone.summary == "first" and reference.check(model, TEXTS[:2]) < 1e-4


@pytest.mark.parametrize(("kind", "prompt"), [("modernbert", None), ("qwen3", tiny.PROMPT)])
def test_threads_share_one_model(kind, prompt, tmp_path):
    spec = ModelSpec(tiny.save(tmp_path, kind, CLASSES, depth=2), prompt=prompt, max_tokens=20)
    backbone, texts = load_model(spec, "cpu").backbone, [LONG, "a"]
    alone = backbone.tokenize(texts)
    logits = features.compute(backbone, alone)["logits"]
    with ThreadPoolExecutor(4) as pool:
        assert all(found == alone for found in pool.map(backbone.tokenize, [texts] * 200))
        for found in pool.map(features.compute, [backbone] * 20, [alone] * 20):
            np.testing.assert_allclose(found["logits"], logits, atol=1e-6)


@pytest.mark.parametrize("kind", tiny.DECODERS)
def test_a_cached_prefix_gives_the_whole_prompts_states(kind, tmp_path):
    spec = ModelSpec(tiny.save(tmp_path, kind), prompt=tiny.PROMPT)
    model = transformers.AutoModel.from_pretrained(tmp_path)
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(tmp_path), ours(spec)
    inputs = load_model(spec, "cpu").backbone.tokenize(TEXTS)
    assert len({row.shared for row in inputs}) > 1, "no text merged across the boundary"
    assert min(row.shared for row in inputs) > 20
    for row, text in enumerate(TEXTS):
        turn = [{"role": "user", "content": tiny.PROMPT.format(text=text)}]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        request = slice(*(inputs[row].shared + end for end in inputs[row].span))
        assert not text or tokenizer.decode(ids[request]).strip() == text.strip()
        for layer, states in enumerate(theirs(model, ids).hidden_states[1:], 1):
            np.testing.assert_allclose(found[f"last.{layer}"][row], states[0, -1], atol=2e-5)
            np.testing.assert_allclose(
                found[f"mean.{layer}"][row], states[0, request].mean(0), atol=2e-5
            )


@pytest.mark.parametrize(("kind", "prompt"), [("bert", None), ("qwen2", tiny.PROMPT)])
def test_the_padded_attention_that_gpus_use_agrees(kind, prompt, tmp_path, monkeypatch):
    spec = ModelSpec(tiny.save(tmp_path, kind), prompt=prompt)
    exact = ours(spec)
    monkeypatch.setattr(torch, "is_grad_enabled", lambda: True)
    monkeypatch.setattr(linear, "has_onednn", lambda: False)
    backbone = load_model(spec, "cpu").backbone
    groups = Live(backbone, backbone.tokenize(TEXTS), 1024).chunks[0].groups
    assert any(group.real is not None for group in groups)
    for name, padded in ours(spec).items():
        np.testing.assert_allclose(padded, exact[name], atol=2e-5)
    backbone.rounds_shapes = True
    for name, rounded in features.compute(backbone, backbone.tokenize(TEXTS)).items():
        np.testing.assert_allclose(rounded, exact[name], atol=2e-5)


@pytest.mark.filterwarnings("ignore:.*missing adapter keys")
@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "llama"])
def test_a_peft_adapter_on_a_plain_model_matches_peft(kind, tmp_path):
    base = tiny.save(tmp_path / "base", kind)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    config = peft.LoraConfig(
        task_type="SEQ_CLS", target_modules="all-linear", init_lora_weights=False
    )
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    found, tokenizer = (
        ours(ModelSpec(str(tmp_path / "adapter"))),
        transformers.AutoTokenizer.from_pretrained(base),
    )
    for row, text in enumerate(TEXTS[:5]):
        expected = theirs(adapted, tokenizer(text).input_ids).logits[0]
        np.testing.assert_allclose(found["logits"][row], expected, atol=5e-5)
    with pytest.raises(JouleRouteError, match="does not fit"):
        other = "qwen2" if kind == "bert" else "bert"
        load_model(
            ModelSpec(tiny.save(tmp_path / "other", other), adapter=str(tmp_path / "adapter"))
        )


@pytest.mark.parametrize(("kind", "prompt"), [("roberta", None), ("llama", tiny.PROMPT)])
def test_a_long_text_is_cut_and_marked_and_the_prompt_survives(kind, prompt, tmp_path):
    backbone = load_model(ModelSpec(tiny.save(tmp_path, kind), prompt=prompt), "cpu").backbone
    short, long = backbone.tokenize(["the film", "the film " * 5000])
    assert (short.truncated, long.truncated) == (False, True)
    assert long.span[1] - long.span[0] <= 130 and long.ids[-1] == short.ids[-1]
    assert np.isfinite(features.compute(backbone, [long])["mean.4"]).all()


@pytest.mark.skipif(not linear.has_onednn(), reason="int8 needs an x86 CPU")
@pytest.mark.parametrize("arithmetic", ["int8", "int8-7bit"])
def test_int8_is_close_and_ignores_neighbours(arithmetic):
    if arithmetic == "int8":
        arithmetic = linear.arithmetic("int8", "cpu")
    torch.manual_seed(0)
    x, weight, bias = torch.randn(20, 64), torch.randn(48, 64), torch.randn(48)
    x[0] *= 1000
    multiply, exact = linear.kernel(weight, bias, arithmetic), x @ weight.T + bias
    assert ((multiply(x) - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.03
    torch.testing.assert_close(multiply(x)[5:6], multiply(x[5:6]), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "architecture gpt2"),
        ({"problem_type": "multi_label_classification"}, "multi-label"),
        ({"problem_type": "regression"}, "regression"),
        ({"id2label": {"0": "score"}}, "regression"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "its own code"),
        ({"use_sliding_window": True}, "sliding-window"),
        ({"model_type": None}, "no model_type"),
        ({"model_type": "deberta-v2", "relative_attention": True}, "share_att_key"),
        ({"model_type": "llama", "rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"model_type": "llama", "is_causal": False}, "both ways"),
    ],
)
def test_what_cannot_run_is_refused_from_its_config_alone(change, cause, tmp_path):
    config = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(JouleRouteError, match=cause):
        sources.inspect(ModelSpec(str(tmp_path)))


def test_a_language_models_adapter_is_merged(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "base", "qwen3"))
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    adapted = load_model(ModelSpec(str(tmp_path / "adapter"), prompt=tiny.PROMPT), "cpu")
    assert reference.check(adapted, TEXTS[:2]) < 1e-4


def test_qwens_published_config_is_accepted(tmp_path):
    """It sets a window size that it does not use, and has seven query heads to each key head."""
    window = {"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 1}
    shape = {
        "hidden_size": 56,
        "num_attention_heads": 14,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
    folder = tiny.save(tmp_path, "qwen2", **window, **shape)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS[0]).input_ids
    expected = theirs(transformers.AutoModel.from_pretrained(folder), ids).last_hidden_state[0, -1]
    np.testing.assert_allclose(ours(ModelSpec(folder))["last.4"][0], expected, atol=2e-5)


def test_the_fingerprint_follows_the_weights_and_not_the_files(tmp_path):
    first = load_model(ModelSpec(tiny.save(tmp_path / "a", "bert"))).fingerprint
    folder = Path(tiny.save(tmp_path / "b", "bert"))
    (folder / "model.safetensors").unlink()
    torch.save(tiny.build("bert").state_dict(), folder / "pytorch_model.bin")
    assert load_model(ModelSpec(str(folder))).fingerprint == first
    assert load_model(ModelSpec(tiny.save(tmp_path / "c", "bert", seed=1))).fingerprint != first


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    tiny.build("bert").save_pretrained(tmp_path)
    with pytest.raises(JouleRouteError, match="tokenizer"):
        load_model(ModelSpec(str(tmp_path)))


@pytest.mark.parametrize(("kind", "prompt"), [("roberta", None), ("qwen2", tiny.PROMPT)])
def test_the_notebooks_check_catches_a_wrong_forward_pass(kind, prompt, tmp_path):
    model = load_model(ModelSpec(tiny.save(tmp_path, kind), prompt=prompt), "cpu")
    assert reference.check(model, TEXTS) < 1e-4
    model.backbone.blocks.reverse()
    with pytest.raises(JouleRouteError, match="differs from transformers"):
        reference.check(model, TEXTS)


@pytest.mark.parametrize(
    ("kind", "prompt"),
    [
        ("bert", None),
        ("mpnet", None),
        ("deberta-v2", None),
        ("modernbert", None),
        ("qwen3", tiny.PROMPT),
    ],
)
def test_the_half_precision_meant_for_gpus_is_close(kind, prompt, tmp_path, monkeypatch):
    spec = ModelSpec(tiny.save(tmp_path, kind, CLASSES), prompt=prompt)
    exact = ours(spec)
    monkeypatch.setattr(linear, "arithmetic", lambda precision, device: precision)
    monkeypatch.setattr(linear, "has_onednn", lambda: False)
    backbone = load_model(spec, "cpu", "float16").backbone
    backbone.rounds_shapes = True
    for name, half in features.compute(backbone, backbone.tokenize(TEXTS)).items():
        np.testing.assert_allclose(half, exact[name], atol=0.03)


def test_cut_keeps_to_the_budget_unless_one_row_is_over_it():
    assert list(cut([2, 2, 1, 9, 4], 4)) == [slice(0, 2), slice(2, 3), slice(3, 4), slice(4, 5)]
