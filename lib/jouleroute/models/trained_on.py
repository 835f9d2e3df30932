"""Which rows a model of ours was trained on, so that no later run holds them out.

The record holds a short hash of each wording and group name, and no text. It lies in the model's
config.json, which goes wherever the model is copied.
"""

import base64
import hashlib
from dataclasses import dataclass

from jouleroute.backbones import sources
from jouleroute.data.splitting import links
from jouleroute.data.task import Rows
from jouleroute.errors import JouleRouteError
from jouleroute.files import read_json

KEY = "jouleroute_trained_on"
_BYTES = 6  # a chance match is very rare, and only sends a row to training


@dataclass(frozen=True)
class TrainedOn:
    """`link in record` asks about one of a row's `links`."""

    hashes: frozenset[bytes] = frozenset()

    @classmethod
    def rows(cls, rows: Rows) -> "TrainedOn":
        return cls(frozenset(_hash(link) for own in links(rows.texts, rows.named) for link in own))

    @classmethod
    def model(cls, source: sources.Source) -> "TrainedOn":
        """What a model and its adapter record. Other people's models record nothing."""
        record = cls.parse(source.config, source.spec.name)
        if source.adapter and (source.adapter / "config.json").exists():
            record |= cls.parse(read_json(source.adapter / "config.json"), str(source.adapter))
        return record

    def stored(self) -> dict[str, object]:
        """The entry for config.json."""
        return {KEY: {"hashes": base64.b64encode(b"".join(sorted(self.hashes))).decode()}}

    @classmethod
    def parse(cls, config: dict, name: str) -> "TrainedOn":
        try:
            entry = config.get(KEY, {})
            raw = base64.b64decode(entry.get("hashes", ""), validate=True)
        except (AttributeError, TypeError, ValueError):
            raise JouleRouteError(f"{KEY} in the config.json of {name} is damaged.") from None
        hashes = frozenset(raw[start : start + _BYTES] for start in range(0, len(raw), _BYTES))
        return cls(hashes)

    def __or__(self, other: "TrainedOn") -> "TrainedOn":
        return TrainedOn(self.hashes | other.hashes)

    def __contains__(self, link: object) -> bool:
        return bool(self.hashes) and _hash(str(link)) in self.hashes

    def __bool__(self) -> bool:
        return bool(self.hashes)


def _hash(link: str) -> bytes:
    return hashlib.sha256(link.encode()).digest()[:_BYTES]
