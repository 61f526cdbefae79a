"""`compare`: fits by information criteria and likelihood-ratio tests, posteriors by cross-validation."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from jmjax.data.components import components_of
from jmjax.data.curved import smooth_terms
from jmjax.data.design import Design
from jmjax.data.layout import Name
from jmjax.errors import ModelError
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.kernels.baselines.strata import unstratified
from jmjax.results.counts import shares_key
from jmjax.results.criteria import standard_error
from jmjax.results.fit import Fit
from jmjax.results.posterior import Posterior
from jmjax.spec.centres import within_subject
from jmjax.spec.latent import Latent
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
        elif unequal := _footings(result).items() ^ _footings(reference).items():
            baseline = max(footing[0] for _, footing in unequal)
            raise ModelError(
                f"{first!r} and {name!r} cannot be compared: a likelihood with a {baseline} baseline is on a "
                "scale of its own. Give that event the same baseline, clock and periods in both, under "
                "cox the same strata, and the same covariates that change inside a discrete period; or "
                "compare their predictions with jm.cross_validate."
            )
        else:
            continue
        raise ModelError(
            f"{first!r} and {name!r} cannot be compared: {reason}. Both need the same markers and events, on "
            "the same rows and scale, and as both continuous or both discrete. To test a marker, keep it in "
            "both models and leave out only its association."
        )


def _footings(result: Fit | Posterior) -> dict[int, tuple[Any, ...]]:
    """For each event whose baseline jumps, by its digest: what fixes where the likelihood puts mass."""
    found = {}
    for event in (event for event in result.design.layout.events if unstratified(event.baseline).stepped):
        spec = event.spec
        places = spec.parsed.strata if spec.baseline == "cox" else event.baseline.breaks()
        text = str([getattr(place, "text", place) for place in places] + [spec.clock, spec.time_offset])
        shares = result.counts.columns.get(shares_key(event.name))
        found[result.counts.outcomes[event.name]] = spec.baseline, text, shares
    return found


def _of_posteriors(models: dict[str, Posterior]) -> pd.DataFrame:
    if len({posterior.design.spec.centre for posterior in models.values()}) > 1:
        raise ModelError(
            "These posteriors leave out different things: a model with centres leaves out a centre at a "
            "time. Give all some effect by the same column, or compare fits, or use jm.cross_validate."
        )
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
    if inner.spec.neighbours not in (None, outer.spec.neighbours):
        return False
    if _given(inner) != _given(outer) or _mixing(inner) != _mixing(outer):
        return False
    if any(
        marker.distribution != (other := outer.spec.markers[name]).distribution
        or (marker.curve and marker.curve.meaning) != (other.curve and other.curve.meaning)
        for name, marker in inner.spec.markers.items()
    ):
        return False
    for name, marker in inner.spec.markers.items():
        shape = operator.attrgetter("serial", "shared", "grid")
        if marker.serial and shape(marker) != shape(outer.spec.markers[name]):
            return False
    if not all(_is_special_case(name, inner, outer) for name in inner.spec.events):
        return False
    fewer = len(inner.layout.names) < len(outer.layout.names)
    within = _terms(inner) - _taken_by_strata(inner, outer) <= _terms(outer)
    return fewer and within and _same_bases(inner, outer)


def _mixing(design: Design) -> tuple[Any, ...]:
    """A further class, or a limit of the distribution, gives no chi-square."""
    latent = design.spec.latent or Latent()
    return latent.part, latent.classes, latent.distribution, latent.covariance_by


def _given(design: Design) -> set[tuple[str, Any]]:
    """What enters a part with no coefficient: offsets, and a family's known parameters."""
    spec = design.spec
    formulas = spec.predictors | {name: event.parsed for name, event in spec.events.items()}
    known = {(name, pair) for name, marker in spec.markers.items() for pair in marker.known.items()}
    return {(name, offset) for name, formula in formulas.items() for offset in formula.offsets} | known


