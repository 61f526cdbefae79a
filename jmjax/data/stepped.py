"""Baselines whose cumulative hazard jumps: their form in the kernel."""

from __future__ import annotations

from collections.abc import Sequence

from jmjax.data.events import EventDesign, is_rough
from jmjax.kernels.baselines import KernelBaseline
from jmjax.kernels.baselines.cox import Cox
from jmjax.kernels.baselines.discrete import Discrete, Periods
from jmjax.kernels.baselines.strata import unstratified
from jmjax.kernels.curves import Constant, Curve


def kernel_baseline(design: EventDesign, curves: Sequence[Curve]) -> KernelBaseline:
    """One stratum's, for a hazard with these curves."""
    each = unstratified(design.baseline)
    if isinstance(each, Cox):
        steady = all(isinstance(c, Constant) for c in curves) and not design.switches
        return each.for_kernel(steady, any(map(is_rough, curves)), design.spec.is_interval)
    if isinstance(each, Discrete):
        later = None if design.turns is None else len(design.turns) - 1 - design.turns.index(design.name)
        return Periods(each.origin, each.ends, design.spec.link, later)
    return each


def baseline_cuts(design: EventDesign, curves: Sequence[Curve]) -> list[float]:
    is_cox = isinstance(unstratified(design.baseline), Cox)
    return (kernel_baseline(design, curves) if is_cox else design.baseline).breaks()
