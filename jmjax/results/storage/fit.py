"""A fit's own part of a saved file."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from jmjax.data.design import Design
from jmjax.data.layout import Layout
from jmjax.infer.estimate import (
    Approximation,
    Classified,
    Errors,
    Estimate,
    IntegrationReport,
    Smooth,
    Starts,
)
from jmjax.kernels.arrays import Array
from jmjax.results.counts import Counts
from jmjax.results.fit import Fit
from jmjax.results.storage import shared
from jmjax.results.storage.archive import Arrays
from jmjax.results.storage.forms import ANY_NUMBER, Damaged, any_number, optional_float, require
from jmjax.spec.fitting import STD_ERRORS

FORM = {
    "whole_covariance": bool,
    "problem": (str, None),
    "at_fault": [[str]],
    "log_likelihood": ANY_NUMBER,
    "log_evidence": ANY_NUMBER,
    "degrees_of_freedom": ANY_NUMBER,
    "boundary": {str: {str: str}},
    "covariance_rank": int,
    "smoothing": {str: {"penalty": ANY_NUMBER, "degrees_of_freedom": ANY_NUMBER}},
    "spreads": {str: {str: ANY_NUMBER}},
    "effect_order": ([int], None),
    "integration": {
        "rules": shared.RULES,
        "refined": bool,
        "fixed_rule": bool,
        "exact_gradient": bool,
        "estimate_error": (ANY_NUMBER, None),
        "log_likelihood_error": (ANY_NUMBER, None),
    },
    "float32?": {"rounding_error": (ANY_NUMBER, None)},
    "starts?": {"tried": int, "finished": int, "reached": int},
    "entropy?": ANY_NUMBER,
    # Only a fit with other standard errors than the model's says which.
    "std_errors?": {
        "kind": set(STD_ERRORS),
        "replicates": int,
        "failed": int,
        "reason": (str, None),
        "seed": [int],
    },
}


def describe(fit: Fit) -> tuple[dict[str, Any], dict[str, Array]]:
    estimate = fit.estimate
    normal, report = estimate.approximation, estimate.integration
    arrays = {"estimates": estimate.values, "working": estimate.free}
    if estimate.covariance is None:
        arrays["variances"] = estimate.variances
    else:
        arrays["covariance"] = estimate.covariance
    if normal:
        arrays |= {"normal_mean": normal.mean, "normal_root": normal.root}
    description: dict[str, Any] = {
        "whole_covariance": estimate.covariance is not None,
        "problem": estimate.problem,
        "at_fault": estimate.at_fault,
        "log_likelihood": any_number(estimate.log_likelihood),
        "log_evidence": any_number(estimate.log_evidence),
        "degrees_of_freedom": any_number(estimate.degrees_of_freedom),
        "boundary": shared.nest(estimate.boundary, str),
        "covariance_rank": int(estimate.covariance_rank),
        "smoothing": {
            part: {"penalty": any_number(s.smoothing), "degrees_of_freedom": any_number(s.degrees_of_freedom)}
            for part, s in estimate.smooths.items()
        },
        "spreads": shared.nest(estimate.spreads, any_number),
        "effect_order": list(map(int, normal.pivots)) if normal else None,
        "integration": {
            "rules": shared.describe_rules(report.accuracy),
            "refined": report.refined,
            "fixed_rule": report.fixed_rule,
            "exact_gradient": report.exact_gradient,
            "estimate_error": any_number(report.estimate_error),
            "log_likelihood_error": any_number(report.log_likelihood_error),
        },
    }
    if estimate.precision == "float32":
        description["float32"] = {"rounding_error": any_number(estimate.rounding_error)}
    if estimate.errors != Errors():
        description["std_errors"] = asdict(estimate.errors)
    if estimate.starts:
        description["starts"] = asdict(estimate.starts)
    if estimate.classified:
        description["entropy"], arrays["class_sums"] = estimate.classified.entropy, estimate.classified.sums
    return description, arrays


def rebuild(saved: dict[str, Any], arrays: Arrays, design: Design, counts: Counts) -> Fit:
    layout, size = design.layout, len(design.layout.names)
    # Only a fit that says that it failed may hold numbers that are not finite.
    converged = not saved["problem"]
    covariance = arrays.read("covariance", size, size, finite=False) if saved["whole_covariance"] else None
    estimate = Estimate(
        free=arrays.read("working", layout.size, finite=converged),
        approximation=_rebuild_normal(saved["effect_order"], arrays, layout, converged),
        values=arrays.read("estimates", size, finite=converged),
        variances=arrays.read("variances", size, finite=False) if covariance is None else np.diag(covariance),
        covariance=covariance,
        boundary=shared.flatten(saved["boundary"], str),
        covariance_rank=saved["covariance_rank"],
        log_likelihood=float(saved["log_likelihood"]),
        log_evidence=float(saved["log_evidence"]),
        degrees_of_freedom=float(saved["degrees_of_freedom"]),
        smooths={
            part: Smooth(float(smooth["penalty"]), float(smooth["degrees_of_freedom"]))
            for part, smooth in saved["smoothing"].items()
        },
        spreads=shared.rebuild_spreads(saved["spreads"], layout),
        integration=_rebuild_integration(saved["integration"], design.single.layout),
        problem=saved["problem"] or None,
        at_fault=[(part, term) for part, term in saved["at_fault"]],
        errors=Errors(**{**own, "seed": tuple(own["seed"])})
        if (own := saved.get("std_errors"))
        else Errors(),
        precision="float32" if (single := saved.get("float32")) else "float64",
        rounding_error=optional_float(single["rounding_error"]) if single else None,
        starts=Starts(**saved["starts"]) if "starts" in saved else None,
    )
    if "entropy" in saved:
        sums = arrays.read("class_sums", *[design.spec.classes] * 2)
        estimate = replace(estimate, classified=Classified(sums, float(saved["entropy"])))
    if converged:
        interior = [name not in estimate.boundary for name in layout.names]
        kept = estimate.variances[interior] if covariance is None else covariance[np.ix_(interior, interior)]
        require(np.isfinite(kept).all(), "its covariance is not finite")
        require(np.isfinite(estimate.log_likelihood + estimate.degrees_of_freedom), "its AIC is not finite")
        if (normal := estimate.approximation) is None:
            raise Damaged("it has no normal approximation")
        shared.check_working(layout, estimate.free, estimate.values)
        shared.check_working(replace(layout, pivots=normal.pivots), normal.mean, estimate.values)
    return Fit(design, counts, estimate)


def _rebuild_normal(
    order: list[int] | None, arrays: Arrays, layout: Layout, finite: bool
) -> Approximation | None:
    if order is None:
        return None
    require(sorted(order) in ([], list(range(layout.estimated))), "its random effects have no order")
    return Approximation(
        tuple(order),
        arrays.read("normal_mean", layout.size, finite=finite),
        arrays.read("normal_root", layout.size, layout.size, finite=finite),
    )


def _rebuild_integration(saved: dict[str, Any], layout: Layout) -> IntegrationReport:
    errors = saved["estimate_error"], saved["log_likelihood_error"]
    require(errors.count(None) != 1, "it has only one of its two integration errors")
    return IntegrationReport(
        shared.rebuild_rules(saved["rules"], layout),
        exact_gradient=saved["exact_gradient"],
        refined=saved["refined"],
        fixed_rule=saved["fixed_rule"],
        estimate_error=optional_float(errors[0]),
        log_likelihood_error=optional_float(errors[1]),
    )
