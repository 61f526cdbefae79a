"""The kernel's coefficients and random effects, in order, and where each part finds its own."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.centre_columns import CentreColumn
from jmjax.data.cluster_columns import ClusterColumn
from jmjax.data.events import EventDesign
from jmjax.data.markers import MarkerDesign
from jmjax.data.predictors import Name, Predictor, Sum, Summand
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.families import Parameter
from jmjax.kernels.structured import FOLDED, Copies
from jmjax.spec.model import ModelSpec
from jmjax.spec.serial import RESIDUAL_PART

# The position of the constant 1 that the kernel appends to the coefficients.
UNIT = -1


def in_order(markers: Sequence[MarkerDesign], traits: Sequence[Predictor]) -> list[Predictor]:
    return [*traits, *(each for marker in markers for each in (marker, *marker.parts))]


@dataclass(frozen=True)
class Places:
    spec: ModelSpec
    markers: Sequence[MarkerDesign]
    events: Sequence[EventDesign]
    traits: Sequence[Predictor] = ()

    @cached_property
    def predictors(self) -> list[Predictor]:
        return in_order(self.markers, self.traits)

    @cached_property
    def constants(self) -> dict[Name, Parameter]:
        """The terms of predictors that multiply no column: those of families, processes and blocks."""
        terms: list[tuple[str, Mapping[str, Parameter]]] = [(m.name, m.constants) for m in self.markers]
        terms += [(each.name, block.terms) for each in self.predictors for block in each.blocks]
        return {(part, term): role for part, own in terms for term, role in own.items()}

    @cached_property
    def folded(self) -> set[Name]:
        """Standard deviations whose coefficients may have either sign."""
        return {name for name, role in self.constants.items() if role.link == FOLDED.link}

    @cached_property
    def is_folded(self) -> Bool[Array, " coefficient"]:
        return np.array([name in self.folded for name in self.coefficients], bool)

    @staticmethod
    def _correlations_of(group: Sequence[str]) -> list[Name]:
        return [(RESIDUAL_PART, f"cor({a},{b})") for a, b in itertools.combinations(group, 2)]

    @cached_property
    def error_pairs(self) -> dict[tuple[str, ...], list[int]]:
        """For each group of markers with correlated noise, the positions of its correlations."""
        return {g: [self.position[name] for name in self._correlations_of(g)] for g in self.spec.correlated}

    @cached_property
    def coefficients(self) -> list[Name]:
        names = []
        for predictor in self.predictors:
            names += [(predictor.name, column.name) for column in predictor.fixed]
            names += [name for name in self.constants if name[0] == predictor.name]
        for event in self.events:
            names += [(event.name, term) for term in event.baseline.terms() + [c.name for c in event.columns]]
            names += [(event.cure_part, column.name) for column in event.cure_columns]
        names += [name for group in self.spec.correlated for name in self._correlations_of(group)]
        for (part, term), count in Counter(names).items():
            if count > 1:
                raise ModelError(
                    f"In {part!r}, {term!r} names two parameters. Rename the column, or write I({term})."
                )
        return names

    @cached_property
    def position(self) -> dict[Name, int]:
        return {name: k for k, name in enumerate(self.coefficients)}

    @property
    def parts(self) -> list[Predictor | EventDesign]:
        return [*self.predictors, *self.events]

    @cached_property
    def effects(self) -> list[Name]:
        own = [(part.name, column.name) for part in self.parts for column in part.random]
        own += [(part, column.name) for part, column in self.centre_columns]
        own += [(p.name, c.name) for p in self.predictors for block in p.blocks for c in block.columns]
        return own + [name for slot in self._copied for name in slot]

    @cached_property
    def _copied(self) -> list[list[Name]]:
        """For each slot after the first, its clusters' effects."""
        parts = [each for each in self.predictors if each.copies]
        slots = range(len(parts[0].copies) if parts else 0)
        return [[(part.name, column.name) for part in parts for column in part.copies[k]] for k in slots]

    @cached_property
    def copies(self) -> Copies:
        columns = [column for part in self.parts for column in part.random]
        own = tuple(k for k, column in enumerate(columns) if isinstance(column, ClusterColumn))
        return Copies(own, len(self._copied))

    @cached_property
    def cluster_effects(self) -> Int[Array, "slot effect"]:
        """Where those are in `b`."""
        later = range(len(self.effects) - self.copies.size, len(self.effects))
        return np.array([*self.copies.effects, *later], int).reshape(1 + self.copies.count, -1)

    @cached_property
    def estimated(self) -> int:
        return sum(len(part.random) for part in self.parts) + len(self.centre_columns)

    @cached_property
    def centre_columns(self) -> list[tuple[str, CentreColumn]]:
        return [(part.name, column) for part in self.parts for column in part.above]

    @cached_property
    def centre_effects(self) -> slice:
        """Where those are in `b`. For one subject alone, they are like any other random effects."""
        return slice(self.estimated - len(self.centre_columns), self.estimated)

    @cached_property
    def labels(self) -> list[str]:
        return [f"{marker}:{term}" for marker, term in self.effects]

    def effects_of(self, part: str) -> list[int]:
        """Not those in blocks, nor a centre's."""
        return list(self._owned[0].get(part, ()))

    def coefficients_of(self, part: str) -> list[int]:
        return list(self._owned[1].get(part, ()))

    @cached_property
    def _owned(self) -> list[dict[str, list[int]]]:
        owned: list[dict[str, list[int]]] = [{}, {}]
        for own, names in zip(
            owned, (self.effects[: self.centre_effects.start], self.coefficients), strict=True
        ):
            for k, (owner, _) in enumerate(names):
                own.setdefault(owner, []).append(k)
        return owned

    def baseline_of(self, event: EventDesign) -> list[int]:
        return [self.position[event.name, term] for term in event.baseline.terms()]

    def effects_in(self, own: Sum) -> list[int]:
        return [self.effects.index(summand.name) for summand in own.random]

    def loading_positions(self, summands: Sequence[Summand]) -> list[int]:
        return [self.position[summand.loading] if summand.loading else UNIT for summand in summands]

    def loadings(
        self, summands: Sequence[Summand], coefficients: Float[Array, "*draw coefficient"]
    ) -> Float[Array, "*draw summand"]:
        positions = np.array(self.loading_positions(summands), int)
        return np.where(positions == UNIT, 1.0, coefficients[..., positions])

    def weights(
        self, fixed: Sequence[Summand], coefficients: Float[Array, "*draw coefficient"]
    ) -> Float[Array, "*draw summand"]:
        return coefficients[..., [self.position[s.name] for s in fixed]] * self.loadings(fixed, coefficients)

    @cached_property
    def is_logged(self) -> Bool[Array, " coefficient"]:
        """The families' constants that are reported through `exp`."""
        logged = {name for name, role in self.constants.items() if role.link == "log"}
        return np.array([name in logged for name in self.coefficients], bool)
