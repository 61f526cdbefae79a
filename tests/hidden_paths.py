"""Paths that checks leave hidden, by differential equations and on a lattice, with no code of jmjax's."""

import numpy as np
from scipy import integrate


def chain(first, generator, start, stop):
    """The forward equations of a Markov chain whose generator changes with time. Rows are its columns."""
    if stop == start:
        return first

    def slope(root, flat):
        # In the root of time, a Weibull hazard has no pole at 0.
        time = max(root, 1e-12) ** 2
        return (
            2 * time**0.5 * np.einsum("...i,...ij->...j", flat.reshape(first.shape), generator(time)).ravel()
        )

    found = integrate.solve_ivp(
        slope, [start**0.5, stop**0.5], first.ravel(), "DOP853", rtol=1e-10, atol=1e-13
    )
    return found.y[:, -1].reshape(first.shape)


class Stays:
    """A semi-Markov process on a lattice: the chance of each state, entered in the middle of each step.

    `moves` maps two states to the cumulative hazard at each age. One that leads to `None` is an end.
    """

    def __init__(self, moves, states, first, step):
        self.moves, self.step, self.time = moves, step, 0.0
        self.entered, self.held = np.zeros(1), {s: np.array([1.0 * (s == first)]) for s in states}

    def _gained(self, state, start, stop):
        ages = [np.maximum(t - self.entered, 0) for t in (start, stop)]
        return {b: H(ages[1]) - H(ages[0]) for (a, b), H in self.moves.items() if a == state}

    def run(self, until, free=True):
        """Unless transitions are `free` to happen, none does."""
        steps = round((until - self.time) / self.step)
        for start in self.time + self.step * np.arange(steps):
            self.entered = np.append(self.entered, start + self.step / 2)
            self.held = {s: np.append(own, 0) for s, own in self.held.items()}
            gained, moving = {s: self._gained(s, start, start + self.step) for s in self.held}, self.held
            self.held = dict.fromkeys(moving, 0)
            for _ in range(4 if free else 1):
                arriving = {s: np.zeros_like(self.entered) for s in moving}
                for state, own in moving.items():
                    total = sum(gained[state].values()) + 1e-300
                    self.held[state] = self.held[state] + own * np.exp(-total)
                    for target in gained[state].keys() - {None}:
                        arriving[target][-1] += own @ (-np.expm1(-total) * gained[state][target] / total)
                moving = arriving
        self.time = until
        return self

    def only(self, *states):
        self.held = {s: own * (s in states) for s, own in self.held.items()}
        return self

    def density(self, source, target):
        """Of that transition now. Each hazard is averaged over the step in which the state was entered."""
        H, half = self.moves[source, target], self.step / 2 * np.where(np.arange(len(self.entered)), 1, 1e-4)
        ages = self.time - self.entered
        return self.held[source] @ ((H(ages + half) - H(np.maximum(ages - half, 0))) / 2 / half)

    def enter(self, state, chance):
        self.entered, self.held = (
            np.array([self.time]),
            {s: np.array([chance * (s == state)]) for s in self.held},
        )
        return self

    def total(self, *states):
        return sum(own.sum() for s, own in self.held.items() if s in states or not states)
