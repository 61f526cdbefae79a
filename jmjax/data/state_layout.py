"""The terms of a model with latent states."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.columns import Column
from jmjax.data.events import EventDesign
from jmjax.data.layout import Name
from jmjax.data.membership import Membership
from jmjax.data.mixture_layout import CLASS, Copier, MixtureLayout
from jmjax.data.predictors import Predictor
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.chain import Chain
from jmjax.spec.model import ModelSpec
from jmjax.spec.switching import STATE_PART, SWITCHING_PART


def _ratio(state: int) -> Column:
    return Column(f"{STATE_PART}[T.{state + 1}]", ((CLASS, state),))


class _StateCopier(Copier):
    """By default, only levels differ: a marker's intercept, and a hazard by a constant ratio."""

    def usually_differs(self, part: Predictor, column: Column) -> bool:
        return not column.choices and super().usually_differs(part, column)

    def predictor(self, part: Any) -> Any:
        """The states share one covariance, so the whole model has its blocks too."""
        return replace(super().predictor(part), blocks=part.blocks)

    def event(self, event: EventDesign) -> EventDesign:
        copied, chosen = super().event(event), event.spec.parsed.by_class
        ratios = map(_ratio, range(1, self.latent.classes) if chosen is None or () in chosen else ())
        return replace(copied, baseline=event.baseline, columns=(*ratios, *copied.columns))


@dataclass(frozen=True)
class StateLayout(MixtureLayout):
    """Its `mixture` gives each state's coefficients, and the odds of the states at the origin."""

    @staticmethod
    def copier(spec: ModelSpec, membership: Membership) -> Copier:
        return _StateCopier(spec, membership)

    def check(self) -> None:
        if not any(part in self.spec.predictors for part, _ in self._differing):
            raise ModelError("No marker differs between the latent states. Name some terms in by_state().")

    @property
    def _differing(self) -> list[Name]:
        return list(itertools.compress(self.single.coefficients, self.differs))

    @cached_property
    def _rates(self) -> dict[tuple[int, int], list[Name]]:
        return {
            (j, k): [(SWITCHING_PART, f"{c.name}[{j + 1} -> {k + 1}]") for c in self.membership.switching]
            for j, k in itertools.permutations(range(self.latent.classes), 2)
        }

    @cached_property
    def coefficients(self) -> list[Name]:
        return [*MixtureLayout.coefficients.func(self), *itertools.chain(*self._rates.values())]  # type: ignore[attr-defined]

    @cached_property
    def chain(self) -> Chain:
        states, zero = self.latent.classes, len(self.coefficients)
        rates = np.full((states, states, len(self.membership.switching)), zero, np.int32)
        for pair, names in self._rates.items():
            rates[pair] = [self.position[name] for name in names]
        ratios = [
            [self.position.get((event.name, _ratio(k).name), zero) if k else zero for event in self.events]
            for k in range(states)
        ]
        return Chain(self.mixture, rates, np.array(ratios, np.int32).reshape(states, len(self.events)))

    @property
    def rates(self) -> Int[Array, "pair column"]:
        return self.chain.rates[~np.eye(self.chain.states, dtype=bool)]

    @property
    def ratios(self) -> dict[str, Int[Array, " state-1"]]:
        """Of the events whose hazards have them."""
        each = zip(self.spec.events, self.chain.ratios[1:].T, strict=True)
        return {name: own for name, own in each if own[0] < len(self.coefficients)}

    @property
    def contrasts(self) -> list[int]:
        return [*self.mixture.membership.flat, *self.rates.flat, *itertools.chain(*self.ratios.values())]

    @property
    def chances(self) -> list[int]:
        return [*self.mixture.membership.flat, *self.rates.flat]

    def order(self, coefficients: Float[Array, " coefficient"]) -> Int[Array, " state"]:
        """From the lowest value of the first term that differs."""
        return np.argsort(self.chain.own(coefficients)[:, self.differs.argmax()], stable=True)

    def relabelled(self, free: Float[Array, " free"], order: Int[Array, " state"]) -> Float[Array, " free"]:
        moved = super().relabelled(free, order)
        moved[self.rates] = free[self.chain.rates[np.ix_(order, order)][~np.eye(len(order), dtype=bool)]]
        for own in self.ratios.values():
            ratios = np.append(0.0, free[own])[order]
            moved[own] = ratios[1:] - ratios[0]
        return moved
