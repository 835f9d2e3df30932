"""Bring what an older release stored up to date as it is read. No stored file is changed."""

import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from jouleroute.energy.meters import covers
from jouleroute.energy.windows import IDLE
from jouleroute.exits.gates import FULL_DEPTH, Gate
from jouleroute.files import files_in, read_json
from jouleroute.study.settings import Settings
from jouleroute.study.stages import identity


class Stored(Protocol):
    """What is read of a `Run`, which calls this module."""

    folder: Path
    manifest: dict[str, Any]

    def holds(self, pattern: str) -> bool: ...
    def facts(self, name: str) -> Any: ...
    def measurement(self, name: str) -> Any: ...


Record = dict[str, Any]
FIRST_GATES = ["entropy", "agreement", "patience"]  # of runs that did not record theirs
# The benchmark once knew a contender only by its name. These patterns give each one's key.
_BENCH_KEYS = {
    "Router, full depth": "full",
    "Router, certified τ": "router",
    "Router, τ = 0.20": "router-0.20",
    "Router, exported, int8": "router int8",
    "(Best|Narrow) router, exported, int8": r"\1 int8",
    r"(Best|Narrow) router, (\w+)": r"\1 pytorch \2",
    r"Narrow model cut to (\d+) .*": r"narrow-cut-\1 int8",
    r"(?:Frozen model|Model) cut to (\d+) .*": r"cut-\1 int8",
    "transformers, sorted": "full transformers",
    "transformers, file order": "full transformers unsorted",
    r"ONNX Runtime, (\w+)": r"full onnxruntime \1",
    "OpenVINO": "full openvino",
    ".*, sorted": "rival transformers",
    r".*, ONNX, (\w+)": r"rival onnxruntime \1",
    ".*, OpenVINO": "rival openvino",
    r".*, our code, (\w+)": r"rival pytorch \1",
    ".*, exported, int8": "rival int8",
}
_FOLDERS = {"router": "router", "best": "router-best", "narrow": "router-narrow"}
_OF_GATES = re.compile(r"outputs/(frontier|best)\.|results/frontier_(cand|curv|point)|router-best")


