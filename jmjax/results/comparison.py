"""`compare`: fits by information criteria and likelihood-ratio tests, posteriors by cross-validation."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from jmjax.data.curved import smooth_terms
from jmjax.data.design import Design
from jmjax.data.layout import Name
from jmjax.errors import ModelError
from jmjax.results.criteria import standard_error
from jmjax.results.fit import Fit
from jmjax.results.posterior import Posterior
from jmjax.spec.model import RANDOM_PART

# A larger model's log-likelihood may fall short of a nested one's by integration error and smoothing.
SLACK = 0.5
# The unpenalised baselines of which a constant hazard is a special case.
AROUND_EXPONENTIAL = ("weibull", "gompertz", "piecewise", "bspline", "mspline", "royston_parmar")


def compare(*results: Any, **named: Any) -> pd.DataFrame:
    """A row a model, in the order given: `compare(a, b)`, `compare(small=a, large=b)` or a list or mapping.

    All must be fits, or all posteriors, of the same outcomes on the same scale. Each fit is tested against
    the largest other one that is nested in it.
    """
    models = by_name("compare", results, named)
    if all(isinstance(result, Fit) for result in models.values()):
        _check_comparable(models, {name: fit.estimate.problem for name, fit in models.items()})
        return _of_fits(models)
    if all(isinstance(result, Posterior) for result in models.values()):
        for name in (name for name, posterior in models.items() if posterior.samples.method == "prior"):
            raise ModelError(f"{name!r} is from the prior alone. Sample without prior_only=True.")
        _check_comparable(models, {name: posterior.problem for name, posterior in models.items()})
        return _of_posteriors(models)
    raise ModelError(
        "compare takes results of fit(), or results of sample(), but not a mix or anything else."
    )


def by_name(caller: str, results: tuple[Any, ...], named: Mapping[str, Any]) -> dict[str, Any]:
    given = results[0] if len(results) == 1 and isinstance(results[0], Mapping | list | tuple) else results
    models = dict(given) if isinstance(given, Mapping) else {f"model {k}": r for k, r in enumerate(given, 1)}
    if len(models) + len(named) < 2 or models.keys() & named.keys():
        raise ModelError(f"{caller} needs two or more results, with different names.")
    return {**models, **named}


def _check_comparable(models: dict[str, Any], problems: dict[str, str | None]) -> None:
    (first, reference), *others = models.items()
    for name in (name for name, problem in problems.items() if problem):
        raise ModelError(f"{name!r} did not converge, so it cannot be compared. {problems[name]}")
    for name in (name for name, result in models.items() if not result.counts.outcomes):
        raise ModelError(
            f"{name!r} was saved from too few subjects to keep a fingerprint of their data, so it cannot be "
            "checked against the others. Fit it again to compare it."
        )
    for name, result in others:
        ours, theirs = result.counts, reference.counts
        if ours.subjects != theirs.subjects:
            reason = f"they have {theirs.subjects:,} and {ours.subjects:,} subjects"
        elif sorted(ours.outcomes.values()) != sorted(theirs.outcomes.values()):
            differing = {
                part
                for one, other in ((ours, theirs), (theirs, ours))
                for part, digest in one.outcomes.items()
                if digest not in other.outcomes.values()
            }
            reason = f"their outcomes differ in {', '.join(map(repr, sorted(differing))) or 'number'}"
        elif ours.pairing != theirs.pairing:
            reason = "their markers and events belong to different subjects"
        else:
            continue
        raise ModelError(
            f"{first!r} and {name!r} cannot be compared: {reason}. Both need the same markers and events, on "
            "the same rows and scale, and as both continuous or both discrete. To test a marker, keep it in "
            "both models and leave out only its association."
        )


def _of_posteriors(models: dict[str, Posterior]) -> pd.DataFrame:
    scores = {name: posterior.loo() for name, posterior in models.items()}
    best, rows = max(scores.values(), key=lambda score: score.elpd), []
    for name, score in scores.items():
        differences = score.pointwise.reindex(best.pointwise.index) - best.pointwise
        if differences.isna().any():
            raise ModelError(
                f"{name!r} has other ids than the best model, so their subjects cannot be paired."
            )
        rows.append(
            {
                "model": name,
                "elpd_loo": score.elpd,
                "std_error": score.std_error,
                "effective_parameters": score.effective_parameters,
                "difference": score.elpd - best.elpd,
                "difference_se": standard_error(differences),
                "unreliable": score.unreliable,
                "waic": models[name].waic().deviance,
                "dic": models[name].dic().deviance,
            }
        )
    return pd.DataFrame(rows)


def _of_fits(models: dict[str, Fit]) -> pd.DataFrame:
    reports = [fit.estimate.integration for fit in models.values()]
    # With no dimension left to integrate, as without an association, every rule is exact.
    inexact = [report for report in reports if report.accuracy.rule.dimension]
    if len({report.accuracy.rule.sizes if report.fixed_rule else None for report in inexact}) > 1:
        raise ModelError(
            "These fits were integrated by different rules over the random effects. Fix the same one for all "
            "with integration=, or for none."
        )
    rows, least = [], min(fit.aic for fit in models.values())
    for name, fit in models.items():
        row = {
            "model": name,
            "log_likelihood": fit.log_likelihood,
            "degrees_of_freedom": fit.degrees_of_freedom,
        }
        row |= {"aic": fit.aic, "bic": fit.bic, "delta_aic": fit.aic - least}
        row |= {"against": "", "statistic": np.nan, "test_df": np.nan, "p_value": np.nan, "note": ""}
        if inside := [other for other in models if _is_nested(models[other], fit)]:
            nearest = max(inside, key=lambda other: len(models[other].design.layout.names))
            row |= {"against": nearest, **_test(models[nearest], fit)}
        rows.append(row)
    return pd.DataFrame(rows)


def _is_nested(small: Fit, large: Fit) -> bool:
    inner, outer = small.design, large.design
    if small.counts.outcomes != large.counts.outcomes or inner.origin != outer.origin:
        return False
    for name, part in inner.spec.parts.items():
        if set(part.parsed.offsets) != set(outer.spec.parts[name].parsed.offsets):
            return False
    if any(marker.family != outer.spec.markers[name].family for name, marker in inner.spec.markers.items()):
        return False
    for name, event in inner.spec.events.items():
        other = outer.spec.events[name]
        same = (event.baseline, event.knots) == (other.baseline, other.knots)
        if not same and not (event.baseline == "exponential" and other.baseline in AROUND_EXPONENTIAL):
            return False
    return _terms(inner) < _terms(outer) and _same_bases(inner, outer)


def _terms(design: Design) -> set[Name]:
    """A baseline's first term sets its level, whatever it is called."""
    layout = design.layout
    levels = {k for event in layout.events for k in layout.baseline_of(event)[:1]}
    return {(part, "Intercept" if k in levels else term) for k, (part, term) in enumerate(layout.names)}


