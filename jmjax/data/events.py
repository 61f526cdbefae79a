"""An event's frozen design: its columns, split into the atoms that `kernels.hazards` sums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jmjax.data.columns import Choice, Column, expand_terms
from jmjax.data.expressions import Evaluator
from jmjax.data.follow_up import FollowUp
from jmjax.data.markers import MarkerDesign
from jmjax.data.rows import Rows
from jmjax.errors import DataError, ModelError
from jmjax.kernels import curves
from jmjax.kernels.associations import VALUE, Association
from jmjax.kernels.baselines import BASELINES, Baseline
from jmjax.spec.expressions import HISTORY, Expression
from jmjax.spec.parts import Event


@dataclass(frozen=True)
class Factors:
    """A column's factors: those of covariates, and those of time alone."""

    covariates: tuple[Choice, ...] = ()
    times: tuple[Choice, ...] = ()


@dataclass(frozen=True)
class Atom:
    """One hazard column's reading of one column of a marker, or of none.

    `column` is None for an offset. `fixed` and `effect` name what else multiplies the coefficient.
    """

    column: int | None
    own: Factors
    form: Association = VALUE
    read: Factors = Factors()
    fixed: tuple[str, str] | None = None
    effect: tuple[str, str] | None = None


@dataclass(frozen=True)
class EventDesign:
    name: str
    spec: Event
    baseline: Baseline
    columns: tuple[Column, ...]
    atoms: tuple[Atom, ...]
    # Factors that are categories, or only ever 0 or 1.
    indicators: frozenset[Expression]


def freeze_baseline(name: str, event: Event, follow_up: FollowUp) -> Baseline:
    outcome = follow_up.outcomes[name]
    origin, end = follow_up.origin, float(outcome.stop.max())
    if any(not origin < knot < end for knot in event.knots or ()):
        raise DataError(
            f"The knots of {name!r}, {list(event.knots or ())}, must lie inside follow-up, which runs from "
            f"{origin:g} to {end:g}. Give interior knots only, in the data's time unit."
        )
    try:
        return BASELINES[event.baseline].freeze(outcome.stop[outcome.status], origin, end, event.knots)
    except DataError as error:
        raise DataError(f"In {name!r}, {error}") from None


def freeze_event(
    name: str,
    event: Event,
    follow_up: FollowUp,
    rows: Rows,
    markers: Mapping[str, MarkerDesign],
    evaluator: Evaluator,
) -> EventDesign:
    labels = {}
    for call in event.associations:
        effects = [f"{call.text}[{column.name}]" for column in markers[call.arguments[0].name].random]
        labels[call] = effects if call.form.per_effect else [call.text]
    columns = tuple(c for c in expand_terms(event.parsed.terms, evaluator, rows, labels) if c.choices)

    def split(choices: Sequence[Choice]) -> Factors:
        timed = [choice for choice in choices if _is_of_time(choice[0], rows.clock, evaluator)]
        return Factors(tuple(choice for choice in choices if choice not in timed), tuple(timed))

    atoms = []
    for offset in event.parsed.offsets:
        evaluator.number(offset, rows)
        atoms.append(Atom(None, split([(offset, 0)])))
    for index, column in enumerate(columns):
        own = split([choice for choice in column.choices if choice[0] not in labels])
        found = [choice for choice in column.choices if choice[0] in labels]
        if not found:
            atoms.append(Atom(index, own))
        for call, k in found:
            marker = markers[call.arguments[0].name]
            if call.form.per_effect:
                atoms.append(Atom(index, own, effect=(marker.name, marker.random[k].name)))
                continue
            atoms += [
                Atom(index, own, call.form, split(c.choices), fixed=(marker.name, c.name))
                for c in marker.fixed
            ]
            atoms += [
                Atom(index, own, call.form, split(c.choices), effect=(marker.name, c.name))
                for c in marker.random
            ]
    factors = {factor for column in columns for factor, _ in column.choices if factor not in labels}
    indicators = frozenset(
        factor
        for factor in factors
        if factor in evaluator.levels or np.isin(np.asarray(evaluator.factor(factor, rows)), (0, 1)).all()
    )
    baseline = freeze_baseline(name, event, follow_up)
    return EventDesign(name, event, baseline, columns, tuple(atoms), indicators)


def _is_of_time(factor: Expression, clock: str | None, evaluator: Evaluator) -> bool:
    if clock is None or clock not in factor.columns(stop_at=HISTORY):
        return False
    if factor.columns() != {clock} or any(node.is_call(*HISTORY) for node in factor.walk()):
        raise ModelError(
            f"{factor.text} mixes the running time with a covariate, and a hazard needs it between visits. "
            f"Write them as separate factors, as in {clock}:x or {clock} + x."
        )
    if factor in evaluator.levels or any(node.is_call("C") for node in factor.walk()):
        raise ModelError(
            f"{factor.text} exists only at visits, and a hazard needs it between them. "
            f"Write a curve such as ns({clock}, 3), or steps such as I({clock} > 2)."
        )
    return True


def time_curve(times: Sequence[Choice], evaluator: Evaluator) -> curves.Curve:
    product: curves.Curve = curves.ONE
    for expression, k in times:
        product = curves.apply("*", product, evaluator.curve(expression, k))
    return product


def is_rough(curve: curves.Curve) -> bool:
    """Whether it holds a logarithm or a root, which are steep near time 0."""
    nodes = jax.tree.leaves(curve, is_leaf=lambda node: isinstance(node, curves.Apply))
    return any(
        node.operation in ("log", "sqrt")
        or (node.operation == "**" and np.any(node.arguments[1](np.ones(1)) % 1))
        or any(map(is_rough, node.arguments))
        for node in nodes
        if isinstance(node, curves.Apply)
    )
