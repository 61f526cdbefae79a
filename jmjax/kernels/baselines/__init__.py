"""Baseline hazards, by name."""

from __future__ import annotations

from jmjax.kernels.baselines.accelerated import (
    Accelerated,
    ExponentialLaw,
    GompertzLaw,
    LateGompertzLaw,
    LogLogisticLaw,
    LogNormalLaw,
    WeibullLaw,
)
from jmjax.kernels.baselines.base import Baseline, KernelBaseline
from jmjax.kernels.baselines.cox import Cox
from jmjax.kernels.baselines.discrete import Discrete
from jmjax.kernels.baselines.laws import Exponential, Gompertz, LogLogistic, LogNormal, Weibull
from jmjax.kernels.baselines.spline_laws import CumulativeSpline, HazardSpline, PositiveSpline
from jmjax.kernels.baselines.splines import BSpline, MSpline, Piecewise, PSpline, RoystonParmar

__all__ = ["BASELINES", "Accelerated", "Baseline", "KernelBaseline", "accelerated_law"]

BASELINES: dict[str, type[Baseline]] = {
    "pspline": PSpline,
    "weibull": Weibull,
    "exponential": Exponential,
    "gompertz": Gompertz,
    "lognormal": LogNormal,
    "loglogistic": LogLogistic,
    "piecewise": Piecewise,
    "bspline": BSpline,
    "mspline": MSpline,
    "royston_parmar": RoystonParmar,
    "cox": Cox,
    "discrete": Discrete,
}


def accelerated_law(baseline: str, has_offset: bool) -> type[Accelerated]:
    """What stands for a baseline under `scale="aft"`."""
    laws: dict[str, type[Accelerated]] = {
        "pspline": HazardSpline,
        "weibull": WeibullLaw,
        "exponential": ExponentialLaw,
        "gompertz": LateGompertzLaw if has_offset else GompertzLaw,
        "lognormal": LogNormalLaw,
        "loglogistic": LogLogisticLaw,
        "piecewise": HazardSpline,
        "bspline": HazardSpline,
        "mspline": PositiveSpline,
        "royston_parmar": CumulativeSpline,
    }
    return laws[baseline]
