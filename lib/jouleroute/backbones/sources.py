"""Find a model's files, and refuse what cannot be run before any weights are downloaded."""

import shutil
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jouleroute import network
from jouleroute.backbones import stored
from jouleroute.backbones.architectures import ARCHITECTURES
from jouleroute.errors import JouleRouteError
from jouleroute.files import BUNDLED, read_json

ENCODERS = tuple(kind for kind, row in ARCHITECTURES.items() if not row.causal)
DECODERS = tuple(kind for kind, row in ARCHITECTURES.items() if row.causal)
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
USUAL_MAX_TOKENS = 256
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "bpe.codes"]
_VOCABULARIES = ["tokenizer.json", "vocab.*", "*.model"]
_TOKENIZER_FILES = [
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("merges.txt", "bpe.codes", "dict.txt", *_VOCABULARIES),
]
_WEIGHTS = (["model*.safetensors", ADAPTER_WEIGHTS], ["pytorch_model*.bin", "adapter_model.bin"])


@dataclass(frozen=True)
class ModelSpec:
    """`name` and `adapter` are Hub ids or folders; `adapter` may also name a bundled one.

    `prompt` is a decoder's, and `prefix` goes before every text. Where `max_tokens` or `prefix` is
    None, `inspect` takes it from the folder's settings for sentence-transformers.
    """

    name: str
    revision: str | None = None
    adapter: str | None = None
    prompt: str | None = None
    max_tokens: int | None = None
    prefix: str | None = None

    @classmethod
    def named(
        cls, model: str, adapter: str | None, prompt: str | None, max_tokens: int | None
    ) -> "ModelSpec":
        """`model` is a folder, or a Hub id with an optional `@revision`."""
        name, _, revision = (model, "", "") if Path(model).exists() else model.partition("@")
        return cls(name, revision or None, adapter, prompt, max_tokens)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ModelSpec":
        """Earlier releases stored no prefix, and used none."""
        return cls(**{"prefix": "", **stored})


@dataclass(frozen=True)
class Source:
    """A model that can be run. `classes` are its own classifier's, or None if it has none."""

    spec: ModelSpec
    config: dict[str, Any]
    adapter: Path | None
    classes: list[str] | None
    notes: tuple[str, ...] = ()  # what was read otherwise than the folder suggests

    @property
    def max_tokens(self) -> int:
        return self.spec.max_tokens or USUAL_MAX_TOKENS


def inspect(spec: ModelSpec) -> Source:
    """Read a model's settings. A `name` that is an adapter is resolved to its base model."""
    folder = locate(spec.name, spec.revision)
    adapter = locate(spec.adapter, weights=True) if spec.adapter else None
    if (folder / ADAPTER_CONFIG).exists():
        adapter = adapter or locate(spec.name, spec.revision, weights=True)
        spec, folder = _base(spec, _settings(folder, ADAPTER_CONFIG))
    config = _settings(folder, "config.json")
    on_hub = not Path(spec.name).expanduser().is_dir()
    spec = replace(spec, revision=folder.name) if on_hub else replace(spec, name=str(folder))
    spec = _with_own_settings(spec, folder)
    _refuse_other_architectures(spec, config)
    if adapter:
        _refuse_other_adapters(adapter)
    classes, notes = _classes(spec.name, folder, config, adapter)
    for note in notes:
        warnings.warn(note, stacklevel=1)  # from one place, so that a process says it once
    return Source(spec, config, adapter, classes, tuple(notes))


