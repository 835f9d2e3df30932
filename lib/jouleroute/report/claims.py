"""The source studies' published claims, each set beside this run's figure with a verdict."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import yaml

from jouleroute.exits import stats
from jouleroute.files import BUNDLED
from jouleroute.report import display as show
from jouleroute.report.verdicts import Estimate
from jouleroute.study.run import Run
from jouleroute.tables import costs, uncertainty

# How far from a published figure ours may lie and still be the same result.
ACCURACY_MARGIN, SAVING_MARGIN = 0.02, 0.05
AGREES, DIFFERS, CANNOT_TELL, NOT_TESTED = "Agrees", "Differs", "Cannot tell", "Not tested here"
Claim = tuple[str, str, str, str]  # the claim, their figure, ours, and the verdict


def published() -> dict[str, Any]:
    return yaml.safe_load((BUNDLED / "data" / "claims.yaml").read_bytes())


def of_energy_study(run: Run) -> list[dict[str, str]]:
    """A row for each of its claims, if this run used its data set."""
    tested = run.settings.task == "sst2" and run.done("04")
    return _rows(_energy_study(run, published()["energy"])) if tested else []


def of_guarded_study(run: Run) -> list[dict[str, str]]:
    tested = run.settings.intents == "banking77" and run.done("05")
    return _rows(_guarded_study(run, published()["guarded"])) if tested else []


def _rows(claims: Iterator[Claim]) -> list[dict[str, str]]:
    return [dict(zip(("Claim", "Published", "This run", "Verdict"), claim)) for claim in claims]


def curves(run: Run) -> list[dict[str, str]]:
    """The published curve, with ours at the same thresholds."""
    ours = run.table("curve").groupby("threshold").mean()
    unit = costs.cost_unit(run) if run.done("03") else None
    rows = []
    for point, theirs in published()["energy"]["points"].items():
        if float(point) not in ours.index:
            continue
        row = {
            "τ": point,
            "Accuracy": show.percent(ours.accuracy[float(point)]),
            "Their accuracy": show.percent(theirs["accuracy"]),
            "Layers": show.number(ours.layers[float(point)]),
            "Their layers": show.number(theirs["layers"]),
        }
        if unit:
            saved = run.table("cost_curve").set_index("point")[f"{unit}_saved"][point]
            row[f"{show.UNITS[unit][0].capitalize()} saved, estimated"] = show.percent(saved, 0)
        rows.append(row | {"Their energy saved": show.percent(theirs.get("energy_saved", 0), 0)})
    return rows


def judge(claim: str, theirs: float, ours: Estimate, margin: float, lacking: str = "") -> Claim:
    """Agreement has to be shown: an interval that is merely too wide to differ is not enough."""
    side = "higher" if ours.value > theirs else "lower"
    words = {"yes": AGREES, "no": f"{DIFFERS}: ours is {side}", "cannot tell": CANNOT_TELL}
    verdict = words[ours.within(theirs - margin, theirs + margin)]
    return claim, ours.form(theirs), str(ours), f"{NOT_TESTED}: {lacking}" if lacking else verdict


def _energy_study(run: Run, theirs: dict[str, Any]) -> Iterator[Claim]:
    name, baseline = run.manifest["models"]["encoder"]["name"], run.table("baseline").iloc[0]
    full, headline = theirs["points"]["0.00"], theirs["points"]["0.20"]
    lacking = "" if name == theirs["model"] else "another checkpoint"
    ours = Estimate.of(baseline, "accuracy")
    yield judge("Their checkpoint's accuracy", full["accuracy"], ours, ACCURACY_MARGIN, lacking)
    # The other claims are about the recipe, which any fine-tuning of BERT-base can test.
    lacking = "" if "bert-base" in name and run.facts("task")["depth"] == 12 else "another model"
    heads = run.table("layer_accuracy").groupby("layer").accuracy.mean()
    for layer, accuracy in ((1, theirs["first_head"]), (10, theirs["tenth_head"])):
        if layer in heads.index:
            rows = int(baseline.rows)
            ours = Estimate(heads[layer], *stats.wilson(round(heads[layer] * rows), rows))
            yield judge(f"The head on layer {layer}", accuracy, ours, ACCURACY_MARGIN, lacking)
    intervals = run.table("intervals").set_index("point")
    if "0.20" not in intervals.index:
        return
    row = intervals.loc["0.20"]
    ours = Estimate.of(row, "layers_saved")
    saved = 1 - headline["layers"] / full["layers"]
    yield judge("Layers saved at τ = 0.20", saved, ours, SAVING_MARGIN, lacking)
    paired = uncertainty.paired_changes(run).set_index("point").loc["0.20"]
    ours = Estimate.of(paired, "change", show.points)
    change = headline["accuracy"] - full["accuracy"]
    yield judge("Change in accuracy there, points", change, ours, ACCURACY_MARGIN, lacking)
    claim, saved = "Energy saved there", headline["energy_saved"]
    if "joules" in str(row.cost_unit):
        yield judge(claim, saved, Estimate.of(row, "cost_saved"), SAVING_MARGIN, lacking)
    else:
        yield claim, show.percent(saved, 0), "not measured", f"{NOT_TESTED}: no meter"


def _guarded_study(run: Run, theirs: dict[str, Any]) -> Iterator[Claim]:
    policies, verdicts = run.table("banking77_policies"), run.table("banking77_guard")
    full, candidate, tfidf = policies.iloc[0], policies.iloc[1], policies.iloc[-1]
    ours = Estimate.of(tfidf, "accuracy")
    yield judge("TF-IDF on BANKING77", theirs["tfidf_accuracy"], ours, ACCURACY_MARGIN)
    same_model = run.manifest["models"]["decoder"]["name"] == theirs["model"]
    lacking, ours = "" if same_model else "another model", Estimate.of(full, "accuracy")
    yield judge("Qwen's full-depth head", theirs["full_accuracy"], ours, ACCURACY_MARGIN, lacking)
    left = candidate.filter(like="left_at_")
    blocks = np.repeat([int(name.rpartition("_")[2]) for name in left.index], left.astype(int))
    resampled = stats.bootstrap(1 - blocks[None] / full.layers, resamples=2000)
    claim = "Blocks its candidate skips"
    ours = Estimate(candidate.blocks_skipped, *stats.interval(resampled))
    yield judge(claim, theirs["blocks_skipped"], ours, SAVING_MARGIN, lacking)
    seconds = run.table("banking77_timing").median_seconds  # one row, if it was not timed
    claim, ours = "Median time that it saves", Estimate(1 - seconds.get(1, np.nan) / seconds[0])
    saved = 1 - theirs["candidate_s"] / theirs["full_s"]
    yield judge(claim, saved, ours, SAVING_MARGIN, lacking or "another machine")
    # A guard's decision is a fact about the protocol's fixed rows, and needs no interval.
    rejected = int((~verdicts.passed).sum())
    verdict = AGREES if rejected == len(verdicts) else DIFFERS
    yield (
        "The guard rejects that candidate",
        "3 of 3 seeds",
        f"{rejected} of {len(verdicts)} seeds",
        verdict if same_model else f"{NOT_TESTED}: {lacking}",
    )
