"""A classifier as other tools run it: in transformers, and exported by ONNX Runtime's own."""

import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch

from jouleroute.backbones import sources
from jouleroute.backbones.loading import load_model, load_transformers
from jouleroute.backbones.sessions import padded
from jouleroute.backbones.sources import ModelSpec
from jouleroute.exporting.exporting import portable_tokenizer
from jouleroute.measure.runtimes import Classifier
from jouleroute.models.heads import Heads
from jouleroute.text import Text

BATCH = 32


def in_transformers(spec: ModelSpec, top: Heads, device: str, sort: bool) -> Classifier:
    """transformers' own forward pass. `top` is the head, unless the model has its own."""
    source = sources.inspect(spec)
    model, tokenizer, _ = load_transformers(source)
    model.to(device)

    @torch.inference_mode()
    def logits(feed: dict[str, np.ndarray]) -> np.ndarray:
        inputs = {name: torch.from_numpy(matrix).to(device) for name, matrix in feed.items()}
        output, attended = model(**inputs), inputs["attention_mask"]
        if not len(top.weight):
            return output.logits.cpu().numpy()
        states = output.last_hidden_state
        if top.pooling == "mean":
            pooled = (states * attended[..., None]).sum(1) / attended.sum(1, keepdim=True)
        else:
            pooled = states[range(len(states)), attended.sum(1) - 1 if top.pooling == "last" else 0]
        return pooled.cpu().numpy() @ top.weight[0].T + top.bias[0]

    return _batched(logits, tokenizer, model.config, source.max_tokens, sort)


def _batched(
    logits: Callable[[dict[str, np.ndarray]], np.ndarray],
    tokenizer: Any,
    config: Any,
    max_tokens: int,
    sort: bool,
) -> Classifier:
    limit = min(max_tokens, config.max_position_embeddings - 2)

    def classify(texts: Sequence[Text]) -> list[tuple[int, int]]:
        encoded = tokenizer(list(texts), truncation=True, max_length=limit)
        typed = not isinstance(texts[0], str) and "token_type_ids" in encoded
        rows = list(zip(encoded.input_ids, encoded.token_type_ids if typed else repeat(None)))
        order = np.argsort([len(ids) * sort for ids, _ in rows], kind="stable")
        answers = np.zeros(len(texts), int)
        for batch in np.split(order, range(BATCH, len(order), BATCH)):
            feed = padded([rows[row] for row in batch], typed)
            feed["input_ids"][feed["attention_mask"] == 0] = config.pad_token_id or 0
            answers[batch] = logits(feed).argmax(1)
        return [(answer, config.num_hidden_layers) for answer in answers.tolist()]

    return classify


def export(spec: ModelSpec, folder: Path, pairs: bool = False) -> None:
    """Write raw.onnx, the fused float32.onnx, int8.onnx, and tokenizer.json."""
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    model, tokenizer, _ = load_transformers(sources.inspect(spec))
    model.set_attn_implementation("eager")

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(names, inputs))).logits

    example = tokenizer(["one text", "and a longer text"], padding=True, return_tensors="pt")
    names, raw = ["input_ids", "attention_mask"], str(folder / "raw.onnx")
    names += ["token_type_ids"] if pairs and "token_type_ids" in example else []
    folder.mkdir(parents=True, exist_ok=True)
    portable = portable_tokenizer(load_model(spec, "cpu").backbone)
    (folder / "tokenizer.json").write_text(portable, encoding="utf-8")
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        logging.disable(logging.WARNING)
        stack.callback(logging.disable, logging.NOTSET)
        torch.onnx.export(
            Logits().eval(),
            tuple(example[name] for name in names),
            raw,
            input_names=names,
            dynamic_axes={name: {0: "rows", 1: "tokens"} for name in names},
            dynamo=False,
        )
        shape = {
            "num_heads": model.config.num_attention_heads,
            "hidden_size": model.config.hidden_size,
        }
        optimize_model(raw, "bert", opt_level=0, **shape).save_model_to_file(
            str(folder / "float32.onnx")
        )
        quantize_dynamic(
            folder / "float32.onnx",
            folder / "int8.onnx",
            per_channel=True,
            reduce_range=not torch.cpu._is_vnni_supported(),
            weight_type=QuantType.QInt8,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