def locate(name: str, revision: str | None = None, weights: bool = False) -> Path:
    """A local folder for `name`. A copy in the Hub's cache is used without asking the network."""
    for folder in (Path(name).expanduser(), BUNDLED / "data" / "adapters" / name):
        if folder.is_dir():
            return folder.resolve()
    if Path(name).expanduser().is_file():
        raise JouleRouteError(f"{name} is a file. Give the folder that holds the model.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise JouleRouteError(f"There is no model folder {name}.")
    cached = _cached(name, revision)
    if cached and _complete(cached, weights):
        return cached
    for patterns in _WEIGHTS if weights else ([],):
        folder = network.model_files(name, revision, _SMALL_FILES + patterns)
        if _complete(folder, weights):
            return folder
    raise JouleRouteError(f"{name} lacks a tokenizer, or weights in safetensors or PyTorch format.")


def copy_adapter(adapter: Path, target: Path) -> None:
    """Copy what loading reads: the settings, the weights, and any label names and tokenizer."""
    target.mkdir(parents=True, exist_ok=True)
    for path in adapter_files(adapter):
        shutil.copyfile(path, target / path.name)


def adapter_files(adapter: Path) -> list[Path]:
    names = [ADAPTER_CONFIG, stored.adapter_weights(adapter).name, "config.json", *_TOKENIZER_FILES]
    return sorted({path for name in names for path in adapter.glob(name)})


def _with_own_settings(spec: ModelSpec, folder: Path) -> ModelSpec:
    """Fill in the length and the prompt with which sentence-transformers would run this folder."""
    own: dict[str, Any] = {}
    for name in ("sentence_bert_config.json", "config_sentence_transformers.json"):
        if (folder / name).exists():
            own |= _settings(folder, name)
    prompt = (own.get("prompts") or {}).get(own.get("default_prompt_name")) or ""
    return replace(
        spec,
        max_tokens=spec.max_tokens or own.get("max_seq_length") or USUAL_MAX_TOKENS,
        prefix=prompt if spec.prefix is None else spec.prefix,
    )


def _cached(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for file in ("config.json", ADAPTER_CONFIG):
        try:
            found = try_to_load_from_cache(name, file, revision=revision)
        except ValueError:
            raise JouleRouteError(f"{name} is neither a folder nor a Hub model id.") from None
        if isinstance(found, str):
            return Path(found).parent
    return None


def _complete(folder: Path, weights: bool) -> bool:
    """Whether a download holds what is needed, which an interrupted one may not."""
    if not weights or stored.adapter_weights(folder).exists():
        return True
    vocabulary = any(path.exists() for name in _VOCABULARIES for path in folder.glob(name))
    return vocabulary and bool(stored.weight_files(folder))


def _base(spec: ModelSpec, named: dict[str, Any]) -> tuple[ModelSpec, Path]:
    base, revision = named.get("base_model_name_or_path"), named.get("revision")
    cure = f"Give the base yourself: --model BASE -p adapter {spec.name}"
    if not base:
        raise JouleRouteError(f"The adapter {spec.name} does not name its base model. {cure}")
    try:
        folder = locate(base, revision)
    except JouleRouteError as error:
        raise JouleRouteError(f"{spec.name} is an adapter for {base}. {error} {cure}") from None
    return replace(spec, name=base, revision=revision, adapter=spec.adapter or spec.name), folder


def _settings(folder: Path, name: str) -> dict[str, Any]:
    if not (folder / name).exists():
        files = (
            path for file in ("config.json", ADAPTER_CONFIG) for path in folder.glob(f"*/{file}")
        )
        inside = sorted({path.parent.name for path in files}, key=lambda one: (len(one), one))
        if inside:
            raise JouleRouteError(
                f"{folder} has no {name} of its own. Give one of its folders: {', '.join(inside)}."
            )
    if not isinstance(settings := read_json(folder / name), dict):
        raise JouleRouteError(f"{folder / name} is damaged: it holds no settings.")
    return settings


def _refuse_other_architectures(spec: ModelSpec, config: dict[str, Any]) -> None:
    name, kind = spec.name, config.get("model_type")
    if kind not in ENCODERS + DECODERS:
        found = f"the architecture {kind}" if kind else "no model_type in its config.json"
        raise JouleRouteError(f"{name} has {found}. JouleRoute runs {', '.join(ARCHITECTURES)}.")
    row, width = ARCHITECTURES[kind], config.get("hidden_size")
    # The newer spelling nests one set of parameters for each kind of layer.
    rope = str([config.get("rope_scaling"), config.get("rope_parameters")])
    placed = config.get("position_embedding_type")
    unsupported = {
        "its own code": config.get("auto_map"),
        "quantised weights": config.get("quantization_config"),
        "sliding-window attention": config.get("use_sliding_window"),
        "causal attention in an encoder": not row.causal and config.get("is_decoder"),
        "attention both ways in a decoder": row.causal and config.get("is_causal") is False,
        "relative positions": not row.rotary and placed not in (None, "absolute"),
        "positions that depend on a text's length (longrope)": "longrope" in rope,
        "dynamic RoPE scaling with a prompt": "dynamic" in rope and spec.prompt,
        "an activation with weights": config.get(row.activation[1:]) in ("prelu", "xielu"),
        "embeddings of another width": config.get("embedding_size", width) != width
        and not row.projection,
    }
    unsupported |= {
        f"{key} = {config.get(key)}": config.get(key) not in values
        for key, values in row.requires.items()
    }
    for feature, used in unsupported.items():
        if used:
            raise JouleRouteError(f"{name} uses {feature}, which JouleRoute does not run.")
    if spec.prompt is not None and not row.causal:
        raise JouleRouteError(f"{name} is an encoder, and only a decoder takes a prompt.")


def _refuse_other_adapters(adapter: Path) -> None:
    settings = _settings(adapter, ADAPTER_CONFIG)
    if settings.get("num_virtual_tokens"):
        raise JouleRouteError(
            f"{adapter} is a {settings['peft_type']} adapter; it cannot be merged."
        )
    if (task := settings.get("task_type")) in ("TOKEN_CLS", "QUESTION_ANS", "SEQ_2_SEQ_LM"):
        raise JouleRouteError(f"{adapter} is for {task}. JouleRoute needs one class per text.")


def _classes(
    name: str, folder: Path, config: dict[str, Any], adapter: Path | None
) -> tuple[list[str] | None, list[str]]:
    """The class names and any notes. The weights, if downloaded, win over config.json."""
    row, weights = ARCHITECTURES[config["model_type"]], stored.shapes(stored.weight_files(folder))
    count, notes, kinds = None, [], config.get("architectures") or []
    if any("SequenceClassification" in kind for kind in kinds):
        named = len(config.get("id2label") or []) or config.get("num_labels", 2)
        count = stored.outputs(row, weights) or named
    elif stored.holds_classifier(row, config, weights):
        count = stored.outputs(row, weights)
        if kinds:
            notes.append(f"{name} is run as the classifier in its weights, not as {kinds[0]}.")
    if adapter:
        count = stored.outputs(row, stored.shapes([stored.adapter_weights(adapter)])) or count
        if (adapter / "config.json").exists():  # peft itself stores no label names
            config = _settings(adapter, "config.json")
    if count is None:
        heads = [key for key in weights if "classif" in key]
        if any((folder / file).exists() for file in ("model_head.pkl", "config_setfit.json")):
            heads = ["SetFit's model_head.pkl"]
        unused = "is not used. The model runs as a plain one, and gets new heads from your labels."
        return None, [f"The head of {name} ({head}) {unused}" for head in sorted(heads)[:1]]
    problem = "regression" if count == 1 else config.get("problem_type")
    if problem in ("regression", "multi_label_classification"):
        head = "regression" if problem == "regression" else "multi-label"
        raise JouleRouteError(f"{name} has a {head} head. JouleRoute needs one class per text.")
    names, numbered = stored.label_names(config, count), [f"LABEL_{i}" for i in range(count)]
    if not names and config.get("id2label"):
        notes.append(
            f"The id2label of {name} does not fit its {count} outputs, so they are called "
            f"LABEL_0 to {numbered[-1]}. Name them with --label-map."
        )
    return names or numbered, notes
