"""An event's terms, split into the atoms that `kernels.hazards` sums and the bends that it applies."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jmjax.data.cluster_columns import in_slot, share, slot_of
from jmjax.data.columns import Choice, Column
from jmjax.data.expressions import Evaluator
from jmjax.data.markers import MarkerDesign
from jmjax.data.nonlinear import CurveReader
from jmjax.data.predictors import Name, Predictor, Sum, Summand
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.associations import ASSOCIATIONS, VALUE, Association
from jmjax.kernels.bends import Bend, Combine, Mean, Number, Read, Through, fold
from jmjax.kernels.curves import Time
from jmjax.kernels.extremes import Extreme
from jmjax.kernels.frailties import FRAILTIES, Frailty
from jmjax.spec.expressions import HISTORY, SUMMARIES, Expression, constant
from jmjax.spec.model import ModelSpec
from jmjax.spec.signals import position_of, signal_of


class Slot(NamedTuple):
    """The sum that an atom is part of: the `rate`, a `reading`, a `bend`'s weight, the odds of `cure`, the
    shift of the baseline's `clock`, or a `stratum`'s indicator."""

    kind: str
    number: int = 0


RATE, CURE, CLOCK = Slot("rate"), Slot("cure"), Slot("clock")


@dataclass(frozen=True)
class Factors:
    """A column's factors: those of covariates, and those of time alone."""

    covariates: tuple[Choice, ...] = ()
    times: tuple[Choice, ...] = ()


@dataclass(frozen=True)
class Atom:
    """One hazard column's reading of one column of a marker, or of none.

    Its coefficient is that of the event's `column`, or the one named by `borrowed`, or else 1. `fixed` and
    `effect` name what else multiplies it.
    """

    column: int | None
    own: Factors
    form: Association = VALUE
    read: Factors = Factors()
    fixed: Name | None = None
    effect: Name | None = None
    slot: Slot = RATE
    borrowed: Name | None = None

    @property
    def is_offset(self) -> bool:
        return self.slot == RATE and self.column is None and not (self.borrowed or self.effect)


@dataclass(frozen=True)
class Link:
    """What turns the sum of a reading's atoms into the reading."""

    name: str = "identity"
    frailty: Frailty | None = None


