"""Refining the integration over time and over the random effects, until neighbouring rules agree."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from jmjax.infer.estimate import Failure
from jmjax.infer.likelihood import net_and_error
from jmjax.infer.search import STEPS_BETWEEN_CHECKS, Search
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.rules import MAX_NODES, Rule
from jmjax.kernels.arrays import Array
from jmjax.spec.integration import Integration

# Sampling error falls about as the number of points to this power.
CONVERGENCE = 0.7
# So four times the points have less than this share of the change that they make.
ERROR_LEFT = 0.5
# A Newton step of this many tolerances needs no checking: its own error is a few hundredths of it.
LAST_SHIFT = 2.5
MAX_CORRECTIONS = 4
# A share of the tolerance that is not worth tracing to each of many terms.
NEGLIGIBLE = 0.25
# A correction has no upper bound, so a climb may run off along it: this many times as far as was expected.
RUNAWAY = 5.0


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


@dataclass(frozen=True)
class Tolerances:
    shift: float
    value: float

    def excess(self, difference: Difference) -> float:
        ratios = [difference.shifts.max() / self.shift, difference.error / self.value]
        return float(np.nan_to_num(np.max(ratios), nan=np.inf))


class Refinement:
    """`shift` and `value` are the tolerances. After each change of rule, it climbs to within `nearness`."""

    def __init__(self, search: Search, shift: float, value: float, nearness: float) -> None:
        self._search, self._tolerances, self._nearness = search, Tolerances(shift, value), nearness
        self._reported = search.reported()

    @np.errstate(all="ignore")
    def _compare(self, other: Accuracy) -> Difference:
        search = self._search
        before, after = (search.likelihood.at(search.free, a) for a in (search.objective.accuracy, other))
        change, error = net_and_error(after.values - before.values)
        objective, x = search.objective, search.ascent.x
        gradient = objective.unpenalised(x, other)[1] - objective.unpenalised(x, objective.accuracy)[1]
        shifts = self._reported.shift(search.ascent, gradient, NEGLIGIBLE * self._tolerances.shift)
        return Difference(other, change, gradient, error, shifts)

    @np.errstate(all="ignore")
    def _sampling_error(self, fine: Accuracy) -> Difference:
        """What `fine` changes, with the errors that it still has, which a quarter of its points show."""
        search, objective, x = self._search, self._search.objective, self._search.ascent.x
        rules = fine.with_points(fine.rule.count // 4), fine
        before, after = (search.likelihood.at(search.free, each) for each in rules)
        # Subjects' errors are independent, so the sum only guards against a bias.
        error = net_and_error(after.values - before.values, bias=0.5)[1]
        noise = (after.gradient - before.gradient) @ search.chart.tangent(objective.point(x), objective.scale)
        (here, slope), (value, gradient) = (objective.unpenalised(x, a) for a in (objective.accuracy, fine))
        shifts = self._reported.shift(search.ascent, noise)
        return Difference(fine, value - here, gradient - slope, ERROR_LEFT * error, shifts)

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
        while self._tolerances.excess(difference := self._compare(objective.accuracy.coarser_time())) > 1:
            if (finer := objective.accuracy.finer_time()) is None:
                raise difference.failure("time")
            self._adopt(finer)
        return difference

    def _over_effects(self) -> list[Difference]:
        """What each axis's next size changes. Their errors add, and refining one barely alters another's."""
        objective = self._search.objective
        differences: dict[int, Difference] = {}
        unchecked = list(range(len(objective.accuracy.rule.sizes)))
        while not objective.accuracy.rule.sampled:
            rule = objective.accuracy.rule
            finer = {axis: found for axis in range(len(rule.sizes)) if (found := rule.finer(axis))}
            if len(finer) == len(rule.sizes):
                differences |= {k: self._compare(objective.accuracy.with_rule(finer[k])) for k in unchecked}
                if sum(map(self._tolerances.excess, differences.values())) <= 1:
                    return list(differences.values())
                unchecked = [max(differences, key=lambda axis: self._tolerances.excess(differences[axis]))]
                rule = finer[unchecked[0]]
                rule = Rule.first_sampled(rule.dimension) if rule.costly else rule
                self._adopt(objective.accuracy.with_rule(rule))
            elif rule.method != "even":
                # A grid converges slowly where a steep hazard cuts the integrand off.
                self._adopt(objective.accuracy.with_rule(Rule.first_sampled(rule.dimension)))
            else:
                raise (
                    differences[0].failure("the random effects")
                    if differences
                    else self._search.not_converged()
                )
        return [self._over_points()]

    def _over_points(self) -> Difference:
        """The search stays on a few points. More of them correct its gradient, and give the last step."""
        search, objective = self._search, self._search.objective
        fine = objective.accuracy.with_points(4 * objective.accuracy.rule.count)
        tolerances = replace(self._tolerances, value=np.inf)
        for _ in range(MAX_CORRECTIONS):
            found = self._enough_points(fine, tolerances)
            fine, step = found.accuracy, self._reported.shift(search.ascent, found.gradient)
            if step.max() <= LAST_SHIFT * tolerances.shift:
                return found
            x, inverse = search.ascent.x.copy(), search.ascent.inverse
            objective.correct(x, fine)
            self._adopt(objective.accuracy)
            moved = search.ascent.x - x
            if moved @ np.linalg.solve(inverse, moved) > RUNAWAY**2 * (
                1 + found.gradient @ inverse @ found.gradient
            ):
                search.ascent.x, search.ascent.inverse = x, inverse
                break
        # So few points do not even point the way.
        if (finer := objective.accuracy.rule.finer()) is None:
            raise search.not_converged()
        self._adopt(objective.accuracy.with_rule(finer))
        return self._over_points()

    def finish(self, finer: list[Difference]) -> list[Difference]:
        """Sampling needs the most points for the log-likelihood's value, so `run` leaves that until now."""
        return [
            self._enough_points(d.accuracy, self._tolerances) if d.accuracy.rule.sampled else d for d in finer
        ]

    def _enough_points(self, fine: Accuracy, tolerances: Tolerances) -> Difference:
        while (excess := tolerances.excess(found := self._sampling_error(fine))) > 1:
            if fine.rule.count >= MAX_NODES:
                raise found.failure("the random effects")
            doublings = int(np.clip(np.ceil(np.log2(excess) / CONVERGENCE), 1, 5))
            fine = fine.with_points(min(fine.rule.count << doublings, MAX_NODES))
        return found
