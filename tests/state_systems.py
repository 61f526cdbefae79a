"""Latent states beside unseen events, by one ODE in SciPy over the places that a subject can be in."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import special, stats
from scipy.integrate import solve_ivp

LEVELS, SIGNS = np.array([[0, 1.5], [-0.5, 0.5]])[..., None]
FIRST, GENERATOR = special.softmax([0.5, 0]), np.array([[-0.6, 0.6], [0.4, -0.4]])
CHAIN = {
    "y": {"Intercept[state 1]": 0, "Intercept[state 2]": 1.5, "sigma": 0.8},
    "state": {"Intercept[state 1]": 0.5},
    "switching": {"Intercept[1 -> 2]": np.log(0.6), "Intercept[2 -> 1]": np.log(0.4)},
}


@dataclass
class Course:
    """Chances are by place, latent state and *point*: a value of a random effect, or a number of causes."""

    places: int
    # From a time to each move's source, target (None to leave), and hazard by latent state and point.
    moves: Callable
    weights: np.ndarray = field(default_factory=lambda: np.ones(1))
    effect: np.ndarray | float = 0.0

    def measured(self, visits):
        return [
            (v.t, lambda mass, y=v.y: mass * stats.norm.pdf(y, LEVELS + self.effect, 0.8))
            for v in visits.itertuples()
        ]

    def until(self, end, seen=(), moves=None):
        """`seen` are times, each with what it makes of the chances."""
        mass = np.zeros((self.places, 2, len(self.weights)))
        mass[0] = np.outer(FIRST, self.weights)
        steps = sorted(
            [(0, None), *(pair for pair in seen if pair[0] <= end), (end, None)], key=lambda s: s[0]
        )
        for (start, _), (stop, change) in itertools.pairwise(steps):
            mass = self.onward(mass, start, stop, moves)
            mass = change(mass) if change else mass
        return mass

    def onward(self, mass, start, stop, moves=None):
        def slope(t, flat):
            now = flat.reshape(mass.shape)
            change = GENERATOR.T @ now
            for source, target, hazard in (moves or self.moves)(t):
                change[source] -= now[source] * hazard
                if target is not None:
                    change[target] += now[source] * hazard
            return change.ravel()

        if stop == start:
            return mass
        scale = mass.sum()
        found = solve_ivp(slope, (start, stop), mass.ravel() / scale, "DOP853", rtol=1e-9, atol=1e-13)
        return scale * found.y[:, -1].reshape(mass.shape)


def found_in(*places, then=None):
    """A check, after which the subject may be put in another place."""

    def change(mass):
        kept = mass * np.isin(np.arange(len(mass)), places)[:, None, None]
        return kept if then is None else kept.sum(0) * (np.arange(len(mass)) == then)[:, None, None]

    return change
