"""Association forms: what a hazard reads from a marker's trajectory.

A trajectory is a sum of coefficient x multiplier x curve, and each form here is linear in it, so a
form only says what becomes of one curve.
"""

import abc
from typing import ClassVar

import equinox as eqx

from jmjax.kernels.curves import ONE, Constant, Curve, Time, apply, integrate


class Association(eqx.Module):
    """A form's fields are the arguments that a formula may give it."""

    # Reads the random effects themselves, with a coefficient for each, instead of the trajectory.
    per_effect: ClassVar[bool] = False
    # Moves one for one with the marker's level, so that "per doubling" has a meaning.
    on_marker_scale: ClassVar[bool] = False

    @abc.abstractmethod
    def transform(self, curve: Curve, origin: float, span: float) -> Curve: ...

    def memory(self, origin: float, span: float) -> Curve | None:
        """For a form that integrates the past: the weight at each time of area accrued earlier."""
        return None


class Value(Association):
    on_marker_scale: ClassVar[bool] = True

    def transform(self, curve: Curve, origin: float, span: float) -> Curve:
        return curve


class Slope(Association):
    def transform(self, curve: Curve, origin: float, span: float) -> Curve:
        return curve.derivative()


class Area(Association):
    def transform(self, curve: Curve, origin: float, span: float) -> Curve:
        return integrate(curve, origin, span)

    def memory(self, origin: float, span: float) -> Curve:
        return ONE


class Average(Association):
    """Area over elapsed time. At the origin it is the value there."""

    on_marker_scale: ClassVar[bool] = True

    def transform(self, curve: Curve, origin: float, span: float) -> Curve:
        if curve is ONE:
            return ONE
        start = integrate(curve, origin, span).table.coefficients[1, 0]
        excess = integrate(apply("-", curve, Constant(start)), origin, span)
        return apply("+", Constant(start), apply("*", excess, self.memory(origin, span)))

    def memory(self, origin: float, span: float) -> Curve:
        elapsed = apply("-", Time(), Constant(origin))
        return apply("/", ONE, apply("max", elapsed, Constant(1e-12 * span)))


class RandomEffects(Association):
    per_effect: ClassVar[bool] = True

    def transform(self, curve: Curve, origin: float, span: float) -> Curve:
        return ONE


VALUE = Value()
ASSOCIATIONS: dict[str, type[Association]] = {
    "value": Value,
    "slope": Slope,
    "area": Area,
    "average": Average,
    "ranef": RandomEffects,
}
