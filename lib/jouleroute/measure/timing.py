"""Measure workloads for a run, and keep the record of it among the run's logs."""

import math
import os
import platform
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from jouleroute.backbones.forward import Backbone
from jouleroute.data.task import Rows
from jouleroute.devices import hardware
from jouleroute.energy import counters
from jouleroute.energy.meter import Meter
from jouleroute.energy.meters import find_meter
from jouleroute.energy.windows import Workload
from jouleroute.files import content_hash, file_hash, read_json
from jouleroute.measure.runtimes import in_fresh_process
from jouleroute.measure.turns import Pace, Turns, latencies
from jouleroute.measure.workloads import (
    Classifier,
    climb,
    feeding,
    mixed,
    stays_on_cpu,
    subset_size,
    texts_in,
)
from jouleroute.study.run import TIMING_FORMAT, Run
from jouleroute.text import Text

LATENCY_TEXTS = 60  # new ones in each repeat or process
WARM_UP_TEXTS = 64
CPU_CLOCK = "cpu_seconds"  # the entry of a window that holds its processor time
Capture = dict[str, Any]


def capture(
    turns: Turns, pace: Pace, meter: Meter | None, folder: Path, stem: str, seconds: float
) -> Capture:
    """Rounds at this pace or, with a meter, one round of `seconds` and the raw log beside it."""
    if not meter:
        return {"log": None, "sha256": None, "windows": turns.take(pace)}
    log = stem + meter.suffix
    windows = turns.metered(meter, folder / log, seconds)
    return {"log": log, "sha256": file_hash(folder / log), "windows": windows}


