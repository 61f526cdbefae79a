"""Parameters as `{part: {term: value}}`, and the knots and centres that give some of them their meaning."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from jmjax.data.clusters import check_room
from jmjax.data.compared import check_categories
from jmjax.data.design import Design
from jmjax.data.events import EventDesign
from jmjax.data.history import check_reach
from jmjax.data.layout import Name
from jmjax.data.planned import Planned, design_of
from jmjax.data.transforms import BASES, learns
from jmjax.errors import ModelError
from jmjax.kernels.baselines.cox import Cox
from jmjax.kernels.baselines.splines import LogLinear
from jmjax.kernels.baselines.strata import Stratified, unstratified, with_each
from jmjax.kernels.joint import Parameters
from jmjax.spec.model import ModelSpec
from jmjax.spec.parts import check_choice, is_number

Nested = Mapping[str, Mapping[str, float]]


class Fitted(float):
    """An estimate with its fit's design. Dictionaries of these stay plain ones, for JAX and for JSON."""

    design: Design

    def __new__(cls, value: float, design: Design | None = None) -> "Fitted":
        self = super().__new__(cls, value)
        if design is not None:
            self.design = design
        return self

    def __deepcopy__(self, memo: Any) -> "Fitted":
        return self


def _learnt(design: Design) -> dict[str, list[Name]]:
    """Each basis or baseline with constants taken from data, and the terms whose meaning hangs on those."""
    spec, names = design.spec, design.layout.names
    found: dict[str, list[Name]] = {}
    for part, formula in spec.formulas.items():
        for call in filter(learns, formula.calls(*BASES)):
            # On a left side or in an offset, it is in no term's name.
            terms = [name for name in names if call.text in name[1]]
            if call.is_call("fpca"):
                terms = [name for name in terms if f"{part}:{call.text}" in name[1]]
            found.setdefault(call.label, []).extend(terms or [name for name in names if name[0] == part])
    for event in design.layout.events:
        # A spline's outer knots are learnt whatever its knots=, as is the end of the last period.
        if (
            event.baseline.spline
            or event.baseline.stepped
            or event.horizon is not None
            or (event.baseline.takes_knots and event.spec.knots is None)
        ):
            found[f"the baseline of {event.name!r}"] = [(event.name, term) for term in event.baseline.terms()]
        if event.spec.baseline == "cox":
            # With no terms of its own, it comes with the event's, or with any if the event has none.
            found[f"the baseline of {event.name!r}"] = [n for n in names if n[0] == event.name] or names
    return found


def with_design(design: Design, values: Nested, everywhere: bool = False) -> dict[str, dict[str, float]]:
    """The values, of which those that mean nothing without the design now bring it with them."""
    # Random effects are those of someone alive at the origin, which is learnt when everybody enters late.
    everywhere |= design.spec.origin is None and design.origin != 0
    everywhere |= any(marker.is_ordinal or marker.is_monotone for marker in design.spec.markers.values())
    hanging = {name for names in _learnt(design).values() for name in names}
    return {
        part: {
            term: Fitted(value, design) if everywhere or (part, term) in hanging else value
            for term, value in terms.items()
        }
        for part, terms in values.items()
    }


def same_model(one: ModelSpec, other: ModelSpec) -> bool:
    """As far as drawing cohorts goes, so whatever the priors."""
    fields = (
        "traits",
        "events",
        "id",
        "time",
        "covariance",
        "rank",
        "origin",
        "correlated",
        "latent",
        "neighbours",
    )

    def written(spec: ModelSpec) -> dict[str, Any]:
        """A fit's model has what the other left to the data."""
        learnt = {(name, key) for s in (one, other) for name, m in s.markers.items() for key in m.left_open}
        learnt |= {(name, "max_clusters") for name in (*one.markers, *other.markers)}
        return {
            n: {k: v for k, v in m.arguments.items() if (n, k) not in learnt} for n, m in spec.markers.items()
        }

    return written(one) == written(other) and all(
        getattr(one, name) == getattr(other, name) for name in fields
    )


def check_within(design: Design, planned: Planned) -> None:
    check_categories(design.compared, planned.cohort)
    check_room(design.spec, planned.cohort)
    check_reach(design, "The end of follow-up", planned.end)


def design_for(spec: ModelSpec, given: Nested, planned: Planned, planned_knots: bool) -> Design:
    """With the knots of the fit that the numbers came from. The plan's serve only if asked, or harmless."""
    values = {(part, term): value for part, terms in given.items() for term, value in terms.items()}
    sources = list({id(v.design): v.design for v in values.values() if isinstance(v, Fitted)}.values())
    if len(sources) == 1 and same_model(sources[0].spec, spec):
        check_within(sources[0], planned)
        return sources[0]

    design, settled = _borrowing(spec, planned, values, sources)
    for what, names in _learnt(design).items():
        if not (planned_knots or what in settled or _is_flat(design, names, values)):
            raise ModelError(
                f"The coefficients of {what} mean nothing without its knots or centre, and plain numbers "
                "bring none. Pass the fit, or fit.parameters as they are. For numbers of your own, fix the "
                "basis in the model, as in ns(t, knots=[2], boundary=[0, 5]), I(age - 50) or a piecewise "
                "baseline with knots=; or give knots='planned' to take it from the planned cohort."
            )
    return design


