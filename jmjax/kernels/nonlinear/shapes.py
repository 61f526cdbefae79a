"""The functions that a marker's curve can call without registering them, under NumPy or JAX."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.special import softplus

# Far from any data. Products of a few such exponentials, and their derivatives, are still finite.
LARGEST_POWER = 60.0


def _within(x: Array) -> Array:
    return jnp.where(x > LARGEST_POWER, LARGEST_POWER, jnp.where(x < -LARGEST_POWER, -LARGEST_POWER, x))


_bounded = jax.custom_jvp(_within)
_bounded.defjvp(lambda primals, tangents: (_bounded(*primals), tangents[0]))


def exp(x: Array) -> Array:
    """Neither infinite nor zero at a distant node, where either would make a gradient NaN."""
    return np.exp(np.clip(x, -LARGEST_POWER, LARGEST_POWER)) if namespace(x) is np else jnp.exp(_bounded(x))


def expit(x: Array) -> Array:
    return 1 / (1 + exp(-x))


def biexponential(t: Array, first: Array, fast: Array, second: Array, slow: Array) -> Array:
    return first * exp(-fast * t) + second * exp(-slow * t)


def tumour_growth(t: Array, base: Array, shrinkage: Array, growth: Array) -> Array:
    """Regression and regrowth."""
    return base * (exp(-shrinkage * t) + (exp(growth * t) - 1))


def logistic(t: Array, before: Array, after: Array, midpoint: Array, rate: Array) -> Array:
    return before + (after - before) * expit(rate * (t - midpoint))


def _rounded(x: Array, reach: Array, corner: Callable[[Array], Array]) -> Array:
    """`max(x, 0)`, with `corner` on [-1, 1] in its place within `reach` of zero."""
    xp, share = namespace(x, reach), x / reach
    inside = abs(share) < 1
    return xp.where(inside, reach * corner(xp.where(inside, share, 0.0)), xp.where(share > 0, x, 0.0))


def _smooth_corner(x: Array) -> Array:
    """Its second derivative is the biweight kernel, so that a likelihood's first three are continuous."""
    square = x * x
    return (5 + 16 * x + square * (15 + square * (square - 5))) / 32


def change_points(t: Array, level: Array, slope: Array, *turns: Array, width: float) -> Array:
    """`turns` are each change of slope, followed by its time."""
    each = zip(turns[::2], turns[1::2], strict=True)
    return level + slope * t + sum(change * _rounded(t - at, width, _smooth_corner) for change, at in each)


def bent_cable(t: Array, level: Array, slope: Array, change: Array, at: Array, width: Array) -> Array:
    """Two lines joined by a parabola."""
    return level + slope * t + change * _rounded(t - at, width, lambda x: (x + 1) ** 2 / 4)


class Argument(NamedTuple):
    """What a parameter gets by default when it is passed by itself."""

    name: str
    link: str = "identity"
    # Its unit, as powers of the marker's and of time's. The search for a start needs it.
    unit: tuple[int, int] | None = None


@dataclass(frozen=True)
class Shape:
    function: Callable[..., Array]
    arguments: tuple[Argument, ...] = (Argument("x"),)
    # How many of the last arguments may be given again, any number of times.
    repeated: int = 0
    # Positions that could trade places, in the rising order that fitting starts with.
    rising: slice = field(default_factory=lambda: slice(0))
    # Positive numbers that must be given by name, and what each means.
    options: Mapping[str, str] = field(default_factory=dict)

    def for_count(self, count: int) -> tuple[Argument, ...]:
        """The arguments of a call with about so many."""
        again = max(count - len(self.arguments), 0) // self.repeated if self.repeated else 0
        return self.arguments + self.arguments[-self.repeated :] * again


LEVEL, SLOPE, TIME, RATE = (1, 0), (1, -1), (0, 1), (0, -1)
_TIME = Argument("time", unit=TIME)
_LINES = (
    _TIME,
    Argument("level", unit=LEVEL),
    Argument("slope", unit=SLOPE),
    Argument("change", unit=SLOPE),
    Argument("at", unit=TIME),
)


def _positive(**units: tuple[int, int]) -> tuple[Argument, ...]:
    return tuple(Argument(name, "log", unit) for name, unit in units.items())


def _elementwise(name: str) -> Shape:
    return Shape(lambda x: getattr(namespace(x), name)(x))


SHAPES = {
    "biexponential": Shape(
        biexponential,
        (_TIME, *_positive(first=LEVEL, fast=RATE, second=LEVEL, slow=RATE)),
        rising=slice(4, 1, -2),
    ),
    "tumour_growth": Shape(tumour_growth, (_TIME, *_positive(base=LEVEL, shrinkage=RATE, growth=RATE))),
    "logistic": Shape(
        logistic,
        (
            _TIME,
            Argument("before", unit=LEVEL),
            Argument("after", unit=LEVEL),
            Argument("midpoint", unit=TIME),
            *_positive(rate=RATE),
        ),
    ),
    "change_points": Shape(
        change_points,
        _LINES,
        repeated=2,
        rising=slice(4, None, 2),
        options={"width": "how long before and after each change the corner is rounded"},
    ),
    "bent_cable": Shape(bent_cable, (*_LINES, *_positive(width=TIME))),
    "exp": Shape(exp),
    "expit": Shape(expit),
    "softplus": Shape(softplus),
    **{name: _elementwise(name) for name in ("log", "sqrt", "tanh", "sin", "cos")},
}