def manifest(content: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the manifest of the run in `folder`, with all that today's format holds."""
    if content["format"] == 1:
        _list_unhashed(content, folder)
    for entry in content["stages"].values():
        # A killed notebook used to leave its files in the run, before it had listed its products'.
        for name in [] if entry["identity"] else entry["products"]:
            entry["product_files"] |= {f"{name}/{file}": None for file in files_in(folder / name)}
    content["settings"].pop("released_split", None)
    if "06" in content["stages"] and "06a" not in content["stages"]["06"]["inputs"]:
        _split_off_gates(content, folder)
    return content


def facts(run: Stored, name: str, content: Any) -> Any:
    """Return the facts stored under `name`, in today's format."""
    if name == "frontier":
        return _with_contenders(run, content)
    return _with_choices(run, name, content)


def measurement(run: Stored, name: str, content: Record) -> Record:
    """Return the measurement stored under `name`, in today's format."""
    if name == "bench":
        return content if "timings" in content else _keyed_benchmark(content)
    windows = [window for one in content.get("captures", []) for window in one["windows"]]
    for window in windows:
        # Format 1 had one round in a capture, and whole passes over its rows.
        window.setdefault("round", 1)
        window.setdefault("first", 0)
    work = [window for window in windows if window["workload"] != IDLE]
    if name == "frontier":
        names = _first_workloads(run) | {IDLE: IDLE}
        for capture in content["captures"]:
            capture["windows"] = [
                window | {"workload": key}
                for window in capture["windows"]
                for key in names
                if names[key] == window["workload"]
            ]
    if name in ("graphs", "modules") and "on_cpu" not in content:
        for window in work:
            window["workload"] = _bench_key(window["workload"])
        content["on_cpu"] = sorted({window["workload"] for window in work if name == "graphs"})
    if name in ("rivals", "frontier"):
        content.setdefault("on_cpu", ["tfidf"])  # nothing else left the GPU then
    return content


def contender(entry: Record) -> Any:
    """Return a recorded contender with today's fields. Only its key once said that it was cut."""
    depth = re.match(r"(?:narrow-)?(?:cut|cascade)-(\d+)\b", entry["key"])
    return {"cut": depth and int(depth[1])} | entry


def table(name: str, stored: pd.DataFrame) -> pd.DataFrame:
    """Return a stored table without what an earlier rule for recommending added to it."""
    if name == "duels":
        return stored[stored.question != "recommended"].reset_index(drop=True)
    if name == "rivals":
        return stored.drop(columns=["as_good", "recommended"], errors="ignore")
    return stored


def superseded(run: Stored) -> set[str]:
    """Return the names of the stored tables that today's code would make differently."""
    names = set(misranked(run))
    if run.holds("results/intervals.csv") and "answers_changed" not in _stored(run, "intervals"):
        names.add("intervals")  # its interval for the change in accuracy was too narrow
    if run.holds("results/speed.csv") and not run.holds("results/speed_comparisons.csv"):
        names.add("speed")  # it had no keys and no intervals
    if run.holds("logs/frontier-*") and run.holds("results/frontier_winner.csv"):
        names.add("frontier_points")  # it held the live timings that are now in `rivals`
    if run.holds("results/rivals.json"):
        names |= {"rivals", "duels"}  # they marked the choice of a rule that ranked by time
    return names


def misranked(run: Stored) -> list[str]:
    """Stored tables that took an idle GPU's joules for those of a contender on the CPU."""
    for name, key, tables in (
        ("rivals", "key", ["rivals", "duels"]),
        ("frontier", "model", ["frontier_points"]),
    ):
        if run.holds(f"logs/{name}-*") and run.holds(f"results/{tables[0]}.csv"):
            record = run.measurement(name)
            if record["meter"] and not covers(record["meter"], "cpu"):
                table = _stored(run, tables[0])
                joules = table[table[key].isin(record["on_cpu"])].filter(like="joules")
                if joules.notna().any(axis=None):
                    return tables
    return []


def _list_unhashed(content: dict[str, Any], folder: Path) -> None:
    """Format 1 did not list a router's files or the report's, so they are known by name."""
    report = ("index.html", "index.pdf")
    content["report"] = {name: None for name in report if (folder / name).exists()}
    for entry in content["stages"].values():
        entry["product_files"] = {
            path.relative_to(folder).as_posix(): None
            for name in entry["products"]
            for pattern in ("router.json", "heads.safetensors", "adapter/*")
            for path in (folder / name).glob(pattern)
        }


def _split_off_gates(content: Record, folder: Path) -> None:
    """Notebook 06 once chose the gate too. Give stage 06a its share of that one's entry."""
    stages = content["stages"]
    whole = stages["06"]
    if not whole["identity"] or whole["identity"] != identity(whole):
        return  # it is unfinished or was edited, which `verify` will say
    gates = stages["06a"] = whole | {"inputs": dict(whole["inputs"]), "context": None}
    own_settings = Settings("").of("06a")
    gates["settings"] = {k: v for k, v in whole["settings"].items() if k in own_settings}
    whole["settings"] = {k: v for k, v in whole["settings"].items() if k not in own_settings}
    for part in ("files", "product_files"):
        gates[part] = {name: v for name, v in whole[part].items() if _OF_GATES.match(name)}
        whole[part] = {name: v for name, v in whole[part].items() if name not in gates[part]}
    gates["products"] = [name for name in whole["products"] if _OF_GATES.match(name)]
    whole["products"] = [name for name in whole["products"] if name not in gates["products"]]
    if "exit-aware" in content["models"]:
        content["models"]["exit-aware"]["notebook"] = "06a"
    # Their file stays with stage 06, so the entry itself holds the facts.
    stored = read_json(folder / "results/frontier.json")
    tried = stored.get("gates", FIRST_GATES)
    usual = {"gates": tried, "competing_gates": tried, "models": [], "recipes": None}
    gates["facts"] = {"gates": {name: stored.get(name, value) for name, value in usual.items()}}

    earlier = whole["identity"]
    whole["inputs"]["06a"] = gates["identity"] = identity(gates)
    whole["identity"] = identity(whole)
    bench = stages.get("bench")
    if bench and bench["inputs"]["06"] == earlier and bench["identity"] == identity(bench):
        bench["inputs"]["06"] = whole["identity"]
        bench["identity"] = identity(bench)


def _with_choices(run: Stored, name: str, content: Any) -> Any:
    """Return the facts stored under `name`, with each choice that their release did not record."""
    if name == "task":
        return {"mean_tokens": dict.fromkeys(content["rows"], math.nan), "unreadable": {}} | content
    if name == "heads":
        bits = math.log2(len(run.facts("task")["classes"]))
        steps = [0, *np.geomspace(1e-5, 0.1, 41), *np.arange(1, 70) / 100]
        grid = sorted({float(f"{step * bits:.2g}") for step in steps})
        schedule = {"learning_rate": 1e-3, "batch": 128, "epochs": 6, "least_steps": 300}
        fixed = {"converged": False, "trained": True, "schedule": schedule, "shape": []}
        return fixed | {"grid": grid, "measured_grid": grid} | content
    if name == "banking77":
        levels = [0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99, 1.01]
        candidates = [
            {"kind": kind, "threshold": level, "earliest": earliest}
            for kind in ("confidence", "agreement")
            for earliest in (1, 2)
            for level in levels
        ]
        protocol = {"candidates": candidates, "slack": 0.005, "limit": 0.01}
        finer = [*levels, 0.98, 0.995, 0.998, 0.999]
        return {
            "protocol": protocol,
            "measured_protocol": protocol,
            "exploration": {"levels": finer, "chance": 0.9},
            "trained_levels": [*finer, 0.3, 0.4, 0.55, 0.65, 0.75, 0.85],
        } | content
    return content


def _with_contenders(run: Stored, content: Any) -> Any:
    content = {"shapes": {}, "measurement": "rivals"} | content
    if "controls" in content:
        content |= {"measurement": "frontier", "contenders": _first_contenders(run)}
    elif "contenders" not in content and run.holds("results/rivals.json"):
        content["contenders"] = [
            {"key": key, **entry, "splits": _splits(run, entry["outputs"])}
            for key, entry in run.facts("rivals").items()
        ]
    return content


def _stored(run: Stored, table: str) -> pd.DataFrame:
    """A table as it was written, superseded or not."""
    return pd.read_csv(run.folder / f"results/{table}.csv")


def _splits(run: Stored, outputs: str) -> list[str]:
    return [s for s in ("tune", "certify", "report") if run.holds(f"outputs/{outputs}.{s}.npz")]


def _first_workloads(run: Stored) -> dict[str, str]:
    """By key, the name under which the first release timed a contender, such as "mean, entropy"."""
    table, pooling = _stored(run, "frontier_candidates"), run.facts("heads")["pooling"]
    names = [f"{row.model}, {row.kind}" for row in table.itertuples()]
    names += [f"{model}, full depth" for model in table.model.unique()] + ["rival", "tfidf"]
    known = {"router": f"{pooling}, entropy", "full": f"{pooling}, full depth"}
    known["best"] = names[table.chosen.idxmax()]
    return known | {re.sub(",? ", "-", name): name for name in names if name not in known.values()}


def _first_contenders(run: Stored) -> list[Record]:
    """What the first release timed. Their gates are in its tables, so it takes those first."""
    if run.holds("results/frontier_winner.csv"):
        winner = _stored(run, "frontier_winner").iloc[0]
    elif run.holds("results/frontier_tolerances.csv"):
        winner = _stored(run, "frontier_tolerances").query("saved").iloc[0]
    else:
        return []
    names = {role: model["name"].split("/")[-1] for role, model in run.manifest["models"].items()}
    timed = {window["workload"] for window in run.measurement("frontier")["captures"][0]["windows"]}
    gates = {
        f"{row.model}, {row.kind}": Gate(row.kind, (winner if row.chosen else row).threshold)
        for row in _stored(run, "frontier_candidates").itertuples()
    }
    entries = []
    for key, workload in _first_workloads(run).items():
        heads, _, gate = workload.partition(", ")
        model = names.get(heads, "TF-IDF" if key == "tfidf" else names["encoder"])
        kind = "exit" if workload in gates else "lexical" if key == "tfidf" else "fixed"
        entries.append(
            {"key": key, "name": f"{model}, {workload}" if gate else model, "model": model}
            | {"kind": kind, "gate": asdict(gates.get(workload, FULL_DEPTH))}
            | {"certified": key == "best" and bool(winner.certified)}
            | {"folder": _FOLDERS.get(key), "outputs": f"frontier.{heads}"}
            | {"splits": _splits(run, f"frontier.{heads}")}
        )
    return [entry for entry in entries if entry["key"] in timed]


def _bench_key(name: str) -> str:
    matches = ((re.fullmatch(pattern, name), key) for pattern, key in _BENCH_KEYS.items())
    return next(match.expand(key).lower() for match, key in matches if match)


def _keyed_benchmark(content: Record) -> Record:
    entries, timings = [], {}
    for name, timed in content["contenders"].items():
        key = _bench_key(name)
        base = key.partition(" ")[0]
        timings[key] = {"load_seconds": math.nan, "file_mb": math.nan} | timed
        entries.append(
            {"key": key, "name": name, "model": "", "folder": _FOLDERS.get(base)}
            | {"kind": "exit" if base in (*_FOLDERS, "router-0.20") else "fixed"}
            | {"arithmetic": timed["precision"], "gate": asdict(FULL_DEPTH)}
            | {"operations": timed["operations"] // timed["token_layers"]}
        )
    return content | {"contenders": entries, "timings": timings}
