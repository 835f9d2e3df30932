"""A contender's load time and peak memory, from a fresh process that holds nothing else."""

import multiprocessing
import pickle
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from jouleroute.devices import peak_memory_gb
from jouleroute.text import Text


def footprint(build: Callable[[], Any], texts: Sequence[Text]) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_alone, pickle.dumps(build), texts).result()


def _alone(build: bytes, texts: Sequence[Text]) -> dict[str, float]:
    began = time.perf_counter()
    classify = pickle.loads(build)()  # opened here, so that its imports count as loading
    classify(texts[:1])
    seconds = time.perf_counter() - began
    classify(texts)
    return {"load_seconds": seconds, "peak_memory_gb": peak_memory_gb()}
