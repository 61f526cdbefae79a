"""What a power calculation tests: one term, or a treatment's total effect on an event."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jmjax.data.design import Design
from jmjax.data.history import check_reach
from jmjax.data.planned import Planned
from jmjax.data.population import read_populations, treatment_values
from jmjax.data.split import Given
from jmjax.errors import DataError, ModelError
from jmjax.kernels.arrays import Array
from jmjax.predict.belief import Belief, SampledBelief
from jmjax.predict.ratios import mean_predictor
from jmjax.results.fit import Fit
from jmjax.spec.model import ModelSpec
from jmjax.spec.parts import as_list, check_choice, is_number

TIME_NODES = 32

Parameters = Mapping[str, Mapping[str, float]]


@dataclass(frozen=True)
class Term:
    """On the scale of its Wald test in `summary()`: a shape's log, a correlation's arctanh."""

    part: str
    term: str

    def truth(self, design: Design, parameters: Parameters, planned: Planned) -> float:
        check_choice("term", self.term, [term for part, term in design.layout.names if part == self.part])
        if self._kind(design) in ("scale", "sd"):
            raise ModelError(f"{self.term} cannot be below zero, so it has no Wald test. Test another term.")
        return float(self._on_scale(design, parameters[self.part][self.term])[0])

    def measure(self, fit: Fit, visits: Any, subjects: Any) -> tuple[float, float]:
        """The estimate and its standard error."""
        if (self.part, self.term) not in fit.design.layout.names:
            raise DataError(f"The fit has no {self}, as when nobody is in that category.")
        place = fit.design.layout.names.index((self.part, self.term))
        value, slope = self._on_scale(fit.design, fit.estimate.values[place])
        return value, slope * float(fit.estimate.variances[place]) ** 0.5

    def _kind(self, design: Design) -> str:
        return design.layout.kinds[design.layout.names.index((self.part, self.term))]

    @np.errstate(all="ignore")
    def _on_scale(self, design: Design, value: float) -> tuple[float, float]:
        kind, x = self._kind(design), np.float64(value)
        if kind == "shape":
            return np.log(x), 1 / x
        return (np.arctanh(x), 1 / (1 - x**2)) if kind in ("cor", "error_cor", "loading") else (x, 1.0)

    def __str__(self) -> str:
        return f"{self.term} in {self.part}"


@dataclass(frozen=True)
class TotalEffect:
    """The log of `treatment_effects`' total hazard ratio, averaged over time from the origin to `horizon`."""

    part: str
    treatment: str
    values: list[Any] | None
    horizon: float

    def truth(self, design: Design, parameters: Parameters, planned: Planned) -> float:
        if self.horizon <= design.origin:
            raise ModelError(f"horizon must be after the origin, {design.origin:g}; got {self.horizon:g}.")
        check_reach(design, "The horizon", np.array([self.horizon]))
        layout = design.layout
        # Only the coefficients of markers' and hazards' columns are read, and those are reported as they are.
        free = [parameters[part][term] for part, term in layout.coefficients]
        free += [0.0] * (layout.size - len(free))
        belief = SampledBelief(design, np.array([free], float))
        visits = planned.visits(design.spec, np.ones(len(planned.cohort.time), bool), {})
        return float(self._contrast(belief, visits, planned.subjects)[0])

    def measure(self, fit: Fit, visits: Any, subjects: Any) -> tuple[float, float]:
        found = self._contrast(fit._belief, visits, subjects)
        # The draws come in mirrored pairs and the effect is quadratic, so this is exactly the delta method.
        return float(found[0]), float(np.mean(((found[1::2] - found[2::2]) / 2) ** 2) ** 0.5)

    def _contrast(self, belief: Belief, visits: Any, subjects: Any) -> Float[Array, " 1+draw"]:
        design = belief.design
        event = next(event for event in design.layout.events if event.name == self.part)
        if event.bends or self.treatment in event.spec.baseline_columns:
            raise ModelError(
                f"A total effect on {self.part!r} needs terms that are linear in the random effects, and one "
                f"baseline for all values of {self.treatment!r}. Test a coefficient instead."
            )
        cure = event.spec.cure_formula.factors() if event.spec.cure_formula else ()
        if event.spec.parsed.calls("count") or any(self.treatment in factor.columns() for factor in cure):
            raise ModelError(
                f"A total effect on {self.part!r} would leave out what {self.treatment!r} does through cure= "
                "or count(). Test a coefficient instead."
            )
        values = self.values or treatment_values(design, Given(visits, subjects), self.treatment)
        if len(values) != 2 or values[0] == values[1]:
            raise ModelError(
                f"Say which two values of {self.treatment!r} to compare: values=[reference, treated]."
            )
        nodes, weights = np.polynomial.legendre.leggauss(TIME_NODES)
        times = design.origin + (self.horizon - design.origin) * (nodes + 1) / 2
        control, treated = (
            mean_predictor(belief, arm, times, arm)[:, list(design.spec.events).index(self.part)]
            for _, arm in read_populations(design, Given(visits, subjects), {self.treatment: values}, None)
        )
        return (treated - control) @ weights / 2

    def __str__(self) -> str:
        return f"the total effect of {self.treatment} on {self.part} up to time {self.horizon:g}"


Hypothesis = Term | TotalEffect


def read_test(spec: ModelSpec, test: Any, values: Any, horizon: Any, longest: float) -> Hypothesis:
    """`longest` is the follow-up that `horizon` defaults to."""
    if not (isinstance(test, list | tuple) and len(test) == 2 and all(isinstance(x, str) for x in test)):
        raise ModelError(
            "test= must be (part, term), such as ('death', 'value(bili)'), or for a treatment's total effect "
            f"('death', 'total(drug)'); got {test!r}."
        )
    part, total = test[0], re.fullmatch(r"total\((.*)\)", test[1])
    if not total:
        check_choice("part", part, spec.part_names)
        if values is not None or horizon is not None:
            raise ModelError("values= and horizon= apply only to a total effect, such as 'total(drug)'.")
        return Term(*test)
    check_choice("event", part, spec.events)
    check_choice("covariate", total[1], spec.covariates - {spec.time})
    if horizon is not None and not is_number(horizon):
        raise ModelError(f"horizon must be one time; got {horizon!r}.")
    arms = None if values is None else as_list(values)
    return TotalEffect(part, total[1], arms, longest if horizon is None else horizon)
