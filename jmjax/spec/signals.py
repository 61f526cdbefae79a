"""Functional data: `signal()` is the integral of a curve, and a spline of it is a coefficient function."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jmjax.errors import ModelError, unknown
from jmjax.kernels.arrays import Array
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.spec.expressions import SIGNAL, Expression

if TYPE_CHECKING:
    from jmjax.spec.model import ModelSpec

# The rule over a marker's own curve, which is smooth between its few knots.
PANELS, PANEL_NODES = 128, 4


def signal_of(factor: Expression) -> Expression | None:
    """The factor itself, or the signal that it is a coefficient function of."""
    return factor if factor.is_call(SIGNAL) else factor.arguments[0] if factor.weighs_signal else None


def position_of(signal: Expression) -> str | None:
    """The column of positions, if it is of a marker."""
    return dict(signal.options).get("over")


def positions(spec: "ModelSpec") -> set[str]:
    """The columns that say where along a marker's curve a row is."""
    return {name for name in map(position_of, spec.calls(SIGNAL)) if name}


def domain(signal: Expression) -> Float[Array, " point"]:
    """What a coefficient function takes its knots from."""
    at = dict(signal.options)["at"]
    return np.linspace(at[0], at[-1], 1001)


def signal_rule(signal: Expression) -> tuple[Float[Array, " point"], Float[Array, " point"]]:
    """Positions and weights: the trapezoid rule over columns, and Gauss's over a marker."""
    at = np.array(dict(signal.options)["at"], float)
    if len(at) == 1:
        return at, np.ones(1)
    if position_of(signal) is None:
        return at, np.convolve(np.diff(at), [0.5, 0.5])
    nodes, weights = np.polynomial.legendre.leggauss(PANEL_NODES)
    width = (at[1] - at[0]) / PANELS
    points = at[0] + width * (np.arange(PANELS)[:, None] + (nodes + 1) / 2)
    return points.ravel(), np.tile(weights * width / 2, PANELS)


def without_positions(
    signals: Iterable[Expression], call: Expression, factors: Iterable[Expression]
) -> list[Expression]:
    """Those of an association's factors that are still data once a signal has integrated it."""
    positions = [{position_of(signal)} for signal in signals if signal.arguments[0] is call]
    return [factor for factor in factors if factor.columns() not in positions]


def check_signals(spec: "ModelSpec") -> None:
    for name, formula in spec.formulas.items():
        for call in formula.calls("poly", "fpca"):
            if call.arguments[0].is_call(SIGNAL):
                raise ModelError(f"For a coefficient function, write ps(), ns() or bs(), not {call.text}.")
        for signal in filter(position_of, formula.calls(SIGNAL)):
            if name not in spec.events:
                raise ModelError(f"{signal.text} belongs in an event's formula, not in that of {name!r}.")
            _check_reading(spec, signal, spec.trajectory)
        for call in formula.calls("ps", "ns", "bs"):
            if call.weighs_signal and len(dict(call.arguments[0].options)["at"]) == 1:
                raise ModelError(f"{call.text} needs a range of positions: at=[first, last].")


def _check_reading(
    spec: "ModelSpec", signal: Expression, trajectory: Callable[[str], Iterable[Expression]]
) -> None:
    (call,), position = signal.arguments, position_of(signal)
    target = call.arguments[0].name
    if call.form.per_effect or call.form.inverts_link or target not in spec.predictors:
        linear = [name for name, form in ASSOCIATIONS.items() if not (form.per_effect or form.inverts_link)]
        raise ModelError(f"{signal.text} can hold only one of {', '.join(linear)}.")
    read = [target, *(each.arguments[0].name for each in spec.predictors[target].calls("value"))]
    if any(name in spec.markers and spec.markers[name].curve for name in read):
        raise ModelError(f"{signal.text} cannot read a nonlinear marker. Write its shape with ps() or ns().")
    factors = list(trajectory(target))
    columns = {name for factor in factors for name in factor.columns()} - {spec.time}
    if position not in columns:
        raise ModelError(f"In {signal.text}: " + unknown(f"covariate of {target!r},", position, columns))
    for factor in (factor for factor in factors if position in factor.columns()):
        if factor.columns() != {position} or factor.calls("first", "last", "C"):
            raise ModelError(
                f"{signal.text} needs {factor.text} at every {position}. Write curves of {position} alone, "
                f"such as ns({position}, 3), and multiply them by other factors with a colon."
            )
