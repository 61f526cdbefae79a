"""Which terms mean the same in every fit, and so have a true value to be compared with."""

from __future__ import annotations

import re
from collections.abc import Iterable

from jmjax.data.transforms import learns
from jmjax.spec.formula import Term
from jmjax.spec.model import RANDOM_PART, ModelSpec
from jmjax.spec.predictors import reads
from jmjax.spec.readings import anchor


def is_steady(spec: ModelSpec, part: str, term: str) -> bool:
    """Not if it hangs on knots, a centre or a scale that each fit learns from its own cohort."""
    effects = (each for formula in spec.predictors.values() for bar in formula.random for each in bar.terms)
    # Such as `sd(ps(year))`, or `ranef(y)[fpca(year, 2)[1]]`.
    if any(learns(factor) and factor.text in term for each in effects for factor in each):
        return False
    if part == RANDOM_PART:
        return not any(
            re.search(rf"[(,]{re.escape(name)}:", term)
            and (_has_learnt_unit(spec, name) or any(_learnt(b.terms) for b in formula.random))
            for name, formula in spec.predictors.items()
        )
    if part not in spec.parts and part not in spec.predictors:
        cure = (
            spec.events[part.removesuffix(".cure")].cure_formula
            if part.removesuffix(".cure") in spec.events
            else None
        )
        return not (cure and _learnt(cure.terms))
    event = spec.events.get(part)
    parsed = event.parsed if event else spec.predictors[part]
    learnt = _learnt(parsed.terms)
    if learns(parsed.response) or _has_learnt_unit(spec, part) or any(len(product) > 1 for product in learnt):
        return False
    for call in event.associations if event else reads(parsed):
        target, is_level = call.arguments[0].name, term.startswith("Intercept")
        if _has_learnt_unit(spec, target) and (call.text in term or (is_level and not event)):
            return False
        # A trait has no intercept to take up a learnt centre, so what reads it does.
        if is_level and target in spec.traits and _learnt(spec.predictors[target].terms):
            return False
    if event and event.baseline == "royston_parmar" and term.startswith("Intercept"):
        return False
    if event and event.baseline == "discrete" and term.startswith("period["):
        return not learnt and event.knots is not None
    if event and term.startswith(("log_hazard[", "log_weight[", "slope[")):
        # A spline's boundary knots come from the cohort.
        return not learnt and (event.baseline, event.scale) == ("piecewise", "hazard") and bool(event.knots)
    return not any(term.startswith("Intercept") or factor.text in term for (factor,) in learnt)


def _has_learnt_unit(spec: ModelSpec, part: str) -> bool:
    if part not in spec.predictors:
        return False
    marker = spec.markers[anchor(part, spec.markers) if part in spec.traits else spec.owner(part)]
    return learns(marker.parsed.response) or (marker.is_monotone and bool(marker.left_open))


def _learnt(terms: Iterable[Term]) -> list[Term]:
    return [term for term in terms if any(map(learns, term))]
