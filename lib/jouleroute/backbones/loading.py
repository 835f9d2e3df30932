"""Load a model through transformers and peft, and wrap it for the packed forward pass."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from jouleroute.backbones import linear, sources, stored
from jouleroute.backbones.architectures import ARCHITECTURES, Architecture
from jouleroute.backbones.decoder import Decoder
from jouleroute.backbones.encoder import Encoder
from jouleroute.backbones.forward import Backbone
from jouleroute.backbones.sources import ModelSpec, Source
from jouleroute.devices import choose_device
from jouleroute.errors import JouleRouteError
from jouleroute.files import content_hash, file_hash, read_json

_SHAPING = ("num_attention_heads", "hidden_act", "layer_norm_eps", "rms_norm_eps")
# Tokenizers and tables of words, by content. A run holds a dozen forms of one backbone, and in a
# multilingual one these two are most of the memory.
_IN_USE: WeakValueDictionary[Any, Any] = WeakValueDictionary()


@dataclass(frozen=True)
class Model:
    """`fingerprint` identifies the weights, adapter and tokenizer, whatever files hold them."""

    source: Source
    backbone: Backbone
    fingerprint: str
    device: str
    arithmetic: str
    asked_device: str = "auto"  # what `device` was chosen from, and what another machine is asked


def load_model(spec: ModelSpec, device: str = "auto", precision: str = "float32") -> Model:
    asked = device
    device = choose_device(asked, precision)
    arithmetic = linear.arithmetic(precision, device)
    source = sources.inspect(spec)
    if source.spec.revision:  # on the Hub, where its weights may yet tell more than its settings
        sources.locate(source.spec.name, source.spec.revision, weights=True)
        source = sources.inspect(spec)
    model, tokenizer, fingerprint = load_transformers(source)
    model.to(device, torch.float16 if precision == "float16" else torch.float32)
    words = model.get_input_embeddings()
    key = _digest(words.weight), words.weight.shape, device, words.weight.dtype
    words.weight = _IN_USE.setdefault(key, words.weight)
    join = linear.joiner(arithmetic)
    backbone: Backbone
    with torch.inference_mode():
        if _row(source).causal:
            backbone = Decoder(model, tokenizer, source.max_tokens, join, spec.prompt)
        else:
            backbone = Encoder(model, tokenizer, source.max_tokens, join)
    return Model(source, backbone, fingerprint, device, arithmetic, asked)


def has_fingerprint(model: Model, fingerprint: str) -> bool:
    """Whether heads that were stored with `fingerprint` were trained on this model's features."""
    if fingerprint == model.fingerprint:
        return True
    # Routers were once saved for the plain encoder where a config.json hid its classifier.
    source = model.source
    if source.classes and not source.adapter and not _row(source).causal:
        hidden = "SequenceClassification" not in str(source.config.get("architectures"))
        return hidden and fingerprint == load_transformers(replace(source, classes=None))[2]
    return False