@dataclass
class Atoms:
    """Collects one event's atoms. `effects` are every part's random effects."""

    spec: ModelSpec
    predictors: Mapping[str, Predictor]
    effects: Mapping[str, Sequence[Column]]
    evaluator: Evaluator
    found: list[Atom] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    bends: list[Bend] = field(default_factory=list)
    _read: dict[tuple[Choice, int | None, bool], Bend] = field(default_factory=dict)
    # Inside a summary: the slot of the cluster whose covariates are read, and whether its effects are too.
    _slot: int | None = None
    _own_effects: bool = False

    def labels(self, factor: Expression) -> list[str]:
        """The columns of a factor that holds an association."""
        if factor.is_call(*ASSOCIATIONS) and factor.form.per_effect:
            return [f"{factor.text}[{column.name}]" for column in self.effects[factor.arguments[0].name]]
        if factor in self.evaluator.bases and not factor.is_call("center", "scale"):
            return [f"{factor.text}[{k + 1}]" for k in range(len(self.evaluator.bases[factor].coefficients))]
        return [factor.text]

    def add(
        self,
        choices: Sequence[Choice],
        column: int | None = None,
        borrowed: Name | None = None,
        slot: Slot = RATE,
    ) -> None:
        """The product of these factors."""
        reads = [choice for choice in choices if choice[0].calls(*ASSOCIATIONS)]
        own = self._split([choice for choice in choices if choice not in reads])
        if not reads:
            self.found.append(Atom(column, own, slot=slot, borrowed=borrowed))
        elif len(reads) == 1 and self._is_linear(reads[0][0]):
            read = self._linear(*reads[0])
            for atom in read:
                both = replace(own, covariates=own.covariates + atom.own.covariates)
                self.found.append(replace(atom, column=column, own=both, slot=slot, borrowed=borrowed))
        elif slot == RATE:
            self.found.append(Atom(column, own, slot=Slot("bend", len(self.bends)), borrowed=borrowed))
            self.bends.append(fold("*", [self._bend(*choice) for choice in reads]))
        else:
            raise ModelError(f"cure= can read only normal random effects, and {reads[0][0].text} is not one.")

    def add_effect(self, choices: Sequence[Choice], effect: Name) -> None:
        """The product of a random effect and these factors, which read none."""
        self.found.append(Atom(None, self._split(choices), effect=effect))

    def _split(self, choices: Sequence[Choice]) -> Factors:
        timed = [choice for choice in choices if _is_of_time(choice[0], self.spec.time, self.evaluator)]
        covariates = [choice for choice in choices if choice not in timed]
        if self._slot is not None:
            covariates = [(in_slot(factor, self._slot), k) for factor, k in covariates]
        return Factors(tuple(covariates), tuple(timed))

    def _in(self, slot: int, own_effects: bool = True) -> "Atoms":
        """Adds to the same atoms."""
        return replace(self, _slot=slot, _own_effects=own_effects)

    def _link(self, call: Expression) -> Link:
        target = call.arguments[0].name
        if target in self.spec.events:
            return Link(frailty=FRAILTIES[self.spec.events[target].frailty])
        return Link(self.predictors[target].link) if call.form.inverts_link else Link()

    def _needs_all(self, call: Expression) -> bool:
        """Whether it is a mean that depends on more than the marker's location."""
        return call.form.inverts_link and not self.spec.has_plain_mean(call.arguments[0].name)

    def _curved(self, call: Expression) -> MarkerDesign | None:
        """The marker whose trajectory it reads, if that has a curve in it."""
        target = self.predictors.get(call.arguments[0].name)
        return (
            target
            if isinstance(target, MarkerDesign) and target.curves and not call.form.per_effect
            else None
        )

    def _is_linear(self, node: Expression) -> bool:
        """An atom has room for two coefficients, so a trajectory with loadings is read by itself first."""
        if node.is_call("sum", "mean"):
            return self._is_linear(node.arguments[0])
        if signal := signal_of(node):
            return self._is_linear(signal.arguments[0])
        if not node.is_call(*ASSOCIATIONS) or self._needs_all(node) or self._link(node) != Link():
            return False
        return node.form.per_effect or not (
            self._curved(node) or self.predictors[node.arguments[0].name].sum.is_loaded
        )

    def _linear(self, call: Expression, k: int) -> list[Atom]:
        """What an association reads."""
        if call.is_call("sum", "mean"):
            return [
                replace(atom, own=Factors(((share(slot, call.name == "mean"), 0),)))
                for slot in range(self.spec.max_clusters)
                for atom in self._in(slot)._linear(call.arguments[0], 0)
            ]
        if signal := signal_of(call):
            return self._integrated(signal, *self.evaluator.rule_over(call), k)
        target, form = call.arguments[0].name, call.form
        if not form.per_effect:
            return self._of_sum(self.predictors[target].trajectory, form)
        name = (target, self.effects[target][k].name)
        with_fixed = form.adds_fixed and any(
            column.name == name[1] for column in self.predictors[target].fixed
        )
        # A subject's coefficient has their centre's share too.
        above = self.predictors[target].above if form.adds_fixed else ()
        effects = [name, *((target, c.name) for c in above if c.name.rpartition("|")[0] == name[1])]
        return [Atom(None, Factors(), effect=own) for own in effects] + [
            Atom(None, Factors(), fixed=name)
        ] * with_fixed

    def _integrated(self, signal: Expression, points: Array, weights: Array, k: int) -> list[Atom]:
        """Each column's factors of the position become one number."""
        atoms, position = [], {position_of(signal)}
        for atom in self._linear(signal.arguments[0], 0):
            along = [choice for choice in atom.read.covariates if choice[0].columns() == position]
            for factor in (factor for factor, _ in along if factor in self.evaluator.levels):
                raise ModelError(f"{signal.text} needs positions that are numbers, and {factor.text} is not.")
            values = math.prod(self.evaluator.curve(*choice)(points) for choice in along)
            others = [choice for choice in atom.read.covariates if choice not in along]
            covariates = (*others, (constant(float((weights[k] * values).sum())), 0))
            atoms.append(replace(atom, read=replace(atom.read, covariates=covariates)))
        return atoms

    def _of_sum(self, own: Sum, form: Association) -> list[Atom]:
        def atom(summand: Summand) -> Atom:
            choices = summand.choices if slot_of(summand.choices) is None else summand.choices[:-1]
            return Atom(None, Factors(), form, self._split(choices), borrowed=summand.loading)

        read = (None, self._slot if self._own_effects else None)
        own = replace(own, random=tuple(each for each in own.random if slot_of(each.choices) in read))
        fixed = [replace(atom(summand), fixed=summand.name) for summand in own.fixed]
        return fixed + [replace(atom(summand), effect=summand.name) for summand in own.random]

    def _mean(self, call: Expression) -> Bend:
        marker = self.predictors[call.arguments[0].name]
        assert isinstance(marker, MarkerDesign)
        readings = [self._location(call)]
        for own, role in zip(marker.others, list(marker.family.roles.values())[1:], strict=True):
            whole = own if role.is_known else replace(own, offsets=())
            readings += [self._whole(whole, call.form)] if self._needs_all(call) else []
        return Mean(marker.family, tuple(readings))

    def _location(self, call: Expression) -> Bend:
        marker, clock = self._curved(call), str(self.spec.time)
        bends = [
            CurveReader(own, call, clock, self.evaluator, self._whole, lambda c: self._split(c).times).bend(
                weight
            )
            for weight, own in (marker.curves if marker else ())
        ]
        if (linear := self._linear(call, 0)) or not bends:
            bends.append(self._record(Link(), linear))
        return fold("+", bends)

    def _whole(self, own: Sum, form: Association) -> Read:
        """With its offsets."""
        known = [Atom(None, Factors(), form, self._split([(offset, 0)])) for offset in own.offsets]
        return self._record(Link(), known + self._of_sum(own, form))

    def _record(self, link: Link, atoms: Sequence[Atom]) -> Read:
        self.found += [replace(atom, slot=Slot("reading", len(self.links))) for atom in atoms]
        self.links.append(link)
        return Read(len(self.links) - 1)

    def _bend(self, node: Expression, k: int) -> Bend:
        if node.kind == "constant":
            return Number(int(node.name) if node.name % 1 == 0 else node.name)
        if node.is_call(*ASSOCIATIONS) or not node.calls(*ASSOCIATIONS) or self._is_summed(node):
            return self._reading(node, k)
        if node.is_call(*SUMMARIES):
            return self._summary(node)
        for inner in node.arguments:
            if inner.calls(*ASSOCIATIONS) and len(self.labels(inner)) > 1:
                raise ModelError(
                    f"{inner.text} has several columns, so it must be a term's factor by itself."
                )
        arguments = tuple(self._bend(inner, 0) for inner in node.arguments)
        if node in self.evaluator.bases:
            return Through(self.evaluator.bases[node].column(k, Time()), arguments[0])
        return arguments[0] if node.is_call("I") else Combine(node.name, arguments)

    def _is_summed(self, node: Expression) -> bool:
        """Whether it is one sum of atoms, over clusters or positions."""
        return bool(signal_of(node)) or (node.is_call(*SUMMARIES) and self._is_linear(node))

    def _summary(self, call: Expression) -> Bend:
        (inner,), slots = call.arguments, range(self.spec.max_clusters)
        values = [self._in(slot)._bend(inner, 0) for slot in slots]
        shares = [
            self._record(
                Link(), [Atom(None, Factors(), read=Factors(((share(slot, call.name == "mean"), 0),)))]
            )
            for slot in slots[call.name != "mean" :]
        ]
        if call.is_call("min", "max"):
            centre = self._in(0, own_effects=False)._bend(inner, 0)
            return Extreme(tuple(values), tuple(shares), centre, 1 if call.name == "max" else -1)
        # Everybody has a first cluster.
        always = len(values) - len(shares)
        weighed = [fold("*", pair) for pair in zip(shares, values[always:], strict=True)]
        return fold("+", values[:always] + weighed)

    def _reading(self, node: Expression, k: int) -> Bend:
        if (key := ((node, k), self._slot, self._own_effects)) not in self._read:
            if not node.calls(*ASSOCIATIONS):
                self._read[key] = self._record(Link(), [Atom(None, self._split([(node, 0)]))])
            elif not node.is_call(*ASSOCIATIONS):
                self._read[key] = self._record(Link(), self._linear(node, k))
            elif self._curved(node) and not node.form.inverts_link:
                self._read[key] = self._location(node)
            elif self._curved(node) or self._needs_all(node):
                self._read[key] = self._mean(node)
            else:
                self._read[key] = self._record(self._link(node), self._linear(node, k))
        return self._read[key]


def _is_of_time(factor: Expression, clock: str | None, evaluator: Evaluator) -> bool:
    if clock is None or clock not in factor.columns(stop_at=HISTORY):
        return False
    if factor.columns() != {clock} or factor.calls(*HISTORY, "count"):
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
