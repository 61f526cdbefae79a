"""Which terms mean the same in every fit, and so have a true value to be compared with."""

from collections.abc import Iterable

from jmjax.data.transforms import learns
from jmjax.spec.formula import Term
from jmjax.spec.model import RANDOM_PART, ModelSpec


def is_steady(spec: ModelSpec, part: str, term: str) -> bool:
    """Not if it hangs on knots, a centre or a scale that each fit learns from its own cohort."""
    effects = (each for formula in spec.predictors.values() for bar in formula.random for each in bar.terms)
    # Such as `sd(ps(year))`, or `ranef(y)[fpca(year, 2)[1]]`.
    if any(learns(factor) and factor.text in term for each in effects for factor in each):
        return False
    if part == RANDOM_PART:
        return not any(
            f"{name}:" in term
            and (learns(m.parsed.response) or any(_learnt(b.terms) for b in m.parsed.random))
            for name, m in spec.markers.items()
        )
    if part not in spec.parts:
        cure = (
            spec.events[part.removesuffix(".cure")].cure_formula
            if part.removesuffix(".cure") in spec.events
            else None
        )
        return not (cure and _learnt(cure.terms))
    parsed, event = spec.parts[part].parsed, spec.events.get(part)
    learnt = _learnt(parsed.terms)
    if learns(parsed.response) or any(len(product) > 1 for product in learnt):
        return False
    if event and any(
        call.text in term and learns(spec.parts[call.arguments[0].name].parsed.response)
        for call in event.associations
    ):
        return False
    if event and event.baseline == "royston_parmar" and term.startswith("Intercept"):
        return False
    if event and event.baseline == "discrete" and term.startswith("period["):
        return not learnt and event.knots is not None
    if event and term.startswith(("log_hazard[", "log_weight[", "slope[")):
        # A spline's boundary knots come from the cohort.
        return not learnt and event.baseline == "piecewise" and event.knots is not None
    return not any(term.startswith("Intercept") or factor.text in term for (factor,) in learnt)


def _learnt(terms: Iterable[Term]) -> list[Term]:
    return [term for term in terms if any(map(learns, term))]
