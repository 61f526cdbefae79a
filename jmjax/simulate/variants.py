"""Drawing from a mixture: each subject's component and effects, and then that component's model.

A *variant* is a class and a group, which is all that the parameters depend on once the effects are drawn.
For a mixture, each subject's variant goes with them as a last row of `b`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.cohort import Cohort
from jmjax.data.design import Design
from jmjax.data.follow_up import FollowUp
from jmjax.data.mixture_layout import MixtureLayout
from jmjax.kernels.arrays import Array
from jmjax.kernels.parameters import Parameters
from jmjax.simulate.events import event_times


def covariance_root(covariance: Float[Array, "b b"]) -> Float[Array, "b b"]:
    sd = np.sqrt(np.diag(covariance))
    unit = np.where(sd > 0, sd, 1.0)
    values, vectors = np.linalg.eigh(covariance / unit / unit[:, None])
    return unit[:, None] * (vectors * np.sqrt(values.clip(0))) @ vectors.T


@dataclass(frozen=True)
class Truth:
    """The parameters that a cohort is drawn under."""

    parameters: Parameters

    @staticmethod
    def of(design: Design, parameters: Parameters, cohort: Cohort) -> "Truth":
        if design.membership is None:
            return Truth(parameters)
        mixture = cast(MixtureLayout, design.whole.layout).mixture
        stacked, means = mixture.each(parameters)
        each = [Parameters(*own) for own in zip(*stacked, strict=True)]
        logs = mixture.log_weights(parameters.coefficients, design.membership.read(cohort, design.evaluator))
        return _Mixed(
            each[0], each, means, np.exp(logs).cumsum(0), mixture.distribution.count, mixture.groups
        )

    def effects(self, who: Int[Array, " lane"], random: np.random.Generator) -> Float[Array, "b lane"]:
        root = covariance_root(self.parameters.covariance)
        return root @ random.standard_normal((len(root), len(who)))

    def given(
        self, b: Float[Array, "b lane"], draw: Callable[[Parameters, Array], Float[Array, "*any lane"]]
    ) -> Float[Array, "*any lane"]:
        """`draw(parameters, effects)`, under each lane's own parameters."""
        return draw(self.parameters, b)

    def at_visits(
        self, b: Float[Array, "b subject"], cohort: Cohort, draw: Callable[[Parameters, Array], Array]
    ) -> Float[Array, " visit"]:
        return self.given(b[:, cohort.subject], draw)

    def event_times(
        self,
        design: Design,
        cohort: Cohort,
        follow_up: FollowUp,
        b: Float[Array, "b lane"],
        random: np.random.Generator,
        roomy: bool = False,
    ) -> Float[Array, "event lane"]:
        return self.given(b, partial(event_times, design, cohort, follow_up, random=random, roomy=roomy))

    def states_at(self, b: Float[Array, "b subject"], cohort: Cohort) -> Int[Array, " visit"] | None:
        """The latent ones."""
        return None

    def classes(self, b: Float[Array, "b lane"]) -> Int[Array, " lane"]:
        return np.zeros(b.shape[1], int)


@dataclass(frozen=True)
class _Mixed(Truth):
    """`parameters` are any one component's, for the terms that no class has to itself."""

    components: list[Parameters]
    means: Float[Array, "component b"]
    # Each subject's chance of the components up to each.
    levels: Float[Array, "component subject"]
    normals: int
    groups: int

    def effects(self, who: Int[Array, " lane"], random: np.random.Generator) -> Float[Array, "b+1 lane"]:
        component = (self.levels[:, who] < random.uniform(size=len(who)) * self.levels[-1, who]).sum(0)
        b = np.vstack([self.means[component].T, component // self.normals])
        for k in np.unique(component):
            lanes = np.flatnonzero(component == k)
            b[:-1, lanes] += Truth(self.components[k]).effects(lanes, random)
        return b

    def given(
        self, b: Float[Array, "b+1 lane"], draw: Callable[[Parameters, Array], Float[Array, "*any lane"]]
    ) -> Float[Array, "*any lane"]:
        found: Any = 0
        for variant in np.unique(b[-1]).astype(int):
            own = b[-1] == variant
            found = np.where(own, draw(self.components[variant * self.normals], b[:-1] * own), found)
        return found if b.shape[1] else draw(self.parameters, b[:-1])

    def classes(self, b: Float[Array, "b+1 lane"]) -> Int[Array, " lane"]:
        return b[-1].astype(int) // self.groups
