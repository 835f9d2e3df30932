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
from jouleroute.files import BUNDLED, read_json

KEY = "jouleroute_trained_on"
_SHIPPED = (BUNDLED / "data" / "adapters").resolve()  # trained on SST-2, not on anyone's own rows
_BYTES = 6  # a chance match is very rare, and only sends a row to training


@dataclass(frozen=True)
class TrainedOn:
    """`link in record` asks about one of a row's `links`.

    A record is not `complete` if the model began as one that version 0.1 trained.
    """

    hashes: frozenset[bytes] = frozenset()
    complete: bool = True

    @classmethod
    def rows(cls, rows: Rows) -> "TrainedOn":
        return cls(frozenset(_hash(link) for own in links(rows.texts, rows.named) for link in own))

    @classmethod
    def model(cls, source: sources.Source) -> "TrainedOn":
        """What a model and its adapter record. Other people's models record nothing."""
        record, adapter = cls.parse(source.config, source.spec.name), source.adapter
        if not adapter or not (adapter / "config.json").exists():
            return record
        config = read_json(adapter / "config.json")
        # Version 0.1 left no mark, but it indented this file by one space, and peft does by two.
        ours = (adapter / sources.ADAPTER_CONFIG).read_bytes().startswith(b'{\n "')
        if ours and KEY not in config and not adapter.is_relative_to(_SHIPPED):
            return cls(record.hashes, complete=False)
        return record | cls.parse(config, str(adapter))

    @classmethod
    def complete_record(cls, source: sources.Source) -> "TrainedOn":
        """As `model`, but it refuses a model of ours that cannot say what it was trained on."""
        record = cls.model(source)
        if not record.complete:
            raise JouleRouteError(
                f"{source.spec.adapter or source.spec.name} comes from an older JouleRoute, which "
                "kept no record of its training rows, so the held-out rows might be among them. "
                f"Train afresh from its base, with --model {source.spec.name} --train. Or, if it "
                f'has seen none of these rows, copy its folder and put "{KEY}": {{}} in the '
                "copy's config.json."
            )
        return record

    def stored(self) -> dict[str, object]:
        """The entry for config.json."""
        hashes = base64.b64encode(b"".join(sorted(self.hashes))).decode()
        return {KEY: {"complete": self.complete, "hashes": hashes}}

    @classmethod
    def parse(cls, config: dict, name: str) -> "TrainedOn":
        try:
            entry = config.get(KEY, {})
            raw = base64.b64decode(entry.get("hashes", ""), validate=True)
        except (AttributeError, TypeError, ValueError):
            raise JouleRouteError(f"{KEY} in the config.json of {name} is damaged.") from None
        hashes = frozenset(raw[start : start + _BYTES] for start in range(0, len(raw), _BYTES))
        return cls(hashes, entry.get("complete", True))

    def __or__(self, other: "TrainedOn") -> "TrainedOn":
        return TrainedOn(self.hashes | other.hashes, self.complete and other.complete)

    def __contains__(self, link: object) -> bool:
        return bool(self.hashes) and _hash(str(link)) in self.hashes

    def __bool__(self) -> bool:
        return bool(self.hashes)


def _hash(link: str) -> bytes:
    return hashlib.sha256(link.encode()).digest()[:_BYTES]
