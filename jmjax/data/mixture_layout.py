"""The terms of a model with latent classes, a covariance by group, or effects that are not normal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.columns import Column
from jmjax.data.events import EventDesign
from jmjax.data.layout import Layout, Name
from jmjax.data.membership import Membership
from jmjax.data.predictors import Predictor
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.kernels.baselines.strata import Stratified
from jmjax.kernels.families import Parameter
from jmjax.kernels.mixing import DISTRIBUTIONS, Distribution
from jmjax.kernels.mixture import Mixture, with_reference
from jmjax.kernels.structured import block_diagonal
from jmjax.spec.expressions import HISTORY, Expression
from jmjax.spec.formula import Formula
from jmjax.spec.latent import CLASS_PART, Latent, has_own_baselines
from jmjax.spec.model import RANDOM_PART, ModelSpec

# The factor that a class's own column has besides its others.
CLASS = Expression("call", "by_class", text=CLASS_PART)


class ByClass(Stratified):
    """A class may have no events, and then its hazard is highest at zero."""

    has_limit = property(lambda self: True)  # type: ignore[assignment]


def class_labels(classes: int, word: str = CLASS_PART) -> tuple[str, ...]:
    return tuple(f"{word} {k + 1}" for k in range(classes))


@dataclass(frozen=True)
class MixtureLayout(Layout):
    """Its parts have a copy of each term that differs, and serve only to name, bound and report the terms.

    Data are read under `single`, the ordinary model of which each component is one.
    """

    single: Layout = field(kw_only=True)
    membership: Membership = field(kw_only=True)

    @classmethod
    def of(cls, single: Layout, membership: Membership) -> "MixtureLayout":
        copier = cls.copier(single.spec, membership)
        parts = {
            "markers": tuple(
                replace(copier.predictor(marker), parts=tuple(map(copier.predictor, marker.parts)))
                for marker in single.markers
            ),
            "traits": tuple(map(copier.predictor, single.traits)),
            "events": tuple(map(copier.event, single.events)),
        }
        same: dict[str, Any] = {own.name: getattr(single, own.name) for own in fields(single)}
        whole = cls(**{**same, **parts}, single=single, membership=membership)
        whole.check()
        return whole

    @staticmethod
    def copier(spec: ModelSpec, membership: Membership) -> "Copier":
        return Copier(spec, membership)

    def check(self) -> None:
        mixture = self.mixture
        if mixture.classes > 1 and not (
            self.differs.any() or mixture.shifts.size or len(mixture.effects) > 1
        ):
            raise ModelError("Nothing differs between the classes. Name some terms in by_class().")

    @property
    def contrasts(self) -> list[int]:
        """The terms that set one class against another, and so change with their order."""
        return [*self.mixture.membership.flat, *self.mixture.shifts.flat]

    @property
    def latent(self) -> Latent:
        assert self.spec.latent is not None
        return self.spec.latent

    @cached_property
    def _distribution(self) -> Distribution:
        return DISTRIBUTIONS[self.latent.distribution](self.single.estimated + self.single.copies.size)

    @cached_property
    def _sets(self) -> tuple[str, ...]:
        return Copier(self.spec, self.membership).sets

    def _against_last(self, part: str, terms: Sequence[str]) -> list[list[Name]]:
        return [
            [(part, f"{term}[{own}]") for term in terms]
            for own in class_labels(self.latent.classes - 1, self.latent.part)
        ]

    @cached_property
    def _odds(self) -> list[list[Name]]:
        return self._against_last(self.latent.part, [column.name for column in self.membership.columns])

    @cached_property
    def _of_subject(self) -> list[str]:
        labels = self.single.labels[: self.single.estimated]
        return [label for k, label in enumerate(labels) if k not in self.single.copies.effects]

    @cached_property
    def _shifts(self) -> list[list[Name]]:
        labels = self._of_subject * self.latent.has_shifts
        return self._against_last(RANDOM_PART, [f"shift({label})" for label in labels])

    @cached_property
    def _shaping(self) -> dict[Name, Parameter]:
        terms = self._distribution.terms(self._of_subject)
        return {(RANDOM_PART, term): role for term, role in terms.items()}

    @cached_property
    def constants(self) -> dict[Name, Parameter]:
        return self.single.constants | self._shaping

    @cached_property
    def coefficients(self) -> list[Name]:
        added = [name for names in (*self._odds, *self._shifts, self._shaping) for name in names]
        return Layout.coefficients.func(self) + added  # type: ignore[attr-defined]

    @cached_property
    def _groups(self) -> list[object]:
        count, found = max(len(self._sets), 1), list[tuple[object, int]]()
        for part in self.single.parts if self.estimated else ():
            found += [
                (self.single._groups[k], own)
                for own in range(count)
                for k in self.single.effects_of(part.name)
            ]
        return [pair if self._sets else pair[0] for pair in found]

    @cached_property
    def mixture(self) -> Mixture:
        single, classes = self.single, self.latent.classes

        def positions(names: list[list[Name]]) -> Int[Array, "class-1 term"]:
            found = np.array([[self.position[name] for name in row] for row in names], np.int32)
            return found if classes > 1 else np.zeros((0, 0), np.int32)

        def copies(known: dict[Name, int], names: Sequence[Name], labels: Sequence[str]) -> Array:
            found = [
                [
                    known.get((part, f"{term}[{own}]"), known.get((part, term), len(known)))
                    for part, term in names
                ]
                for own in labels
            ]
            return np.array(found, np.int32).reshape(len(labels), len(names))

        place = {name: k for k, name in enumerate(self.effects)}
        coefficients = copies(self.position, single.coefficients, class_labels(classes, self.latent.part))
        return Mixture(
            coefficients,
            copies(place, single.effects[: single.estimated], self._sets or [""]),
            positions(self._odds),
            positions(self._shifts),
            self._distribution,
            np.array([self.position[name] for name in self._shaping], np.int32),
            single.reporting.blocks,
            single.copies,
            len(self.membership.levels) or 1,
            bool((coefficients == coefficients[0]).all()),
        )

    @property
    def incidental(self) -> tuple[int, ...]:
        own = (*self.mixture.membership.flat, *self.mixture.shifts.flat)
        return tuple(map(int, own)) if self.latent.is_process else ()

    @cached_property
    def differs(self) -> Array:
        """For each of the ordinary model's coefficients, whether every class has its own."""
        return self.mixture.coefficients[0] != self.mixture.coefficients[-1]

    def relabelled(self, free: Float[Array, " free"], order: Int[Array, " class"]) -> Float[Array, " free"]:
        """The same model, in which class `k` is the one that was `order[k]`."""
        mixture, moved = self.mixture, free.copy()
        moved[mixture.coefficients] = free[mixture.coefficients[order]]
        for own in (mixture.membership, mixture.shifts):
            values = with_reference(free[own])[order]
            moved[own] = values[:-1] - values[-1]
        if self.latent.covariance_by == CLASS_PART:
            rows = np.empty(self.estimated, int)
            rows[mixture.effects] = mixture.effects[order]
            moved[len(self.coefficients) :] = self.entries(self.factor(free)[np.ix_(rows, rows)])
        return moved

    def total_covariance(
        self, reported: Float[Array, " reported"], normal: Float[Array, "b b"]
    ) -> tuple[list[str], Float[Array, "effect effect"]]:
        """Of the effects, with their labels, given that of their normal part. Each covariance has a block."""
        mixture, size = self.mixture, self.single.estimated
        terms = reported[mixture.terms]
        terms = mixture.placed(terms) if self.latent.distribution == "skew_normal" else terms
        each = [mixture.distribution.covariance(terms, own) for own in mixture.cut(normal)]
        if len(each) > 1:
            order = np.argsort(mixture.effects.ravel())
            return self.labels, block_diagonal(*each)[np.ix_(order, order)]
        means = np.broadcast_to(mixture.class_means(reported), (mixture.classes, size))
        shares = np.exp(mixture.log_shares(reported, np.ones((1, 1)))) if mixture.shifts.size else 0.0
        return self.single.labels[:size], each[0] + means.T @ (shares * means)

    def spread(self, matrix: Float[Array, "estimated estimated"]) -> Float[Array, "b b"]:
        """One of the ordinary model's matrices over its effects, repeated for each covariance."""
        whole, effects = np.zeros((self.estimated + 1,) * 2), self.mixture.effects
        whole[effects[:, :, None], effects[:, None]] = matrix
        return whole[:-1, :-1]


