"""The printed report."""

import textwrap
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from jmjax.data.design import Design
from jmjax.infer.estimate import Estimate, Smooth
from jmjax.results import tables
from jmjax.results.counts import Counts
from jmjax.spec.model import RANDOM_PART

WIDTH = 100
MAX_CORRELATION_ROWS = 6
MAX_MATRIX_SIZE = 14


def write(design: Design, estimate: Estimate, counts: Counts, criteria: dict[str, float]) -> str:
    spec, summary = design.spec, tables.summary(design, estimate, 0.95)
    sections = [list(_heading(design, estimate, counts, criteria))]
    ratios = tables.hazard_ratios(design, estimate, "unit", 0.95)
    if len(ratios):
        rows = [
            [part, term, _number(ratio), _interval(lower, upper), _p(p)]
            for part, term, _, ratio, lower, upper, p in ratios.itertuples(index=False)
        ]
        sections.append(
            ["Hazard ratios, per unit", *_grid(["event", "term", "ratio", "95% interval", "p"], rows, 2)]
        )
    for marker in design.layout.markers:
        title = f"Marker {marker.name} ({marker.spec.family}, {marker.family.link} link)"
        own = summary[summary["part"] == marker.name]
        sections.append([title, *_wrap(marker.spec.formula), *_coefficients(own, estimate)])
    for event in design.layout.events:
        kind = "" if event.spec.terminal else ", not terminal"
        title = f"Event {event.name} ({event.spec.baseline} baseline{kind})"
        own, notes = summary[summary["part"] == event.name], []
        if event.name in estimate.smooths:
            own = own[~own["term"].isin(event.baseline.terms())]
            notes = _wrap(_smoothness(estimate.smooths[event.name]))
        elif event.spec.baseline == "pspline":
            notes = _wrap("With so few different event times, the log baseline is a straight line in time.")
        elif event.baseline.breaks():
            notes = _wrap(
                "The baseline steps at " + ", ".join(f"{t:.4g}" for t in event.baseline.breaks()) + "."
            )
        sections.append([title, *_wrap(event.spec.formula), *_coefficients(own, estimate), *notes])
    if design.layout.effects:
        structure = spec.covariance if isinstance(spec.covariance, str) else "grouped"
        sections.append(
            [f"Random effects ({structure} covariance)", *_random_effects(design, estimate, summary)]
        )
    sections.append(["Integration", *_integration(design, estimate)])
    return "\n\n".join("\n".join(section) for section in sections)


def _heading(design: Design, estimate: Estimate, counts: Counts, criteria: dict[str, float]) -> Iterator[str]:
    spec = design.spec
    kind = (
        "Joint model" if spec.markers and spec.events else "Mixed model" if spec.markers else "Survival model"
    )
    yield f"{kind}, fitted by {'penalised ' * bool(estimate.smooths)}maximum likelihood"
    if estimate.problem:
        yield from _wrap(f"NOT CONVERGED. {estimate.problem}")
    late = f", of whom {counts.late_entrants:,} entered after time {design.origin:g}" * bool(
        counts.late_entrants
    )
    yield f"  {counts.subjects:,} subjects{late}"
    for name in (name for name, event in spec.events.items() if counts.late_entrants and not event.terminal):
        yield f"  Late entry is not conditional on being free of {name}, which is not terminal"
    for name, (values, subjects) in counts.markers.items():
        yield f"  {name}: {values:,} measurements in {subjects:,} subjects"
    for name, (events, exposure) in counts.events.items():
        at_risk = f"{exposure:,.0f}" if exposure >= 100 else f"{exposure:.3g}"
        share = events / counts.subjects
        yield f"  {name}: {events:,} events ({share:.1%}) over a time at risk of {at_risk}"
    for reason, count in counts.dropped.items():
        yield f"  Dropped {reason}: {count:,}"
    freedom = f"{round(estimate.degrees_of_freedom, 1):g} degrees of freedom"
    scores = ", ".join(f"{name} {value:.2f}" for name, value in criteria.items())
    yield f"  Log-likelihood {estimate.log_likelihood:.2f} on {freedom}; {scores}"
    if spec.markers and spec.events and not any(event.associations for event in spec.events.values()):
        yield from _wrap(
            "Nothing links the markers to the events, so these are separate fits. Add value(marker)."
        )


