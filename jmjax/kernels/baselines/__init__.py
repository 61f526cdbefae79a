"""Baseline hazards, by name."""

from jmjax.kernels.baselines.accelerated import Accelerated
from jmjax.kernels.baselines.base import Baseline, KernelBaseline
from jmjax.kernels.baselines.cox import Cox
from jmjax.kernels.baselines.discrete import Discrete
from jmjax.kernels.baselines.laws import Exponential, Gompertz, LogLogistic, LogNormal, Weibull
from jmjax.kernels.baselines.splines import BSpline, MSpline, Piecewise, PSpline, RoystonParmar

__all__ = ["BASELINES", "Accelerated", "Baseline", "KernelBaseline"]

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
