"""Two side measurements: the machine's best matrix product, and the decoder's cached prefix."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from jouleroute.backbones import linear
from jouleroute.backbones.loading import load_model, load_transformers
from jouleroute.backbones.sources import ModelSpec
from jouleroute.devices import synchronise
from jouleroute.measure.contenders import BATCH
from jouleroute.models import features

TRIES = 40


def timed(work: Callable[[], Any], device: str) -> tuple[float, Any]:
    synchronise(device)
    began = time.perf_counter()
    result = work()
    synchronise(device)
    return time.perf_counter() - began, result


@torch.inference_mode()
def matrix_peak(device: str) -> dict[str, float]:
    """By precision, the most operations a second in a bare product, with any library at hand."""
    rows, inner, outer = (2048, 768, 3072) if device == "cpu" else (8192, 4096, 4096)
    x, weight = (torch.randn(size, inner, device=device) for size in (rows, outer))
    ours = linear.kernel(weight, weight.new_zeros(outer), "float32")
    products = {"float32": [partial(F.linear, x, weight), partial(ours, x)]}
    if linear.fast_precision(device) == "float16":
        products["float16"] = [partial(F.linear, x.half(), weight.half())]
    elif linear.fast_precision(device) == "int8":
        whole = linear.integer_product(weight.to(torch.int8), torch.ones(outer))
        products["int8"] = [partial(whole, x.abs().to(torch.uint8))]
    operations = 2 * rows * inner * outer
    return {
        name: operations / min(timed(f, device)[0] for f in ways for _ in range(TRIES))
        for name, ways in products.items()
    }


@torch.inference_mode()
def decoder_extraction(spec: ModelSpec, texts: Sequence[str], device: str) -> dict[str, float]:
    """Our extraction against length-sorted transformers on the whole prompt, best of two."""
    assert spec.prompt
    prompt, model = spec.prompt, load_model(spec, device)
    reference, tokenizer, _ = load_transformers(model.source)
    reference, depth = reference.to(device), model.backbone.depth

    def packed() -> np.ndarray:
        found = features.compute(model.backbone, model.backbone.tokenize(texts))
        return np.stack([found[f"last.{layer}"] for layer in range(1, depth + 1)], axis=1)

    def plain() -> np.ndarray:
        turns = [[{"role": "user", "content": prompt.replace("{text}", text)}] for text in texts]
        encoded = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        order, parts = np.argsort([len(ids) for ids in encoded]), []
        for start in range(0, len(order), BATCH):
            rows = [torch.tensor(encoded[row]) for row in order[start : start + BATCH]]
            # Padding on the right needs no mask, since no token attends to what follows it.
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
            states = reference(ids, output_hidden_states=True, use_cache=False).hidden_states
            last = range(len(rows)), [len(row) - 1 for row in rows]
            parts.append(torch.stack([state[last] for state in states[1:]], dim=1).cpu().numpy())
        return np.concatenate(parts)[np.argsort(order)]

    runs = [(timed(packed, device), timed(plain, device)) for _ in range(2)]
    (_, ours), (_, theirs) = runs[0]
    return {
        "texts": len(texts),
        "packed_seconds": min(run[0][0] for run in runs),
        "plain_seconds": min(run[1][0] for run in runs),
        "largest_difference": float(np.abs(ours - theirs).max()),
        "largest_feature": float(np.abs(theirs).max()),
    }