def _borrowing(
    spec: ModelSpec, planned: Planned, values: Mapping[Name, float], sources: list[Design]
) -> tuple[Design, set[str]]:
    """The plan's design, but for each basis and baseline whose coefficients bring their own; and which."""
    lenders: dict[str, Design] = {}
    for source in sources:
        for what, names in _learnt(source).items():
            brought = any(getattr(values.get(name), "design", None) is source for name in names)
            if brought and lenders.setdefault(what, source) is not source:
                raise ModelError(f"The coefficients of {what} come from two fits, each with its own knots.")
    bases = {
        call: lender.evaluator.bases[call]
        for call in spec.calls(*BASES)
        if (lender := lenders.get(call.label)) and call in lender.evaluator.bases
    }
    baselines, settled = dict[str, EventDesign](), {call.label for call in bases}
    for name, event in spec.events.items():
        lender = lenders.get(what := f"the baseline of {name!r}")
        for fitted in lender.single.layout.events if lender else ():
            if event.baseline == "cox" and fitted.spec.parsed.strata != event.parsed.strata:
                continue
            alike = all(
                getattr(fitted.spec, key) == getattr(event, key) for key in ("baseline", "knots", "scale")
            )
            if fitted.name == name and alike:
                check_reach(lenders[what], "The end of follow-up", planned.end)
                baselines[name] = fitted
                settled.add(what)
    origins = {source.origin for source in sources}
    origin = min(*origins, planned.entry.min()) if origins else None
    design = design_of(spec, planned, bases, baselines.keys(), origin)
    events = tuple(_lent(e, baselines[e.name]) if e.name in baselines else e for e in design.layout.events)
    return replace(design, layout=replace(design.layout, events=events)).whole, settled


def _lent(event: EventDesign, fitted: EventDesign) -> EventDesign:
    """With the fit's baseline in the plan's strata, which may be fewer or in another order."""
    each = unstratified(fitted.baseline)
    if isinstance(each, Cox) and isinstance(event.baseline, Stratified):
        known = cast(Stratified, fitted.baseline).levels
        for level in event.baseline.levels:
            check_choice(f"stratum of {event.name!r},", level, known)
        order = [*map(known.index, event.baseline.levels)]
        each = replace(each, jumps=each.jumps[order], errors=each.errors[order])
    horizon = fitted.horizon if event.spec.cure else None
    return replace(event, baseline=with_each(event.baseline, each), horizon=horizon)


def _is_flat(design: Design, names: list[Name], values: Mapping[Name, float]) -> bool:
    """Whether any knots give the same curve: zero, or a constant log hazard."""
    found = {values.get(name) for name in names if not name[1].startswith("cor(")}
    levels = [
        [(event.name, term) for term in event.baseline.terms()]
        for event in design.layout.events
        if isinstance(unstratified(event.baseline), LogLinear) and event.horizon is None
    ]
    return len(found) == 1 if names in levels else found == {0}


def check_nested(given: Any) -> None:
    if not (isinstance(given, Mapping) and all(isinstance(terms, Mapping) for terms in given.values())):
        got = repr(given).partition("\n")[0][:80]
        raise ModelError(f"parameters must be {{part: {{term: value}}}}, or a joint fit; got {got}.")
    for part, terms in given.items():
        for term in (term for term, value in terms.items() if not is_number(value)):
            raise ModelError(f"{term} in {part!r} must be a number; got {terms[term]!r}.")


def without_unused(design: Design, given: Nested, spare: Collection[Name]) -> dict[str, dict[str, float]]:
    unused = set(spare) - set(design.layout.names)
    kept = {
        part: {t: v for t, v in terms.items() if (part, t) not in unused} for part, terms in given.items()
    }
    return {part: terms for part, terms in kept.items() if terms}


@np.errstate(all="ignore")
def read_parameters(design: Design, given: Nested) -> Parameters:
    layout = design.layout
    needed = "; ".join(f"{part}: {', '.join(terms)}" for part, terms in layout.nest(layout.names).items())
    values = layout.flatten(given, f"The terms are {needed[:2000]}.")
    for (part, term), value, kind in zip(layout.names, values, layout.kinds, strict=True):
        if kind in ("scale", "shape") and (value < 0 if (part, term) in layout.folded else value <= 0):
            raise ModelError(f"{term} of {part!r} cannot be {value!r}.")
    reported = np.array(values, float)
    if not layout.in_range(reported):
        wrong = ~np.isfinite(layout.reporting.free_coefficients(reported[: len(layout.coefficients)]))
        if "error_cor" in layout.kinds[np.flatnonzero(wrong)]:
            raise ModelError("The correlations under 'residual' are not those of a positive definite matrix.")
        if wrong.any():
            raise ModelError("Thresholds must rise, and a baseline's terms must be in their range.")
        raise ModelError(
            "The standard deviations and correlations under 'ranef' are not those of any covariance."
        )
    return layout.parameters_from_reported(reported)
