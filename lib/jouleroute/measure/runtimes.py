"""Contenders that are one ONNX file and a tokenizer. Ours and the peers go through the same code.

Nothing here imports PyTorch, so that their memory and load time are those of a deployment.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from jouleroute.backbones.sessions import batches, open_session, padded
from jouleroute.text import Text

# texts -> for each, its class index and the layers that it ran
Classifier = Callable[[Sequence[Text]], list[tuple[int, int]]]
Infer = Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]


def in_onnx_runtime(graph: Path, tokenizer: Path, depth: int, threads: int) -> Classifier:
    session = open_session(graph, threads)
    typed = len(session.get_inputs()) == 3
    return _served(lambda feed: session.run(None, feed), tokenizer, depth, typed)


def in_openvino(graph: Path, tokenizer: Path, depth: int, threads: int) -> Classifier:
    """In the precision that OpenVINO picks, which is bfloat16 on a processor that has it."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # or it phones home
    import openvino

    model = openvino.Core().compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": threads})
    return _served(lambda feed: model(feed).to_tuple(), tokenizer, depth, len(model.inputs) == 3)


def _served(infer: Infer, tokenizer_file: Path, depth: int, typed: bool) -> Classifier:
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    tokenizer.no_padding()

    def classify(texts: Sequence[Text]) -> list[tuple[int, int]]:
        rows = [(row.ids, row.type_ids) for row in tokenizer.encode_batch_fast(list(texts))]
        answers = np.zeros((len(rows), 2), int)
        for batch in batches(rows):
            scores, *layer = infer(padded([rows[row] for row in batch], typed))
            answers[batch, 0], answers[batch, 1] = scores.argmax(1), layer[0] if layer else depth
        return list(map(tuple, answers.tolist()))

    return classify
