"""Give texts with no labels their jobs: to teach the early heads, shape the gate, and certify."""

import math
from collections.abc import Container
from dataclasses import replace

import numpy as np

from jouleroute.data.splitting import groups_of, links, split
from jouleroute.data.task import Rows
from jouleroute.errors import JouleRouteError

MOST_ROWS = {"teach": 20_000, "shape": 1000, "certify": 3000}  # more would mostly add time
SHAPE_SHARE = 0.12
LEAST_CERTIFY_SHARE, MOST_CERTIFY_SHARE = 0.3, 0.75
WANTED_TO_CERTIFY = 600  # with fewer, a 2% promise allows hardly any change
# So many labelled rows certify a promise on accuracy better than any number of unlabelled ones.
ENOUGH_LABELS = 300


def with_unlabelled(
    splits: dict[str, Rows], texts: Rows, seed: int, trained_on: Container[str] = ()
) -> dict[str, Rows]:
    """The splits, with `teach`, `shape`, and more rows in `certify`, whose labels are -1.

    A text that is related to a held-out row is left out, and one that is related to a training row
    can only teach. Labelled rows that are then not needed for certifying go to `train`.
    """
    held_out = Rows.joined([rows for name, rows in splits.items() if name != "train"])
    everything = Rows.joined([texts, splits["train"], held_out])
    linked = links(everything.texts, everything.named)
    in_training = {link for own in linked[len(texts) : -len(held_out)] for link in own}
    in_held_out = {link for own in linked[-len(held_out) :] for link in own}
    usable = [row for row in range(len(texts)) if in_held_out.isdisjoint(linked[row])]
    learnt = {row for row in usable if not in_training.isdisjoint(linked[row])}
    fresh = texts.take(row for row in usable if row not in learnt)

    parts = _split(fresh, seed, trained_on)
    parts["teach"] = Rows.joined([parts["teach"], texts.take(sorted(learnt))])
    parts = {name: rows.sample(MOST_ROWS[name], seed) for name, rows in parts.items() if len(rows)}
    if "certify" not in parts:
        return splits | parts

    unlabelled = parts.pop("certify")
    labelled = splits.get("certify")
    if splits["train"].labels is not None:
        unlabelled = replace(unlabelled, labels=np.full(len(unlabelled), -1))
    if not labelled:
        return splits | parts | {"certify": unlabelled}
    if len(labelled) < ENOUGH_LABELS and len(unlabelled) > 2 * len(labelled):
        train = Rows.joined([splits["train"], labelled])
        return splits | parts | {"train": train, "certify": unlabelled}
    return splits | parts | {"certify": Rows.joined([labelled, unlabelled])}


def more_texts(needed: int, held: int, labelled_share: float) -> str:
    """In words, how many more texts would bring the certifying rows from `held` to `needed`."""
    wanted = 1.25 * needed  # the split is by chance, and one changed answer must not undo it
    labelled = math.ceil((wanted - held) / labelled_share / 10) * 10
    # Unlabelled rows may take the place of the labelled ones, so they have to be enough alone.
    share = LEAST_CERTIFY_SHARE if wanted > WANTED_TO_CERTIFY else MOST_CERTIFY_SHARE
    unlabelled = math.ceil(wanted / share / 10) * 10
    return f"About {unlabelled:,} unlabelled texts would do, or {labelled:,} more labelled ones."


def _split(texts: Rows, seed: int, trained_on: Container[str]) -> dict[str, Rows]:
    """The fewer the texts, the larger the share that certifies."""
    groups = len(set(groups_of(texts.texts, texts.named))) if len(texts) else 1
    certify = np.clip(WANTED_TO_CERTIFY / groups, LEAST_CERTIFY_SHARE, MOST_CERTIFY_SHARE)
    certify = min(certify, MOST_ROWS["certify"] / groups)
    shape = min(SHAPE_SHARE, MOST_ROWS["shape"] / groups)
    shares = (1 - shape - certify, shape, certify)
    try:
        parts = split(texts.texts, [0] * len(texts), shares, seed, texts.named, trained_on)
    except JouleRouteError:  # they are too few to hold any out
        return {"teach": texts}
    return dict(zip(MOST_ROWS, map(texts.take, parts)))