def load_transformers(source: Source) -> tuple[Any, Any, str]:
    """The float32 model with its adapter merged in, its tokenizer, and their fingerprint."""
    model, tokenizer, untrained = _load(source, _IN_USE)
    identity = _identity(model, tokenizer, untrained)
    if source.adapter:
        try:
            model = _merged(_adapted(model, source))
        except (ValueError, RuntimeError, KeyError, AttributeError, TypeError) as error:
            raise JouleRouteError(
                f"The adapter {source.adapter} does not fit {source.spec.name}: {error}"
            ) from error
        settings = read_json(source.adapter / sources.ADAPTER_CONFIG)
        identity.append(
            [settings.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
        )
        identity.append(file_hash(stored.adapter_weights(source.adapter)))
    last = tokenizer("a").input_ids[-1:]
    if source.classes and _row(source).causal and last == [model.config.pad_token_id]:
        identity.append("reads the token before the padding")  # older heads read the padding
    shaping = [getattr(model.config, key, None) for key in _row(source).shaping]
    identity.append([source.config.get(key) for key in _SHAPING] + shaping)
    return model.eval().requires_grad_(False), tokenizer, content_hash(identity)


def load_unmerged(source: Source) -> tuple[Any, Any]:
    """The float32 model as transformers or peft runs it, and its tokenizer."""
    model, tokenizer, _ = _load(source, {})  # a reference shares nothing with what it checks
    return (_adapted(model, source) if source.adapter else model).eval(), tokenizer


def _row(source: Source) -> Architecture:
    return ARCHITECTURES[source.config["model_type"]]


def _load(source: Source, in_use: Any) -> tuple[Any, Any, set[str]]:
    """The model without its adapter, the tokenizer, and the weights that were not stored."""
    import transformers

    folder = sources.locate(source.spec.name, source.spec.revision, weights=True)
    kind: Any = transformers.AutoModel
    options: dict[str, Any] = {"dtype": torch.float32, "output_loading_info": True}
    # A mapped file would stay in memory whole, beside the repacked copies of its matrices.
    options["disable_mmap"] = True
    if source.classes:
        kind = transformers.AutoModelForSequenceClassification
        options |= {"id2label": dict(enumerate(source.classes)), "ignore_mismatched_sizes": True}
    elif source.adapter:
        # An adapter's keys follow the class that it was trained in.
        task = read_json(source.adapter / sources.ADAPTER_CONFIG).get("task_type")
        kind = transformers.AutoModelForCausalLM if task == "CAUSAL_LM" else kind
    # An adapter that was trained with other tokens is saved with its own tokenizer.
    own = source.adapter and (source.adapter / "tokenizer_config.json").exists()
    words = source.adapter if source.adapter and own else folder
    # Its report of unused and missing weights alarms for nothing; those that matter raise below.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, info = kind.from_pretrained(folder, **options)
        tokenizer = _tokenizer(words, source.spec.prefix, in_use)
    except Exception as error:  # each file format has its own exceptions
        raise JouleRouteError(f"Cannot load the model in {folder}: {error}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise JouleRouteError(f"{words} has no tokenizer. Save one there with save_pretrained.")

    untrained = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
    supplied = _adapter_shapes(source)
    lacking = (key for key in untrained - set(supplied) if source.classes or "pooler." not in key)
    if first := min(lacking, default=None):
        where = f", and neither has {source.adapter}" if source.adapter else ""
        raise JouleRouteError(f"{source.spec.name} has no usable weights for {first}{where}.")
    return model, tokenizer, untrained


def _tokenizer(folder: Path, prefix: str | None, in_use: Any) -> Any:
    from tokenizers import normalizers
    from transformers import AutoTokenizer

    files = sorted(
        path for path in folder.iterdir() if path.suffix in (".json", ".txt", ".model", ".jinja")
    )
    key = content_hash([str(folder), prefix, *map(file_hash, files)])
    if (tokenizer := in_use.get(key)) is not None:
        return tokenizer
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if prefix:  # inside the tokenizer, so that an export's tokenizer.json adds it too
        backend = tokenizer.backend_tokenizer
        steps = [normalizers.Prepend(prefix), backend.normalizer]
        backend.normalizer = normalizers.Sequence(list(filter(None, steps)))
    in_use[key] = tokenizer
    return tokenizer


def _digest(weight: torch.Tensor) -> str:
    return hashlib.sha256(weight.detach().cpu().contiguous().numpy().data).hexdigest()


def _adapter_shapes(source: Source) -> stored.Shapes:
    return stored.shapes([stored.adapter_weights(source.adapter)]) if source.adapter else {}


def _identity(model: Any, tokenizer: Any, untrained: set[str]) -> list[Any]:
    # Sorted digests leave out parameter names, which change between releases of transformers.
    weights = sorted(
        _digest(weight) for name, weight in model.named_parameters() if name not in untrained
    )
    return [weights, tokenizer.get_vocab(), tokenizer("Case, café and 42 spaces  ").input_ids]


def _adapted(model: Any, source: Source) -> Any:
    from peft import PeftModel

    shapes = _adapter_shapes(source)
    for key, shape in shapes.items():
        if key.endswith(f"{_row(source).words}.weight"):  # the adapter replaces every row
            model.resize_token_embeddings(shape[0], mean_resizing=False)
    adapted = PeftModel.from_pretrained(model, source.adapter, torch_device="cpu")
    # peft only warns when an adapter's keys fit nothing, and would merge zeros.
    modules, mark = dict(model.named_modules()), f".{adapted.base_model.prefix}"
    if strays := [key for key in shapes if mark in key and key.partition(mark)[0] not in modules]:
        raise ValueError(f"the model has no place for {strays[0]}")
    return adapted


@torch.no_grad()
def _merged(adapted: Any) -> Any:
    """peft merges some adapters wrongly and says nothing, such as one that repeats layers."""
    ids = torch.arange(3, 7)[None]
    before = adapted.eval()(input_ids=ids)[0]
    model = adapted.merge_and_unload()
    if not (model(input_ids=ids)[0] - before).abs().max() <= 1e-3 * before.abs().max():
        raise ValueError("merging it changes its answers")
    return model
