"""Latent states by brute force in SciPy: every path through the visits, with an ODE solved between them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.integrate import solve_ivp

# The random effect, on a grid that is fine beside any mode.
B = np.linspace(-6, 6, 241)


@dataclass
class Subject:
    """Functions of time give an array by state and point of `B`."""

    first: np.ndarray
    rates: np.ndarray
    # Of all the events that are at risk then.
    hazard: Callable
    # Each time at which something is observed, and its density or hazard.
    seen: list
    # Where the hazard jumps.
    jumps: tuple = ()

    def passage(self, start, stop, hazard=None):
        """From each state to each with no event, by point."""
        count, hazard = len(self.first), hazard or self.hazard
        generator = self.rates - np.diag(self.rates.sum(1))

        def slope(t, flat):
            chances = flat.reshape(len(B), count, count)
            return (chances @ generator - chances * (hazard(t) + 0 * B).T[:, None]).ravel()

        found = np.tile(np.eye(count), (len(B), 1, 1)).ravel()
        for span in itertools.pairwise(np.unique(np.clip([start, stop, *self.jumps], start, stop))):
            found = solve_ivp(slope, span, found, "DOP853", rtol=1e-9, atol=1e-12).y[:, -1]
        return found.reshape(len(B), count, count)

    def by_states(self, end, also=()):
        """The times, and the joint density of the data up to `end` and of the states at them, by point."""
        seen = [(t, density) for t, density in self.seen if t <= end]
        times = np.unique([0, end, *also, *(t for t, _ in seen)]).tolist()
        passages = [self.passage(*span) for span in itertools.pairwise(times)]
        found = np.zeros((len(self.first),) * len(times) + B.shape)
        for path in np.ndindex(found.shape[:-1]):
            factors = [own[:, j, k] for own, (j, k) in zip(passages, itertools.pairwise(path), strict=True)]
            factors += [density[path[times.index(t)]] + 0 * B for t, density in seen]
            found[path] = self.first[path[0]] * np.prod([np.exp(-(B**2) / 2), *factors], 0)
        return times, found / np.exp(-(B**2) / 2).sum()

    def likelihood(self, end):
        return self.by_states(end)[1].sum()

    def at(self, time, landmark):
        """The chance of each state and point, given the data up to the landmark. No event comes after it."""
        times, joint = self.by_states(landmark, [min(time, landmark)])
        chances = (
            np.moveaxis(joint, times.index(min(time, landmark)), 0).reshape(len(joint), -1, len(B)).sum(1)
        )
        moves = self.passage(landmark, max(time, landmark), lambda t: np.zeros((1, 1)))
        return np.einsum("jb,bjk->kb", chances, moves) / joint.sum()

    def risk(self, own, ending, landmark, time):
        nodes, weights = np.polynomial.legendre.leggauss(12)
        times, chances, total = landmark + (time - landmark) * (nodes + 1) / 2, self.at(landmark, landmark), 0
        for span, weight in zip(itertools.pairwise([landmark, *times]), weights, strict=True):
            chances = np.einsum("jb,bjk->kb", chances, self.passage(*span, ending))
            total += weight * (time - landmark) / 2 * (chances * own(span[1])).sum()
        return total
