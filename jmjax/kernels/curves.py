"""Scalar functions with frozen constants, which evaluate under NumPy or JAX and know their derivative.

A formula's functions of time become these trees. Knots and other constants are array leaves, so
another data set runs on the same compiled kernel.
"""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, HostModule, namespace
from jmjax.kernels.special import horner, is_single


class Curve(HostModule):
    @abc.abstractmethod
    def __call__(self, t: Float[Array, "*times"]) -> Float[Array, "*times"]: ...

    @abc.abstractmethod
    def derivative(self) -> "Curve": ...

    def breaks(self) -> list[float]:
        """Times at which the curve is not smooth."""
        return []


class Time(Curve):
    def __call__(self, t: Float[Array, "*times"]) -> Float[Array, "*times"]:
        return t

    def derivative(self) -> Curve:
        return ONE


class Constant(Curve):
    value: Float[Array, ""] = eqx.field(converter=np.float64)

    def __call__(self, t: Float[Array, "*times"]) -> Float[Array, "*times"]:
        return namespace(t).full(t.shape, self.value)

    def derivative(self) -> Curve:
        return ZERO


ZERO, ONE = Constant(0), Constant(1)

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "&": lambda a, b: (a != 0) & (b != 0),
    "|": lambda a, b: (a != 0) | (b != 0),
    "max": lambda a, b: namespace(a, b).maximum(a, b),
    "log": lambda a: namespace(a).log(a),
    "exp": lambda a: namespace(a).exp(a),
    "sqrt": lambda a: namespace(a).sqrt(a),
    **COMPARISONS,
}


class Apply(Curve):
    """One of `OPERATIONS` on other curves. Build it with `apply`."""

    operation: str = eqx.field(static=True)
    arguments: tuple[Curve, ...]

    def __call__(self, t: Float[Array, "*times"]) -> Float[Array, "*times"]:
        return OPERATIONS[self.operation](*(argument(t) for argument in self.arguments)).astype(t.dtype)

    def derivative(self) -> Curve:
        a, b = self.arguments[0], self.arguments[-1]
        da, db = a.derivative(), b.derivative()
        match self.operation:
            case "+" | "-":
                return apply(self.operation, da, db)
            case "*":
                return apply("+", apply("*", da, b), apply("*", a, db))
            case "/":
                return apply("/", apply("-", da, apply("*", self, db)), b)
            case "**":
                from_base = apply("*", da, apply("*", b, apply("**", a, apply("-", b, ONE))))
                return apply("+", from_base, apply("*", db, apply("*", self, apply("log", a))))
            case "max":
                return apply("+", apply("*", da, apply(">", a, b)), apply("*", db, apply("<=", a, b)))
            case "log":
                return apply("/", da, a)
            case "exp":
                return apply("*", da, self)
            case "sqrt":
                return apply("/", da, apply("+", self, self))
        return ZERO

    def breaks(self) -> list[float]:
        found = [time for argument in self.arguments for time in argument.breaks()]
        if self.operation in COMPARISONS:
            found += _solve_linear(apply("-", *self.arguments), np.zeros(1))
        return found


def apply(operation: str, *arguments: Curve) -> Curve:
    """An operation on curves, less the zeros and ones that derivatives leave behind."""
    first, last = arguments[0], arguments[-1]
    if (operation == "*" and last is ZERO) or (operation in ("*", "/") and first is ZERO):
        return ZERO
    if (operation == "*" and first is ONE) or (operation == "+" and first is ZERO):
        return last
    if (operation in ("*", "/") and last is ONE) or (operation in ("+", "-") and last is ZERO):
        return first
    curve = Apply(operation, arguments)
    if all(isinstance(argument, Constant) for argument in arguments):
        with np.errstate(all="ignore"):
            return Constant(curve(np.zeros(1))[0])
    return curve


def _solve_linear(curve: Curve, levels: Float[Array, " level"]) -> list[float]:
    """When a straight line reaches each level. Kinks inside other curves are left to refinement."""
    slope = curve.derivative()
    if not isinstance(slope, Constant) or slope.value == 0:
        return []
    return list((levels - curve(np.zeros(1))) / slope.value)


