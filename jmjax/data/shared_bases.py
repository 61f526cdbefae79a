"""Bases that no one marker's rows can teach: those of several markers, and those of what a hazard reads."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from jmjax.data.cleaning import observed
from jmjax.data.cohort import Cohort
from jmjax.data.expressions import Evaluator
from jmjax.data.markers import marker_rows
from jmjax.data.rows import Rows
from jmjax.data.transforms import BASES, learns
from jmjax.errors import ModelError
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.runtime import collectives
from jmjax.spec.expressions import HISTORY, SIGNAL, SUMMARIES, Expression
from jmjax.spec.model import ModelSpec


def freeze_bases_of_readings(spec: ModelSpec, cohort: Cohort, evaluator: Evaluator) -> None:
    """A basis of a trajectory's value takes its knots from the measurements."""

    def measured(node: Expression) -> Expression:
        if node.is_call(*ASSOCIATIONS):
            return spec.markers[node.arguments[0].name].parsed.response
        return replace(node, arguments=tuple(map(measured, node.arguments)))

    for basis in reversed(spec.calls(*BASES)):
        # In a simulation, a fit may have lent it.
        if basis in evaluator.bases or not basis.calls(*ASSOCIATIONS):
            continue
        if basis.weighs_signal:
            evaluator.rule_over(basis)
            continue
        (first, *others), values = basis.calls(*ASSOCIATIONS), np.linspace(0, 1, 99)
        marker = spec.markers.get(first.arguments[0].name)
        if (
            marker
            and not (others or basis.calls(*SUMMARIES, SIGNAL))
            and first.is_call("value", "average", "expected")
            and marker.distribution.link == "identity"
            and not marker.is_monotone
        ):
            values = evaluator.number(measured(basis.arguments[0]), marker_rows(marker, cohort, spec.time))
        elif learns(basis):
            unmeasured, *_ = basis.calls(*SUMMARIES, SIGNAL, *ASSOCIATIONS)
            raise ModelError(
                f"{unmeasured.text} is never measured, so {basis.text} has nothing to learn from. Give "
                "ps() a boundary=, another spline knots= as well, or write powers such as I(x**2)."
            )
        evaluator.bases[basis] = BASES[basis.name](basis, values, **dict(basis.options))


def freeze_shared_bases(spec: ModelSpec, cohort: Cohort, evaluator: Evaluator) -> None:
    """A basis that several markers use learns from all of their visits, whichever is listed first."""
    users: dict[Expression, set[str]] = {}
    for name, marker in spec.markers.items():
        for node in (node for factor in spec.visit_factors(marker) for node in factor.walk(stop_at=HISTORY)):
            if node.is_call(*BASES):
                users.setdefault(node, set()).add(name)
    for call, names in users.items():
        visits = np.flatnonzero(np.any([observed(spec.markers[name], cohort) for name in names], 0))
        if len(names) > 1 and collectives.anywhere(len(visits)):
            evaluator.freeze(call, Rows.of_visits(cohort, spec.time, visits))
