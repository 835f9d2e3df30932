"""`jouleroute audit`."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jouleroute.commands.route import (
    add_data_flags,
    add_loading_flags,
    load_router,
    read_texts,
    source_and_flags,
)
from jouleroute.errors import JouleRouteError

REFUTED, FAILED = 1, 2


def add_arguments(add: Callable[..., Any]) -> None:
    add("router", metavar="ROUTER", type=Path, help="a saved or an exported router")
    add("file", metavar="FILE", help="recent texts, as a table or lines; labels are not needed")
    add("--save", metavar="DIR", type=Path, help="write a router certified on these texts")
    add("--tolerance", type=float, metavar="SHARE", help="default: the certificate's")
    add("--reference", metavar="ROUTER", help="compare with this float32 router's full depth")
    add("--group-column", metavar="C", help="rows that share this column count as one")
    add_loading_flags(add)
    add_data_flags(add)


def audit(arguments: Any) -> int:
    """Test a router's certificate on new texts. Exits 1 if it is refuted, and 2 on an error."""
    from jouleroute.data.incoming import grouped
    from jouleroute.routing.router import Router

    try:
        router = load_router(arguments)
        if arguments.group_column:
            source, flags = source_and_flags(arguments.file, arguments, router)
            texts, groups = grouped(source, arguments.group_column, **flags)
        else:
            batches = read_texts(arguments.file, arguments, router)
            texts, groups = [text for batch in batches for text in batch], None
        reference = Router.load(arguments.reference) if arguments.reference else None
        result = router.audit(
            texts, arguments.save, tolerance=arguments.tolerance, reference=reference, groups=groups
        )
    except (JouleRouteError, OSError) as error:  # a scheduled job must not take it for a verdict
        print(f"jouleroute: {error}", file=sys.stderr)
        return FAILED
    print(json.dumps(asdict(result)))
    return REFUTED if result.holds is False else 0
