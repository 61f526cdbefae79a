"""Association forms: what a hazard reads from a marker's trajectory.

A trajectory is a sum of coefficient x multiplier x curve, and each form here is linear in it, so a
form only says what becomes of one curve.
"""

from __future__ import annotations

import abc
from dataclasses import fields
from typing import ClassVar, NamedTuple

import numpy as np

from jmjax.errors import ModelError
from jmjax.kernels.arrays import HostModule
from jmjax.kernels.curves import ONE, ZERO, Constant, Curve, Time, apply, delay, integrate


class Memory(NamedTuple):
    """What a form keeps of a covariate's earlier values.

    It reads the latest value throughout, and a jump at `s` in the time that it spans takes
    `jump * stored(s) * weight(t)` from that.
    """

    stored: Curve
    weight: Curve


class Association(HostModule):
    """A form's fields are the arguments that a formula may give it."""

    # Reads the random effects themselves, with a coefficient for each, instead of the trajectory.
    per_effect: ClassVar[bool] = False
    # Moves one for one with the marker's level, so that "per doubling" has a meaning.
    on_marker_scale: ClassVar[bool] = False
    # Goes through the marker's inverse link; adds to each random effect its fixed coefficient.
    inverts_link: ClassVar[bool] = False
    adds_fixed: ClassVar[bool] = False

    def __check_init__(self) -> None:
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        for name, value in given.items():
            least = "above 0" if name == "window" else "from 0 up"
            usable = type(value) in (int, float) and (value > 0 or (value == 0 and name != "window"))
            if value is not None and not usable:
                raise ModelError(f"{name}= must be a number {least}, in the data's time unit; got {value!r}.")
        if given.get("window") is not None and given.get("decay") is not None:
            raise ModelError("window= and decay= are two ways to forget the past. Give one of them.")

    @property
    def delays(self) -> tuple[float, ...]:
        """How long after a covariate's jump the form starts to read it, and when it leaves any window."""
        lag, window = (getattr(self, name, None) or 0 for name in ("lag", "window"))
        return (lag, lag + window) if window else (lag,)

    @abc.abstractmethod
    def transform(self, curve: Curve, origin: float, span: float) -> Curve: ...

    def memories(self, curve: Curve, origin: float, span: float) -> list[Memory]:
        """Empty for a form that reads one time. Their weights are not yet lagged."""
        return []


class _Lagged(Association):
    """With a `lag`, the form is read at `max(t - lag, origin)`."""

    lag: float | None = None

    @abc.abstractmethod
    def _now(self, curve: Curve, origin: float, span: float) -> Curve: ...

    def transform(self, curve: Curve, origin: float, span: float) -> Curve:
        return delay(self._now(curve, origin, span), self.lag, origin)


class Value(_Lagged):
    on_marker_scale: ClassVar[bool] = True

    def _now(self, curve: Curve, origin: float, span: float) -> Curve:
        return curve


class Slope(_Lagged):
    def _now(self, curve: Curve, origin: float, span: float) -> Curve:
        return curve.derivative()


class Curvature(_Lagged):
    def _now(self, curve: Curve, origin: float, span: float) -> Curve:
        return curve.derivative().derivative()


@np.errstate(all="ignore")
def _at(curve: Curve, time: float) -> Constant:
    return Constant(curve(np.array([float(time)]))[0])


class Change(_Lagged):
    """Since the origin, or over the last `window`."""

    on_marker_scale: ClassVar[bool] = True
    window: float | None = None

    def _now(self, curve: Curve, origin: float, span: float) -> Curve:
        if isinstance(curve, Constant):
            return ZERO
        return apply("-", curve, delay(curve, self.window, origin) if self.window else _at(curve, origin))

    def memories(self, curve: Curve, origin: float, span: float) -> list[Memory]:
        if self.window:
            return [Memory(Constant(-1), delay(curve, self.window, origin))]
        return [Memory(apply("-", ZERO, _at(curve, origin)), ONE)]


class Area(_Lagged):
    """From the origin, over the last `window`, or with the weight `exp(-decay * (t - s))`."""

    window: float | None = None
    decay: float | None = None

    def _now(self, curve: Curve, origin: float, span: float) -> Curve:
        return self.recent(integrate(curve, origin, span, self.decay or 0.0), origin)

    def recent(self, total: Curve, origin: float) -> Curve:
        return apply("-", total, delay(total, self.window, origin)) if self.window else total

    def memories(self, curve: Curve, origin: float, span: float) -> list[Memory]:
        area = integrate(curve, origin, span, self.decay or 0.0)
        if self.window:
            return [Memory(area, ONE), Memory(Constant(-1), delay(area, self.window, origin))]
        if not self.decay:
            return [Memory(area, ONE)]
        growth = apply("exp", apply("*", Constant(self.decay), apply("-", Time(), Constant(origin))))
        return [Memory(apply("*", area, growth), apply("/", ONE, growth))]


class Average(_Lagged):
    """The area, over that of a constant 1. At the origin it is the value there."""

    on_marker_scale: ClassVar[bool] = True
    window: float | None = None
    decay: float | None = None

    @property
    def _area(self) -> Area:
        return Area(None, self.window, self.decay)

    def _now(self, curve: Curve, origin: float, span: float) -> Curve:
        if curve is ONE:
            return ONE
        # The limit from the right, on the first piece of any length.
        table = integrate(curve, origin, span).table
        start = Constant(table.coefficients[1, np.searchsorted(table.edges, origin / span, "right")] / span)
        excess = self._area.transform(apply("-", curve, start), origin, span)
        return apply("+", start, apply("*", excess, self._share(origin, span)))

    def _share(self, origin: float, span: float) -> Curve:
        if self.decay:
            total = self._area.transform(ONE, origin, span)
        else:
            total = self._area.recent(apply("-", Time(), Constant(origin)), origin)
        return apply("/", ONE, apply("max", total, Constant(1e-12 * span)))

    def memories(self, curve: Curve, origin: float, span: float) -> list[Memory]:
        share, of_area = self._share(origin, span), self._area.memories(curve, origin, span)
        return [Memory(stored, apply("*", weight, share)) for stored, weight in of_area]


class RandomEffects(Association):
    per_effect: ClassVar[bool] = True

    def transform(self, curve: Curve, origin: float, span: float) -> Curve:
        return ONE


class Coefficients(RandomEffects):
    adds_fixed: ClassVar[bool] = True


class Expected(Value):
    inverts_link: ClassVar[bool] = True
    on_marker_scale: ClassVar[bool] = False


VALUE = Value()
ASSOCIATIONS: dict[str, type[Association]] = {
    "value": Value,
    "slope": Slope,
    "curvature": Curvature,
    "change": Change,
    "area": Area,
    "average": Average,
    "expected": Expected,
    "ranef": RandomEffects,
    "coef": Coefficients,
}