def _smoothness(smooth: Smooth) -> str:
    if np.isinf(smooth.smoothing):
        return "The baseline's smoothing penalty is infinite, so its logarithm is a straight line in time."
    return (
        f"The baseline has {smooth.degrees_of_freedom:.1f} effective degrees of freedom "
        f"(smoothing penalty {smooth.smoothing:.3g}); summary() lists its coefficients."
    )


def _random_effects(design: Design, estimate: Estimate, summary: pd.DataFrame) -> Iterator[str]:
    layout, own = design.layout, summary[summary["part"] == RANDOM_PART]
    is_correlation = own["term"].str.startswith("cor(")
    many = is_correlation.sum() > MAX_CORRELATION_ROWS
    yield from _coefficients(own[~is_correlation] if many else own, estimate)
    factor = layout.factor(estimate.free)
    unit = factor / np.maximum(np.linalg.norm(factor, axis=1, keepdims=True), 1e-300)
    if many and len(unit) <= MAX_MATRIX_SIZE:
        yield "  Correlations; summary() gives their intervals:"
        rows = [
            [f"{k + 1:2} {label}", *(f"{r:.2f}" if j < k else "" for j, r in enumerate(row[:-1]))]
            for k, (label, row) in enumerate(zip(layout.labels, unit @ unit.T, strict=True))
        ]
        yield from _grid(["", *map(str, range(1, len(unit)))], rows, 1, gap=" ")
    elif many:
        yield f"  summary() lists the {is_correlation.sum():,} correlations."
    if (rank := estimate.covariance_rank) < len(unit):
        yield from _wrap(
            f"The covariance is singular (rank {rank} of {len(unit)}): on the boundary, and an answer."
        )


def _integration(design: Design, estimate: Estimate) -> Iterator[str]:
    report, layout = estimate.integration, design.layout
    rule, size = report.accuracy.rule, len(layout.effects)
    if size:
        exact = f"{size - rule.dimension} of {size} dimensions exactly, then " * (0 < rule.dimension < size)
        yield from _wrap(f"Over the random effects: {exact}{rule}.")
    if layout.events:
        counts = " or ".join(map(str, sorted(set(report.accuracy.time_nodes))))
        yield f"  Over time: {counts} Gauss-Legendre nodes between knots and covariate changes."
    if not report.refined:
        yield "  A rule was fixed by integration=, and its error is unchecked."
    if report.estimate_error is not None:
        yield from _wrap(
            f"Neighbouring rules move an estimate by at most {report.estimate_error:.3f} standard errors, "
            f"and the log-likelihood by {report.log_likelihood_error:.3f}."
        )


def _coefficients(table: pd.DataFrame, estimate: Estimate) -> list[str]:
    rows = [
        [term, _number(value), _number(error), _interval(lower, upper), _p(p)]
        for _, term, value, error, lower, upper, p in table.itertuples(index=False)
    ]
    lines = _grid(["term", "estimate", "std. error", "95% interval", "p"], rows, 1) if rows else []
    for k, name in enumerate(zip(table["part"], table["term"], strict=True)):
        if name in estimate.boundary:
            lines[k + 1] += f"  boundary: {estimate.boundary[name]}"
    return lines


def _grid(
    header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int, gap: str = "   "
) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    aligned = (
        [
            cell.ljust(w) if k < text_columns else cell.rjust(w)
            for k, (cell, w) in enumerate(zip(row, widths, strict=True))
        ]
        for row in (header, *rows)
    )
    return ["  " + gap.join(cells).rstrip() for cells in aligned]


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent="  ", subsequent_indent="    ", break_long_words=False)


def _number(value: float) -> str:
    if np.isnan(value):
        return ""
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e5 or value == 0 else f"{value:.3e}"


def _interval(lower: float, upper: float) -> str:
    return "" if np.isnan(lower) else f"{_number(lower)} to {_number(upper):>7}"


def _p(value: float) -> str:
    return "" if np.isnan(value) else "<0.0001" if value < 1e-4 else f"{value:.4f}"
