"""Marker families. Each declares its support, its density and where fitting starts."""

import abc
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jmjax.kernels.arrays import Array, finite_exp, namespace
from jmjax.kernels.curves import horner


@jax.custom_jvp
def softplus(x: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
    """`log(1 + exp(x))` by the series for atanh, exact to rounding. JAX 0.10's logarithm is slow."""
    small = jnp.exp(-abs(x))
    ratio = small / (2 + small)
    return jnp.maximum(x, 0) + ratio * horner([2 / (2 * k + 1) for k in range(16)], ratio**2)


softplus.defjvps(lambda change, _, x: change * jax.nn.sigmoid(x))


class Family(eqx.Module):
    link: eqx.AbstractClassVar[str]
    support: eqx.AbstractClassVar[str]
    discrete: ClassVar[bool] = False

    @abc.abstractmethod
    def allows(self, y: Float[Array, " visit"]) -> Bool[Array, " visit"]: ...

    @abc.abstractmethod
    def linearise(self, y: Float[Array, " visit"]) -> tuple[Float[Array, " visit"], float | None]:
        """A Gaussian stand-in for starting: a response on the link scale, and its noise variance if known."""

    @abc.abstractmethod
    def mean(self, predictor: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
        """The inverse link."""

    def mean_over(self, centre: Float[Array, "*rows"], sd: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
        """The mean when the predictor is normal."""
        nodes = np.linspace(-6, 6, 49)
        weights = np.exp(-(nodes**2) / 2)
        return sum(
            w * self.mean(centre + x * sd) for x, w in zip(nodes, weights / weights.sum(), strict=True)
        )

    @abc.abstractmethod
    def quantile(
        self, probability: Float[Array, "*rows"], mean: Float[Array, "*rows"], sigma: Float[Array, "*rows"]
    ) -> Float[Array, "*rows"]:
        """Of a measurement. A family without `sigma` ignores it."""

    def prior_unit(self, linearised: Float[Array, " visit"]) -> float:
        """A large change on the link scale, in which default priors are measured."""
        return float(linearised.std())


class Gaussian(Family):
    """Integrated exactly; `kernels.markers.GaussianMarkers` holds its density."""

    link: ClassVar[str] = "identity"
    support: ClassVar[str] = "a finite number"

    def allows(self, y: Float[Array, " visit"]) -> Bool[Array, " visit"]:
        return np.isfinite(y)

    def linearise(self, y: Float[Array, " visit"]) -> tuple[Float[Array, " visit"], None]:
        return y, None

    def mean(self, predictor: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
        return predictor

    def mean_over(self, centre: Float[Array, "*rows"], sd: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
        return centre

    def quantile(
        self, probability: Float[Array, "*rows"], mean: Float[Array, "*rows"], sigma: Float[Array, "*rows"]
    ) -> Float[Array, "*rows"]:
        from scipy.special import ndtri

        return mean + sigma * ndtri(probability)


class NumericalFamily(Family):
    """A family left for numerical integration. Its log density is `log_kernel + log_constant`."""

    @abc.abstractmethod
    def log_kernel(
        self, y: Float[Array, "*rows"], predictor: Float[Array, "*rows"]
    ) -> Float[Array, "*rows"]: ...

    @abc.abstractmethod
    def log_constant(self, y: Float[Array, " visit"]) -> Float[Array, " visit"]:
        """The part with no parameter in it, summed once on the host."""

    @abc.abstractmethod
    def variance(self, mean: Float[Array, "*rows"]) -> Float[Array, "*rows"]: ...


class Bernoulli(NumericalFamily):
    link: ClassVar[str] = "logit"
    support: ClassVar[str] = "0 or 1"
    discrete: ClassVar[bool] = True

    def allows(self, y: Float[Array, " visit"]) -> Bool[Array, " visit"]:
        return (y == 0) | (y == 1)

    def linearise(self, y: Float[Array, " visit"]) -> tuple[Float[Array, " visit"], float]:
        mean = y.mean()
        weight = mean * (1 - mean)
        return np.log(mean / (1 - mean)) + (y - mean) / max(weight, 0.15), 1 / weight

    def mean(self, predictor: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
        return 1 / (1 + finite_exp(-predictor))

    def quantile(
        self, probability: Float[Array, "*rows"], mean: Float[Array, "*rows"], sigma: Float[Array, "*rows"]
    ) -> Float[Array, "*rows"]:
        return 1.0 * (probability > 1 - mean)

    def prior_unit(self, linearised: Float[Array, " visit"]) -> float:
        """The standard deviation of the logistic noise that the link implies."""
        return np.pi / 3**0.5

    def log_kernel(self, y: Float[Array, "*rows"], predictor: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
        return y * predictor - (
            np.logaddexp(0, predictor) if namespace(predictor) is np else softplus(predictor)
        )

    def log_constant(self, y: Float[Array, " visit"]) -> Float[Array, " visit"]:
        return np.zeros_like(y)

    def variance(self, mean: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
        return mean * (1 - mean)


class Poisson(NumericalFamily):
    link: ClassVar[str] = "log"
    support: ClassVar[str] = "a whole number, 0 or more"
    discrete: ClassVar[bool] = True

    def allows(self, y: Float[Array, " visit"]) -> Bool[Array, " visit"]:
        return np.isfinite(y) & (y >= 0) & (y == np.round(y))

    def linearise(self, y: Float[Array, " visit"]) -> tuple[Float[Array, " visit"], float]:
        return np.log(y + min(y.mean(), 0.5)), 1 / y.mean()

    def mean(self, predictor: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
        return finite_exp(predictor)

    def mean_over(self, centre: Float[Array, "*rows"], sd: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
        return finite_exp(centre + sd**2 / 2)

    def quantile(
        self, probability: Float[Array, "*rows"], mean: Float[Array, "*rows"], sigma: Float[Array, "*rows"]
    ) -> Float[Array, "*rows"]:
        from scipy.special import pdtrik

        # Past this, a count's own noise is lost in rounding.
        return np.ceil(np.where(mean < 1e9, pdtrik(probability, np.minimum(mean, 1e9)), mean))

    def prior_unit(self, linearised: Float[Array, " visit"]) -> float:
        return max(float(linearised.std()), 1.0)

    def log_kernel(self, y: Float[Array, "*rows"], predictor: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
        return y * predictor - finite_exp(predictor)

    def log_constant(self, y: Float[Array, " visit"]) -> Float[Array, " visit"]:
        from scipy.special import gammaln

        return -gammaln(y + 1)

    def variance(self, mean: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
        return mean


FAMILIES: dict[str, Family] = {"gaussian": Gaussian(), "bernoulli": Bernoulli(), "poisson": Poisson()}
