"""The one short name that a reader sees for each contender."""

from jouleroute.report import display as show
from jouleroute.study.run import Run
from jouleroute.tables.contenders import Contender

_RUNTIMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "pytorch": "PyTorch"}


def backbone(name: str) -> str:
    if "distilbert" in name:
        return "DistilBERT"
    return "BERT" if "bert-base" in name else name.rpartition("/")[2]


def short(run: Run, contender: Contender) -> str:
    """As Markdown."""
    return show.text(of_key(run, contender.key) or contender.name)


def of_key(run: Run, key: str) -> str | None:
    """None for a rival that a reader added, and on a user's data, where the recorded names stay."""
    if key == "tfidf":
        return "TF-IDF"
    if run.settings.own_data:
        return None
    models = {role: backbone(one["name"]) for role, one in run.manifest["models"].items()}
    ours, (base, *form) = models["encoder"], key.split()
    names = {
        "full": ours,
        "router": f"{ours} router",
        "router-0.20": f"{ours} router, τ = 0.20",
        "best": f"{'Retrained' if 'exit-aware' in models else 'Tuned'} {ours} router",
        "cascade": f"{ours} cascade",
        "embeddings": f"{ours} embeddings",
        "narrow": "Narrow router",
        "narrow-full": "Narrow model",
        "narrow-cascade": "Narrow cascade",
        "rival": models.get("rival"),
    }
    family, _, depth = base.rpartition("cut-")
    if depth.isdigit():
        # Without training, a cut is only a head on a frozen layer, which is no fair rival.
        kind = "Narrow cut" if family else f"{ours} {'cut' if run.settings.train else 'probe'}"
        names[base] = f"{kind}, {depth} layer{'s' * (depth != '1')}"
    if name := names.get(base):
        return ", ".join([name, *(_RUNTIMES.get(word, word) for word in form)])
    return None
