"""What `route` gives for each text: as a record, and as columns beside the user's own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jouleroute.data import outgoing
from jouleroute.data.incoming import Incoming
from jouleroute.exits.gates import Gate
from jouleroute.routing.router import TEXTS_AT_ONCE, Router
from jouleroute.text import Text

Record = dict[str, Any]


@dataclass(frozen=True)
class Answering:
    router: Router
    gate: Gate
    abstains: bool
    probabilities: bool  # whether a record has each class's

    def records(self, texts: Iterable[Text]) -> list[Record]:
        classes, found = self.router.classes, []
        answers, answered = self.router.joined(texts, self.gate, self.abstains)
        for decision, shares in zip(
            self.router.decisions(answers, answered), answers.probabilities
        ):
            found.append(record := decision._asdict())
            if self.abstains:
                record["guess"] = classes[shares.argmax()]
            if self.probabilities:
                record["probabilities"] = dict(zip(classes, shares.astype("f4").tolist()))
        return found

    def write(self, path: Path, rows: Incoming) -> list[Record]:
        """Answer every row, and write the table with its answers."""
        outgoing.require_room(path, rows.table)
        found: list[Record] = []
        with tqdm(total=len(rows.texts), desc="routing", unit="text", mininterval=1) as progress:
            for start in range(0, len(rows.texts), TEXTS_AT_ONCE):
                found += self.records(rows.texts[start : start + TEXTS_AT_ONCE])
                progress.update(len(found) - start)
        outgoing.write(path, rows.table, self._columns(found))
        return found

    def _columns(self, records: Sequence[Record]) -> dict[str, list[Any]]:
        keys = dict(zip(outgoing.ADDED, ("label", "confidence", "layer")))
        keys |= {"guess": "guess"} if self.abstains else {}
        columns = {name: [record[key] for record in records] for name, key in keys.items()}
        for name in self.router.classes if self.probabilities else ():
            columns[f"probability_{name}"] = [record["probabilities"][name] for record in records]
        return columns
