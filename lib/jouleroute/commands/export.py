"""`jouleroute export`."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jouleroute.commands.route import add_data_flags, read_texts, source_and_flags
from jouleroute.errors import JouleRouteError
from jouleroute.files import read_json
from jouleroute.text import Text


def add_arguments(add: Callable[..., Any]) -> None:
    add("router", metavar="ROUTER", type=Path)
    add("folder", metavar="DIR", type=Path)
    add("--precision", default="float32", choices=("float32", "int8"), help="default float32")
    add("--tolerance", type=float, metavar="SHARE", help="use the threshold certified for this")
    add("--data", metavar="FILE", help="texts to certify the file on (default: the run's, in int8)")
    add("--model", metavar="FOLDER", help="where the backbone is, if it has moved")
    add("--group-column", metavar="C", help="rows of --data that share this column count as one")
    add_data_flags(add)


def export(arguments: Any) -> None:
    """Write a router as one ONNX file, with its tokenizer and its certificate."""
    from jouleroute.data.incoming import grouped
    from jouleroute.routing import certifying, saved
    from jouleroute.routing.router import Router

    columns = (arguments.text_column, arguments.pair_column, arguments.group_column)
    if not arguments.data and (any(columns) or arguments.encoding):
        raise JouleRouteError("The columns and the encoding describe --data, which was not given.")
    router, texts = Router.load(arguments.router, arguments.model, device="cpu"), None
    folder = arguments.folder.expanduser()
    if arguments.group_column:
        source, flags = source_and_flags(arguments.data, arguments, router)
        texts = certifying.distinct(router, *grouped(source, arguments.group_column, **flags))
    elif arguments.data:
        texts = [text for batch in read_texts(arguments.data, arguments, router) for text in batch]
    elif arguments.precision == "int8" and router.guarantee:
        texts = certifying_texts(arguments.router)
    router.export(folder, arguments.precision, texts, tolerance=arguments.tolerance)
    config = read_json(folder / saved.EXPORT)
    shown = {key: config[key] for key in ("gate", "threshold", "certified", "certificate")}
    print(json.dumps({"folder": str(arguments.folder), "precision": arguments.precision} | shown))


def certifying_texts(router: Path) -> list[Text] | None:
    """The rows that certified a run's router, if it is still in its run and they can be had."""
    from jouleroute.study import inputs
    from jouleroute.study.run import Run

    router = router.expanduser().resolve()
    if not (router.parent / "manifest.json").exists():
        return None
    try:
        run = Run(router.parent)
        if not any(router.name in stage["products"] for stage in run.manifest["stages"].values()):
            return None  # such as one that `audit --save` certified on other texts
        task = inputs.load_task(run.settings)
        if task.hashes != run.facts("task")["hashes"]:
            raise JouleRouteError("The data has changed since the run.")
    except (JouleRouteError, OSError) as error:
        warnings.warn(f"The run's certifying rows cannot be had. {error}", stacklevel=2)
        return None
    return list(task.splits["certify"].texts)
