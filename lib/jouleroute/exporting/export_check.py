"""Refuse an export that tokenises or answers unlike its router, and say what to do instead."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from jouleroute.errors import JouleRouteError
from jouleroute.routing.router import TEXTS_AT_ONCE, Router
from jouleroute.text import Text, clean

CHECKED_TEXTS = 48  # of the user's, for their answers; all have their tokens checked
UNEXPORTED = "Serve the router itself, with `jouleroute route` or `Router.load`"
_PROBES = (
    *("", "Fine.", "Why was I charged twice for the same order?", "It is not bad, but too long."),
    *("Cafe\u0301\u00a0№ 42,\r\n東京 🙂", "I would like to know what happens next, please."),
)


def probes(backbone: Any, pairs: bool) -> list[Text]:
    """Raw texts: uncleaned, empty, too long, and with the tokenizer's marks typed into them."""
    marks = [f"a {token} b{token}c" for token in backbone.tokenizer.all_special_tokens]
    texts = [*_PROBES, " ".join(f"word {n}" for n in range(backbone.max_tokens)), *marks]
    return [*zip(texts, texts[::-1])] if pairs else [*texts]


def tokens(backbone: Any, exported: Router, raw: list[Text]) -> None:
    """The exported tokenizer gets the raw texts, as it will when served."""
    for start in range(0, len(raw), TEXTS_AT_ONCE):
        texts = raw[start : start + TEXTS_AT_ONCE]
        ours = backbone.tokenize([clean(text) for text in texts])
        theirs = exported.engine.encode(texts)
        for text, row, (ids, types) in zip(texts, ours, theirs):
            if row.ids != ids or row.types not in (None, types):
                _refuse(
                    f"its tokenizer.json gives other tokens than the model's for {text!r:.60}",
                    "The model's tokenizer_config.json may have a setting that tokenizer.json "
                    f"cannot hold. {UNEXPORTED}",
                )


def answers(router: Router, exported: Router, texts: list[Text], at: Iterable[float]) -> None:
    """Compare the two at each of these thresholds, and each answer alone with it in a batch."""
    for threshold in dict.fromkeys(at):
        gate = replace(router.gate, threshold=threshold)
        expected, found = router._answers(texts, gate), exported._answers(texts, gate)
        same = expected.layer == found.layer
        gaps = np.abs(expected.probabilities - found.probabilities).max(1)
        fault = f"at threshold {threshold:g}, its probabilities differ by up to {gaps.max():.2g}"
        if exported.engine.arithmetic == "float32":
            # One text may lie on the threshold.
            if (~same).sum() > 1 or gaps[same].max() >= 1e-3:
                _refuse(fault, f"{UNEXPORTED}, and report this as a bug")
        # int8 moves every probability a little, so it has only to be the same model.
        elif same.mean() < 0.5 or np.median(gaps[same]) >= 0.1:
            _refuse(fault, _for_int8(router, early=any(expected.layer < router.depth)))
        alone = [exported._answers([text], gate).probabilities[0] for text in texts[:12]]
        if not np.allclose(alone, found.probabilities[:12], atol=1e-4):
            _refuse(
                "a text gets another answer alone than in a batch",
                f"{UNEXPORTED}, and report this as a bug",
            )


def _for_int8(router: Router, early: bool) -> str:
    ways = ["export it with --precision float32"]
    if early:
        ways.append("give --data FILE, so that a threshold is certified for int8 itself")
    if router.heads and router.heads.pooling == "first":
        ways.append("run again with `-p pooling mean`, which rounding moves far less")
    return f"int8 rounds too coarsely for its heads, so {', or '.join(ways)}"


def _refuse(fault: str, remedy: str) -> NoReturn:
    raise JouleRouteError(
        f"The export failed its check against the router, and was not kept: {fault}. {remedy}."
    )
