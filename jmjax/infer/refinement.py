"""Refining the integration over time and over the random effects, until neighbouring rules agree."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.infer.estimate import Failure
from jmjax.infer.search import Search
from jmjax.integrate.accuracy import Accuracy
from jmjax.kernels.arrays import Array


@dataclass(frozen=True)
class Difference:
    """What another rule changes at one point."""

    value: float
    gradient: Float[Array, " free"]
    # How far each reported term would move, in its standard errors.
    shifts: Float[Array, " reported"]

    def failure(self, over: str) -> Failure:
        return Failure(
            f"The finest rule over {over} still moves an estimate by {self.shifts.max():.2g} standard errors "
            f"and the log-likelihood by {abs(self.value):.2g}. Simplify the model, or fix a rule with "
            "integration=.",
            self.shifts,
        )


class Refinement:
    """`shift` and `value` are the tolerances. After each change of rule, it climbs to within `nearness`."""

    def __init__(self, search: Search, shift: float, value: float, nearness: float) -> None:
        self._search, self._shift, self._value, self._nearness = search, shift, value, nearness
        self._reported = search.reported()

    def _compare(self, other: Accuracy) -> Difference:
        ascent = self._search.ascent
        value, gradient = self._search.objective(ascent.x, other)
        change = gradient - ascent.gradient
        return Difference(value - ascent.value, change, self._reported.shift(ascent.inverse, change))

    def _excess(self, difference: Difference) -> float:
        ratios = [difference.shifts.max() / self._shift, abs(difference.value) / self._value]
        return float(np.nan_to_num(np.max(ratios), nan=np.inf))

    def _adopt(self, accuracy: Accuracy) -> None:
        self._search.objective.accuracy = accuracy
        self._search.evaluate()
        self._search.climb(self._nearness)

    def over_time(self) -> Difference:
        """What a coarser rule changes, which bounds the error of the rule that it settles on."""
        objective = self._search.objective
        while self._excess(difference := self._compare(objective.accuracy.coarser_time())) > 1:
            if (finer := objective.accuracy.finer_time()) is None:
                raise difference.failure("time")
            self._adopt(finer)
        return difference

    def over_effects(self) -> list[Difference]:
        """What each group's next rule changes. Groups' errors add, and refining one barely alters another's."""
        objective = self._search.objective
        groups = range(len(objective.accuracy.rule.sizes))
        differences: dict[int, Difference] = {}
        changed = list(groups)
        while True:
            for group in changed:
                # At the limit, the last step taken stands for the error that is left.
                if finer := objective.accuracy.finer_rule(group):
                    differences[group] = self._compare(finer)
            if sum(map(self._excess, differences.values())) <= 1:
                return list(differences.values())
            worst = max(differences, key=lambda group: self._excess(differences[group]))
            if (finer := objective.accuracy.finer_rule(worst)) is None:
                raise differences[worst].failure("the random effects")
            self._adopt(finer)
            changed = [worst]
