"""The guarded protocol and the exploration beyond it (notebook 05)."""

from typing import Any

import numpy as np
import pandas as pd

from jouleroute.exits import guard, selection, stats
from jouleroute.exits.gates import Exits, Gate, replay
from jouleroute.exits.outputs import Outputs
from jouleroute.study.run import Run
from jouleroute.tables.exits import scored


def gate_of(row: Any) -> Gate:
    return Gate(str(row.kind), float(row.threshold), int(row.earliest))


def candidate_name(row: Any) -> str:
    return "accepted candidate" if row.passed else "rejected candidate"


def on_test(exits: Exits) -> dict[str, Any]:
    return scored(exits.correct) | {
        "full_accuracy": exits.outputs.correct[..., -1].mean(),
        "layers": exits.layer.mean(),
        "blocks_skipped": 1 - exits.layer.mean() / exits.outputs.depth,
        "harmful": exits.harmful.sum(),
        "corrected": exits.corrected.sum(),
    }


def verdict(exits: Exits, limit: float) -> dict[str, Any]:
    harmful, rows = int(exits.harmful.sum()), exits.harmful.size
    bound, passed = stats.wilson_upper(harmful, rows), guard.passes(harmful, rows, limit)
    return {"guard_rows": rows, "guard_harmful": harmful, "guard_bound": bound, "passed": passed}


def candidate_of(tuning: Outputs, protocol: dict[str, Any]) -> Gate:
    # Rounded, so that a threshold such as 0.1 + 0.2 is the same when it is read from a table.
    gates = [
        Gate(g["kind"], round(g["threshold"], 10), g["earliest"]) for g in protocol["candidates"]
    ]
    return guard.choose_policy(tuning, gates, protocol["slack"])


def cautious_policy(run: Run, tuning: Outputs, gates: list[Gate], guard_rows: int) -> Gate:
    """The best of the gates that are likely to pass a guard with this many rows."""
    facts = run.facts("banking77")
    protocol, chance = facts["measured_protocol"], facts["exploration"]["chance"]
    likely = guard.likely_to_pass(tuning, gates, guard_rows, protocol["limit"], chance)
    return guard.choose_policy(tuning, likely, protocol["slack"])


def banking77_heads(run: Run) -> pd.DataFrame:
    tune, test = run.outputs("banking77.tune"), run.outputs("banking77.test")
    temperatures = run.facts("banking77")["temperatures"]
    return pd.DataFrame(
        {
            "seed": seed,
            "layer": layer,
            "temperature": temperatures[i][j],
            "tuning_accuracy": tune.correct[i, :, j].mean(),
            **scored(test.correct[i, :, j]),
        }
        for i, seed in enumerate(test.seeds)
        for j, layer in enumerate(test.layers)
    )


def banking77_guard(run: Run) -> pd.DataFrame:
    """Each seed's candidate and its verdict. No test row is read."""
    tune, calibration = run.outputs("banking77.tune"), run.outputs("banking77.calibration")
    protocol, rows = run.facts("banking77")["protocol"], []
    for index, seed in enumerate(tune.seeds):
        gate = candidate_of(tune.seed(index), protocol)
        tuned = replay(tune.seed(index), gate)
        rows.append(
            {"seed": seed, **gate.to_json()}
            | {"tuning_accuracy": tuned.correct.mean(), "tuning_layers": tuned.layer.mean()}
            | verdict(replay(calibration.seed(index), gate), protocol["limit"])
        )
    return pd.DataFrame(rows)


def banking77_policies(run: Run) -> pd.DataFrame:
    """Every policy and control on the test rows. `served` is what the guard lets through."""
    tune, test, rows = run.outputs("banking77.tune"), run.outputs("banking77.test"), []
    repeated = [row for ids in run.facts("banking77")["repeated_test_rows"].values() for row in ids]
    fresh = ~np.isin(test.ids, repeated)
    for index, chosen in enumerate(run.table("banking77_guard").itertuples()):
        own, candidate = test.seed(index), gate_of(chosen)
        best_head = tune.correct[index].sum(0).argmax()  # a tie goes to fewer blocks
        policies = {
            "full depth": replay(own, guard.OFF),
            candidate_name(chosen): replay(own, candidate),
            "served": replay(own, candidate if chosen.passed else guard.OFF),
            "best fixed depth": Exits(own, np.full((1, len(own.ids)), best_head)),
        }
        for policy, exits in policies.items():
            rows.append(
                {"seed": chosen.seed, "policy": policy, **on_test(exits)}
                | {"accuracy_without_repeats": exits.correct[0, fresh].mean()}
                | {f"left_at_{layer}": (exits.layer == layer).sum() for layer in own.layers}
            )
    lexical = run.outputs("banking77.tfidf").correct[0, :, 0]
    without = {"accuracy_without_repeats": lexical[fresh].mean()}
    return pd.DataFrame([*rows, {"policy": "TF-IDF", **scored(lexical), **without}])


def banking77_timing(run: Run) -> pd.DataFrame:
    """Full depth, then the first seed's candidate, unless another gate was the one timed."""
    calls = pd.DataFrame(run.measurement("banking77")["calls"]).groupby("path", sort=False)
    table = calls.agg(
        calls=("seconds", "size"),
        median_seconds=("seconds", "median"),
        mean_seconds=("seconds", "mean"),
        blocks_run=("blocks", "sum"),
    ).reset_index()
    first, tune = run.table("banking77_guard").iloc[0], run.outputs("banking77.tune")
    timed = candidate_of(tune.seed(0), run.facts("banking77")["measured_protocol"])
    table.loc[1, "path"] = candidate_name(first)
    return table if gate_of(first) == timed else table[:1]