@dataclass(frozen=True)
class Copier:
    spec: ModelSpec
    membership: Membership

    @property
    def latent(self) -> Latent:
        assert self.spec.latent is not None
        return self.spec.latent

    @property
    def sets(self) -> tuple[str, ...]:
        """What each covariance is of, if there are several."""
        if (by := self.latent.covariance_by) == CLASS_PART:
            return class_labels(self.latent.classes)
        return tuple(f"{by} {level}" for level in self.membership.levels)

    def _fixed(
        self, columns: Sequence[Column], formula: Formula | None, usually: Callable[[Column], bool]
    ) -> tuple[Column, ...]:
        chosen = formula and formula.by_class
        written = [{factor.text for factor in term} for term in chosen or ()]

        def copies(column: Column) -> list[Column]:
            differs = usually(column) if chosen is None else {f.text for f, _ in column.choices} in written
            if not (differs and self.latent.has_terms):
                return [column]
            return [
                Column(f"{column.name}[{own}]", column.choices and (*column.choices, (CLASS, k)))
                for k, own in enumerate(class_labels(self.latent.classes, self.latent.part))
            ]

        return tuple(copy for column in columns for copy in copies(column))

    def _random(self, part: Predictor | EventDesign) -> dict[str, Any]:
        if DISTRIBUTIONS[self.latent.distribution].is_discrete:
            return {"random": (), "brackets": ()}
        copies = [replace(c, name=f"{c.name}[{own}]") for own in self.sets for c in part.random]
        return {"random": tuple(copies), "brackets": part.brackets * len(self.sets)} if self.sets else {}

    def usually_differs(self, part: Predictor, column: Column) -> bool:
        """Those of time alone do, in a location or a curve's parameter."""
        spec, owner = self.spec, self.spec.owner(part.name)
        is_course = owner == part.name or part.name.rpartition(".")[2] in spec.markers[owner].curve_parameters
        return is_course and all(
            f.columns() == {spec.time} and not f.calls(*HISTORY, *ASSOCIATIONS) for f, _ in column.choices
        )

    def predictor(self, part: Any) -> Any:
        fixed = self._fixed(part.fixed, self.spec.predictors[part.name], partial(self.usually_differs, part))
        return replace(part, fixed=fixed, blocks=(), copies=(), **self._random(part))

    def event(self, event: EventDesign) -> EventDesign:
        own = self.latent.has_terms and has_own_baselines(event.spec)
        return replace(
            event,
            baseline=ByClass(event.baseline, class_labels(self.latent.classes)) if own else event.baseline,
            columns=self._fixed(event.columns, event.spec.parsed, lambda _: False),
            cure_columns=self._fixed(event.cure_columns, event.spec.cure_formula, lambda _: False),
            indicators=event.indicators | {CLASS},
            **self._random(event),
        )
