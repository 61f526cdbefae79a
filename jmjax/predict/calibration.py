"""How well risks match what happened: overall, in groups, and along a smooth curve."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.predict.censoring import Window
from jmjax.predict.discrimination import rank
from jmjax.predict.metric import UNDEFINED, Metric, reach

# A risk of 0 or 1 has no log odds.
LEAST_RISK = 1e-9
KNOT_QUANTILES = (0.1, 0.5, 0.9)
CURVE_POINTS = 99
MAX_STEPS = 50


def observed(window: Window) -> Metric:
    """The cumulative incidence at the horizon."""
    shares = window.weights / len(window)
    risk = float(min(shares @ window.case, 1))
    return Metric(risk, window.influence(shares * (window.case - risk)), 0, 1)


def observed_expected(window: Window, risk: Float[Array, " subject"]) -> Metric:
    seen, expected = observed(window), risk.mean()
    if not expected:
        return UNDEFINED
    ratio = seen.estimate / expected
    return Metric(ratio, (seen.influence - ratio * (risk - expected) / len(risk)) / expected, 0)


def slope(window: Window, risk: Float[Array, " subject"]) -> Metric:
    """Of the outcome's log odds on the predicted log odds."""
    log_odds = _log_odds(risk)
    coefficients, influence = _regress(window, np.stack([np.ones(len(risk)), log_odds - log_odds.mean()]))
    return Metric(coefficients[1], influence[1])


@dataclass(frozen=True)
class _Distance(Metric):
    """Its interval may reach 0, where a calibrated model lies."""

    def interval(self, reach: float) -> tuple[float, float]:
        return tuple(np.clip(self.estimate + np.array([-reach, reach]) * self.std_error, 0, 1))


def index(window: Window, risk: Float[Array, " subject"]) -> Metric:
    """The mean distance of the smooth curve from the risks (Austin, Harrell and van Klaveren 2020).

    A distance has no derivative at 0. But its error is at most the curve's mean error, so the curve's mean
    standard error stands in for its own.
    """
    log_odds, error = _smooth(window, risk, risk)
    curve = _chance(log_odds)
    distance = np.abs(curve - risk)
    errors = np.array([np.mean(curve * (1 - curve) * error), distance.std() / np.sqrt(window.count())])
    return _Distance(distance.mean(), errors)


def curve(window: Window, risk: Float[Array, " subject"], level: float) -> Float[Array, "5 point"]:
    """At the risks' percentiles: the risk, the smooth curve, its bounds, and the number of subjects."""
    at = np.unique(np.quantile(risk, np.arange(1, CURVE_POINTS + 1) / (CURVE_POINTS + 1)))
    log_odds, error = _smooth(window, risk, at)
    half = reach(level, window.rarer_outcome) * error
    return np.vstack([at, _chance(log_odds + np.outer([0, -1, 1], half)), np.full(len(at), window.count())])


def by_group(
    window: Window, risk: Float[Array, " subject"], level: float, groups: int
) -> Float[Array, "5 group"]:
    """In groups of about equal size: the mean risk, the observed one, its bounds, and the size."""
    ranks = rank(risk)
    sizes = np.bincount(ranks)
    # Tied risks stay together, in the group of their middle.
    group = ((2 * sizes.cumsum() - sizes) * groups // (2 * len(risk)))[ranks]
    members = np.split(np.argsort(group), np.unique(group, return_counts=True)[1].cumsum()[:-1])
    return np.array(
        [[risk[own].mean(), *_wilson(window[own], level), window[own].count()] for own in members]
    ).T


def _wilson(window: Window, level: float) -> tuple[float, float, float]:
    """The observed risk, and Wilson's interval for as many subjects as would give its variance."""
    from scipy.special import ndtri

    if not np.isclose(window.weights.sum(), len(window), rtol=1e-9):
        return np.nan, np.nan, np.nan
    seen = observed(window)
    share, variance = seen.estimate, seen.estimate * (1 - seen.estimate)
    error = np.linalg.norm(window.pooled(seen.influence))
    size = variance / error**2 if window.rarer_outcome else window.count(window.weights > 0)
    pull = ndtri((1 + level) / 2) ** 2 / size
    bounds = (share + pull / 2 + np.array([-1, 1]) * np.sqrt(pull * variance + pull**2 / 4)) / (1 + pull)
    return share, np.clip(bounds[0], 0, share), np.clip(bounds[1], share, 1)


def _smooth(
    window: Window, risk: Float[Array, " subject"], at: Float[Array, " point"]
) -> tuple[Float[Array, " point"], Float[Array, " point"]]:
    """The outcome's log odds and their standard error, by a natural spline of the predicted log odds."""
    low, middle, high = np.quantile(_log_odds(risk), KNOT_QUANTILES)
    # With few different risks the curve is a line, or one point.
    size = min(rank(risk).max() + 1, 3 if min(middle - low, high - middle) > 1e-6 else 2)

    def basis(risks: Array) -> Array:
        x = _log_odds(risks)
        columns = [np.ones(len(x)), x - middle]
        if size == 3:
            first, second, third = (np.maximum(x - knot, 0) ** 3 for knot in (low, middle, high))
            columns.append((first - third) / (high - low) - (second - third) / (high - middle))
        return np.stack(columns[:size])

    coefficients, influence = _regress(window, basis(risk))
    points, influence = basis(at), np.array(list(map(window.pooled, influence)))
    variance = (points * (influence @ influence.T @ points)).sum(0)
    return coefficients @ points, np.sqrt(np.maximum(variance, 0))


def _regress(
    window: Window, columns: Float[Array, "column subject"]
) -> tuple[Float[Array, " column"], Float[Array, "column subject"]]:
    """Weighted logistic regression, and each subject's influence on it. NaN if it has no finite maximum."""
    weights, case, coefficients = window.weights, window.case, np.zeros(len(columns))

    def loss(coefficients: Array) -> float:
        return weights @ np.logaddexp(0, np.where(case, -1, 1) * (coefficients @ columns))

    varies = np.linalg.matrix_rank(columns[:, ~window.lost], rtol=1e-9) == len(columns)
    for _ in range(MAX_STEPS if varies else 0):
        chance = _chance(coefficients @ columns)
        information = columns * (weights * chance * (1 - chance)) @ columns.T
        if not np.linalg.cond(information) < 1e14:
            break
        changes = np.linalg.inv(information) @ (columns * (weights * (case - chance)))
        step = changes.sum(1)
        if np.abs(step @ columns).max() < 1e-8:
            # The chances also stop moving once rounding has made them 0 and 1.
            if np.abs(case - chance)[~window.lost].max() < 1e-6:
                break
            return coefficients + step, np.stack([window.influence(change) for change in changes])
        before = loss(coefficients)
        while loss(coefficients + step) > before * (1 + 1e-12):
            step /= 2
        coefficients = coefficients + step
    return coefficients * np.nan, columns * np.nan


def _log_odds(risk: Array) -> Array:
    inside = np.clip(risk, LEAST_RISK, 1 - LEAST_RISK)
    return np.log(inside / (1 - inside))


def _chance(log_odds: Array) -> Array:
    from scipy.special import expit

    return expit(log_odds)