class PiecewisePolynomial(Curve):
    """A polynomial in `inner(t) - anchor` on each interval between `edges`, closed on the right.

    Splines, orthogonal polynomials, step functions and areas are all this one table.
    """

    edges: Float[Array, " piece-1"]
    anchors: Float[Array, " piece"]
    coefficients: Float[Array, "*column power piece"]
    inner: Curve = Time()

    def __call__(self, t: Float[Array, "*times"]) -> Float[Array, "..."]:
        x = self.inner(t)
        xp = namespace(x)
        if xp is np:
            piece = np.searchsorted(self.edges, x)
        else:
            piece = xp.searchsorted(self.edges, x, method="compare_all")
        by_power = xp.moveaxis(self.coefficients, -2, 0)
        coefficients = [xp.take(row, piece, axis=-1, mode="clip") for row in by_power]
        return horner(coefficients, x - xp.take(self.anchors, piece, mode="clip"))

    def derivative(self) -> Curve:
        powers = np.arange(1, self.coefficients.shape[-2])[:, None]
        outer = PiecewisePolynomial(
            self.edges, self.anchors, self.coefficients[..., 1:, :] * powers, self.inner
        )
        return apply("*", outer, self.inner.derivative()) if len(powers) else ZERO

    def breaks(self) -> list[float]:
        return self.inner.breaks() + _solve_linear(self.inner, self.edges)

    def column(self, index: int, inner: Curve) -> "PiecewisePolynomial":
        return PiecewisePolynomial(self.edges, self.anchors, self.coefficients[index], inner)


class Delayed(Curve):
    """Another curve at `max(t - lag, origin)`. Build it with `delay`."""

    curve: Curve
    lag: Float[Array, ""] = eqx.field(converter=np.float64)
    origin: Float[Array, ""] = eqx.field(converter=np.float64)

    def __call__(self, t: Float[Array, "*times"]) -> Float[Array, "*times"]:
        return self.curve(namespace(t).maximum(t - self.lag, self.origin))

    def derivative(self) -> Curve:
        moving = apply(">", Time(), Constant(self.origin + self.lag))
        return apply("*", moving, delay(self.curve.derivative(), self.lag, self.origin))

    def breaks(self) -> list[float]:
        return [time + self.lag for time in (self.origin, *self.curve.breaks()) if time >= self.origin]


def delay(curve: Curve, lag: float | None, origin: float) -> Curve:
    return Delayed(curve, lag, origin) if lag and not isinstance(curve, Constant) else curve


class Integral(Curve):
    """The integral of a curve from `origin`, read from a table made once by `integrate`.

    The integrand at `s` has the weight `exp(-decay * (t - s))`.
    """

    table: PiecewisePolynomial
    integrand: Curve
    decay: Curve = ZERO

    def __call__(self, t: Float[Array, "*times"]) -> Float[Array, "*times"]:
        if not is_single(t):
            return self.table(t)
        # The highest powers overflow on the first pieces, which are so short that they hardly count.
        return replace(self.table, coefficients=namespace(t).clip(self.table.coefficients, -1e30, 1e30))(t)

    def derivative(self) -> Curve:
        return apply("-", self.integrand, apply("*", self.decay, self))

    def breaks(self) -> list[float]:
        return self.integrand.breaks()


# After a kink a decaying integral settles exponentially. Cuts at these multiples of `1 / decay` follow that.
_SETTLING = np.array([1, 2, 3.5, 5, 7, 9.5, 12.5, 16, 21])


def integrate(curve: Curve, origin: float, span: float, decay: float = 0.0) -> Integral:
    """Solve `area' = curve - decay * area` at 8 Gauss nodes on pieces that grow from the origin.

    With no decay it is exact for splines and polynomials to degree 7. It is good to about 1e-9 for
    logarithms and roots, and reaches 16 times past the `span` of follow-up.
    """
    graded = origin + span * np.concatenate(
        [[0], 2 ** np.arange(-30, -3, 0.5), 2 ** np.arange(-3, 4.1, 0.25)]
    )
    cuts = np.array(curve.breaks())
    if decay:
        cuts = np.append(cuts, np.append(origin, cuts)[:, None] + _SETTLING / decay)
    bounds = np.sort(np.concatenate([graded, np.clip(cuts, origin, graded[-1])]))
    widths = np.diff(bounds)
    nodes = (np.polynomial.legendre.leggauss(8)[0][:, None] + 1) / 2
    powers = np.arange(1, 9)
    with np.errstate(all="ignore"):
        values = np.where(widths > 0, curve(bounds[:-1] + nodes * widths), 0)
        # On a piece, the area is its start plus `width` times a polynomial in the share of the piece.
        collocation = powers * nodes ** (powers - 1) + decay * widths[:, None, None] * nodes**powers
        sources = np.stack([values.T, np.full(values.T.shape, -decay)], 2)
        from_curve, from_start = np.linalg.solve(collocation, sources).T
        starts = np.zeros(len(widths))
        for k, width in enumerate(widths[:-1]):
            starts[k + 1] = starts[k] + width * (from_curve[:, k] + starts[k] * from_start[:, k]).sum()
        rising = (from_curve + starts * from_start) * widths / (widths / span) ** powers[:, None]
    # In shares of the span, so that no unit of time takes its high powers out of range.
    edges, share = bounds / span, apply("/", Time(), Constant(span))
    coefficients = np.vstack([starts, np.where(widths > 0, rising, 0)])
    table = PiecewisePolynomial(edges[1:-1], edges[:-1], coefficients, share)
    return Integral(table, curve, Constant(decay) if decay else ZERO)
