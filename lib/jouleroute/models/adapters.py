"""Train an encoder: with exits in the loss or cut to one depth, through LoRA or on every weight."""

import math
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save, save_file
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification

from jouleroute.backbones import sources
from jouleroute.backbones.encoder import Encoder
from jouleroute.backbones.forward import Live
from jouleroute.backbones.linear import Layer
from jouleroute.backbones.loading import Model, load_model, load_transformers, load_unmerged
from jouleroute.backbones.packing import cut
from jouleroute.backbones.sources import ModelSpec
from jouleroute.backbones.tokenizing import Tokens
from jouleroute.data.task import Rows
from jouleroute.errors import JouleRouteError
from jouleroute.files import atomically, content_hash, write_file, write_json
from jouleroute.models.heads import SHIPPED, Heads
from jouleroute.models.trained_on import TrainedOn
from jouleroute.text import Text

# (logits as (rows, heads, classes), labels, step, share of training done) -> loss
Loss = Callable[[Tensor, Tensor, int, float], Tensor]
TOKENS_AT_ONCE = 2048  # a larger batch goes through in parts, which bounds memory
CHECKPOINT_SECONDS = 30


@dataclass(frozen=True)
class Recipe:
    steps: int
    rank: int = 8  # 0 trains every weight but the word embeddings
    early_rank: int = 8  # for the first `early_layers` layers
    early_layers: int = 4
    learning_rate: float = 6e-4
    batch: int = 32
    warm_up: int = 40
    seed: int = 0
    bfloat16: bool = False
    head_rate: float | None = None  # the heads' own learning rate
    own_top: bool = True  # whether the top layer answers through transformers' classifier
    cut: int | None = None  # keep this many layers, with one head on the last and no exits


