"""Time routers one query at a time, counting the blocks that they really run."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from jouleroute.backbones.forward import Backbone
from jouleroute.data.task import Rows
from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import Exits
from jouleroute.measure.turns import Pace, Turns
from jouleroute.measure.workloads import feeding
from jouleroute.routing.router import Decision, Router
from jouleroute.text import Text


@contextmanager
def counting_blocks(backbone: Backbone) -> Iterator[list[int]]:
    """Yield a list that counts, for each block, the inputs that go through it."""
    counts, block = [0] * backbone.depth, backbone.block

    def counted(index: int, hidden: Any, chunk: Any) -> Any:
        counts[index] += len(chunk.lengths)
        return block(index, hidden, chunk)

    backbone.block = counted  # type: ignore[method-assign]
    try:
        yield counts
    finally:
        backbone.block = block  # type: ignore[method-assign]


def require_cached(decision: Decision, router: Router, cached: Exits, row: int) -> None:
    expected = (router.classes[cached.prediction[0, row]], int(cached.layer[0, row]))
    if decision[:2] != expected:
        raise JouleRouteError(
            f"Row {cached.outputs.ids[row]} was answered {decision[:2]} live, but {expected} from "
            "the cache."
        )


def time_queries(
    backbone: Backbone, paths: Mapping[str, tuple[Router, Exits]], rows: Rows, repeats: int = 2
) -> list[dict[str, Any]]:
    """One record per call. Each path has its cached exits, whose first rows are `rows`."""
    for router, _ in paths.values():
        router(rows.texts[:1])
    calls = []
    with counting_blocks(backbone) as counts:
        answered: list[tuple[Decision, int]] = []

        def ask(router: Router, texts: list[Text]) -> list[Decision]:
            before = sum(counts)
            decisions = router(texts)
            answered.append((decisions[0], sum(counts) - before))
            return decisions

        names = deque(paths)
        for repeat in range(1, repeats + 1):
            work = {name: feeding(partial(ask, paths[name][0]), rows.texts, 1) for name in names}
            # The order rotates, so that no path always runs on a warm cache.
            windows = Turns(work, "cpu").take(Pace(rounds=len(rows), rotating=True))
            names.rotate(-1)
            for window, (decision, blocks) in zip(windows, answered[-len(windows) :]):
                name, row = window["workload"], window["first"]
                require_cached(decision, *paths[name], row)
                if blocks != decision.layer:
                    raise JouleRouteError(f"{blocks} blocks ran for an exit at {decision.layer}.")
                call = {"path": name, "repeat": repeat, "id": rows.ids[row]}
                calls.append(call | {"seconds": window["seconds"], "blocks": blocks})
    return calls
