"""Load a contender of the benchmark, here or in a process of its own. All give classes and layers.

Nothing here imports PyTorch, so that an ONNX file's memory and load time are those of a deployment.
"""

import multiprocessing
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from tokenizers import Tokenizer

from jouleroute.backbones.sessions import batches, open_session, padded
from jouleroute.devices import peak_memory_gb
from jouleroute.text import Text

# texts -> for each, its class index and the layers that it ran
Classifier = Callable[[Sequence[Text]], list[tuple[int, int]]]
Infer = Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]
T = TypeVar("T")


@dataclass(frozen=True)
class Scorer:
    """A classifier that can also give its scores, as (texts, classes), and each text's layers."""

    scores: Callable[[Sequence[Text]], tuple[np.ndarray, np.ndarray]]

    def __call__(self, texts: Sequence[Text]) -> list[tuple[int, int]]:
        scores, layers = self.scores(texts)
        return list(zip(scores.argmax(1).tolist(), layers.tolist()))


def as_saved(folder: Path, device: str, precision: str, threshold: float) -> Classifier:
    """A saved router, on our own forward pass."""
    from jouleroute.routing.router import Router

    router = Router.load(folder, device=device, precision=precision)

    def classify(texts: Sequence[Text]) -> list[tuple[int, int]]:
        with warnings.catch_warnings(action="ignore"):  # uncertified thresholds are timed too
            probabilities, layers = router.answers(texts, threshold)
        return list(zip(probabilities.argmax(1).tolist(), layers.tolist()))

    return classify


def in_onnx_runtime(
    graph: Path, tokenizer: Path, depth: int, threads: int, threshold: float | None = None
) -> Scorer:
    """Our exports and the peers' go through this same code. `threshold` replaces an export's."""
    session = open_session(graph, threads)
    typed = len(session.get_inputs()) == 3
    gate = {} if threshold is None else {"threshold": np.array(threshold, "f4")}
    return _served(lambda feed: session.run(None, feed | gate), tokenizer, depth, typed)


def in_openvino(graph: Path, tokenizer: Path, depth: int, threads: int) -> Classifier:
    """In the precision that OpenVINO picks, which is bfloat16 on a processor that has it."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # or it phones home
    import openvino

    model = openvino.Core().compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": threads})
    return _served(lambda feed: model(feed).to_tuple(), tokenizer, depth, len(model.inputs) == 3)


@lru_cache(maxsize=1)  # contenders often share one, and a multilingual one is large
def open_tokenizer(content: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(content)
    tokenizer.no_padding()
    return tokenizer


def _served(infer: Infer, tokenizer_file: Path, depth: int, typed: bool) -> Scorer:
    tokenizer = open_tokenizer(Path(tokenizer_file).read_text(encoding="utf-8"))

    def scores(texts: Sequence[Text]) -> tuple[np.ndarray, np.ndarray]:
        rows = [(row.ids, row.type_ids) for row in tokenizer.encode_batch_fast(list(texts))]
        parts = batches(rows)
        found, layers = [], []
        for batch in parts:
            by_class, *layer = infer(padded([rows[row] for row in batch], typed))
            found.append(by_class)
            layers.append(layer[0] if layer else np.full(len(batch), depth))
        in_order = np.concatenate(parts).argsort()
        return np.concatenate(found)[in_order], np.concatenate(layers)[in_order]

    return Scorer(scores)


def footprint(load: Callable[[], Classifier], texts: Sequence[Text]) -> dict[str, float]:
    """A contender's load time and peak memory, from a fresh process that holds nothing else."""
    return in_fresh_process(_alone, pickle.dumps(load), texts)


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _alone(load: bytes, texts: Sequence[Text]) -> dict[str, float]:
    began = time.perf_counter()
    classify = pickle.loads(load)()  # opened here, so that its imports count as loading
    classify(texts[:1])
    seconds = time.perf_counter() - began
    classify(texts)
    return {"load_seconds": seconds, "peak_memory_gb": peak_memory_gb()}