class Trainee:
    """A copy of an encoder in training, with a mean-pooled head on each layer that may answer.

    If `base` comes with an adapter, LoRA goes on from a copy of that adapter, at its own rank.
    """

    def __init__(
        self, base: str | ModelSpec, classes: Sequence[str], recipe: Recipe, device: str = "cpu"
    ):
        self.base, self.classes, self.recipe, self.device = base, list(classes), recipe, device
        spec = ModelSpec(base, max_tokens=128) if isinstance(base, str) else base
        self.source = require_encoder(sources.inspect(spec))
        self.own_top = recipe.own_top and not recipe.cut
        # The history names the weights as they are now: where they began, and each fit since.
        self.model, self.tokenizer, self.history = load_transformers(self.source)
        self.trained_on = TrainedOn.model(self.source)
        self.checkpoints: list[Path] = []  # those of `fit`, to delete once the model is saved
        depth, width = self.model.config.num_hidden_layers, self.model.config.hidden_size
        if recipe.cut is not None and not 1 <= recipe.cut <= depth:
            raise JouleRouteError(f"{spec.name} has {depth} layers; it has no layer {recipe.cut}.")
        self.layers = (recipe.cut,) if recipe.cut else tuple(range(1, depth + 1))
        torch.manual_seed(recipe.seed)
        self.peft = self._unfreeze()
        self.model.to(device).eval()
        self.heads = torch.nn.ModuleList(
            torch.nn.Linear(width, len(classes)) for _ in range(len(self.layers) - self.own_top)
        ).to(device)
        fused = partial(_fused_lora, torch.bfloat16 if recipe.bfloat16 else torch.float32)
        join = fused if recipe.rank and not self.source.adapter else _side_by_side
        self.encoder = Encoder(self.model, self.tokenizer, self.source.max_tokens, join)
        self._backbone_weights = [p for p in self.model.parameters() if p.requires_grad]
        self.weights = [*self._backbone_weights, *self.heads.parameters()]

    def _unfreeze(self) -> Any:
        """Make the weights that train, and return peft's wrapper if there is one."""
        from peft import LoraConfig, get_peft_model  # it takes seconds, and few runs train

        source, recipe = self.source, self.recipe
        if source.adapter and recipe.rank:
            adapted, _ = load_unmerged(source)
            adapted.set_adapter("default")  # which also makes it trainable
            self.model = adapted.get_base_model()
            return adapted
        if self.own_top and not source.classes:
            self.model = AutoModelForSequenceClassification.from_pretrained(
                sources.locate(source.spec.name, source.spec.revision, weights=True),
                dtype=torch.float32,
                id2label=dict(enumerate(self.classes)),
            )
        if not recipe.rank:
            self.model.requires_grad_(True).get_input_embeddings().requires_grad_(False)
            return None
        targets = [
            name
            for name, module in self.model.named_modules()
            if isinstance(module, torch.nn.Linear)
            and (_layer_of(name) in range(self.layers[-1]) or (self.own_top and "pooler" in name))
        ]
        early = rf"layers?\.({'|'.join(map(str, range(recipe.early_layers)))})\..*"
        differs = recipe.early_rank != recipe.rank
        settings = LoraConfig(
            task_type="SEQ_CLS" if self.own_top else None,
            target_modules=targets,
            r=recipe.rank,
            lora_alpha=2 * recipe.rank,
            rank_pattern={early: recipe.early_rank} if differs else {},
            alpha_pattern={early: 2 * recipe.early_rank} if differs else {},
        )
        return get_peft_model(self.model, settings)

    def logits(self, inputs: Sequence[Tokens]) -> Tensor:
        """(rows, heads, classes)."""
        # bfloat16 kernels are compiled for each shape. A spare row keeps the shapes few.
        spare = -sum(len(row.ids) for row in inputs) % 32 if self.recipe.bfloat16 else 0
        filled = [*inputs, Tokens([0] * spare, (0, spare), False)] if spare else inputs
        with torch.autocast(self.encoder.device.type, torch.bfloat16, self.recipe.bfloat16):
            live = Live(self.encoder, filled, chunk_tokens=4096)
            pooled = [live.pool("mean") for _ in live.walk(self.layers)]
        answers = [head(features) for head, features in zip(self.heads, pooled)]
        if self.own_top:
            assert self.encoder.classify is not None
            answers.append(self.encoder.classify(live.pool(self.encoder.summary)))
        return torch.stack(answers, dim=1)[np.argsort(live.rows)[: len(inputs)]]

    @torch.no_grad()
    def predict(self, texts: Sequence[Text]) -> np.ndarray:
        inputs = self.encoder.tokenize(texts)
        return torch.cat([self.logits(inputs[part]) for part in _parts(inputs)]).cpu().numpy()

    def seconds_per_step(self, rows: Rows, loss: Loss) -> float:
        """Time a few batches of these rows, without changing a weight."""
        seconds = []
        for seed in range(3):
            batch = rows.sample(self.recipe.batch, seed)
            inputs = self.encoder.tokenize(batch.texts)
            labels = torch.as_tensor(batch.labels, device=self.encoder.device)
            for _ in range(2):  # the first time compiles kernels
                began = time.monotonic()
                self._backward(inputs, labels, loss, 0, 0.0)
            seconds.append(time.monotonic() - began)
        return float(np.mean(seconds))

    def fit(
        self, rows: Rows, loss: Loss, checkpoints: Path, again: Recipe | None = None
    ) -> np.ndarray:
        """Train to the last step, resuming from a checkpoint, and return each step's loss.

        `again` schedules a further pass. `loss` gets the rows' labels, which may be vectors.
        """
        recipe, inputs = again or self.recipe, self.encoder.tokenize(rows.texts)
        labels = torch.as_tensor(rows.labels, device=self.encoder.device)
        random = np.random.default_rng(recipe.seed)
        epochs = math.ceil(recipe.steps * recipe.batch / len(rows))
        order = np.concatenate([random.permutation(len(rows)) for _ in range(epochs)])
        groups = [{"params": self._backbone_weights}, {"params": list(self.heads.parameters())}]
        rates = (recipe.learning_rate, recipe.head_rate or recipe.learning_rate)
        optimiser = torch.optim.AdamW(groups, fused=True)
        self.history, checkpoint = self._after(recipe, inputs, labels, loss, checkpoints)
        self.trained_on |= TrainedOn.rows(rows)
        self.checkpoints.append(checkpoint)
        losses = self._resume(checkpoint, optimiser) if checkpoint.exists() else []
        name = f"training to layer {recipe.cut}" if recipe.cut else "training to exit"
        if losses:
            print(
                f"Resuming {name} after step {len(losses):,} of {recipe.steps:,}.", file=sys.stderr
            )
        steps, saved_at = range(len(losses), recipe.steps), time.monotonic()
        for step in tqdm(steps, name, recipe.steps, initial=len(losses), mininterval=5, delay=2):
            progress = step / recipe.steps
            for group, rate in zip(optimiser.param_groups, rates):
                group["lr"] = rate * min((step + 1) / recipe.warm_up, 1 - progress)
            batch = order[step * recipe.batch : (step + 1) * recipe.batch]
            optimiser.zero_grad()
            value = self._backward([inputs[i] for i in batch], labels[batch], loss, step, progress)
            if not math.isfinite(value):
                raise JouleRouteError(f"Training diverged: the loss is {value} at step {step + 1}.")
            losses.append(value)
            torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
            optimiser.step()
            overdue = time.monotonic() - saved_at > CHECKPOINT_SECONDS
            if overdue or len(losses) % 50 == 0 or len(losses) == recipe.steps:
                self._checkpoint(checkpoint, optimiser, losses)
                saved_at = time.monotonic()
        return np.array(losses)

    def steps_done(
        self, rows: Rows, loss: Loss, checkpoints: Path, recipes: Sequence[Recipe]
    ) -> list[int]:
        """The step from which `fit` would resume under each of these recipes."""
        inputs, labels = self.encoder.tokenize(rows.texts), torch.as_tensor(rows.labels)
        paths = [self._after(recipe, inputs, labels, loss, checkpoints)[1] for recipe in recipes]
        return [len(load_file(path)["losses"]) if path.exists() else 0 for path in paths]

    def _after(
        self, recipe: Recipe, inputs: list[Tokens], labels: Tensor, loss: Loss, checkpoints: Path
    ) -> tuple[str, Path]:
        """The history once this has been learnt, and the checkpoint that is named after it."""
        learnt = [asdict(recipe), _named(loss), [row.ids for row in inputs], labels.tolist()]
        history = content_hash([self.history, *learnt])
        return history, checkpoints / f"{loss.__name__}-{history[:16]}.safetensors"

    def _backward(
        self, inputs: list[Tokens], labels: Tensor, loss: Loss, step: int, progress: float
    ) -> float:
        total = 0.0
        for part in _parts(inputs):
            share = len(inputs[part]) / len(inputs)
            value = share * loss(self.logits(inputs[part]), labels[part], step, progress)
            value.backward()
            total += value.item()
        return total

    def exit_heads(self) -> Heads:
        weight, bias = (
            torch.stack([getattr(head, part) for head in self.heads]).detach().cpu().numpy()
            for part in ("weight", "bias")
        )
        return Heads("mean", self.layers, weight, bias, self.recipe.seed)

    def save(self, folder: Path, with_heads: bool) -> None:
        """Write a peft adapter in float16, or the whole model if every weight was trained."""
        from peft import get_peft_model_state_dict

        folder.mkdir(parents=True, exist_ok=True)
        if self.peft:
            settings = self.peft.peft_config["default"].to_dict()
            settings = {k: sorted(v) if isinstance(v, set) else v for k, v in settings.items()}
            base = self.source.spec
            settings |= {"base_model_name_or_path": base.name, "revision": base.revision}
            write_json(folder / sources.ADAPTER_CONFIG, settings | {"inference_mode": True})
            weights = get_peft_model_state_dict(self.peft, save_embedding_layers=False)
            halved = {name: tensor.half().cpu() for name, tensor in weights.items()}
            write_file(folder / sources.ADAPTER_WEIGHTS, save(halved, {"format": "pt"}))
            # peft itself stores no class names.
            names = {"id2label": dict(enumerate(self.classes))}
            write_json(folder / "config.json", names | self.trained_on.stored())
        else:
            self.model.config.update(self.trained_on.stored())
            self.model.save_pretrained(folder)
        theirs = self.source.adapter
        if not self.peft or (theirs and (theirs / "tokenizer_config.json").exists()):
            self.tokenizer.save_pretrained(folder)
        if with_heads:
            self.exit_heads().save(folder / SHIPPED)

    def load_saved(self, folder: Path) -> Model:
        """What `save` wrote to `folder`, loaded to route."""
        adapted = replace(self.source.spec, adapter=str(folder))
        whole = replace(adapted, name=str(folder), revision=None, adapter=None)
        return load_model(adapted if self.peft else whole, self.device)

    def _checkpoint(
        self, path: Path, optimiser: torch.optim.Optimizer, losses: list[float]
    ) -> None:
        tensors = {"losses": torch.tensor(losses)}
        for index, weight in enumerate(self.weights):
            state = {"weight": weight.detach(), **optimiser.state.get(weight, {})}
            tensors |= {f"{index}.{name}": tensor for name, tensor in state.items()}
        with atomically(path) as scratch:
            save_file(tensors, scratch)

    def _resume(self, path: Path, optimiser: torch.optim.Optimizer) -> list[float]:
        tensors = load_file(path, device=str(self.encoder.device))
        losses = tensors.pop("losses").tolist()
        for key, tensor in tensors.items():
            index, name = key.split(".")
            if name == "weight":
                self.weights[int(index)].data.copy_(tensor)
            else:
                optimiser.state[self.weights[int(index)]][name] = tensor.clone()
        return losses


