import json
import pickle
import re
import shutil
import subprocess
import sys
import warnings
from copy import copy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from scipy.special import softmax
from tokenizers import Tokenizer

import tiny
from jouleroute import Gate, JouleRouteError, Router, Run, replay
from jouleroute.backbones import linear, tracing
from jouleroute.backbones.loading import load_model
from jouleroute.backbones.sessions import open_session
from jouleroute.backbones.tracing import Graph
from jouleroute.cli import main
from jouleroute.exits import gates
from jouleroute.exits.outputs import Outputs, summarise
from jouleroute.exits.selection import Certificate, allowed_disagreements, grid
from jouleroute.exporting import exit_graph, exporting
from jouleroute.files import BUNDLED
from jouleroute.routing.engine import GraphEngine
from jouleroute.routing.guarantee import Guarantee
from jouleroute.routing.live import LiveEngine, scorer
from routers import CLASSES, PAIRS, TEXTS, taught

pytestmark = pytest.mark.filterwarnings("ignore:This export is uncertified")
GUARANTEE = Guarantee(0.1, {"float32": Certificate(1000, [0, 0.3, 0.6, 0.9], [0, 5, 30, 190])})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A saved router, with its exports in float32 and, certified on TEXTS, in int8."""
    folder = tmp_path_factory.mktemp("exports")
    taught(folder / "model", "bert", Gate("entropy", 0.6), GUARANTEE).save(folder / "router")
    router = Router.load(folder / "router")
    router.export(folder / "float32")
    router.export(folder / "int8", "int8", TEXTS + TEXTS[:50])
    return folder


@pytest.fixture(scope="module")
def router(home):
    return Router.load(home / "router")


def config(folder):
    return json.loads((folder / "config.json").read_text())


def bare(folder, texts, length=None, **more):
    """What ONNX Runtime and tokenizers give, with nothing of ours."""
    session = open_session(folder / "model.onnx", threads=1)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if length:
        tokenizer.enable_padding(length=length)
    rows = tokenizer.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    names = [given.name for given in session.get_inputs()]
    return session.run(None, {n: [getattr(row, fields[n]) for row in rows] for n in names} | more)


@pytest.mark.parametrize("kind", tiny.ENCODERS)
@pytest.mark.parametrize("pairs", [False, True])
def test_every_encoder_exits_as_its_router_and_ends_as_transformers(tmp_path, kind, pairs):
    router = taught(tmp_path / "model", kind, Gate("entropy", 0.6), own=True, pairs=pairs)
    router.export(tmp_path / "export")
    long = " ".join(TEXTS[:40])
    texts = [*PAIRS[100:130], (long, long)] if pairs else [*TEXTS[100:130], long, "a <pad> b", ""]
    probabilities, layers = bare(tmp_path / "export", texts)
    expected = router.answers(texts)
    assert layers.tolist() == expected.layer.tolist() and len(set(layers)) > 1
    np.testing.assert_allclose(probabilities, expected.probabilities, atol=1e-4)

    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    options = {"truncation": True, "max_length": router.model.backbone.max_tokens, "padding": True}
    sides = map(list, zip(*texts)) if pairs else [texts]
    batch = router.model.backbone.tokenizer(*sides, **options, return_tensors="pt")
    with torch.no_grad():
        top = theirs(**batch).logits.softmax(1)
    probabilities, _ = bare(tmp_path / "export", texts, threshold=np.array(0, "f4"))
    np.testing.assert_allclose(probabilities, top, atol=1e-4)


@pytest.mark.parametrize("activation", ["gelu_new", "gelu_pytorch_tanh", "silu", "quick_gelu"])
def test_other_activations_and_heads_on_the_first_token_export(tmp_path, activation):
    gate = Gate("entropy", 0.7)
    router = taught(tmp_path / "model", "bert", gate, pooling="first", hidden_act=activation)
    found, expected = (r.answers(TEXTS[:30]) for r in (router.export(tmp_path / "x"), router))
    np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=1e-4)


@pytest.mark.parametrize(
    "gate",
    [Gate("confidence", 0.8), Gate("agreement", 0.7), Gate("patience", 2), Gate("entropy", 0.6, 3)],
    ids=str,
)
def test_each_gate_opens_where_the_routers_does(router, tmp_path, gate):
    router = Router.from_model(router.model, router.heads, CLASSES, gate)
    layers = router.export(tmp_path).answers(TEXTS).layer
    assert layers.tolist() == router.answers(TEXTS).layer.tolist() and len(set(layers)) > 1


@pytest.mark.parametrize("seed", range(5))
def test_a_graph_gives_the_rules_the_signals_that_a_replay_does(seed):
    random = np.random.default_rng(seed)
    heads, classes = random.integers(4, 9), random.integers(2, 6)
    # From nearly even to so sure that the other classes' probabilities are 0 in float32.
    scales = 10 ** random.uniform(-2, 2.5, (200, heads, 1))
    logits = (random.normal(size=(200, heads, classes)) * scales).astype("f4")
    graph, past, names = Graph(), [], ("confidence", "entropy", "repeats")
    for head in range(heads):
        given = graph.input(f"logits {head}", "f4", ["rows", int(classes)])
        signals = exit_graph.TracedSignals(given, graph("Softmax", given), past)
        for name in names:
            graph.output(getattr(signals, name), f"{name} {head}", "f4", ["rows"])
        past = signals.for_next_head
    feed = {f"logits {head}": logits[:, head] for head in range(heads)}
    found = np.array(open_session(graph.model.SerializeToString(), 1).run(None, feed))
    expected = gates.Signals(*summarise(logits))
    assert expected.repeats.max() >= 2
    for index, name in enumerate(names):
        np.testing.assert_allclose(found[index::3].T, getattr(expected, name), atol=1e-6)


def test_a_new_rule_is_exported_as_it_is_written_or_else_refused(router, tmp_path, monkeypatch):
    monkeypatch.setitem(gates.RULES, "either", None)  # so that it is removed afterwards

    def either(head, threshold):
        return (head.entropy < threshold) | (head.repeats >= 2)

    gates.rule("entropy")(either)
    ruled = Router.from_model(router.model, router.heads, CLASSES, Gate("either", 0.6))
    with pytest.raises(JouleRouteError, match="gate either is Python code"):
        ruled.export(tmp_path)
    gates.rule("entropy", exports=True)(either)
    layers = ruled.export(tmp_path).answers(TEXTS).layer.tolist()
    assert layers == ruled.answers(TEXTS).layer.tolist() != router.answers(TEXTS).layer.tolist()


def test_int8_scores_replayed_are_the_int8_exports_own_answers(tmp_path):
    """The table of words is large enough for an export to round it."""
    plain = taught(tmp_path / "model", "bert", Gate("entropy", 0), vocab_size=20_000)
    heads, texts = replace(plain.heads, shares=np.array([0.5, 0.3, 0.2], "f4")), [*TEXTS, ""]
    logits = scorer(load_model(plain.model.source.spec, "cpu", "int8"), heads, 3)(texts)
    for gate in (Gate("entropy", 0.6), Gate("agreement", 0.7)):
        Router.from_model(plain.model, heads, CLASSES, gate).export(tmp_path / "x", "int8")
        probabilities, layers = bare(tmp_path / "x", texts)
        exits = replay(Outputs.from_logits(logits), gate)
        assert layers.tolist() == exits.layer[0].tolist() and len(set(layers)) > 2
        assert probabilities.argmax(1).tolist() == exits.prediction[0].tolist()
        answered = logits[np.arange(len(texts)), exits.head[0]]
        np.testing.assert_allclose(probabilities, softmax(answered, axis=1), atol=1e-6)


def test_the_graph_has_the_promised_inputs_and_outputs(home):
    onnx.checker.check_model(home / "float32" / "model.onnx")
    session = onnxruntime.InferenceSession(home / "float32" / "model.onnx")
    ends = [*session.get_inputs(), *session.get_overridable_initializers(), *session.get_outputs()]
    assert [(end.name, end.type, end.shape) for end in ends] == [
        ("input_ids", "tensor(int64)", ["rows", "tokens"]),
        ("attention_mask", "tensor(int64)", ["rows", "tokens"]),
        ("threshold", "tensor(float)", []),
        ("probabilities", "tensor(float)", ["rows", 3]),
        ("layer", "tensor(int64)", ["rows"]),
    ]
    about = config(home / "float32")
    assert about["id2label"] == {"0": "billing", "1": "film", "2": "travel"}
    assert (about["threshold"], about["certificate"]["differed"]) == (0.6, 30)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_the_graph_has_no_float64_which_webgpu_lacks(home, precision):
    def types(graph):
        yield from (tensor.data_type for tensor in graph.initializer)
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            yield from types(attribute.g) if attribute.HasField("g") else ()
            yield attribute.i if attribute.name == "to" else attribute.t.data_type

    found = set(types(onnx.load(home / precision / "model.onnx").graph))
    assert onnx.TensorProto.FLOAT in found and onnx.TensorProto.DOUBLE not in found


def test_no_layer_runs_on_a_row_that_has_left(home, tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(home / "int8" / "model.onnx", options)
    early = np.flatnonzero(bare(home / "int8", TEXTS)[1] < tiny.DEPTH)[-40:]
    tokenizer = Tokenizer.from_file(str(home / "int8" / "tokenizer.json"))
    rows = tokenizer.encode_batch([TEXTS[row] for row in early])
    mask = np.array([row.attention_mask for row in rows])
    feed = {"input_ids": [row.ids for row in rows], "attention_mask": mask}
    layers = session.run(["layer"], feed)[0]
    with open(session.end_profiling()) as file:
        nodes = [event["args"] for event in json.load(file) if event["cat"] == "Node"]
    products = [node for node in nodes if node["op_name"] == "MatMulIntegerToFloat"]
    tokens = [node["input_type_shape"][0]["uint8"][0] for node in products]
    assert 1 < layers.max() < tiny.DEPTH
    assert tokens == [mask[layers > n].sum() for n in range(layers.max()) for _ in range(4)]


def test_an_int8_answer_does_not_depend_on_its_batch_or_its_padding(home):
    texts = [" ".join(TEXTS[n : n + 1 + n % 9]) for n in range(60)]
    together, layers = bare(home / "int8", texts, length=140)
    alone = [
        Router.load(home / "int8").answers(part) for part in (texts[:1], texts[1:9], texts[9:])
    ]
    assert np.concatenate([part.layer for part in alone]).tolist() == layers.tolist()
    np.testing.assert_allclose(np.vstack([p.probabilities for p in alone]), together, atol=1e-6)


def test_int8_weights_cannot_saturate_a_cpu_without_vnni(home):
    """Such a CPU adds each two products of a uint8 and a weight in 16 bits, with saturation."""

    def saturates(weights):
        pairs = 255 * np.abs(weights.astype(int)).reshape(-1, 2, weights.shape[1]).sum(1)
        return pairs.max() > np.iinfo(np.int16).max

    stored = onnx.load(home / "int8" / "model.onnx").graph.initializer
    matrices = [
        onnx.numpy_helper.to_array(t) for t in stored if t.data_type == onnx.TensorProto.INT8
    ]
    assert len(matrices) == 4 * tiny.DEPTH and not any(map(saturates, matrices))
    assert all(saturates(2 * matrix) for matrix in matrices)  # as 8-bit weights would
    worst = linear.kernel(torch.ones(4, 64), torch.zeros(4), linear.INT8)(torch.ones(1, 64))
    np.testing.assert_allclose(worst, 64, rtol=1e-5)


def test_a_large_table_of_words_is_stored_in_int8(tmp_path):
    router = taught(tmp_path / "model", "bert", Gate("entropy", 0), vocab_size=20_000)
    found = router.export(tmp_path / "x", "int8").answers(TEXTS[:40]).probabilities
    assert np.abs(found - router.answers(TEXTS[:40]).probabilities).mean() < 0.02
    assert (tmp_path / "x" / "model.onnx").stat().st_size < 20_000 * 32 * 2


def test_an_int8_certificate_counts_the_files_own_answers_to_distinct_texts(home, router):
    full = router.answers(TEXTS, 0).probabilities.argmax(1)
    about = config(home / "int8")
    counts = about["jouleroute"]["guarantee"]["certificates"]["int8-7bit"]
    assert (counts["rows"], counts["thresholds"]) == (400, grid("entropy", 3, tiny.DEPTH))
    for threshold, differed in list(zip(counts["thresholds"], counts["disagreements"]))[::16]:
        answers = bare(home / "int8", TEXTS, threshold=np.array(threshold, "f4"))[0].argmax(1)
        assert (answers != full).sum() == differed
    by_default = (bare(home / "int8", TEXTS)[0].argmax(1) != full).sum()
    assert 0 < by_default == about["certificate"]["differed"] <= allowed_disagreements(400, 0.1)
    assert 0 < about["threshold"] <= router.threshold


def test_int8_without_texts_is_uncertified_and_says_so(router, tmp_path):
    with pytest.warns(UserWarning, match="This export is uncertified"):
        exported = router.export(tmp_path, "int8")
    with pytest.warns(UserWarning, match="not certified"):
        exported(["a refund"])
    assert config(tmp_path)["certified"] is False and config(tmp_path)["certificate"] is None
    assert "**Uncertified.**" in (tmp_path / "README.md").read_text()
    with pytest.warns(
        UserWarning,
    ) as said:
        assert router.export(tmp_path, "int8", TEXTS[:5] * 20).threshold == 0
    why, remedy = (str(warning.message) for warning in said)
    assert "29 independent rows to certify, and there are 5" in why and "more texts" in remedy
    assert config(tmp_path)["certified"] is False


def test_the_command_certifies_int8_on_the_runs_own_rows(heads_run, tmp_path, capsys):
    arguments = [str(heads_run / "router"), str(tmp_path / "x"), "--precision", "int8"]
    assert main(["export", *arguments]) == 0
    said = json.loads(capsys.readouterr().out)
    assert said["certificate"]["rows"] == Run(heads_run).table("certified").certifying_rows[0]
    table = tiny.write_csv(tmp_path / "new.csv", tiny.tickets(70))
    assert main(["export", *arguments, "--data", table]) == 0
    assert config(tmp_path / "x")["certificate"]["rows"] == 70


def test_rows_of_one_group_count_once_in_an_exports_certificate(home, tmp_path):
    rows = [(text, f"customer {row // 4}") for row, text in enumerate(TEXTS)]
    table = tiny.write_csv(tmp_path / "new.csv", rows, ("text", "who"))
    flags = ["--data", table, "--group-column", "who"]
    assert main(["export", str(home / "router"), str(tmp_path / "x"), *flags]) == 0
    assert config(tmp_path / "x")["certificate"]["rows"] == len(TEXTS) / 4


def test_the_readmes_example_routing_and_auditing_need_no_torch_or_pandas(home, router):
    example = re.search("```python\n(.*?)```", (home / "float32/README.md").read_text(), re.S)[1]
    ours = "from jouleroute import Router\nprint(*Router.load('.')(texts)[1])"
    ours += "\nassert Router.load('.').audit(texts, groups=['a', None]).rows == 2\nimport sys"
    light = "\nassert not {'torch', 'transformers', 'onnx', 'pandas'} & set(sys.modules)"
    command = [sys.executable, "-c", example + ours + light]
    result = subprocess.run(command, cwd=home / "float32", capture_output=True, text=True)
    assert example.index('["ORT_DISABLE_TELEMETRY"] = "1"') < example.index("import onnxruntime")
    assert (result.returncode, result.stderr) == (0, "")
    first, second = router(["The first text.", "And a second, longer one."])
    for line, expected in zip(result.stdout.splitlines(), [first, second, second], strict=True):
        label, layer, confidence = line.split()
        assert (label, int(layer), float(confidence)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("tolerance", "threshold", "differed"),
    # Of 1,000 rows, a binomial test lets 0 differ at 0.4%, 12 at 2%, and 227 at 25%.
    [(0.004, 0, 0), (0.02, 0.3, 5), (0.25, 0.9, 190)],
)
def test_a_tolerance_sets_the_graphs_own_threshold(
    home, router, tmp_path, tolerance, threshold, differed
):
    assert main(["export", str(home / "router"), str(tmp_path), f"--tolerance={tolerance}"]) == 0
    said = config(tmp_path)["certificate"]
    assert (said["tolerance"], said["differed"]) == (tolerance, differed)
    expected = router.run(TEXTS, Gate("entropy", threshold)).layer
    assert bare(tmp_path, TEXTS)[1].tolist() == expected.tolist()


def test_a_tolerance_in_int8_is_certified_on_the_files_own_answers(home, router, tmp_path):
    with pytest.raises(JouleRouteError, match="Nothing certifies.*--data FILE"):
        router.export(tmp_path, "int8", tolerance=0.5)
    with pytest.raises(JouleRouteError, match="between 0 and 1"):
        router.export(tmp_path, "int8", TEXTS, tolerance=2)
    router.export(tmp_path, "int8", TEXTS, tolerance=0.5)
    full = router.answers(TEXTS, 0).probabilities.argmax(1)
    said = config(tmp_path)
    assert said["threshold"] > router.threshold and said["certificate"]["tolerance"] == 0.5
    assert 0 < (bare(tmp_path, TEXTS)[0].argmax(1) != full).mean() < 0.5


@pytest.mark.skipif(not all(map(shutil.which, ["node", "npm"])), reason="needs node and npm")
def test_the_docs_node_example_answers_as_the_router_at_the_exported_tolerance(router, tmp_path):
    docs = (BUNDLED / "docs" / "deploying.md").read_text()
    (tmp_path / "classify.mjs").write_text(re.search("```js\n(.*?)```", docs, re.S)[1])
    packages = re.search("`npm install (.*?)`", docs)[1].split()
    # The install script only fetches GPU libraries.
    install = ["npm", "install", "--prefix", ".", "--ignore-scripts", "--no-audit", *packages]
    subprocess.run(install, cwd=tmp_path, check=True)
    router.export(tmp_path / "served", tolerance=0.02)
    texts = [*TEXTS[:30], " ".join(TEXTS), " a refund\n", ""]
    printed = subprocess.check_output(["node", "classify.mjs", *texts], cwd=tmp_path, text=True)
    shutil.rmtree(tmp_path / "node_modules")  # 300 MB, which pytest would keep
    expected = router(texts, 0.3)
    assert expected != router(texts)
    for line, decision in zip(printed.splitlines(), expected, strict=True):
        label, layer, confidence = line.split()
        assert (label, int(layer), float(confidence)) == pytest.approx(decision, abs=1e-4)


def test_a_tokenizer_that_reads_its_marks_as_letters_does_so_exported(tmp_path, monkeypatch):
    made = tiny.tokenizer("bert")
    made.save_pretrained(tmp_path / "words")
    made = type(made).from_pretrained(tmp_path / "words", split_special_tokens=True)
    monkeypatch.setattr(tiny, "tokenizer", lambda kind: made)
    taught(tmp_path / "model", "bert", Gate("entropy", 0.6)).export(tmp_path / "x")
    exported, text = Tokenizer.from_file(str(tmp_path / "x/tokenizer.json")), "was <s>10</s> <pad>"
    assert exported.encode(text).ids == made(text).input_ids
    assert made(text).input_ids.count(0) == 1


def test_every_given_text_has_its_tokens_checked(router, tmp_path, monkeypatch):
    stray = Tokenizer.from_str(exporting.portable_tokenizer(router.model.backbone))
    stray.add_tokens(["zebra"])
    monkeypatch.setattr(exporting, "portable_tokenizer", lambda *_: stray.to_str())
    with pytest.raises(JouleRouteError, match="other tokens.*a zebra"):
        router.export(tmp_path, texts=[*TEXTS, "a zebra"])


def test_an_early_head_that_int8_upsets_is_left_to_the_certificate(tmp_path):
    """As in MiniLM, the first token is nearly the same in every text until the top layer."""
    model = tiny.build("bert")
    with torch.no_grad():
        for layer in model.encoder.layer[:-1]:
            layer.attention.output.dense.weight *= 0.01
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny, "build", lambda *_: model)
        router = taught(tmp_path / "model", "bert", Gate("entropy", 1), GUARANTEE, pooling="first")
    with pytest.raises(JouleRouteError, match="float32, or give --data FILE.*-p pooling mean"):
        router.export(tmp_path / "x", "int8")
    exported = router.export(tmp_path / "x", "int8", TEXTS)
    full = router.answers(TEXTS, 0).probabilities.argmax(1)
    assert config(tmp_path / "x")["certified"] and exported.threshold < router.threshold
    assert (bare(tmp_path / "x", TEXTS)[0].argmax(1) != full).mean() < GUARANTEE.tolerance


def test_the_int8_product_is_given_one_scale_for_its_input_as_its_schema_asks(home):
    graph = onnx.load(home / "int8" / "model.onnx").graph
    scalars = {tensor.name for tensor in graph.initializer if not tensor.dims}
    scales = [node.input[2] for node in graph.node if node.op_type == "MatMulIntegerToFloat"]
    assert len(scales) == 4 and scalars.issuperset(scales)


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_export_cuts_a_long_text_rightly_without_reading_it_all(monkeypatch, side):
    own, limit = tiny.tokenizer("bert"), 130
    own.truncation_side, read = side, []
    portable = exporting.portable_tokenizer(SimpleNamespace(tokenizer=own, max_tokens=limit))

    class Watched:
        def __init__(self, text):
            self.real = Tokenizer.from_str(text)

        def __getattr__(self, name):
            return getattr(self.real, name)

        def encode(self, text, **options):
            read.append(len(text))
            return self.real.encode(text, **options)

        def encode_batch_fast(self, texts):
            read.extend(len("".join(text)) for text in texts)
            return self.real.encode_batch_fast(texts)

    monkeypatch.setattr(exporting, "Tokenizer", SimpleNamespace(from_str=Watched))
    encode, long = exporting.encoder(portable), " ".join(TEXTS * 3)
    for text in (long, (long, "a fee"), ("a fee", long), (long[:9000], long[:3000])):
        sides = [text] if isinstance(text, str) else text
        assert encode([text])[0][0] == own(*sides, truncation=True, max_length=limit).input_ids
    assert max(read) <= 9000 < len(long) / 4


def test_the_exported_tokenizer_cleans_as_the_router_does(home, router):
    texts = ["a cafe\u0301\u00a0refund\r\nplease"]
    expected = router.answers(texts).probabilities
    np.testing.assert_allclose(bare(home / "float32", texts)[0], expected, atol=1e-4)


def test_an_export_that_differs_from_its_router_is_not_kept(router, tmp_path, monkeypatch):
    monkeypatch.setitem(tracing._FUNCTIONS, torch.nn.functional.gelu, lambda x: x)
    for precision in ("float32", "int8"):
        with pytest.raises(JouleRouteError, match="failed its check.*probabilities differ"):
            router.export(tmp_path / "x", precision)
    uncleaning = router.model.backbone.tokenizer.backend_tokenizer
    uncleaning.enable_truncation(router.model.backbone.max_tokens)
    text = uncleaning.to_str()
    monkeypatch.setattr(exporting, "portable_tokenizer", lambda *_: text)
    with pytest.raises(JouleRouteError, match="other tokens.*'Cafe.*Serve the router itself"):
        router.export(tmp_path / "x")
    assert not (tmp_path / "x").exists()


def test_what_cannot_be_exported_is_refused_by_name(home, router, tmp_path, monkeypatch):
    with pytest.raises(JouleRouteError, match=r"decoder \(llama\)"):
        taught(tmp_path / "llama", "llama", Gate("entropy", 0.5)).export(tmp_path / "x")
    with pytest.raises(JouleRouteError, match="uses mish"):
        taught(tmp_path / "m", "bert", Gate("entropy", 0), hidden_act="mish").export(tmp_path / "x")
    with pytest.raises(JouleRouteError, match="already an export"):
        Router.load(home / "int8").export(tmp_path / "x")
    for folder, name in ((home / "model", "config.json"), (home / "router", "router.json")):
        with pytest.raises(JouleRouteError, match=f"{name} is in the way"):
            router.export(folder)
    with pytest.raises(JouleRouteError, match="runs on the CPU in int8"):
        Router.load(home / "int8", precision="float32")
    monkeypatch.setattr(exporting, "MOST_BYTES", 100_000)
    with pytest.raises(JouleRouteError, match="too large.*--precision int8"):
        router.export(tmp_path / "x")


def test_a_very_deep_router_can_be_read_back(router, tmp_path):
    depth = 40  # protobuf would refuse this many branches inside each other
    spec = replace(router.model.source.spec, name=tiny.save(tmp_path / "m", "bert", depth=depth))
    arrays = {name: getattr(router.heads, name)[[0] * depth] for name in ("weight", "bias")}
    heads = replace(router.heads, layers=tuple(range(1, depth + 1)), **arrays)
    exported = Router.from_model(load_model(spec, "cpu"), heads, CLASSES).export(tmp_path / "x")
    onnx.load(tmp_path / "x" / "model.onnx")
    assert exported(["a refund"])[0].layer == depth


@pytest.mark.parametrize("name", ["config.json", "model.onnx", "tokenizer.json"])
def test_a_changed_export_is_refused_by_name(home, tmp_path, name):
    path = shutil.copytree(home / "int8", tmp_path / "x") / name
    path.write_bytes(path.read_bytes().replace(b"film", b"plot").replace(b"layer", b"level"))
    with pytest.raises(JouleRouteError, match=name):
        Router.load(tmp_path / "x")


def test_an_export_is_pickled_by_name(home):
    exported = Router.load(home / "int8")
    sent = pickle.dumps(exported)
    assert len(sent) < 10_000 and pickle.loads(sent)(TEXTS) == exported(TEXTS)


@pytest.mark.filterwarnings("ignore:.*not certified")
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_router_is_pickled_by_name_with_its_own_threshold(home, precision):
    router = Router.load(home / "router", device="cpu", precision=precision)
    router.threshold = 0.3
    sent = pickle.dumps(router)
    received = pickle.loads(sent)
    assert len(sent) < 10_000 and received(TEXTS) == router(TEXTS) != router(TEXTS, 0.6)
    assert pickle.loads(sent).engine is received.engine is not router.engine is copy(router).engine


def test_int8_in_python_is_the_graph_and_the_arithmetic_that_features_are_scored_in(home):
    fast = Router.load(home / "router", device="cpu", precision="int8")
    layered = copy(fast)
    layered.engine = LiveEngine(fast.model, fast.heads, None)
    with pytest.warns(UserWarning, match="in int8-7bit is not certified"):
        ours, theirs = fast.answers(TEXTS), layered.answers(TEXTS)
    assert isinstance(fast.engine, GraphEngine)
    assert np.median(np.abs(ours.probabilities - theirs.probabilities)) < 1e-5


@pytest.mark.parametrize(("counted_in", "warned"), [("int8", 1), ("int8-7bit", 0)])
def test_a_certificate_for_8_bit_weights_does_not_pass_for_7_bit_ones(router, counted_in, warned):
    guarantee = Guarantee(0.1, {counted_in: GUARANTEE.certificates["float32"]})
    model = load_model(router.model.source.spec, "cpu", "int8")
    with warnings.catch_warnings(record=True, action="always") as said:
        Router.from_model(model, router.heads, CLASSES, Gate("entropy", 0.3), guarantee)(
            ["a refund"]
        )
    assert len(said) == warned


def test_float32_does_without_onednns_private_operators(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(linear, "has_onednn", linear.has_onednn.__wrapped__)
    weight, x = torch.randn(4, 8), torch.randn(2, 8)
    torch.testing.assert_close(linear.kernel(weight, torch.ones(4), "float32")(x), x @ weight.T + 1)
