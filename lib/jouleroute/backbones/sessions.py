"""Open a graph in ONNX Runtime, and feed it. This needs neither PyTorch nor the onnx package."""

import os
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

BATCH_TOKENS = 1024
CALIBRATED = "int8-calibrated"  # the arithmetic of a graph that rounding.py made
Encoded = tuple[list[int], list[int] | None]  # token ids, and their types unless all are 0


def open_session(graph: bytes | Path, threads: int | None = None, spin: bool = True) -> Any:
    """`threads` defaults to OMP_NUM_THREADS, as PyTorch's does, or else to every core."""
    import onnxruntime

    options, asked = onnxruntime.SessionOptions(), os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = threads or (int(asked) if asked.isdigit() else 0)
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    options.log_severity_level = 3  # it warns that `threshold` has a default, which is meant
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    session._model_bytes = None  # a copy of every weight, kept only to change provider
    return session


def batches(rows: Sequence[Encoded]) -> list[np.ndarray]:
    """The rows' positions, in batches of like length, since attention pays for padding."""
    if len(rows) == 1:
        return [np.zeros(1, int)]
    lengths = np.array([len(ids) for ids, _ in rows])
    order = np.argsort(lengths, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(lengths[order].cumsum() // BATCH_TOKENS)) + 1)


def padded(rows: Sequence[Encoded], typed: bool) -> dict[str, np.ndarray]:
    """A graph's inputs, padded on the right."""
    lengths = [len(ids) for ids, _ in rows]
    real = np.arange(max(lengths)) < np.array(lengths)[:, None]

    def matrix(by_row: Iterable[list[int]]) -> np.ndarray:
        filled = np.zeros(real.shape, np.int64)
        filled[real] = list(chain.from_iterable(by_row))
        return filled

    feed = {"input_ids": matrix(ids for ids, _ in rows), "attention_mask": real.astype(np.int64)}
    if typed:
        feed["token_type_ids"] = matrix(types or [0] * len(ids) for ids, types in rows)
    return feed
