"""A mixture's start and rough information, from those of the ordinary model that it mixes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, cast

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.columns import check_independent
from jmjax.data.design import Dataset
from jmjax.data.layout import Layout, Name
from jmjax.data.mixture_layout import MixtureLayout
from jmjax.data.moments import MixedMoments
from jmjax.infer.blocks import BlockDiagonal
from jmjax.infer.inversion import inverse
from jmjax.infer.scaling import Rough
from jmjax.infer.start import Start, free_vector
from jmjax.kernels.arrays import Array
from jmjax.kernels.parameters import Parameters
from jmjax.runtime import collectives
from jmjax.spec.latent import CLASS_PART

# Steps are scaled as if each class had at least this share.
LEAST_SHARE = 0.02
# Of what a subject tells of the effects' mean, the share that is told of their skew.
SKEW_INFORMATION = 0.1


def starting(dataset: Dataset) -> Start:
    single = Start.of(dataset)
    if dataset.switches:
        from jmjax.infer.state_start import StateStart

        return StateStart.around(single)
    return single if dataset.design.membership is None else MixtureStart.around(single)


@dataclass(frozen=True)
class MixtureStart(Start):
    """All classes start alike. `single` is the ordinary model's start, and has the hazards' moments."""

    single: Start
    starts_a_class: ClassVar[int] = 10

    @classmethod
    def around(cls, single: Start) -> "MixtureStart":
        whole = cast(MixtureLayout, single.dataset.design.whole.layout)
        point = whole.membership.near
        if point is None:
            point = tied(whole, single.layout.parameters(single.point))
        same: dict[str, Any] = {own.name: getattr(single, own.name) for own in fields(single)}
        start = cls(**{**same, "moments": (), "point": point}, single=single)
        check_independent(CLASS_PART, [column.name for column in whole.membership.columns], start.gram)
        return start

    @property
    def layout(self) -> MixtureLayout:
        return cast(MixtureLayout, self.dataset.design.whole.layout)

    @cached_property
    def gram(self) -> Float[Array, "column column"]:
        """The mean products of the columns of membership."""
        columns = self.dataset.membership[: len(self.layout.membership.columns)]
        return collectives.total(columns @ columns.T) / self.subjects

    @property
    def variances(self) -> Float[Array, " b"]:
        return np.diag(self.layout.spread(np.diag(self.single.variances)))

    @cached_property
    def by_moments(self) -> tuple[Float[Array, "b column"], Float[Array, " b"]]:
        (factor, seen), layout = self.single.by_moments, self.layout
        return factor if layout.rank else layout.spread(factor), np.diag(layout.spread(np.diag(seen)))

    def shares(self, coefficients: Float[Array, " coefficient"]) -> Float[Array, " class"]:
        logs = self.layout.mixture.log_shares(coefficients, self.dataset.membership)
        return collectives.total(np.exp(logs).sum(1)) / self.subjects

    def order(self, coefficients: Float[Array, " coefficient"]) -> Int[Array, " class"]:
        """The one in which they are reported."""
        return np.argsort(-self.shares(coefficients), stable=True)

    def pooled(self, parameters: Parameters) -> Float[Array, " single"]:
        """The ordinary model's free vector for a typical class."""
        mixture, single = self.layout.mixture, self.layout.single
        coefficients = self.shares(parameters.coefficients) @ parameters.coefficients[mixture.coefficients]
        # Mass points have no variance, and another may have vanished.
        floor = np.diag(self.single.variances) * (1e-4 if self.layout.estimated else 1)
        return free_vector(single, coefficients, mixture.cut(parameters.covariance).mean(0) + floor)

    def spreads(self, parameters: Parameters) -> dict[Name, float]:
        """Subjects differ by their components too. Latent states count by their shares at the origin."""
        layout = self.layout
        logs = layout.mixture.log_weights(parameters.coefficients, self.dataset.membership)
        weights = collectives.total(np.exp(logs).sum(1)) / self.subjects
        mixed = tuple(MixedMoments.of(own, layout.mixture, weights) for own in self.single.moments)
        found = replace(self.single, moments=mixed).spreads(parameters)
        copies = layout.mixture.coefficients.T
        return {
            layout.names[k]: sd for name, sd in found.items() for k in copies[layout.single.position[name]]
        }

    def rough(self, layout: Layout, point: Float[Array, " free"]) -> Rough:
        """As if each subject's class were known."""
        assert isinstance(layout, MixtureLayout)
        mixture, parameters = layout.mixture, layout.parameters(point)
        one = self.single.rough(layout.single, self.pooled(parameters))
        shares = np.maximum(self.shares(parameters.coefficients), LEAST_SHARE)
        shares = shares / shares.sum()
        on_means = self.subjects * inverse(one.seen)[np.ix_(mixture.shifted, mixture.shifted)]
        between = (np.diag(shares) - np.outer(shares, shares))[:-1, :-1]
        on_terms = self.subjects * np.diag(
            [layout.constants[layout.names[k]].information for k in mixture.terms]
        )
        information = over_classes(
            layout,
            BlockDiagonal(one.parts).dense(),
            shares,
            np.kron(between, self.subjects * self.gram),
            np.kron(between, on_means),
            SKEW_INFORMATION * on_means if is_skewed(layout) else on_terms,
        )
        sizes = [len(list(same)) for _, same in itertools.groupby(part for part, _ in layout.coefficients)]
        blocks = [information[a:b, a:b] for a, b in itertools.pairwise(np.cumsum([0, *sizes]))]
        mimics = np.zeros((layout.estimated, len(information)))
        each = self.subjects // len(mixture.effects)
        return Rough(
            layout,
            blocks,
            layout.factor(point),
            layout.spread(one.seen),
            mimics,
            each,
            np.full(layout.estimated, each),
        )


def is_skewed(layout: MixtureLayout) -> bool:
    return layout.latent.distribution == "skew_normal"


def tied(layout: MixtureLayout, ordinary: Parameters) -> Float[Array, " free"]:
    """The free vector at which every class has the ordinary model's parameters."""
    mixture, size = layout.mixture, layout.single.estimated
    coefficients = np.zeros(len(layout.coefficients))
    coefficients[mixture.coefficients] = ordinary.coefficients
    coefficients[mixture.terms] = [layout.constants[layout.names[k]].usual for k in mixture.terms]
    return free_vector(layout, coefficients, layout.spread(ordinary.covariance[:size, :size]))


def over_classes(
    layout: MixtureLayout, ordinary: Float[Array, "own own"], shares: Float[Array, " class"], *added: Array
) -> Float[Array, "coefficient coefficient"]:
    """A quadratic form, averaged over the classes. `added` are on membership, shifts and the distribution."""
    mixture, whole = layout.mixture, np.zeros((len(layout.coefficients),) * 2)
    for own, share in zip(mixture.coefficients, shares, strict=True):
        whole[np.ix_(own, own)] += share * ordinary
    for own, block in zip((mixture.membership, mixture.shifts, mixture.terms), added, strict=True):
        if own.size:
            whole[np.ix_(own.ravel(), own.ravel())] = block
    return whole
