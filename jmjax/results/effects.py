"""Effects that are curves: a smooth effect of a covariate, or a coefficient that varies."""

from __future__ import annotations

import re
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from jaxtyping import Float

from jmjax.data.components import components_of
from jmjax.data.curved import CurvedTerm, curved_terms
from jmjax.data.design import Design
from jmjax.errors import ModelError, unknown
from jmjax.kernels.arrays import Array
from jmjax.results.tables import check_level, ratio_kinds
from jmjax.spec.expressions import SPLINES
from jmjax.spec.parts import as_list, check_choice, is_number, refuse_unknown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jmjax.results.base import Result

POINTS, MAX_POINTS = 101, 10_000


class Effects:
    design: Design

    def effect_curve(
        self,
        part: str | None = None,
        term: str | None = None,
        *,
        at: Any = None,
        reference: float | None = None,
        level: float = 0.95,
        **extra: Any,
    ) -> pd.DataFrame:
        """Terms built on `ps`, `ns`, `bs` or `poly`: `part, term, variable, at, estimate, lower, upper`.

        For `ps(age)` the estimate is what the term adds to the log hazard, or to a marker's predictor. For
        `value(bili):ps(year)` it is the whole coefficient of `value(bili)`. Intervals are pointwise.

        Args:
            part, term: by default, every such term. A term with a category gives a curve for each level.
            at: values of the spline's variable. By default, 101 between its boundary knots.
            reference: gives differences from the curve at this value.
        """
        refuse_unknown("effect_curve", extra, ["part", "term", "at", "reference", "level"])
        check_level(level)
        if not (reference is None or is_number(reference)):
            raise ModelError(f"reference must be one value of the spline's variable; got {reference!r}.")
        tables = []
        for own in _choose(self.design, part, term):
            x = _default_points(self.design, own) if at is None else _points(at)
            weights = _weights(self.design, own, x)
            if reference is not None:
                weights -= _weights(self.design, own, np.array([float(reference)]))
            columns = dict(zip(["estimate", "lower", "upper"], self._combine(weights, level), strict=True))
            labels = {"part": own.part, "term": own.name, "variable": own.basis.arguments[0].text, "at": x}
            tables.append(pd.DataFrame(labels | columns))
        return pd.concat(tables, ignore_index=True)

    def principal_components(
        self, marker: str | None = None, *, at: Any = None, **extra: Any
    ) -> pd.DataFrame:
        """The curves that `fpca()` learnt: `marker, component, sd, share, at, value`.

        `sd` is that of the subjects' scores, and `share` its part of the variance between their trajectories.

        Args:
            marker: by default, every marker that has them.
            at: values of their variable. By default, 101 between the boundary knots.
        """
        refuse_unknown("principal_components", extra, ["marker", "at"])
        layout, tables = self.design.layout, []
        if not (calls := components_of(layout)):
            raise ModelError("This model has no components. Write (0 + fpca(time, 2) | id) in a marker.")
        if marker is not None:
            check_choice("marker with fpca()", marker, calls)
        deviations = cast("Result", self)._values()[layout.kinds == "sd"]
        for name in calls if marker is None else [marker]:
            basis, own = self.design.evaluator.bases[calls[name]], deviations[layout.effects_of(name)]
            own = own[: len(basis.coefficients)]
            x = np.linspace(basis.edges[0], basis.edges[-1], POINTS) if at is None else _points(at)
            for k, (sd, value) in enumerate(zip(own, basis(x), strict=True)):
                labels = {"marker": name, "component": k + 1, "sd": sd, "share": sd**2 / (own @ own or 1)}
                tables.append(pd.DataFrame(labels | {"at": x, "value": value}))
        return pd.concat(tables, ignore_index=True)

    def plot_effect(self, part: str | None = None, term: str | None = None, **options: Any) -> "Figure":
        """Of `effect_curve`, with its arguments. An event's curves are drawn as ratios."""
        from jmjax.plots.canvas import draw
        from jmjax.plots.effects import effects

        return draw(effects(self.effect_curve(part, term, **options), ratio_kinds(self.design)))

    def _combine(self, weights: Float[Array, "point reported"], level: float) -> tuple[Array, Array, Array]:
        """Estimates and intervals of linear combinations of the terms."""
        used = np.flatnonzero(weights.any(0))
        result = cast("Result", self)
        values, weights, covariance = result._values(), weights[:, used], result._covariance_of(used)
        variance = np.maximum((weights @ covariance * weights).sum(1), 0)
        estimate, half = weights @ values[used], NormalDist().inv_cdf((1 + level) / 2) * np.sqrt(variance)
        return estimate, estimate - half, estimate + half


def _choose(design: Design, part: str | None, term: str | None) -> list[CurvedTerm]:
    found = curved_terms(design.layout, *SPLINES)
    if part is not None:
        check_choice("part", part, {name for name, _ in design.layout.coefficients})
        found = [own for own in found if own.part == part]
    if not found:
        owner = "This model" if part is None else repr(part)
        raise ModelError(f"{owner} has no curve. Write a term such as ps(age) or value(m):ps(time).")
    if term is None:
        return found
    chosen = [own for own in found if _spelling(term) in map(_spelling, (own.name, _without_levels(own)))]
    if not chosen:
        raise ModelError(unknown("curve", term, {own.name for own in found}))
    return chosen


def _without_levels(term: CurvedTerm) -> str:
    return re.sub(r"(?<=[\w)`])\[[^]]*\]", "", term.name)


def _spelling(name: object) -> list[str]:
    """Spaces and the order of factors do not matter."""
    return sorted(str(name).replace(" ", "").split(":"))


def _points(at: Any) -> Float[Array, " point"]:
    values = as_list(at)
    if not (0 < len(values) <= MAX_POINTS and all(map(is_number, values))):
        raise ModelError(f"at must be from 1 to {MAX_POINTS:,} finite values of the spline's variable.")
    return np.array(values, float)


def _default_points(design: Design, term: CurvedTerm) -> Float[Array, " point"]:
    edges, variable = design.evaluator.bases[term.basis].edges, term.basis.arguments[0]
    if variable.kind == "column" and variable.name == design.spec.time:
        return np.linspace(design.origin, edges[-1] if len(edges) else design.origin + design.span, POINTS)
    if not len(edges):
        raise ModelError(f"{term.name} keeps no range of {variable.text}. Give the values as at=[...].")
    return np.linspace(edges[0], edges[-1], POINTS)


def _weights(design: Design, term: CurvedTerm, x: Float[Array, " point"]) -> Float[Array, "point reported"]:
    weights = np.zeros((len(x), len(design.layout.names)))
    weights[:, term.columns] = design.evaluator.bases[term.basis](x).T
    if term.constant is not None:
        weights[:, term.constant] = 1
    return weights
