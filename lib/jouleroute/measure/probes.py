"""Two side measurements: the machine's best matrix product, and the decoder's cached prefix."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from jouleroute.backbones import linear
from jouleroute.backbones.loading import load_model, load_transformers
from jouleroute.backbones.sources import ModelSpec
from jouleroute.energy.windows import Workload
from jouleroute.measure.peers import BATCH
from jouleroute.measure.turns import Pace, Turns, seconds_of
from jouleroute.models import features

TRIES = 40


def _fastest(ways: Mapping[str, Workload], device: str, tries: int) -> dict[str, float]:
    """By name, the seconds of the fastest pass."""
    windows = Turns(ways, device).take(Pace(rounds=tries))
    return {name: min(seconds_of(windows, name)) for name in ways}


@torch.inference_mode()
def matrix_peak(device: str) -> dict[str, float]:
    """By precision, the most operations a second in a bare product, with any library at hand."""
    rows, inner, outer = (2048, 768, 3072) if device == "cpu" else (8192, 4096, 4096)
    x, weight = (torch.randn(size, inner, device=device) for size in (rows, outer))
    ours = linear.kernel(weight, weight.new_zeros(outer), "float32")
    products: dict[str, dict[str, Any]] = {
        "float32": {"PyTorch": partial(F.linear, x, weight), "ours": partial(ours, x)}
    }
    if linear.fast_precision(device) == "float16":
        products["float16"] = {"PyTorch": partial(F.linear, x.half(), weight.half())}
    elif linear.fast_precision(device) == "int8":
        whole = linear.integer_product(weight.to(torch.int8), torch.ones(outer))
        products["int8"] = {"ours": partial(whole, x.abs().to(torch.uint8))}
    operations = 2 * rows * inner * outer
    return {
        name: operations / min(_fastest(ways, device, TRIES).values())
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

    ours, theirs = packed(), plain()  # which also warms both up
    ways: dict[str, Any] = {"packed_seconds": packed, "plain_seconds": plain}
    return {
        "texts": len(texts),
        **_fastest(ways, device, 2),
        "largest_difference": float(np.abs(ours - theirs).max()),
        "largest_feature": float(np.abs(theirs).max()),
    }
