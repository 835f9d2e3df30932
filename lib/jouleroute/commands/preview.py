"""`jouleroute preview`."""

import json
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

from jouleroute.commands.run import SETTING_FLAGS
from jouleroute.errors import JouleRouteError

EXAMPLES = 3
NOT_ABOUT_DATA = {"model", "tolerance"}


def add_arguments(add: Callable[..., Any]) -> None:
    add("file", nargs="?", metavar="FILE", help="the same as --data FILE")
    for name, (value, meaning) in SETTING_FLAGS.items():
        if name not in NOT_ABOUT_DATA:
            add(f"--{name.replace('_', '-')}", metavar=value, help=meaning)


def preview(arguments: Any) -> None:
    """Show as JSON how a run would read and split a table. It needs no model."""
    from jouleroute.data import own, usable
    from jouleroute.data.columns import Wanted
    from jouleroute.study import settings

    if bool(arguments.file) == bool(arguments.data):
        raise JouleRouteError("Give one file to preview, as FILE or as --data FILE.")
    columns = arguments.text_column, arguments.label_column, arguments.pair_column
    wanted = Wanted(*columns, group=arguments.group_column)
    data = arguments.file or arguments.data
    read = usable.read(data, arguments.test_data, wanted, arguments.encoding)
    labels = [label for one in read for label in one.labels or []]
    label_map = settings.parse("label_map", arguments.label_map) if arguments.label_map else {}
    classes, class_of = own.classes_of(read, None if labels else [], label_map)
    counts = Counter(class_of[label] for label in labels)
    try:
        task = own.as_task(read, classes, class_of)
        notes, splits = task.notes, {name: len(rows) for name, rows in task.splits.items()}
    except JouleRouteError as error:  # How it is read is worth seeing all the same.
        warnings.warn(f"A run would stop. {error}", stacklevel=1)
        notes, splits = usable.notes(read), None
    shown = {
        **{key: value for key, value in notes.items() if key.endswith("_column")},
        **{key: one.encoding for key, one in zip(("encoding", "test_encoding"), read)},
        "rows": sum(len(one.ids) for one in read),
        "classes": {name: counts[i] for i, name in enumerate(classes)},
        **notes,
        "splits": splits,
        "first_rows": [
            {"text": text, "label": classes[class_of[labels[i]]] if labels else None}
            for i, text in enumerate(read[0].texts[:EXAMPLES])
        ],
    }
    print(json.dumps(shown, indent=1, ensure_ascii=sys.stdout.encoding != "utf-8"))
