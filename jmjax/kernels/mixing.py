"""Distributions of the random effects, each as normals that are shifted or scaled. Under NumPy or JAX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, HostModule, namespace
from jmjax.kernels.families import Parameter

DF = Parameter("log", np.log(8), 1.0, 0.05, limit=1e4)
# The normals that make up a half-normal: how many, the gap between the first two, the rate at which the gaps
# grow, and each one's standard deviation beside its gap.
SKEW_NORMALS, FIRST_GAP, GROWTH, OVERLAP = 32, 0.005, 0.23, 0.75


class Normals(NamedTuple):
    # Up to a constant.
    log_weights: Float[Array, "*#draw normal"]
    means: Float[Array, "*#draw #normal #b"]
    # Of the standard deviations.
    scales: Float[Array, "*#draw #normal"]
    # A further column of the covariance's factor.
    added: Float[Array, "*draw normal b"] | None = None


class Distribution(HostModule):
    """The normal. Every distribution has mean zero, so the fixed effects stay the population's."""

    effects: int = eqx.field(static=True)
    # Whether each latent class has a mean of its own, whether that is all, and how many classes are usual.
    has_shifts: ClassVar[bool] = False
    is_discrete: ClassVar[bool] = False
    classes: ClassVar[int | None] = None

    @property
    def count(self) -> int:
        return 1

    def terms(self, labels: Sequence[str]) -> dict[str, Parameter]:
        return {}

    def normals(self, terms: Float[Array, "*draw term"]) -> Normals:
        return Normals(np.zeros(1), np.zeros((1, 1)), np.ones(1))

    def covariance(self, terms: Float[Array, " term"], normal: Float[Array, "b b"]) -> Float[Array, "b b"]:
        """Given its terms as they are reported, and the covariance of its normal part."""
        return normal


class StudentT(Distribution):
    """A normal whose precision is gamma, by the trapezoid rule in its logarithm.

    The step is the standard deviation that exactly known effects would leave, which makes it good to 1e-5.
    """

    @property
    def _steps(self) -> Float[Array, " normal"]:
        stretch = np.sqrt((4 + self.effects) / 6)
        return np.arange(-np.ceil(14 * stretch), np.ceil(4.3 * stretch) + 1)

    @property
    def count(self) -> int:
        return len(self._steps)

    def terms(self, labels: Sequence[str]) -> dict[str, Parameter]:
        return {"df": DF}

    def normals(self, terms: Float[Array, "*draw term"]) -> Normals:
        xp = namespace(terms)
        df = xp.exp(DF.levelled(terms))
        logs = xp.sqrt(2 / (df + self.effects)) * self._steps
        return Normals(df / 2 * (logs - xp.expm1(logs)), np.zeros((1, 1)), xp.exp(-logs / 2))

    def covariance(self, terms: Float[Array, " term"], normal: Float[Array, "b b"]) -> Float[Array, "b b"]:
        df = terms[0]
        return normal * df / (df - 2) if df > 2 else np.where(normal == 0, 0.0, np.copysign(np.inf, normal))


class SkewNormal(Distribution):
    """Azzalini and Dalla Valle's: a normal, plus `skew` times a centred half-normal.

    The half-normal is a sum of overlapping normals that narrow towards its edge. Points without width would
    show through wherever the normal part is small, and a fit would use the gaps between them.
    """

    @property
    def count(self) -> int:
        return SKEW_NORMALS

    def terms(self, labels: Sequence[str]) -> dict[str, Parameter]:
        return {f"skew({label})": Parameter() for label in labels}

    def normals(self, terms: Float[Array, "*draw term"]) -> Normals:
        steps = GROWTH * (np.arange(SKEW_NORMALS) + 0.5)
        places, gaps = FIRST_GAP * np.sinh(steps) / GROWTH, FIRST_GAP * np.cosh(steps)
        # These normals add up to a step at zero. Each is then multiplied by the standard normal.
        total = 1 + (OVERLAP * gaps) ** 2
        weights, means = gaps * np.exp(-(places**2) / total / 2) / np.sqrt(total), places / total
        means, skew = means - weights @ means / weights.sum(), terms[..., None, :]
        return Normals(
            np.log(weights), means[:, None] * skew, np.ones(1), np.sqrt(1 - 1 / total)[:, None] * skew
        )

    def covariance(self, terms: Float[Array, " term"], normal: Float[Array, "b b"]) -> Float[Array, "b b"]:
        return normal + (1 - 2 / np.pi) * np.outer(terms, terms)


class NormalMixture(Distribution):
    has_shifts = True


class DirichletProcess(NormalMixture):
    """Its prior empties the components that the data do not need."""

    classes = 8


class MassPoints(NormalMixture):
    is_discrete = True


DISTRIBUTIONS: dict[str, type[Distribution]] = {
    "normal": Distribution,
    "student_t": StudentT,
    "skew_normal": SkewNormal,
    "mixture": NormalMixture,
    "mass_points": MassPoints,
    "dirichlet_process": DirichletProcess,
}
