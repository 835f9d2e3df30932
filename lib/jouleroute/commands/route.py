"""`jouleroute route`."""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jouleroute.text import Text

if TYPE_CHECKING:
    from jouleroute.routing.router import Router


def add_arguments(add: Callable[..., Any]) -> None:
    add("router", metavar="ROUTER", type=Path, help="a saved or an exported router")
    add("file", nargs="?", metavar="FILE", help="a table, or lines (default: standard input)")
    add("--probabilities", action="store_true", help="add each class's probability")
    add("--threshold", type=float, metavar="T", help="0 is full depth on an entropy gate")
    add("--tolerance", type=float, metavar="SHARE", help="use the threshold certified for this")
    add("--battery", type=float, metavar="LEVEL", help="from 1 (full) to 0: raises the threshold")
    add_loading_flags(add)
    add_data_flags(add)


def add_loading_flags(add: Callable[..., Any]) -> None:
    add("--model", metavar="FOLDER", help="where the backbone is, if it has moved")
    add("--precision", help="float32 (default), int8 (CPU) or float16 (GPU)")
    add("--device", default="auto", help="mps, cuda or cpu")


def add_data_flags(add: Callable[..., Any]) -> None:
    add("--text-column", metavar="C", help="the column of texts")
    add("--pair-column", metavar="C", help="the column with the second text of a pair, or `none`")
    add("--encoding", metavar="NAME", help="the input's encoding, where it cannot be told")


def load_router(arguments: Any) -> "Router":
    from jouleroute.routing.router import Router

    options = {"device": arguments.device, "precision": arguments.precision}
    return Router.load(arguments.router, arguments.model, **options)


def read_texts(file: str | None, arguments: Any, router: "Router") -> Iterator[list[Text]]:
    from jouleroute.data.incoming import batches
    from jouleroute.routing.router import TEXTS_AT_ONCE

    source, flags = source_and_flags(file, arguments, router)
    return batches(source, TEXTS_AT_ONCE, **flags)


def source_and_flags(file: str | None, arguments: Any, router: "Router") -> tuple[Any, dict]:
    flags = {name: getattr(arguments, name) for name in ("text_column", "pair_column", "encoding")}
    if router.pairs is False:  # a column that is named like a pair's is then just another column
        flags["pair_column"] = flags["pair_column"] or "none"
    return sys.stdin.buffer if file in (None, "-") else str(file), flags


def route(arguments: Any) -> None:
    """Classify each row or line, and print a JSON line for it: label, layer, confidence."""
    router = load_router(arguments)
    gate = {name: getattr(arguments, name) for name in ("threshold", "tolerance", "battery")}
    router([], **gate)  # a bad gate is refused before any input is awaited
    for texts in read_texts(arguments.file, arguments, router):
        answers = router.answers(texts, **gate)
        for decision, shares in zip(router.decisions(answers), answers.probabilities.astype("f4")):
            line = decision._asdict()
            if arguments.probabilities:
                line["probabilities"] = dict(zip(router.classes, shares.tolist()))
            print(json.dumps(line))
        sys.stdout.flush()
