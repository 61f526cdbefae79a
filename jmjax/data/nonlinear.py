"""What a hazard reads of a nonlinear trajectory: a curve in the time and steady readings, inside a form."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from jmjax.data.columns import Choice
from jmjax.data.expressions import Evaluator
from jmjax.data.markers import MarkerDesign, MarkerVisits
from jmjax.data.predictors import Sum
from jmjax.errors import ModelError
from jmjax.kernels.associations import Area, Association, Average, Change, Curvature, Memory, Slope, Value
from jmjax.kernels.bends import Bend, Read, fold
from jmjax.kernels.curves import Curve
from jmjax.kernels.nonlinear.trees import Accrual, Derivative, Gain, OfTime
from jmjax.spec.expressions import HISTORY, Expression, column


class _Held(Value):
    """A reading that stands for all earlier times too."""

    def memories(self, curve: Curve, origin: float, span: float) -> list[Memory]:
        raise ModelError(
            "change(), area() and average() cannot follow a nonlinear curve with a covariate that changes "
            "within subjects. Write first(x) in the marker's formulas, or read value() or slope() instead."
        )


@dataclass
class CurveReader:
    """`read` records a sum, with its offsets, as a reading. `times` gives a column's factors of time."""

    marker: MarkerDesign
    call: Expression
    clock: str
    evaluator: Evaluator
    read: Callable[[Sum, Association], Read]
    times: Callable[[Sequence[Choice]], tuple[Choice, ...]]

    def bend(self, weight: Sum | None) -> Bend:
        """Of the curve, times any `weight`."""
        form, now, curve = self.call.form, self._now, self.marker.spec.curve
        assert curve is not None
        if isinstance(form, Curvature) and curve.expression.calls("bent_cable"):
            raise ModelError(
                f"{self.call.text} jumps at the ends of a bent cable. Use change_points() instead."
            )
        inner = curve.bend(functools.cache(self._input))
        inner = fold("*", [self._expanded(weight), inner]) if weight else inner
        if isinstance(form, Slope | Curvature):
            return Derivative(inner if isinstance(form, Slope) else Derivative(inner, now), now)
        if not isinstance(form, Change | Area | Average):
            return inner
        length = self.read(Sum(offsets=(column(self.clock),)), Change(form.lag, form.window)).index
        if isinstance(form, Change):
            return Gain(inner, now, length)
        return Accrual(inner, now, length, form.decay or 0.0, isinstance(form, Average))

    @functools.cached_property
    def _form(self) -> Association:
        lag, spans = dict(self.call.options)["lag"], isinstance(self.call.form, Change | Area | Average)
        return _Held(lag) if spans else Value(lag)

    @functools.cached_property
    def _now(self) -> int:
        return self.read(Sum(offsets=(column(self.clock),)), self._form).index

    def _input(self, node: Expression) -> Bend | None:
        if node.kind == "column" and node.name in self.marker.spec.curve_parameters:
            return self._expanded(self.marker.inputs[node])
        is_mixed = self.clock in node.columns(stop_at=HISTORY) and len(node.columns()) > 1
        if is_mixed and node.name in ("+", "-", "*", "/", "**", "exp", "log", "sqrt", "I"):
            return None
        return self._expanded(Sum(offsets=(node,)))

    def _expanded(self, own: Sum) -> Bend:
        """A reading for each function of time in it, times that function."""

        def steady(summands: tuple, times: tuple[Choice, ...]) -> tuple:
            chosen = (s for s in summands if self.times(s.choices) == times)
            return tuple(s._replace(choices=tuple(c for c in s.choices if c not in times)) for s in chosen)

        timed = [offset for offset in own.offsets if self.times([(offset, 0)])]
        rest = Sum(offsets=tuple(offset for offset in own.offsets if offset not in timed))
        terms: list[Bend] = [self._along((offset, 0)) for offset in timed]
        every = [self.times(s.choices) for s in (*own.fixed, *own.random)] + [()] * bool(rest.offsets)
        for times in dict.fromkeys(every):
            part = replace(
                Sum() if times else rest, fixed=steady(own.fixed, times), random=steady(own.random, times)
            )
            terms.append(fold("*", [self.read(part, self._form), *map(self._along, times)]))
        if any(
            self.evaluator.curve(*choice).breaks()
            for times in [*every, [(e, 0) for e in timed]]
            for choice in times
        ):
            # Only so that the time at risk is cut at its knots.
            self.read(own, self._form)
        return fold("+", terms)

    def _along(self, choice: Choice) -> Bend:
        return OfTime(self.evaluator.curve(*choice), self._now)


def check_solvable(visits: MarkerVisits) -> None:
    """An equation is solved from time 0 with one value of each parameter."""
    design, curve = visits.design, visits.design.spec.curve
    if curve is None:
        return
    for call in curve.solved:
        given = {node for argument in call.arguments[1:] for node in argument.walk()}
        for node, columns in zip(design.inputs, visits.columns[-len(design.inputs) :], strict=True):
            if node in given and not visits.is_steady(columns):
                raise ModelError(
                    f"In {design.name!r}, {node.text} changes within subjects, and {call.name}() takes "
                    "constants after the time. Write what changes with time in its vector field."
                )
