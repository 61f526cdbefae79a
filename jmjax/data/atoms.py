"""An event's terms, split into the atoms that `kernels.hazards` sums and the bends that it applies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jmjax.data.columns import Choice, Column
from jmjax.data.expressions import Evaluator
from jmjax.data.markers import MarkerDesign
from jmjax.errors import ModelError
from jmjax.kernels.associations import ASSOCIATIONS, VALUE, Association
from jmjax.kernels.bends import Bend, Combine, Number, Read, Through
from jmjax.kernels.curves import Time
from jmjax.kernels.families import Family
from jmjax.kernels.frailties import FRAILTIES, Frailty
from jmjax.spec.expressions import HISTORY, Expression
from jmjax.spec.model import ModelSpec

Name = tuple[str, str]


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

    family: Family | None = None
    frailty: Frailty | None = None


@dataclass
class Atoms:
    """Collects one event's atoms. `effects` are every part's random effects."""

    spec: ModelSpec
    markers: Mapping[str, MarkerDesign]
    effects: Mapping[str, Sequence[Column]]
    evaluator: Evaluator
    found: list[Atom] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    bends: list[Bend] = field(default_factory=list)
    _read: dict[Choice, Read] = field(default_factory=dict)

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
        elif len(reads) == 1 and reads[0][0].is_call(*ASSOCIATIONS) and self._link(reads[0][0]) == Link():
            self.found += [Atom(column, own, *read, slot, borrowed) for read in self._linear(*reads[0])]
        elif slot == RATE:
            self.found.append(Atom(column, own, slot=Slot("bend", len(self.bends)), borrowed=borrowed))
            bend, *others = (self._bend(*choice) for choice in reads)
            for other in others:
                bend = Combine("*", (bend, other))
            self.bends.append(bend)
        else:
            raise ModelError(f"cure= can read only normal random effects, and {reads[0][0].text} is not one.")

    def _split(self, choices: Sequence[Choice]) -> Factors:
        timed = [choice for choice in choices if _is_of_time(choice[0], self.spec.time, self.evaluator)]
        return Factors(tuple(choice for choice in choices if choice not in timed), tuple(timed))

    def _link(self, call: Expression) -> Link:
        target = call.arguments[0].name
        if target in self.spec.events:
            return Link(frailty=FRAILTIES[self.spec.events[target].frailty])
        family = self.markers[target].family
        return Link(family) if call.form.inverts_link and family.link != "identity" else Link()

    def _linear(
        self, call: Expression, k: int
    ) -> list[tuple[Association, Factors, Name | None, Name | None]]:
        """The form, factors, fixed coefficient and random effect of each atom that an association reads."""
        target, form = call.arguments[0].name, call.form
        if form.per_effect:
            name = (target, self.effects[target][k].name)
            with_fixed = form.adds_fixed and any(
                column.name == name[1] for column in self.markers[target].fixed
            )
            return [(VALUE, Factors(), None, name)] + [(VALUE, Factors(), name, None)] * with_fixed
        marker = self.markers[target]
        fixed = [(form, self._split(c.choices), (target, c.name), None) for c in marker.fixed]
        return [*fixed, *((form, self._split(c.choices), None, (target, c.name)) for c in marker.random)]

    def _bend(self, node: Expression, k: int) -> Bend:
        if node.kind == "constant":
            return Number(int(node.name) if node.name % 1 == 0 else node.name)
        if node.is_call(*ASSOCIATIONS) or not node.calls(*ASSOCIATIONS):
            return self._reading(node, k)
        for inner in node.arguments:
            if inner.calls(*ASSOCIATIONS) and len(self.labels(inner)) > 1:
                raise ModelError(
                    f"{inner.text} has several columns, so it must be a term's factor by itself."
                )
        arguments = tuple(self._bend(inner, 0) for inner in node.arguments)
        if node in self.evaluator.bases:
            return Through(self.evaluator.bases[node].column(k, Time()), arguments[0])
        return arguments[0] if node.is_call("I") else Combine(node.name, arguments)

    def _reading(self, node: Expression, k: int) -> Read:
        if (node, k) not in self._read:
            slot, self._read[node, k] = Slot("reading", len(self.links)), Read(len(self.links))
            if node.is_call(*ASSOCIATIONS):
                self.links.append(self._link(node))
                self.found += [Atom(None, Factors(), *read, slot) for read in self._linear(node, k)]
            else:
                self.links.append(Link())
                self.add([(node, 0)], slot=slot)
        return self._read[node, k]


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
