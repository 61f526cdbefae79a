"""Cox's partial likelihood for columns that change with time. Ties are Breslow's, as in `cox.py`."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jmjax.comparators.method import Block
from jmjax.comparators.newton import climb
from jmjax.comparators.risk_sets import RiskSets
from jmjax.infer.estimate import Failure
from jmjax.kernels.arrays import Array

# Information that falls to this share of its value at zero means a coefficient is running off to infinity.
VANISHED = 1e-6


class Partial:
    """The columns are centred in each risk set, and whitened: the coefficients are `scale @ x`."""

    def __init__(
        self, sets: RiskSets, columns: Float[Array, "column+1 pair"], weights: Float[Array, " subject"]
    ) -> None:
        self.sets, self.offset, self.weights = sets, columns[-1].copy(), weights[sets.subject]
        self.events = self.weights * sets.event
        if not self.events.any():
            raise Failure(f"No event of {sets.risk.design.name!r} is left to fit.")
        self.deaths, columns = sets.sum(self.events), columns[:-1]
        expected = self.expect(np.zeros(len(self.weights)))[0]
        centred = self.centre(columns, expected)
        gram = centred * expected @ centred.T
        sizes = np.sqrt(np.diag(gram))
        constant = ~(sizes**2 > 1e-20 * np.einsum("cp,cp,p->c", columns, columns, expected))
        if constant.any():
            raise self.failure(
                "is the same for everyone at risk, so Cox's model cannot estimate it", constant
            )
        values, vectors = np.linalg.eigh(gram / sizes / sizes[:, None])
        if values[0] < 1e-11:
            raise self.failure("are collinear among those at risk. Remove one", abs(vectors[:, 0]) > 1e-3)
        self.scale = vectors / np.sqrt(values) / sizes[:, None]
        self.columns = self.scale.T @ centred

    def expect(self, linear: Float[Array, " pair"]) -> tuple[Float[Array, " pair"], float]:
        """Each pair's expected events, and the log partial likelihood."""
        sets = self.sets
        linear = linear - sets.spread(np.maximum.reduceat(linear, sets.first))
        hazard = self.weights * np.exp(np.maximum(linear, -600))
        totals = np.maximum(sets.sum(hazard), 1e-300)
        return hazard * sets.spread(self.deaths / totals), self.events @ linear - self.deaths @ np.log(totals)

    def centre(self, columns: Float[Array, "column pair"], expected: Float[Array, " pair"]) -> Array:
        return columns - self.sets.spread(self.sets.sum(columns * expected) / np.maximum(self.deaths, 1))

    def failure(self, problem: str, at_fault: Array) -> Failure:
        terms = " and ".join(self.sets.names[k][1] for k in np.flatnonzero(at_fault))
        return Failure(f"In {self.sets.risk.design.name!r}, {terms} {problem}.")

    def check_finite(self, information: Float[Array, "x x"]) -> None:
        _, values, vectors = np.linalg.svd(information)
        if values[-1] < VANISHED:
            share = abs(self.scale @ vectors[-1]) / np.linalg.norm(self.scale, axis=1)
            problem = "separates those with the event from the rest, and has no finite estimate. Remove it"
            raise self.failure(problem, share >= share.max() / 2)

    def maximise(self) -> tuple[Float[Array, " x"], "_Point", Float[Array, "x x"]]:
        reach = 2 * self.deaths.sum() ** 0.5
        return climb(lambda x: _Point(self, x), np.zeros(len(self.scale)), reach, "Cox's model")


class _Point:
    def __init__(self, partial: Partial, x: Float[Array, " x"]) -> None:
        self.partial = partial
        self.expected, self.value = partial.expect(x @ partial.columns + partial.offset)

    def slopes(self) -> tuple[Array, Array]:
        centred = self.partial.centre(self.partial.columns, self.expected)
        return centred @ self.partial.events, centred * self.expected @ centred.T


def fit_cox(
    sets: RiskSets,
    columns: Float[Array, "column+1 pair"],
    weights: Float[Array, " subject"],
    errors: str | None,
) -> Block:
    """The sandwich is Lin and Wei's, with each subject as a cluster."""
    partial = Partial(sets, columns, weights)
    x, point, information = partial.maximise()
    partial.check_finite(information)
    if errors is None:
        return Block(sets.names, partial.scale @ x)
    root: Array
    if errors == "sandwich":
        residuals = partial.centre(partial.columns, point.expected) * (partial.events - point.expected)
        root = np.linalg.solve(information, sets.by_subject(residuals))
    else:
        root = np.linalg.cholesky(np.linalg.inv(information))
    variances = ((partial.scale @ root) ** 2).sum(1)
    return Block(sets.names, partial.scale @ x, variances, spreads=sets.spreads(columns[:-1]))
