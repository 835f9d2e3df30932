"""Send a router to another process: its settings travel, and its weights are loaded there."""

import os
import pickle
import sys
from functools import lru_cache
from typing import Any

from jouleroute.devices import forked_from_gpu
from jouleroute.errors import JouleRouteError
from jouleroute.routing import saved
from jouleroute.routing.graph_engine import open_export


def pack(state: dict[str, Any]) -> dict[str, Any]:
    """A router's attributes, with a recipe in place of whatever holds weights."""
    if export := state.get("exported"):
        recipe: tuple[Any, ...] = (_open_export, state["folder"], export)
    elif model := state.get("model"):
        named = (model.source.spec, model.fingerprint, model.device, model.arithmetic)
        rest = (state["heads"], state["gate"], len(state["classes"]), state["chunk_tokens"])
        recipe = (_open_live, *named, *rest)
    else:
        return dict(state)  # TF-IDF is small
    kept = {name: value for name, value in state.items() if name not in ("engine", "model")}
    return kept | {"recipe": pickle.dumps(recipe)}


def unpack(state: dict[str, Any]) -> dict[str, Any]:
    if not (recipe := state.pop("recipe", None)):
        return state
    # Workers share the cores, and threads that spin while they wait would slow all of them.
    state |= _follow(recipe, 1 if _in_worker() else None, os.getpid())
    sent, now = state.pop("sent_in", None), state["engine"].arithmetic
    thresholds = state["guarantee"].thresholds if state["guarantee"] else {}
    if sent != now and state["threshold"] == thresholds.get(sent):
        # Each arithmetic has its own certified threshold.
        state["threshold"] = thresholds.get(now, state["gate"].threshold)
    return state


@lru_cache(maxsize=2)  # joblib sends the router again with every task
def _follow(recipe: bytes, threads: int | None, process: int) -> dict[str, Any]:
    """`process` keeps a forked child from finding its parent's model in the cache."""
    opener, *arguments = pickle.loads(recipe)
    return opener(threads, *arguments)


def _open_export(threads: int | None, folder: Any, export: saved.Export) -> dict[str, Any]:
    if saved.read_export(folder) != export:
        raise JouleRouteError(f"{folder} has changed since this router was loaded from it.")
    return {"engine": open_export(folder, export, threads)}


def _open_live(
    threads: int | None, spec: Any, fingerprint: str, device: str, arithmetic: str, *rest: Any
) -> dict[str, Any]:
    import torch

    from jouleroute.routing.live import engine_for, open_model

    if threads:  # this also keeps a forked process out of its parent's OpenMP pool, which hangs
        torch.set_num_threads(threads)
    precision = arithmetic.partition("-")[0]
    if device != "cpu" and forked_from_gpu():
        # An error while unpickling would hang a pool. `auto` warns, and takes the CPU.
        device, precision = "auto", "float32"
    model = open_model(spec, fingerprint, device, precision)
    return {"model": model, "engine": engine_for(model, *rest), "sent_in": arithmetic}


def _in_worker() -> bool:
    # `datasets` uses multiprocess, a fork of the standard module that keeps its own records.
    modules = (sys.modules.get(name) for name in ("multiprocessing", "multiprocess"))
    return any(module and module.parent_process() for module in modules)
