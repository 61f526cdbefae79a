"""A mixture's parameters for predictions: the ordinary model's draws, once for each component."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.design import Design
from jmjax.data.mixture_layout import MixtureLayout
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.parameters import Parameters
from jmjax.kernels.structured import block_diagonal
from jmjax.predict.belief import Belief, Draws, SwitchingBelief
from jmjax.predict.conditional import BLOCK
from jmjax.predict.summaries import Drawn
from jmjax.spec.switching import has_states


@dataclass(frozen=True)
class Mixed:
    """It stands in for `Draws`."""

    layout: MixtureLayout
    whole: Draws
    # The components in view, which are all of them or one class's.
    chosen: Int[Array, " component"]

    @cached_property
    def components(self) -> list[Draws]:
        mixture, factor = self.layout.mixture, self.whole.factor
        coefficients, means, scales, added = mixture.components(self.whole.coefficients)
        factors = factor[:, None] if self.layout.rank else mixture.cut(factor)

        def component(k: int) -> Draws:
            own = factors[:, mixture.indices[3, k]] * scales[:, k, None, None]
            if added is not None:
                own = np.matrix_transpose(np.linalg.qr(np.concatenate([own.mT, added[:, k, None]], 1), "r"))
                own = own * np.where(np.diagonal(own, 0, 1, 2) < 0, -1, 1)[:, None]
            roots = (structure.root(coefficients[:, k, terms]) for structure, terms in mixture.blocks)
            return Draws(
                coefficients[:, k],
                block_diagonal(own, *roots, *mixture.copies.of(own)),
                mixture.padded(means[:, k]),
            )

        return [*map(component, self.chosen)]

    def log_weights(self, rows: Float[Array, "row subject"]) -> Float[Array, "draw component subject"]:
        return self.layout.mixture.log_weights(self.whole.coefficients, rows)[:, self.chosen]

    def joined(self, each: list[Drawn], rows: Float[Array, "row lane"]) -> Drawn:
        """The components' draws as one sample. Every draw of the parameters keeps its share of the weight."""
        from scipy.special import log_softmax

        blocks = len(each[0][0]) // BLOCK
        log_weights, output, evidence = (
            np.array([np.concatenate([own[k] for own in rounds])[:blocks] for _, rounds in each])
            for k in range(3)
        )
        log_weights += log_softmax(evidence + self.log_weights(rows).swapaxes(0, 1), 0)[:, :, None]
        coefficients = np.concatenate([own for own, _ in each])
        return coefficients, [(np.concatenate(log_weights), np.concatenate(output))]

    @property
    def coefficients(self) -> Float[Array, "draw coefficient"]:
        """The ordinary model's, if they are the same for all the components in view."""
        if self.layout.differs.any() and np.ptp(self.layout.mixture.indices[0, self.chosen]):
            raise ModelError("This is not available for a model with latent classes.")
        return self.components[0].coefficients

    @property
    def parameters(self) -> Parameters:
        return self.whole.parameters

    def __len__(self) -> int:
        return len(self.whole)

    def __getitem__(self, chosen: Array) -> "Mixed":
        return replace(self, whole=self.whole[chosen])


@dataclass(frozen=True)
class MixedBelief(Belief):
    """Its design is the ordinary model's. `whole` knows the parameters."""

    whole: Belief
    # The class in view, if only one is.
    only: int | None = None

    def _mixed(self, draws: Draws) -> Any:
        layout = cast(MixtureLayout, self.whole.design.layout)
        classes = layout.mixture.indices[0]
        return Mixed(layout, draws, np.flatnonzero((self.only is None) | (classes == self.only)))

    @property
    def best(self) -> Draws | None:
        return None if self.whole.best is None else self.centre

    @cached_property
    def centre(self) -> Draws:
        return self._mixed(self.whole.centre)

    def _draw(self, count: int) -> Draws:
        return self._mixed(self.whole.draws(count))


def ordinary(belief: Belief) -> Belief:
    """For a result's belief, one whose design reads data."""
    design: Design = belief.design
    if has_states(design.spec.latent):
        return SwitchingBelief(design.single, belief, informed=belief.informed)
    return (
        belief if design.membership is None else MixedBelief(design.single, belief, informed=belief.informed)
    )


def by_class(belief: Belief) -> Iterator[Belief]:
    assert isinstance(belief, MixedBelief) and belief.design.spec.latent is not None
    return (replace(belief, only=k, _made={}) for k in range(belief.design.spec.latent.classes))


def has_ratios(design: Design) -> bool:
    """Whether each hazard's mean predictor is what it would be in an ordinary model."""
    latent = design.spec.latent
    return latent is None or not (latent.has_terms or any(event.bends for event in design.layout.events))


def components(draws: Draws | Mixed) -> list[Draws]:
    return draws.components if isinstance(draws, Mixed) else [draws]


def weighed(draws: Draws | Mixed, rows: Array) -> Iterator[tuple[Draws, Float[Array, "draw #subject"]]]:
    """Each component's draws, and each subject's chance of it. `rows` are a data set's membership."""
    if isinstance(draws, Draws):
        return iter([(draws, np.ones((len(draws), 1)))])
    return zip(draws.components, np.exp(draws.log_weights(rows)).swapaxes(0, 1), strict=True)
