"""Every choice that goes into fitting heads and a gate, as one value."""

from collections.abc import Sequence
from dataclasses import dataclass

from jouleroute.models.heads import MINIBATCH, Schedule
from jouleroute.models.logistic import ClassWeight


@dataclass(frozen=True)
class Shaping:
    """How to give each head a threshold of its own, and when to add head 0."""

    # Of the changed answers that a certificate will likely allow, the share that the tuning rows
    # may use. Thresholds that are learnt too strict, and scaled up, keep the slowest texts short.
    share: float = 2 / 3
    worth: float = 0.97  # a design must run at most this share of a simpler one's layers


@dataclass(frozen=True)
class HeadRecipe:
    schedule: Schedule | None  # a fixed number of steps, or None to run each head to convergence
    shaping: Shaping | None  # None gives every head the same threshold
    guards_classes: bool  # whether certifying stops before a rare class is given up
    blends_top: bool  # whether the top head may add head 0's logits to its own
    seeds: Sequence[int] = (0,)  # one set of heads for each
    pooling: str = "auto"  # the one that does best on the tuning rows, unless it is named
    calibrate: bool = True  # whether each head gets a temperature
    class_weight: ClassWeight = None
    keeps_classifier: bool = True  # whether a model's own classifier stays its top head


# The replications keep the published protocol. Users' data is small and skewed, and gets ours.
PUBLISHED = HeadRecipe(schedule=MINIBATCH, shaping=None, guards_classes=False, blends_top=False)
OURS = HeadRecipe(schedule=None, shaping=Shaping(), guards_classes=True, blends_top=True)