def cross_entropies(logits: Tensor, labels: Tensor) -> Tensor:
    """(rows, heads): each head's loss on each row. `labels` are classes, or their probabilities."""
    every_head = labels[..., None].expand(*labels.shape, logits.shape[1])
    return F.cross_entropy(logits.transpose(1, 2), every_head, reduction="none")


def joint(logits: Tensor, labels: Tensor, step: int, progress: float) -> Tensor:
    return cross_entropies(logits, labels).mean()


def require_encoder(source: sources.Source) -> sources.Source:
    if source.config["model_type"] in sources.DECODERS:
        raise JouleRouteError(f"{source.spec.name} is a decoder, and only encoders are trained.")
    return source


def _named(loss: Loss) -> str:
    """A notebook's loss can be edited under one name, and must not resume the old one's work.

    The hash covers its code, its defaults, and the variables and functions that it uses.
    """
    if loss.__qualname__ == loss.__name__ and str(loss.__module__).startswith("jouleroute."):
        return loss.__name__
    from datasets.fingerprint import Hasher  # slow to import

    return Hasher.hash(loss)


def _parts(inputs: Sequence[Tokens]) -> list[slice]:
    return list(cut([len(row.ids) for row in inputs], TOKENS_AT_ONCE))


def _layer_of(name: str) -> int | None:
    found = re.search(r"\.(\d+)\.", name)
    return int(found[1]) if found else None


def _fused_lora(dtype: torch.dtype, *modules: Any) -> Layer:
    """Modules with one input as three products in all. Frozen weights are cast once."""
    weight = torch.cat([module.weight.detach() for module in modules]).to(dtype)
    biases = [module.bias for module in modules if module.bias is not None]
    bias = torch.cat(biases).to(dtype) if biases else None

    def multiply(x: Tensor) -> Tensor:
        down = torch.cat([module.lora_A.default.weight for module in modules]).to(dtype)
        up = torch.block_diag(*[module.lora_B.default.weight for module in modules]).to(dtype)
        x = x.to(dtype)
        return F.linear(x, weight, bias).addmm_(F.linear(x, down), up.T, alpha=2)

    return multiply


def _side_by_side(*modules: torch.nn.Module) -> Layer:
    return lambda hidden: torch.cat([module(hidden) for module in modules], dim=-1)