def _same_bases(inner: Design, outer: Design) -> bool:
    """A spline's knots depend on which parts use it, so equal names may stand for other curves."""
    ours, theirs = inner.evaluator.bases, outer.evaluator.bases
    return all(
        np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=1e-6, atol=1e-9 * np.abs(b).max(initial=0))
        for call in ours.keys() & theirs.keys()
        for a, b in zip(jax.tree.leaves(ours[call]), jax.tree.leaves(theirs[call]), strict=True)
    )


def _test(small: Fit, large: Fit) -> dict[str, Any]:
    from scipy.special import chdtrc

    inner, outer = small.design.layout, large.design.layout
    added = _terms(large.design) - _terms(small.design)
    effects = set(outer.effects) - set(inner.effects)
    if inner.spec.priors is not None or outer.spec.priors is not None:
        return {"note": "no test: fitted with priors"}
    if any(outer.names[term.penalised[0]] in added for term in smooth_terms(outer)):
        return {"note": "no test: a ps() term is added, so compare by AIC"}
    ours, theirs = small.counts.columns, large.counts.columns
    if changed := sorted(name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]):
        return {"note": f"no test: the tables differ in {', '.join(changed)}"}
    if (inner.rank or outer.rank) and any(part == RANDOM_PART for part, _ in added):
        return {"note": "no test: the factors differ"}
    # A coefficient that reads only the new effects means nothing when their variance is zero.
    for event in outer.events:
        for k, column in enumerate(event.columns):
            read = {atom.effect for atom in event.atoms if atom.column == k and atom.effect}
            if effects and (event.name, column.name) in added and read & effects:
                return {"note": "no test: add the random effect and its association one at a time"}
    statistic = 2 * (large.estimate.log_evidence - small.estimate.log_evidence)
    if statistic < -2 * SLACK:
        return {"note": "no test: the larger model fits worse, so it may be at a local optimum"}
    statistic, freedom = max(statistic, 0.0), len(added)
    p_value, notes = chdtrc(freedom, statistic), []
    if len(effects) == 1:
        # Stram and Lee (1994).
        p_value = (p_value + (chdtrc(freedom - 1, statistic) if freedom > 1 else statistic == 0)) / 2
        notes.append("a variance is on its boundary, so p is from a mixture of chi-squares")
    elif effects:
        notes.append("conservative: variances are on their boundary")
    if large.estimate.smooths:
        notes.append("the P-spline is integrated out")
    return {"statistic": statistic, "test_df": freedom, "p_value": float(p_value), "note": "; ".join(notes)}
