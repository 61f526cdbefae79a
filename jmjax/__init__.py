"""Joint models of longitudinal markers and event times, in JAX."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from jmjax.errors import DataError, FitError, JmjaxError, ModelError

if TYPE_CHECKING:
    from jmjax import datasets
    from jmjax.data.reshaping import onset, transitions
    from jmjax.infer.bound import BoundModel
    from jmjax.kernels.families import Family, Parameter
    from jmjax.kernels.nonlinear.ode import ODE
    from jmjax.model import JointModel
    from jmjax.results.averaging import average
    from jmjax.results.comparator import ComparatorFit
    from jmjax.results.comparison import compare
    from jmjax.results.fit import Fit
    from jmjax.results.posterior import Posterior
    from jmjax.results.storage import load
    from jmjax.runtime.cluster import connect
    from jmjax.spec.events import Event
    from jmjax.spec.markers import Marker
    from jmjax.spec.predictors import Trait
    from jmjax.spec.priors import LKJ, Horseshoe, Lasso, Ridge
    from jmjax.spec.registry import register
    from jmjax.study.class_counts import compare_classes
    from jmjax.study.cross_validation import cross_validate
    from jmjax.study.power import power
    from jmjax.study.running import load_study, run_study

__all__ = [
    "LKJ",
    "ODE",
    "BoundModel",
    "ComparatorFit",
    "DataError",
    "Event",
    "Family",
    "Fit",
    "FitError",
    "Horseshoe",
    "JmjaxError",
    "JointModel",
    "Lasso",
    "Marker",
    "ModelError",
    "Parameter",
    "Posterior",
    "Ridge",
    "Trait",
    "average",
    "compare",
    "compare_classes",
    "connect",
    "cross_validate",
    "datasets",
    "load",
    "load_study",
    "onset",
    "power",
    "register",
    "run_study",
    "transitions",
]
_MODULES = {
    "onset": "data.reshaping",
    "transitions": "data.reshaping",
    "BoundModel": "infer.bound",
    "Family": "kernels.families",
    "Parameter": "kernels.families",
    "ODE": "kernels.nonlinear.ode",
    "JointModel": "model",
    "average": "results.averaging",
    "ComparatorFit": "results.comparator",
    "compare": "results.comparison",
    "Fit": "results.fit",
    "Posterior": "results.posterior",
    "load": "results.storage",
    "connect": "runtime.cluster",
    "Event": "spec.events",
    "Marker": "spec.markers",
    "Trait": "spec.predictors",
    "LKJ": "spec.priors",
    "Horseshoe": "spec.priors",
    "Lasso": "spec.priors",
    "Ridge": "spec.priors",
    "register": "spec.registry",
    "compare_classes": "study.class_counts",
    "cross_validate": "study.cross_validation",
    "power": "study.power",
    "load_study": "study.running",
    "run_study": "study.running",
}


def __getattr__(name: str) -> Any:
    """JAX and pandas load on first use, which keeps `import jmjax` and `jmjax --help` quick."""
    if name == "datasets":
        return importlib.import_module("jmjax.datasets")
    if name in _MODULES:
        return getattr(importlib.import_module(f"jmjax.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'jmjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