def _is_special_case(name: str, inner: Design, outer: Design) -> bool:
    """Whether an event's terms mean the same in both, where they have the same names."""
    ours, theirs = inner.spec.events[name], outer.spec.events[name]
    alike = ["scale", "clock", "time_offset", "link"]
    alike += ["frailty"] * bool(within_subject(ours.parsed, inner.spec.id).random) + ["cure_model"] * bool(
        ours.cure
    )
    # Under cure, a flexible baseline ends at the last event, and a constant one goes on.
    constant = ours.baseline == "exponential" and not (ours.cure and theirs.has_zero_tail)
    same = (ours.baseline, ours.knots) == (theirs.baseline, theirs.knots)
    offsets = [set(own.cure_formula.offsets) if own.cure_formula else set() for own in (ours, theirs)]
    free = _terms(inner)
    tied, ties = (next(e.shared for e in own.layout.events if e.name == name) for own in (inner, outer))
    return (
        all(getattr(ours, argument) == getattr(theirs, argument) for argument in alike)
        and (same or (constant and theirs.baseline in AROUND_EXPONENTIAL))
        and ours.parsed.strata in ((), theirs.parsed.strata)
        and offsets[0] == offsets[1]
        # The larger model must be able to tie what the smaller ties, and may tie only that, or two zeros.
        and all(ties.get(term) == owner or (name, term) in _terms(outer) for term, owner in tied.items())
        and all(tied.get(term) == owner or (owner, term) not in free for term, owner in ties.items())
    )


def _terms(design: Design) -> set[Name]:
    """A baseline's first term sets its level, whatever it is called. A first stratum stands for no strata."""
    names = list(design.layout.names)
    for event in design.layout.events:
        plain = ["Intercept", *unstratified(event.baseline).terms()[1:]]
        for k, term in zip(design.layout.baseline_of(event), plain, strict=False):
            names[k] = event.name, term
    # A constant `sigma` is a special case of its formula.
    for marker in design.layout.markers:
        for part in (part.name for part in marker.parts if (part.name, "Intercept") in names):
            names[names.index((part, "Intercept"))] = marker.name, part.rpartition(".")[2]
    return set(names)


def _taken_by_strata(inner: Design, outer: Design) -> set[Name]:
    """`sex` is a special case of `strata(sex)`."""
    return {
        (event.name, column.name)
        for event in inner.layout.events
        for column in event.columns
        for factor in outer.spec.events[event.name].parsed.strata
        if [own.text for own, _ in column.choices] in ([factor.text], [f"C({factor.text})"])
    }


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
    if any(marker.spec.family == "quantile" for marker in outer.markers):
        return {"note": "no test: a quantile's likelihood is only a working one"}
    if added & outer.folded:
        return {"note": "no test: a serial process or a subject's own ps() is added, so compare by AIC"}
    if components_of(outer).keys() - components_of(inner).keys():
        return {"note": "no test: fpca() is added, so compare by AIC"}
    ours, theirs = small.counts.columns, large.counts.columns
    if changed := sorted(name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]):
        return {"note": f"no test: the tables differ in {', '.join(changed)}"}
    if (inner.rank or outer.rank) and any(part == RANDOM_PART for part, _ in added):
        return {"note": "no test: the factors differ"}
    for event in outer.events:
        before = inner.spec.events[event.name]
        if event.spec.cure and not before.cure:
            return {"note": "no test: a cure fraction is added, so compare by AIC"}
        if event.spec.parsed.strata != before.parsed.strata and event.baseline.penalty_root() is not None:
            return {"note": "no test: a P-spline is stratified, so compare by AIC"}
    # A coefficient that reads only the new effects means nothing when their variance is zero.
    readers = [(each.name, each.fixed) for each in outer.predictors]
    readers += [pair for e in outer.events for pair in ((e.name, e.columns), (e.cure_part, e.cure_columns))]
    for part, columns in readers:
        new = (factor for own in columns if (part, own.name) in added for factor, _ in own.choices)
        read = {call.arguments[0].name for factor in new for call in factor.calls(*ASSOCIATIONS)}
        if read & {owner for owner, _ in effects}:
            return {"note": "no test: add the random effect and its association one at a time"}
    statistic = 2 * (large.estimate.log_evidence - small.estimate.log_evidence)
    if statistic < -2 * SLACK:
        return {"note": "no test: the larger model fits worse, so it may be at a local optimum"}
    statistic, freedom = max(statistic, 0.0), len(outer.names) - len(inner.names)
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
