"""The centres' effects as a sampler moves them, standardised as `integrate.standard` does a subject's.

Each centre's likelihood is frozen as a quadratic whose slope follows the coefficients. Only the change of
variables is approximate: the density is exact.
"""

from __future__ import annotations

from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float, Int

from jmjax.data.design import Dataset
from jmjax.data.reporting import Standardised
from jmjax.infer.centres.gaussian import times, without_upward
from jmjax.infer.centres.likelihood import OverCentres
from jmjax.infer.search import Search
from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.given_centres import GivenCentres
from jmjax.kernels.joint import Batch, JointKernel, Parameters

# In rough standard errors.
STEP = 0.02
# The share of their variance that is left while the subjects' terms are frozen, which divides by it.
NEARLY_KNOWN = 1e-6


class StandardCentres(eqx.Module):
    """The effects are standard normals, mixed across centres by `roots` and within each by the factor."""

    span: tuple[int, int] = eqx.field(static=True)
    # For what is integrated given them.
    kernel: GivenCentres
    roots: Float[Array, "effect member member"]
    # The quadratic, after the roots. Its slope is linear in the coefficients, the last of which is 1.
    curvature: Float[Array, "batch member effect member effect"]
    slope: Float[Array, "batch member effect coefficient"]
    mode: Float[Array, "centre effect"]

    @classmethod
    def blank(cls, dataset: Dataset, kernel: JointKernel) -> "StandardCentres":
        """In the shapes that `at` will give."""
        layout, count = dataset.design.layout, len(dataset.centres.labels)
        own, effects = layout.centre_effects, len(layout.centre_columns)
        members = count if layout.spec.neighbours else 1
        leading = (count // members, members, effects)
        return cls(
            (own.start, own.stop),
            GivenCentres.of(kernel, own),
            np.zeros((effects, members, members)),
            np.zeros((*leading, members, effects)),
            np.zeros((*leading, len(layout.coefficients) + 1)),
            np.zeros((count, effects)),
        )

    def at(self, search: Search) -> "StandardCentres":
        likelihood, free, count = search.likelihood, search.free, len(search.layout.coefficients)
        assert isinstance(likelihood, OverCentres)
        units, roots, accuracy = likelihood.units, likelihood.dependence.roots, search.objective.accuracy
        curvature = without_upward(likelihood.integral_at(free, accuracy).posterior.curvature)
        steps = STEP * search.start.rough(search.layout, free).scale.sizes[:count]
        points = free + np.vstack([0 * free, np.eye(count, len(free)) * steps[:, None]])
        reached = [mode.reached for mode in likelihood.modes(points, accuracy)]
        here, *moved = ((pull + times(curvature, effects)) / units for pull, effects in reached)
        changes = (np.stack(moved, -1) - here[..., None]) / steps
        slope = np.dstack([changes, here - changes @ free[:count]]).reshape(self.slope.shape)
        curvature = (curvature / np.outer(units, units)).reshape(*slope.shape[:3], -1)
        rooted = (roots.transpose(1, 0, 2)[None, :, None] * curvature[..., None]).swapaxes(3, 4)
        return replace(
            self,
            roots=roots,
            curvature=np.einsum("aji,njakb->niakb", roots, rooted, optimize=True),
            slope=np.einsum("aji,njat->niat", roots, slope, optimize=True),
            mode=reached[0][1] * units,
        )

    @property
    def size(self) -> int:
        return self.mode.size

    def __call__(
        self, point: Standardised, z: Float[Array, " size"]
    ) -> tuple[Float[Array, "centre effect"], Float[Array, ""]]:
        """The effects, and the log density of `z` under their prior."""
        # They come last among the effects that the factor covers.
        factor, batches = point.factor[slice(*self.span), -len(self.roots) :], len(self.slope)
        size = self.size // batches
        curvature = jnp.einsum("ab,niakc,cd->nibkd", factor, self.curvature, factor)
        root = jnp.linalg.cholesky(np.eye(size) + curvature.reshape(batches, size, size))
        slope = (self.slope @ jnp.append(point.coefficients, 1.0) @ factor).reshape(batches, size, 1)
        whitened = solve_triangular(root, slope, lower=True) + z.reshape(slope.shape)
        standard = solve_triangular(root, whitened, lower=True, trans=1).reshape(self.slope.shape[:3])
        effects = jnp.einsum("aik,nka->nia", self.roots, standard @ factor.T).reshape(self.mode.shape)
        return effects, -(standard**2).sum() / 2 - jnp.log(jnp.diagonal(root, 0, 1, 2)).sum()

    def given(self, parameters: Parameters, left: float = 0.0) -> Parameters:
        """With only this share of the centres' variance."""
        kept = np.ones(len(parameters.covariance))
        kept[slice(*self.span)] = left
        return parameters._replace(covariance=parameters.covariance * kept)

    def placed(
        self, batch: Batch, effects: Float[Array, "centre effect"], of_centre: Int[Array, " lane"]
    ) -> Batch:
        around = self.span[0], len(batch.prior_mean) - self.span[1]
        own = effects[of_centre].T
        return replace(batch, prior_mean=namespace(own).pad(own, (around, (0, 0))))