@dataclass(frozen=True)
class Timer:
    """Where and how to measure. `about_meter` says what the meter covers, or why there is none."""

    run: Run
    device: str
    meter: Meter | None
    about_meter: str

    @property
    def effort(self) -> float:
        """The share of the usual time to spend. A user's few rows give rough figures anyway."""
        settings = self.run.settings
        if not (settings.own_data and self.run.holds("results/task.json")):
            return 1
        reported = self.run.facts("task")["rows"]["report"]
        return float(np.clip(reported / (4 * settings.measure_rows), 0.1, 1))

    def saturate(self, backbone: Backbone, texts: Sequence[Text]) -> dict[str, Any]:
        """Double the batch, in tokens, until two doublings in a row gain under 3%."""
        inputs = backbone.tokenize(texts)
        tokens = np.array([len(row.ids) for row in inputs])
        pace = Pace(rounds=4, window=self.effort * self.run.settings.window_seconds / 6)
        rates: dict[int, float] = {}
        best = size = 256
        while size <= min(4 * best, 4096 if self.device == "cpu" else 65_536):
            rows = np.resize(np.arange(len(inputs)), texts_in(2, tokens, max(size, 1024)))
            work = partial(climb, backbone, min(2, backbone.depth), size, [inputs[i] for i in rows])
            windows = Turns({"batch": work}, self.device).take(pace)
            # Other programs can only slow a window down, and the first also warms up.
            fastest = max(window["examples"] / window["seconds"] for window in windows)
            rates[size] = fastest * tokens[rows].mean() / tokens.mean()
            if rates[size] > 1.03 * rates[best]:
                best = size
            size *= 2
        return {"chunk_tokens": best, "examples_per_second": rates}

    def key(self, *subject: Any) -> str:
        """Equal for two measurements only if one can stand for the other."""
        # The logs' format changes with the way of reading a meter, so older ones are not reused.
        settings, meter = self.run.settings, self.meter and [self.meter.name, counters.FORMAT]
        machine = [platform.node(), hardware(self.device), torch.__version__]
        return content_hash([machine, meter, settings.captures, settings.window_seconds, subject])

    def reuse(self, name: str, key: str) -> bool:
        """Adopt the newest intact measurement in this run's logs that has this key, if any."""
        folder = self.run.folder
        for path in sorted(folder.glob(f"logs/{name}-*.timing.json"), reverse=True):
            record = read_json(path)
            logs = [one for one in record["captures"] if one["log"]]
            intact = all(
                (folder / c["log"]).exists() and file_hash(folder / c["log"]) == c["sha256"]
                for c in logs
            )
            if record["key"] == key and record["format"] == TIMING_FORMAT and intact:
                self.run.use_log(f"logs/{path.name}")
                self._use_logs(logs)
                return True
        return False

    def depths(
        self,
        backbone: Backbone,
        rows: Rows,
        tokens: np.ndarray,
        depths: Sequence[int],
        fingerprint: str,
    ) -> None:
        """Measure full batches at each depth, unless this run already has for that fingerprint."""
        rows = mixed(rows, tokens, subset_size(tokens, self.run.settings.measure_rows))
        inputs = backbone.tokenize(rows.texts)
        key = self.key(fingerprint, [row.ids for row in inputs], list(depths))
        if self.reuse("depths", key):
            return
        batch = self.saturate(backbone, rows.texts)
        chunk_tokens = batch["chunk_tokens"]
        # A meter's windows hold different numbers of passes, so each pass must hold every text.
        whole = len(inputs) * math.ceil(2 * chunk_tokens / sum(len(row.ids) for row in inputs))
        size = whole if self.meter else texts_in(1, tokens, chunk_tokens)
        workloads = {
            str(depth): feeding(partial(climb, backbone, depth, chunk_tokens), inputs, size)
            for depth in depths
        }
        self.measure("depths", workloads, key, ids=rows.ids, tokenised_beforehand=True, **batch)

    def compare(
        self,
        name: str,
        classifiers: Mapping[str, Classifier],
        rows: Rows,
        tokens: np.ndarray,
        chunk_tokens: int,
        examples: int | None = None,
        **facts: Any,
    ) -> None:
        """Measure classifiers from raw text, a few batches at a time, each pass on the next texts.

        `tokens` holds the rows' lengths. With no meter, each classifier gets at least `examples`
        texts in a capture: by default `measure_rows`, to the nearest pass.
        """
        # A router needs a second batch to refill from, and on a GPU more to tokenise ahead.
        size = texts_in(2 if self.device == "cpu" else 8, tokens, chunk_tokens)
        rows = mixed(rows, tokens)
        if self.effort < 1 and self.device == "cpu":  # a long pass would use up the time at once
            size = min(size, max(len(rows), WARM_UP_TEXTS))
        # With no common factor, the rows fall into new batches when they come round again.
        while math.gcd(size, len(rows)) > 1:
            size -= 1
        examples = (examples or subset_size(tokens, self.run.settings.measure_rows)) - size // 2
        workloads = {one: feeding(work, rows.texts, size) for one, work in classifiers.items()}
        on_cpu = [one for one, work in classifiers.items() if stays_on_cpu(work)]
        self.measure(name, workloads, examples=examples, ids=rows.ids, on_cpu=on_cpu, **facts)

    def measure(
        self,
        name: str,
        workloads: Mapping[str, Workload],
        key: str = "",
        *,
        examples: int = 0,
        capture_seconds: float | None = None,
        wake: Callable[[str], None] | None = None,
        **facts: Any,
    ) -> None:
        """Warm up, then take the captures, and save their windows with the `facts`.

        With no meter, a capture is short rounds that go on until every workload has run
        `examples`, and for `capture_seconds`: by default, `window_seconds` for each workload.
        """
        settings = self.run.settings
        seconds = settings.window_seconds
        budget = self.effort * (capture_seconds or seconds * len(workloads))
        pace = Pace(window=seconds / 20, seconds=budget, examples=examples, wake=wake)
        stem = self.run.new_log(name)
        turns = Turns(workloads, self.device)
        turns.take(Pace(rotating=True))  # to warm up
        numbers = tqdm(range(settings.captures), f"measuring {name}", unit="capture", delay=2)
        captures = [
            capture(turns, pace, self.meter, self.run.folder, f"{stem}-{number + 1}", seconds)
            for number in numbers
        ]
        self._save(name, captures, key=key, **facts)

    def in_fresh_processes(
        self,
        name: str,
        loads: Mapping[str, Callable[[], Classifier]],
        rows: Rows,
        processes: int,
        rounds: int,
        size: int,
    ) -> None:
        """Load every classifier anew in each process, since where its weights land moves its speed.

        Each round is a capture, on the next `size` rows. The classifiers are to use one thread, and
        are timed by processor time, which another job hardly moves.
        """
        seconds = self.run.settings.window_seconds
        stem = self.run.new_log(name)
        captures = []
        singles: dict[str, list[float]] = {key: [] for key in loads}
        for process in tqdm(range(processes), f"timing {name}", unit="process", delay=2):
            texts = deque(rows.texts)
            texts.rotate(-process * rounds * size)
            stems = [f"{stem}-{process * rounds + number + 1}" for number in range(rounds)]
            where = (self.meter and self.meter.name, self.run.folder, stems, seconds)
            found, alone = in_fresh_process(_rounds_here, loads, [*texts], size, process, *where)
            captures += [one | {"process": process} for one in found]
            for key in loads:
                singles[key] += np.round(alone[key], 6).tolist()
        facts = {"ids": rows.ids, "on_cpu": [*loads], "latencies": singles, "clock": CPU_CLOCK}
        self._save(name, captures, key="", **facts)

    def _save(self, name: str, captures: list[Capture], **facts: Any) -> None:
        record = {
            "meter": self.meter.name if self.meter else None,
            "meter_step": self.meter.interval if self.meter else None,
            "about_meter": self.about_meter,
            "hardware": hardware(self.device),
        }
        self.run.save_measurement(name, record | facts | {"captures": captures})
        self._use_logs(captures)

    def _use_logs(self, captures: list[dict[str, Any]]) -> None:
        for log in filter(None, (one["log"] for one in captures)):
            self.run.use_log(log)


def _rounds_here(
    loads: Mapping[str, Callable[[], Classifier]],
    texts: list[Text],
    size: int,
    seed: int,
    meter_name: str | None,
    folder: Path,
    stems: list[str],
    seconds: float,
) -> tuple[list[Capture], dict[str, list[float]]]:
    """A capture for each of `stems`, and each classifier's seconds for texts sent one at a time."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    loaded = {key: load() for key, load in loads.items()}
    meter, _ = find_meter(meter_name or "none", "cpu")
    for classify in loaded.values():
        classify(texts[-WARM_UP_TEXTS:])
    turns = Turns({key: feeding(one, texts, size) for key, one in loaded.items()}, "cpu", seed)
    # No rest between turns: a core that has just been idle runs at an erratic speed.
    captures = [capture(turns, Pace(), meter, folder, stem, seconds) for stem in stems]
    return captures, latencies(loaded, texts[:LATENCY_TEXTS], seed, CPU_CLOCK)
