"""A benchmark's record, written out by hand."""

from jouleroute.tables.contenders import Contender


def benchmark_record(labels, seconds, wrong=()):
    """`seconds` gives each key's time in each repeat. Those in `wrong` miss every row."""
    everyone, timings = [], {}
    for key, times in seconds.items():
        routed = key.split()[0] in ("router", "best")
        kind, folder = ("exit", "router") if routed else ("fixed", None)
        everyone.append(
            Contender(key, "One name for all", "any", kind, operations=1, folder=folder)
        )
        timings[key] = {"seconds": times, "latencies": times}
        timings[key] |= dict.fromkeys(
            ["peak_memory_gb", "load_seconds", "file_mb", "token_layers"], 1
        )
        timings[key]["predictions"] = 1 - labels if key in wrong else labels
    record = {"repeats": len(times), "peak_per_second": {}, "timings": timings}
    return record | {"contenders": [one.to_json() for one in everyone]}


def save_benchmark(run, seconds, wrong=()):
    run.save_measurement("bench", benchmark_record(run.outputs("report").labels, seconds, wrong))
