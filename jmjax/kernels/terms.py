"""The two things that a part of the model can contribute to a subject's likelihood."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float

from jmjax.kernels.arrays import Array, sum_rows


class GaussianFactor(eqx.Module):
    """A likelihood that is Gaussian in `b`, as one pseudo-observation per random effect.

    Within each block, `residual ~ Normal(root @ effects, noise)`, where `effects = selection @ b`. This
    square-root form of precision and shift needs no inverse of the covariance, which may be singular.
    """

    selection: Float[Array, "block effect b"]
    root: Float[Array, "block effect effect subject"]
    residual: Float[Array, "block effect subject"]
    noise: Float[Array, " block"]
    # Everything in the log density but -(residual**2 / noise + log(noise)) / 2.
    constant: Float[Array, " subject"]

    def observe(self, b: Float[Array, "k b subject"]) -> Float[Array, "k block effect subject"]:
        effects = jnp.einsum("meb,kbs->kmes", self.selection, b)
        return (self.root * effects[:, :, None]).sum(3)

    def log_density(self, b: Float[Array, "b subject"]) -> Float[Array, " subject"]:
        noise = self.noise[:, None, None]
        misfit = (self.residual - self.observe(b[None])[0]) ** 2 / noise + jnp.log(noise)
        return self.constant - misfit.sum((0, 1)) / 2


class RowDensity(eqx.Module):
    @abc.abstractmethod
    def __call__(self, predictor: Float[Array, "*node row subject"]) -> Float[Array, "*node row subject"]: ...


class NumericalTerm(eqx.Module):
    """A likelihood left for numerical integration: a sum over rows of `density(offset + loading @ u)`."""

    offset: Float[Array, "row subject"]
    loading: Float[Array, "u row subject"]
    density: RowDensity

    def predictor(self, u: Float[Array, "*node u subject"]) -> Float[Array, "*node row subject"]:
        return self.offset + (self.loading * u[..., None, :]).sum(-3)

    def log_density(self, u: Float[Array, "*node u subject"]) -> Float[Array, "*node subject"]:
        return sum_rows(self.density(self.predictor(u)))

    def substitute(
        self, centre: Float[Array, "u subject"], root: Float[Array, "u z subject"]
    ) -> "NumericalTerm":
        """The same term as a function of `z`, where `u = centre + root @ z`."""
        loading = (self.loading[:, None] * root[:, :, None]).sum(0)
        return NumericalTerm(self.predictor(centre), loading, self.density)

    def expand(
        self, u: Float[Array, "u subject"]
    ) -> tuple[Float[Array, " subject"], Float[Array, "u subject"], Float[Array, "u u subject"]]:
        """The log density with its gradient and Hessian."""
        predictor = self.predictor(u)
        ones = jnp.ones_like(predictor)
        (value, first), (_, second) = jax.jvp(
            lambda at: jax.jvp(self.density, (at,), (ones,)), (predictor,), (ones,)
        )
        hessian = sum_rows(self.loading[:, None] * self.loading * second)
        return sum_rows(value), sum_rows(self.loading * first), hessian