def guard_strictness(run: Run) -> pd.DataFrame:
    facts = run.facts("banking77")
    sizes, limit = facts["rows"], facts["protocol"]["limit"]
    return pd.DataFrame(
        {
            "harm_rate": rate,
            "pass_chance": guard.pass_chance(rate, sizes["calibration"], limit),
            "fresh_pass_chance": guard.pass_chance(rate, sizes["fresh"], limit),
            "rows_for_80_percent": guard.rows_for_chance(rate, limit) or np.nan,
        }
        for rate in limit * np.array([0.1, 0.25, 0.5, 0.75, 1])
    )


# Outside the protocol. Each policy here is tested once, so the choices stay as they were measured.


def explore_candidates(run: Run) -> pd.DataFrame:
    """Each backbone and pooling's best cautious gate, and the one chosen, on tuning rows alone."""
    facts, rows = run.facts("banking77"), []
    for features in facts["explored"]:
        tune = run.outputs(f"explore.{features}.tune")
        gates = guard.candidates(facts["exploration"]["levels"], range(1, tune.depth // 2 + 1))
        gate = cautious_policy(run, tune, gates, facts["rows"]["fresh"])
        row = {"features": features, "gates": len(gates), "depth": tune.depth, **gate.to_json()}
        rows.append(row | on_test(replay(tune, gate)))
    table = pd.DataFrame(rows)
    close = table[table.accuracy >= table.accuracy.max() - facts["measured_protocol"]["slack"]]
    return table.assign(chosen=table.index == close.blocks_skipped.idxmax())


def explore_result(run: Run) -> pd.DataFrame:
    """The one chosen policy, on the fresh guard rows and on the test rows."""
    chosen = run.table("explore_candidates").query("chosen").iloc[0]
    gate, limit = gate_of(chosen), run.facts("banking77")["measured_protocol"]["limit"]
    row = {"features": chosen.features, "depth": chosen.depth, **gate.to_json()}
    row |= verdict(replay(run.outputs("explore.fresh"), gate), limit)
    return pd.DataFrame([row | on_test(replay(run.outputs("explore.test"), gate))])


def explore_fixed_depths(run: Run) -> pd.DataFrame:
    """Every explored head by itself. `accuracy` is empty where the test rows were not scored."""
    rows, chosen = [], run.table("explore_result").features[0]
    for features in run.facts("banking77")["explored"]:
        tune, name = run.outputs(f"explore.{features}.tune"), f"explore.{features}.test"
        name = "explore.test" if features == chosen else name
        test = run.outputs(name).correct[0].mean(0) if run.holds(f"outputs/{name}.npz") else np.nan
        scores = {"tuning_accuracy": tune.correct[0].mean(0), "accuracy": test}
        rows.append(pd.DataFrame({"features": features, "layer": tune.layers, **scores}))
    return pd.concat(rows, ignore_index=True)


def intents_trained(run: Run) -> pd.DataFrame:
    """The trained encoder's one policy: chosen on some rows, guarded on others, then tested."""
    choosing, guarding, test = (run.outputs(f"intents.{s}") for s in ("choose", "guard", "test"))
    facts = run.facts("banking77")
    gates = guard.candidates(facts["trained_levels"], range(1, choosing.depth // 2 + 1))
    gate = cautious_policy(run, choosing, gates, len(guarding.ids))
    row = {"depth": test.depth, "choosing_rows": len(choosing.ids), **gate.to_json()}
    row |= verdict(replay(guarding, gate), facts["measured_protocol"]["limit"])
    return pd.DataFrame([row | on_test(replay(test, gate))])


def intents_cut(run: Run) -> pd.DataFrame:
    """The same encoder cut short and trained alike. `change` is the policy's lead over it."""
    routed = replay(run.outputs("intents.test"), gate_of(run.table("intents_trained").iloc[0]))
    rows = []
    for depth in run.facts("intents")["cuts"]:
        right = run.outputs(f"intents.cut-{depth}").correct[0, :, 0]
        lead = routed.correct[0].astype(int) - right
        low, high = stats.paired_interval(lead)
        change = {"change": lead.mean(), "change_low": low, "change_high": high}
        rows.append({"layers": depth, **scored(right), **change})
    return pd.DataFrame(rows)


def intents_shaped(run: Run) -> pd.DataFrame:
    """The trained encoder under three gates: each certified on the guard's rows, then tested."""
    facts, classes, rows = run.facts("intents"), len(run.facts("banking77")["classes"]), []
    for design, (stem, shape) in facts["designs"].items():
        guarding, test = (run.outputs(f"intents.{stem}{split}") for split in ("guard", "test"))
        thresholds = selection.grid("entropy", classes, len(test.layers))
        counts = selection.Certificate.count(guarding, "entropy", thresholds, shape=shape)
        gate = Gate("entropy", counts.threshold(facts["tolerance"]), shape=shape)
        exits = replay(test, gate)
        rows.append({"design": design, "threshold": gate.threshold, **on_test(exits)})
        rows[-1] |= {
            "layers_p95": np.quantile(exits.layer, 0.95),
            "differed": exits.disagrees.mean(),
        }
    return pd.DataFrame(rows)
