"""Refining the integration over time and over the random effects, until neighbouring rules agree."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.infer.estimate import Failure
from jmjax.infer.search import STEPS_BETWEEN_CHECKS, Search
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.rules import Rule
from jmjax.kernels.arrays import Array
from jmjax.spec.integration import Integration


@dataclass(frozen=True)
class Difference:
    """What another rule changes at one point."""

    accuracy: Accuracy
    value: float
    gradient: Float[Array, " free"]
    # A bound on the error left in the log-likelihood.
    error: float
    # How far each reported term would move, in its standard errors.
    shifts: Float[Array, " reported"]

    def failure(self, over: str) -> Failure:
        return Failure(
            f"The finest rule over {over} still moves an estimate by {self.shifts.max():.2g} standard errors "
            f"and the log-likelihood by {self.error:.2g}. Simplify the model, or in fit() fix a rule "
            "with integration=.",
            self.shifts,
        )


class Refinement:
    """`shift` and `value` are the tolerances. After each change of rule, it climbs to within `nearness`."""

    def __init__(self, search: Search, shift: float, value: float, nearness: float) -> None:
        self._search, self._shift, self._value, self._nearness = search, shift, value, nearness
        self._reported = search.reported()

    @np.errstate(all="ignore")
    def _compare(self, other: Accuracy) -> Difference:
        search = self._search
        before, after = (search.likelihood.at(search.free, a) for a in (search.objective.accuracy, other))
        changes = after.by_lane[:, 0] - before.by_lane[:, 0]
        # Subjects' errors may cancel by luck. Sobol's next rule has under half of the error seen.
        error = max(abs(changes.sum()), np.linalg.norm(changes)) / (2 if other.rule.method == "sobol" else 1)
        objective, x = search.objective, search.ascent.x
        gradient = objective.unpenalised(x, other)[1] - objective.unpenalised(x, objective.accuracy)[1]
        shifts = self._reported.shift(search.ascent.inverse, gradient)
        return Difference(other, changes.sum(), gradient, float(error), shifts)

    def _excess(self, difference: Difference) -> float:
        ratios = [difference.shifts.max() / self._shift, difference.error / self._value]
        return float(np.nan_to_num(np.max(ratios), nan=np.inf))

    def _adopt(self, accuracy: Accuracy) -> None:
        self._search.use(accuracy)
        self._search.climb(self._nearness, STEPS_BETWEEN_CHECKS)

    def run(self, wanted: Integration) -> tuple[list[Difference], list[Difference]]:
        """Refine what the user left open. Returns what coarser rules change, and what finer ones do."""
        coarser = [self._over_time()] if wanted.time_nodes is None and self._search.layout.events else []
        return coarser, self._over_effects() if wanted.method is None else []

    def _over_time(self) -> Difference:
        """What a coarser rule changes, which bounds the error of the rule that it settles on."""
        objective = self._search.objective
        while self._excess(difference := self._compare(objective.accuracy.coarser_time())) > 1:
            if (finer := objective.accuracy.finer_time()) is None:
                raise difference.failure("time")
            self._adopt(finer)
        return difference

    def _over_effects(self) -> list[Difference]:
        """What each axis's next size changes. Their errors add, and refining one barely alters another's."""
        objective = self._search.objective
        differences: dict[int, Difference] = {}
        unchecked = list(range(len(objective.accuracy.rule.sizes)))
        while True:
            rule = objective.accuracy.rule
            finer = {axis: found for axis in range(len(rule.sizes)) if (found := rule.finer(axis))}
            if len(finer) == len(rule.sizes):
                differences |= {k: self._compare(objective.accuracy.with_rule(finer[k])) for k in unchecked}
                if sum(map(self._excess, differences.values())) <= 1:
                    return list(differences.values())
                unchecked = [max(differences, key=lambda axis: self._excess(differences[axis]))]
                self._adopt(objective.accuracy.with_rule(finer[unchecked[0]]))
            elif rule.method == "principal":
                self._adopt(objective.accuracy.with_rule(Rule("sobol", rule.dimension, (2048,))))
                differences, unchecked = {}, [0]
            else:
                raise (
                    differences[0].failure("the random effects")
                    if differences
                    else self._search.not_converged()
                )
