"""What only a fit's report says: its criteria, smoothing, boundaries and integration."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from jmjax.data.curved import CurvedTerm
from jmjax.data.design import Design
from jmjax.infer.centres.quadrature import describe_level
from jmjax.infer.estimate import Errors, Estimate, Smooth, Starts, smooth_key
from jmjax.infer.priors.assign import smoothing_of
from jmjax.results import classes, report
from jmjax.results.base import Result
from jmjax.results.report import wrap
from jmjax.spec.latent import CLASS_PART
from jmjax.spec.model import RANDOM_PART
from jmjax.spec.priors import Horseshoe


def write(fit: Result, estimate: Estimate) -> str:
    design, size = fit.design, fit.design.layout.estimated
    method = f"fitted by {'penalised ' * bool(estimate.smooths)}maximum likelihood"
    notes = {
        part: _smoothness(smooth) for part, smooth in estimate.smooths.items() if part in design.spec.parts
    }
    if estimate.classified:
        notes[CLASS_PART] = "\n".join(classes.describe(estimate.classified))
    if (rank := estimate.covariance_rank) < size:
        notes[RANDOM_PART] = (
            f"The covariance is singular (rank {rank} of {size}): on the boundary, and an answer."
        )
    freedom = f"{round(estimate.degrees_of_freedom, 1):g} degrees of freedom"
    scores = (
        f"Log-likelihood {estimate.log_likelihood:.2f} on {freedom}; AIC {fit.aic:.2f}, BIC {fit.bic:.2f}"
    )
    sections = [
        report.heading(
            fit, method if design.spec.priors is None else "at its posterior mode", estimate.problem, scores
        ),
        *report.body(fit, notes, estimate.boundary, lambda term: _curviness(term, estimate)),
        *([_priors(design)] if design.spec.priors is not None else []),
        *([std_errors(estimate.errors, unit=design.spec.unit)] if estimate.errors.kind != "model" else []),
        *([_starts(estimate.starts)] if estimate.starts and not design.layout.incidental else []),
        ["Integration", *_integration(design, estimate)],
        *([_precision(estimate.rounding_error)] if estimate.precision == "float32" else []),
    ]
    return report.join(sections)


def _priors(design: Design) -> list[str]:
    stated = (choice for part in (design.spec.priors or {}).values() for choice in part.values())
    note = (
        "A horseshoe has no mode, so its terms have their posterior means and standard deviations, with the "
        "likelihood taken as normal in them."
    )
    return [*report.priors(design), *wrap(note * any(isinstance(choice, Horseshoe) for choice in stated))]


def std_errors(errors: Errors, caveat: str = "", unit: str = "subject") -> list[str]:
    count = f"{errors.replicates:,} replicates"
    text = {
        "model": "From the observed information.",
        "sandwich": f"Sandwich, from each {unit}'s score.",
        "bootstrap": f"Bootstrap over {unit}s, {count}",
        "parametric_bootstrap": f"Parametric bootstrap from the fitted joint model, {count}",
    }[errors.kind]
    if errors.replicates:
        text += f" with seed {', '.join(map(str, errors.seed))}; {errors.failed:,} failed."
    failures = f"Failed fits are left out, which may understate the errors. Most often: {errors.reason}"
    return ["Standard errors", *wrap(f"{text} {caveat}"), *wrap(failures * bool(errors.failed))]


def _starts(starts: Starts) -> list[str]:
    text = f"Of {starts.tried:,}, the best {starts.finished:,} were taken to the end"
    text += f", and {starts.reached:,} came to this optimum."
    return ["Starts", *wrap(text + " There may be a better one: raise starts=." * (starts.reached < 2))]


def _precision(error: float | None) -> list[str]:
    text = "The search ran in float32."
    if error is not None:
        text += f" Its last step, in float64, undid rounding of at most {error:.3f} standard errors."
    return ["Precision", *wrap(text)]


def _smoothness(smooth: Smooth) -> str:
    if np.isinf(smooth.smoothing):
        return "The baseline's smoothing penalty is infinite, so its logarithm is a straight line in time."
    return (
        f"The baseline has {smooth.degrees_of_freedom:.1f} effective degrees of freedom "
        f"(smoothing penalty {smooth.smoothing:.3g}); summary() lists its coefficients."
    )


def _curviness(term: CurvedTerm, estimate: Estimate) -> str:
    smooth = estimate.smooths.get(smooth_key(term.part, smoothing_of(term)), Smooth(np.nan, np.nan))
    if np.isinf(smooth.smoothing):
        return "is a straight line, for its smoothing penalty is infinite"
    return (
        f"has {smooth.degrees_of_freedom:.1f} effective degrees of freedom "
        f"(smoothing penalty {smooth.smoothing:.3g})"
    )


def _integration(design: Design, estimate: Estimate) -> Iterator[str]:
    report, layout = estimate.integration, design.single.layout
    rule, size = report.accuracy.rule, len(layout.effects) - len(layout.centre_columns)
    if size:
        exact = f"{size - rule.dimension} of {size} dimensions exactly, then " * (0 < rule.dimension < size)
        yield from wrap(f"Over the random effects: {exact}{rule}.")
    if above := len(layout.centre_columns):
        used = describe_level(report.accuracy.centre_level, above, design.spec.neighbours is not None)
        yield from wrap(f"Over the effects of {design.spec.centre}: {used}.")
    if layout.events:
        counts = " or ".join(map(str, sorted(set(report.accuracy.time_nodes))))
        yield f"  Over time: {counts} Gauss-Legendre nodes between knots and covariate changes."
    if not report.refined:
        yield "  A rule was fixed by integration=, and its error is unchecked."
    if report.estimate_error is not None:
        yield from wrap(
            f"Neighbouring rules move an estimate by at most {report.estimate_error:.3f} standard errors, "
            f"and the log-likelihood by {report.log_likelihood_error:.3f}."
        )
