"""What the report says of each event: how often it happened, and what its terms mean."""

from __future__ import annotations

from collections.abc import Iterator

from jmjax.data.events import EventDesign
from jmjax.kernels.baselines.spline_laws import SplineLaw
from jmjax.kernels.baselines.strata import unstratified
from jmjax.results.counts import Counts
from jmjax.spec.model import ModelSpec
from jmjax.spec.processes import can_repeat

FRAILTY_LAWS = {
    "gamma": "Its frailty is gamma, with mean 1 and standard deviation sd({}:Intercept).",
    "positive_stable": "Its frailty is positive stable, and sd({}:Intercept) is that of its logarithm.",
}


def tally(name: str, spec: ModelSpec, counts: Counts) -> str:
    own = counts.events[name]
    who = f" in {own.subjects:,} subjects" * can_repeat(name, spec.events)
    inside = own.events if spec.events[name].finds_state else own.in_intervals
    inexact = f", {inside:,} known only to an interval," * spec.events[name].is_interval
    least = "at least " * (spec.events[name].is_panel and not spec.events[name].is_counted)
    at_risk = f"{own.time_at_risk:,.0f}" if own.time_at_risk >= 100 else f"{own.time_at_risk:.3g}"
    return (
        f"{name}: {least}{own.events:,} events{who} ({own.subjects / counts.subjects:.1%}){inexact} "
        f"over a time at risk of {'about ' * bool(inexact)}{at_risk}"
    )


def title(event: EventDesign) -> str:
    spec = event.spec
    kinds = [f"{spec.baseline} {'accelerated failure time' if spec.scale == 'aft' else 'baseline'}"]
    kinds += [f"{spec.link} link"] * (spec.baseline == "discrete")
    if spec.transition:
        kinds.append("transition from {} to {}".format(*spec.transition))
    elif not spec.terminal:
        kinds.append("recurrent" if spec.recurrent else "not terminal")
    return f"Event {event.name} ({', '.join(kinds)})"


def meaning(event: EventDesign) -> Iterator[str]:
    """What its arguments add to its formula."""
    spec = event.spec
    if spec.table:
        yield f"Its rows are from {spec.table}."
    if spec.finds_state:
        yield "Each says which state a check found."
    elif spec.is_panel:
        yield f"Each says {'how many' if spec.is_counted else 'whether any'} happened since the last check."
    if spec.clock == "reset":
        since = f"entering {spec.transition[0]}" if spec.transition else "the previous event"
        yield f"The baseline's clock is the time since {since}."
    if spec.time_offset:
        yield f"The baseline's clock is time plus {spec.time_offset}."
    if spec.time_offset and spec.scale == "aft":
        yield "Before time 0, the terms are taken to have been as they were then."
    if isinstance(law := unstratified(event.baseline), SplineLaw):
        since = f" since {law.first:.3g} times that" if law.first else ""
        yield f"Intercept is the log of the time at which a hazard of {law.accrued:.3g} has accrued{since}."
    for factor in spec.parsed.strata:
        yield f"Each level of {factor.text} has its own baseline."
    if event.random:
        yield FRAILTY_LAWS.get(spec.frailty, "Its log frailty is normal.").format(event.name)
    for term, owner in spec.shared.items():
        yield f"{term} has the coefficient listed under {owner}."
    if spec.cure:
        among = "those who are not cured" if spec.cure_model == "mixture" else "each latent cause"
        yield f"These terms are for {among}."


def knots(event: EventDesign) -> str:
    """For a baseline whose smoothing has no note."""
    baseline, kind = unstratified(event.baseline), event.spec.baseline
    if kind == "pspline":
        return "With so few different event times, the log baseline is a straight line in time."
    if kind == "cox":
        where = f"{len(baseline.times):,} times" if event.spec.is_interval else "each event time"  # type: ignore[attr-defined]
        return f"The baseline jumps at {where}. It is profiled out, and adds no degrees of freedom."
    if isinstance(baseline, SplineLaw):
        return f"For a typical subject, the knots are at {', '.join(f'{t:.4g}' for t in baseline.knots())}."
    times = ", ".join(f"{t:.4g}" for t in baseline.breaks())
    if kind == "discrete":
        return f"The periods end at {times}."
    return times and f"The baseline {'has knots' if baseline.spline else 'steps'} at {times}."


def cure(event: EventDesign) -> str:
    chance = "expit(predictor)" if event.spec.cure_model == "mixture" else "exp(-exp(-predictor))"
    tail = "" if event.horizon is None else f" Anyone still free of it after {event.horizon:.4g} is cured."
    return f"The chance of never having {event.name} is {chance}.{tail}"
