"""Round an encoder to int8 with the help of some training texts, which halves the error.

Three things help. *Smoothing* (SmoothQuant, arXiv 2211.10438) shrinks each input's large channels
and enlarges the weights that read them. *GPTQ* (arXiv 2210.17323) rounds one input's weights at a
time, and has the others make up for it. And a *zero point* gives what follows GELU, which is hardly
ever negative, nearly all of the 256 levels.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jouleroute.backbones.forward import compute
from jouleroute.backbones.loading import Model
from jouleroute.backbones.sessions import CALIBRATED
from jouleroute.backbones.tracing import LARGEST_WEIGHT, Value
from jouleroute.text import Text

PRODUCTS = ("qkv", "mix", "up", "down")  # a block's linear layers
MOST_TOKENS = 8192  # of the texts; more change little
MOST_TEXTS = 400
SMOOTHING = 0.6  # how much of a channel's size moves from the input to the weights
DAMPING = 0.01  # GPTQ's, which keeps it from trusting directions that the texts hardly take
AT_ONCE = 64  # inputs whose rounding errors are passed on in one product


@dataclass
class Inputs:
    """What a linear layer was given: each channel's extremes, and the sums of their products."""

    low: Any = torch.inf
    high: Any = -torch.inf
    products: Any = 0.0

    def watching(self, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        self.low = x.amin(0).clamp(max=self.low)
        self.high = x.amax(0).clamp(min=self.high)
        self.products = self.products + x.T @ x
        return layer(x)


class _Weights:
    """Given to a linear layer in place of a graph's value, it gets the weight and the bias back."""

    def block_product(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return weight, bias


@torch.inference_mode()
def calibrated(model: Model, texts: Sequence[Text], depth: int) -> Model:
    """The first `depth` layers of a float32 encoder on the CPU, in int8, for a graph to run."""
    backbone = copy(model.backbone)
    blocks: Any = backbone.blocks[:depth]
    order = np.random.default_rng(0).permutation(len(texts))[:MOST_TEXTS]
    inputs = backbone.tokenize([texts[row] for row in order])
    enough = np.searchsorted(np.cumsum([len(row.ids) for row in inputs]), MOST_TOKENS) + 1

    seen = [{name: Inputs() for name in PRODUCTS} for _ in blocks]
    backbone.blocks = [
        replace(block, **{n: partial(one.watching, getattr(block, n)) for n, one in own.items()})
        for block, own in zip(blocks, seen)
    ]
    compute(backbone, inputs[:enough], depth)

    backbone.blocks = []
    for block, own in zip(blocks, seen):
        rounded = {}
        for name in PRODUCTS:
            weight, bias = getattr(block, name)(_Weights())
            by_token = name == "down"  # what follows the activation varies most between tokens
            rounded[name] = _rounded(weight, bias, own.pop(name), by_token)
        backbone.blocks.append(replace(block, **rounded))
    return replace(model, backbone=backbone, arithmetic=CALIBRATED)


def _rounded(
    weight: Tensor, bias: Tensor, seen: Inputs, by_token: bool
) -> Callable[[Value], Value]:
    """A linear layer in int8. Its input has one fixed scale or, `by_token`, one for each token."""
    size = torch.maximum(-seen.low, seen.high)
    size = size.clamp_min(size.mean() / 20 + 1e-9)  # an idle channel may wake on other texts
    smoothing = size**SMOOTHING / weight.norm(dim=0).clamp_min(1e-6) ** (1 - SMOOTHING)
    integers, scales = gptq(weight * smoothing, seen.products / smoothing / smoothing[:, None])
    below = max(-float((seen.low / smoothing).min()), 1e-9)
    above = max(float((seen.high / smoothing).max()), 1e-9)
    # A usual token reaches about a quarter of the largest value of all.
    zero = np.uint8(np.clip(round(255 * below / (below + above / (4 if by_token else 1))), 1, 254))
    levels_above = 255 - int(zero)
    least_reach = below * levels_above / int(zero)  # so that the negative values still fit

    def with_fixed_scale(x: Value) -> Value:
        step = max(above, least_reach) / levels_above
        levels = x.graph("QuantizeLinear", x * (1 / smoothing / step), 1.0, zero)
        weights = (integers, 1.0, scales * step, zero, np.int8(0))
        return x.graph("MatMulIntegerToFloat", levels, *weights, bias)

    def with_scale_by_token(x: Value) -> Value:
        smoothed = x * (1 / smoothing)
        reach = x.graph("Max", x.graph("ReduceMax", smoothed, axes=[1]), least_reach)
        scaled = smoothed * x.graph("Reciprocal", reach)  # twice as fast as dividing
        levels = x.graph("QuantizeLinear", scaled, 1 / levels_above, zero)
        weights = (integers, 1.0, scales / levels_above, zero)
        return x.graph("MatMulIntegerToFloat", levels, *weights) * reach + bias

    return with_scale_by_token if by_token else with_fixed_scale


def gptq(weight: Tensor, products: Tensor) -> tuple[Tensor, Tensor]:
    """`weight` (outputs, inputs) as integers (inputs, outputs), and a scale for each output.

    `products` is x.T @ x for the inputs x that it met. The rounding keeps x @ weight.T close.
    """
    scales = weight.abs().amax(1).clamp_min(1e-12) / LARGEST_WEIGHT
    order = products.diag().argsort(descending=True)  # the largest inputs first
    products = products[order][:, order].double()
    products.diagonal().add_(DAMPING * products.diag().mean() + 1e-12)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(products))
    spread = torch.linalg.cholesky(inverse, upper=True)
    spread = (spread / spread.diag()[:, None]).float()  # how a row's error moves the later rows
    rows = (weight / scales[:, None]).T[order]
    integers = torch.empty_like(rows)
    for start in range(0, len(rows), AT_ONCE):
        end = min(start + AT_ONCE, len(rows))
        for row in range(start, end):
            integers[row] = rows[row].round().clamp(-LARGEST_WEIGHT, LARGEST_WEIGHT)
            rows[row + 1 : end] -= spread[row, row + 1 : end, None] * (rows[row] - integers[row])
        rows[end:] -= spread[start:end, end:].T @ (rows[start:end] - integers[start:end])
    return integers[order.argsort()].to(torch.int8), scales
