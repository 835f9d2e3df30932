"""Export a fine-tuned encoder to ONNX, fused and quantised as ONNX Runtime's own tools do it."""

import logging
import warnings
from contextlib import ExitStack
from pathlib import Path

import torch

from jouleroute.backbones import sources
from jouleroute.backbones.loading import load_model, load_transformers
from jouleroute.backbones.sources import ModelSpec
from jouleroute.exporting.exporting import portable_tokenizer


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
