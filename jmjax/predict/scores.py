"""Every metric of one set of risks, and the Brier scores among them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.predict import calibration, discrimination
from jmjax.predict.censoring import Window
from jmjax.predict.metric import UNDEFINED, Metric

# The integrated Brier score is the trapezoid rule's, on this many equal steps.
STEPS = 10
# Those for which a difference says which model is better.
RANKING = ("auc", "concordance", "brier", "integrated_brier", "scaled_brier")
METRICS = (*RANKING, "calibration_slope", "calibration_index", "observed_expected")


def grid(landmark: float, horizon: float, steps: int = STEPS) -> Float[Array, " time"]:
    return np.linspace(landmark, horizon, steps + 1)[1:]


def measure(
    window: Window, times: Float[Array, " time"], risks: Float[Array, "time subject"]
) -> dict[str, Metric]:
    """`times` is the window's `grid`."""
    if not window.reaches_horizon or np.isnan(risks).any():
        return dict.fromkeys(METRICS, UNDEFINED)
    path = [brier(replace(window, horizon=time), risk) for time, risk in zip(times, risks, strict=True)]
    risk = risks[-1]
    values = (
        discrimination.auc(window, risk),
        discrimination.concordance(window, risk),
        path[-1],
        _integrated(path),
        _scaled(window, path[-1]),
        calibration.slope(window, risk),
        calibration.index(window, risk),
        calibration.observed_expected(window, risk),
    )
    pooled = (replace(metric, influence=window.pooled(metric.influence)) for metric in values)
    return dict(zip(METRICS, pooled, strict=True))


def brier(window: Window, risk: Float[Array, " subject"]) -> Metric:
    shares, errors = window.weights / len(window), (window.case - risk) ** 2
    score = float(shares @ errors)
    return Metric(score, window.influence(shares * (errors - score)), 0, 1)


def _integrated(path: list[Metric]) -> Metric:
    """The mean over the window. At the landmark the score is 0."""
    widths = np.append(np.ones(len(path) - 1), 0.5) / len(path)
    return Metric(widths @ [at.estimate for at in path], widths @ [at.influence for at in path], 0, 1)


def _scaled(window: Window, score: Metric) -> Metric:
    """The share of the Brier score that is saved over giving everyone the observed risk."""
    if not window.rarer_outcome:
        return UNDEFINED
    null = brier(window, np.full(len(window), calibration.observed(window).estimate))
    ratio = score.estimate / null.estimate
    return Metric(1 - ratio, (ratio * null.influence - score.influence) / null.estimate, most=1)


def stacking_weights(
    windows: list[Window], risks: list[Float[Array, "model subject"]]
) -> Float[Array, " model"]:
    """The weights, at least 0 and summing to 1, whose mean risk has the least sum of Brier scores."""
    from scipy.optimize import nnls

    errors = np.hstack(
        [
            np.sqrt(window.weights / len(window)) * (window.case - risk)
            for window, risk in zip(windows, risks, strict=True)
        ]
    )
    # The score is homogeneous in the weights, so a penalty on their sum changes only their scale.
    system = np.vstack([np.linalg.qr(errors.T, mode="r"), np.ones(len(errors))])
    weights = nnls(system, np.eye(len(system))[-1])[0]
    return weights / weights.sum()
