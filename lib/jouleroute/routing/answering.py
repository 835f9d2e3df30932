"""What `route` gives for each text: as a record, and as columns beside the user's own."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from jouleroute.exits.gates import Gate
from jouleroute.routing.router import TEXTS_AT_ONCE, Router
from jouleroute.text import Text
from jouleroute.userdata.incoming import Incoming
from jouleroute.userdata.outgoing import AnswersFile

Columns = dict[str, np.ndarray]  # by name, a value for each text


@dataclass(frozen=True)
class Answering:
    router: Router
    gate: Gate
    abstains: bool
    probabilities: bool  # whether each class's probability is given too

    def columns(self, texts: Iterable[Text]) -> Columns:
        answers, answered = self.router.joined(texts, self.gate, self.abstains)
        shares = answers.probabilities.astype("f4")
        guesses = np.array(self.router.classes, object)[shares.argmax(1)]
        columns = {
            "predicted": np.where(answered, guesses, np.array(None)),
            "confidence": shares.max(1),
            "layer": answers.layer,
        }
        if self.abstains:
            columns["guess"] = guesses
        if self.probabilities:
            for name, column in zip(self.router.classes, shares.T):
                columns[f"probability_{name}"] = column
        return columns

    def records(self, columns: Columns) -> Iterator[dict[str, Any]]:
        """The same answers as the objects that `route` prints."""
        keys = {"label": "predicted", "layer": "layer", "confidence": "confidence"}
        if self.abstains:
            keys["guess"] = "guess"
        for row in range(len(columns["layer"])):
            record = {key: columns[name].item(row) for key, name in keys.items()}
            if self.probabilities:
                record["probabilities"] = {
                    name: columns[f"probability_{name}"].item(row) for name in self.router.classes
                }
            yield record

    def write(self, path: Path, rows: Incoming) -> Columns:
        """Answer every row, and write the table with its answers."""
        parts = [self.columns([])]
        file = AnswersFile.prepare(path, rows.table, list(parts[0]))
        with tqdm(total=len(rows.texts), desc="routing", unit="text", mininterval=1) as progress:
            for texts in _batches(rows.texts):
                parts.append(self.columns(texts))
                progress.update(len(texts))
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        file.write(list(columns.values()))
        return columns


def _batches(texts: Sequence[Text]) -> Iterator[Sequence[Text]]:
    return (texts[start : start + TEXTS_AT_ONCE] for start in range(0, len(texts), TEXTS_AT_ONCE))
