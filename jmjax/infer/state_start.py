"""The start and rough information of a model with latent states."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, cast

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.columns import check_independent
from jmjax.data.layout import Layout, Name
from jmjax.data.state_layout import StateLayout
from jmjax.infer.blocks import BlockDiagonal
from jmjax.infer.mixture_start import MixtureStart
from jmjax.infer.scaling import Rough
from jmjax.infer.start import Start
from jmjax.kernels.arrays import Array
from jmjax.kernels.parameters import Parameters
from jmjax.runtime import collectives
from jmjax.spec.switching import SWITCHING_PART

# Of each subject's one switch in a usual follow-up, the share that the markers show.
SEEN = 0.5


@dataclass(frozen=True)
class StateStart(MixtureStart):
    """All states start alike, and a subject leaves theirs about once in a usual follow-up."""

    starts_a_class: ClassVar[int] = 3

    @classmethod
    def around(cls, single: Start) -> "StateStart":
        start = cast(StateStart, super().around(single))
        layout = start.layout
        check_independent(SWITCHING_PART, [c.name for c in layout.membership.switching], start.rates_gram)
        if layout.membership.near is None:
            start.point[layout.rates[:, 0]] = start.usual_log_rate
        return start

    @property
    def layout(self) -> StateLayout:
        return cast(StateLayout, super().layout)

    @cached_property
    def rates_gram(self) -> Float[Array, "column column"]:
        """The mean products of the columns of `switching=`."""
        columns = self.dataset.membership[-len(self.layout.membership.switching) :]
        return collectives.total(columns @ columns.T) / self.subjects

    @cached_property
    def usual_log_rate(self) -> float:
        followed = collectives.total(np.diff(self.dataset.timeline.bounds, axis=0).sum()) / self.subjects
        return float(-np.log((followed or 1.0) * (self.layout.chain.states - 1)))

    def shares(self, coefficients: Float[Array, " coefficient"]) -> Float[Array, " state"]:
        """A state that nobody starts in may be reached by many."""
        return (super().shares(coefficients) + 1 / self.layout.chain.states) / 2

    def order(self, coefficients: Float[Array, " coefficient"]) -> Int[Array, " state"]:
        return self.layout.order(coefficients)

    def spreads(self, parameters: Parameters) -> dict[Name, float]:
        """A state's indicator has that of equal shares."""
        layout, share = self.layout, 1 / self.layout.chain.states
        names = (layout.names[k] for own in layout.ratios.values() for k in own)
        return super().spreads(parameters) | dict.fromkeys(names, (share * (1 - share)) ** 0.5)

    def with_chain(
        self, form: Float[Array, "coefficient coefficient"], on_rates: float, on_ratios: dict[str, float]
    ) -> Float[Array, "coefficient coefficient"]:
        """A quadratic form, filled in with these weights. It is the same for every order of the states."""
        layout, form, states = self.layout, form.copy(), self.layout.chain.states
        for own in layout.rates:
            form[np.ix_(own, own)] = on_rates * self.rates_gram
        for name, own in layout.ratios.items():
            form[np.ix_(own, own)] = on_ratios[name] * (np.eye(states - 1) - 1 / states) / states
        return form

    def rough(self, layout: Layout, point: Float[Array, " free"]) -> Rough:
        rough, events = super().rough(layout, point), {m.part: float(m.events) for m in self.single.moments}
        switches = SEEN * self.subjects / len(self.layout.rates)
        whole = self.with_chain(BlockDiagonal(rough.parts).dense(), switches, events)
        edges = itertools.pairwise(np.cumsum([0, *map(len, rough.parts)]))
        return replace(rough, parts=[whole[a:b, a:b] for a, b in edges])
