"""A threshold for each head: their proportions, learnt on tuning rows with no labels.

A certificate then chooses the one number that scales them all.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import entr
from sklearn.linear_model import LogisticRegression

from jouleroute.exits.outputs import Outputs
from jouleroute.exits.selection import grid, rescale

PRICES = np.geomspace(3000, 3, 60)  # how many layers one changed answer is worth
HEADROOM = 2  # a certificate may multiply the limits by this before a head would leave blindly
AT_THRESHOLD = 0.2  # for two classes: the τ at which a shaped gate has the limits that were learnt


@dataclass(frozen=True)
class Tuning:
    """Arrays are (rows, heads). `risk` is the chance that leaving there changes the answer."""

    layers: np.ndarray
    entropy: np.ndarray
    risk: np.ndarray
    classes: int
    blind: float  # the entropy of the classes' shares, at which a guarded walk stops

    @classmethod
    def of(cls, outputs: Outputs, classes: int, guarded: bool) -> "Tuning":
        """From the first seed. If `guarded`, it keeps to the rules of `least_tolerances`."""
        entropy, top = outputs.entropy[0].astype(float), outputs.prediction[0, :, -1]
        rows, weights, blind = np.bincount(top, minlength=classes), np.ones(len(top)), np.inf
        if guarded:  # halfway between each row counting the same, and each class
            weights = (1 + len(top) / (rows[top] * np.count_nonzero(rows))) / 2
            blind = entr((rows + 1) / (rows + 1).sum()).sum()
        changed = outputs.prediction[0] != top[:, None]
        risks = [risk_of_change(*head, weights) for head in zip(entropy.T[:-1], changed.T)]
        risk = np.stack([*risks, np.zeros(len(top))], axis=1) * weights[:, None]
        return cls(outputs.layers, entropy, risk, classes, blind)

    def at_price(self, price: float) -> np.ndarray:
        """From the top head down, each limit that minimises layers + price × changed answers."""
        cost, limits = self.layers + price * self.risk, np.zeros(len(self.layers))
        onward = cost[:, -1]  # of going on past this head
        for head in reversed(range(len(limits) - 1)):
            doubt, order = self.entropy[:, head], np.argsort(self.entropy[:, head], kind="stable")
            gains = np.append(0, np.cumsum((onward - cost[:, head])[order]))
            if leaving := gains.argmax():  # the surest so many rows
                limits[head] = min(1.001 * doubt[order[leaving - 1]] + 1e-9, self.blind / HEADROOM)
            onward = np.where(doubt < limits[head], cost[:, head], onward)
        return limits

    def shape(self, allowed: float) -> tuple[float, tuple[float, ...]]:
        """The mean layers and the shape of the cheapest limits that change `allowed` or less."""
        layers, limits = self._cheapest([self.at_price(price) for price in PRICES], allowed)
        scaled = limits / rescale(AT_THRESHOLD, self.classes)
        return layers, tuple(float(f"{one:.3g}") for one in scaled)

    def one_threshold(self, allowed: float) -> float:
        """The mean layers if all heads share a threshold."""
        thresholds = [t for t in grid("entropy", self.classes, 0) if t <= self.blind]
        return self._cheapest([np.full(len(self.layers), t) for t in thresholds], allowed)[0]

    def _cheapest(self, options: list[np.ndarray], allowed: float) -> tuple[float, np.ndarray]:
        """`options` are strictest first."""
        best = float(self.layers[-1]), np.zeros(len(self.layers))
        for limits in options:
            head = (self.entropy < np.append(limits[:-1], np.inf)).argmax(1)
            if self.risk[np.arange(len(head)), head].mean() > allowed:
                break
            best = float(self.layers[head].mean()), limits
        return best


def risk_of_change(entropy: np.ndarray, changed: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row, the chance that one head changes its answer, from that head's entropy.

    It is a smooth curve through the changes, since a few hundred rows hold only a handful.
    """
    # Two invented rows as unsure as any, one changed and one not, give it both outcomes.
    doubt = np.log(np.append(entropy, [entropy.max()] * 2) + 1e-9)[:, None]
    outcomes, weights = np.append(changed, [True, False]), np.append(weights, [1, 1])
    return LogisticRegression(C=10).fit(doubt, outcomes, weights).predict_proba(doubt[:-2])[:, 1]
