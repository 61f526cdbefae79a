"""What a family of markers declares.

Its methods take `predictors`: one array for each parameter, on its link scale, the location first. They
broadcast against one another.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float

from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array, HostModule, namespace
from jmjax.kernels.host import on_host
from jmjax.kernels.links import LINKS
from jmjax.kernels.special import slight, softplus
from jmjax.runtime.precision import float64, tracing

# What a NumPyro distribution may lack, by its name there.
NEEDS = {
    "cdf": "Limits need",
    "icdf": "The residuals of a marker with limits need",
    "mean": "Predictions need",
    "variance": "Residuals need",
}


class Parameter(NamedTuple):
    link: str = "identity"
    # On the link scale: a usual value, at which fitting starts, and how far from it a prior should reach.
    usual: float = 0.0
    spread: float = 1.0
    # Roughly, one measurement's Fisher information on the link scale.
    information: float = 1.0
    # It is in the unit of the location's predictor, as a standard deviation is.
    is_scale: bool = False
    # It is no unknown, but read from the data as the `Marker` argument of its name says.
    is_known: bool = False
    # What is reported is its sum with those before it that have this mark, so that they rise.
    adds_to_last: bool = False
    # It adds to a threshold, which holds its level. Its formula is `nonproportional=`.
    shifts_threshold: bool = False
    # The likelihood is flat in it at 0, so it starts away from there, on the side of the residuals' skew.
    follows_skew: bool = False
    other_links: tuple[str, ...] = ()
    # By this value the family is a simpler one for any data, and further on its density would lose digits.
    limit: float = np.inf

    def levelled(self, log_value: Array) -> Array:
        return log_value - softplus(3 * (log_value - np.log(self.limit))) / 3


class Family(HostModule):
    """A marker's distribution. Give a subclass `parameters` and `distribution`, and pass it to `register`."""

    # The location first. A link's name stands for `Parameter(link)`.
    parameters: ClassVar[Mapping[str, Parameter | str]]
    support: ClassVar[str] = "a finite number"
    discrete: ClassVar[bool] = False
    # In the location's predictor.
    log_concave: ClassVar[bool] = False
    # The location's inverse link is the mean, whatever the other parameters are.
    location_is_mean: ClassVar[bool] = False

    # Values that have a chance of their own, beside the rest of the distribution.
    masses: ClassVar[tuple[float, ...]] = ()
    # A value in its support, for padding.
    filler: ClassVar[float] = 1.0

    # Those that a marker chose, by parameter.
    chosen_links: tuple[tuple[str, str], ...] = eqx.field(static=True, default=(), kw_only=True)

    def declared(self) -> Mapping[str, Parameter | str]:
        """For a family whose parameters depend on its fields."""
        return self.parameters

    @property
    def roles(self) -> dict[str, Parameter]:
        """`parameters`, each with the link in use."""
        declared = {name: Parameter(p) if isinstance(p, str) else p for name, p in self.declared().items()}
        return declared | {name: declared[name]._replace(link=link) for name, link in self.chosen_links}

    @property
    def link(self) -> str:
        return next(iter(self.roles.values())).link

    def values(self, *predictors: Array) -> list[Array]:
        """The parameters on their own scales."""
        return [LINKS[p.link].inverse(x) for p, x in zip(self.roles.values(), predictors, strict=True)]

    def distribution(self, *values: Array) -> Any:
        """A NumPyro distribution, from which the other methods follow unless they are given."""
        raise NotImplementedError

    def _ask(self, name: str, predictors: Sequence[Array], *arguments: Array) -> Array:
        """An attribute or method of the NumPyro distribution. NumPy arrays give a NumPy array."""
        with tracing([getattr(x, "dtype", None) for x in (*predictors, *arguments)]):
            law = self.distribution(*self.values(*predictors))
            try:
                found = getattr(law, name)(*arguments) if arguments else getattr(law, name)
            except (NotImplementedError, ImportError) as error:
                raise ModelError(
                    f"{NEEDS.get(name, 'A family needs')} its distribution's {name}, which that of "
                    f"{type(self).__name__} lacks. Write it in a subclass of {type(law).__name__}."
                ) from error
        return np.asarray(found) if namespace(*predictors, *arguments) is np else found

    def _at(
        self, name: str, predictors: Sequence[Array], rows: Float[Array, "*rows"]
    ) -> Float[Array, "*rows"]:
        """As `_ask`, for a method that the host calls on arrays of many shapes."""
        if namespace(*predictors, rows) is np:
            # A user's own method may be in SciPy, which cannot be compiled.
            with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
                return on_host(_method(name), self, (rows, *predictors))
        return self._ask(name, predictors, rows)

    def allows(self, y: Float[Array, " visit"], *known: Float[Array, " visit"]) -> Bool[Array, " visit"]:
        if type(self).distribution is Family.distribution:
            return np.isfinite(y)
        return self._ask("support", [np.array(p.usual) for p in self.roles.values()], y)

    def log_kernel(self, y: Float[Array, "*rows"], *predictors: Array) -> Float[Array, "*rows"]:
        """The log density, less `log_constant`."""
        return self._at("log_prob", predictors, y)

    def split(self, y: Float[Array, "*rows"], *others: Array) -> tuple[Array, ...]:
        """The part of `log_kernel` that the location is not in, then what `log_varying` needs for the rest.

        It is worked out once, and `log_varying` at every node.
        """
        return 0 * y, y, *others

    def log_varying(self, location: Array, *given: Array) -> Float[Array, "*rows"]:
        return self.log_kernel(given[0], location, *given[1:])

    def log_tail(self, y: Float[Array, "*rows"], side: Array, *predictors: Array) -> Float[Array, "*rows"]:
        """The log of the chance of at most `y` where `side` is -1, and of at least `y` where it is 1."""
        below = self._ask("cdf", predictors, y)
        return namespace(below).log((side > 0) - side * below + slight(1e-300, below))

    def log_constant(self, y: Float[Array, " visit"], *known: Array) -> Float[Array, " visit"]:
        """A part with no unknown in it, which is summed once on the host."""
        return np.zeros_like(y)

    def mean(self, *predictors: Array) -> Float[Array, "*rows"]:
        if self.location_is_mean:
            return LINKS[self.link].inverse(predictors[0])
        return self._ask("mean", predictors)

    def variance(self, *predictors: Array) -> Float[Array, "*rows"]:
        return self._ask("variance", predictors)

    def quantile(self, probability: Float[Array, "*rows"], *predictors: Array) -> Float[Array, "*rows"]:
        return self._at("icdf", predictors, probability)

    def draw(self, uniform: Float[Array, "*rows"], *predictors: Array) -> Float[Array, "*rows"]:
        """Measurements. If the distribution has no quantiles, the uniform numbers only seed its sampler."""
        try:
            return self.quantile(uniform, *predictors)
        except ModelError:
            seed, predictors = (
                zlib.crc32(np.asarray(uniform).tobytes()),
                np.broadcast_arrays(uniform, *predictors)[1:],
            )
            with float64():
                return np.asarray(
                    self.distribution(*self.values(*predictors)).sample(jax.random.key(seed)), float
                )

    def mean_over(self, sd: Float[Array, "*rows"], *predictors: Array) -> Float[Array, "*rows"]:
        """The mean when the location's predictor is normal around the one given."""
        centre, *others = predictors
        if self.location_is_mean and self.link in ("identity", "log"):
            return self.mean(centre + (self.link == "log") * sd**2 / 2, *others)
        nodes = np.linspace(-6, 6, 49)
        weights = np.exp(-(nodes**2) / 2)
        return sum(
            w * self.mean(centre + x * sd, *others)
            for x, w in zip(nodes, weights / weights.sum(), strict=True)
        )

    def linearise(
        self, y: Float[Array, " visit"], *known: Array
    ) -> tuple[Float[Array, " visit"], float | None]:
        """A Gaussian stand-in for starting: a response on the link scale, and its noise variance if known."""
        inside = np.maximum(y, 0) if self.link == "log" else y
        return LINKS[self.link].apply(
            y if self.link == "identity" else 0.95 * inside + 0.05 * inside.mean()
        ), None

    def start(self, y: Float[Array, " visit"], noise: float, *known: Array) -> dict[str, float]:
        """Each parameter's predictor, given the stand-in's noise variance. The location's is not read."""
        return {name: np.log(noise) / 2 if p.is_scale else p.usual for name, p in self.roles.items()}

    def prior_unit(self, linearised: Float[Array, " visit"]) -> float:
        """A large change on the link scale, in which default priors are measured."""
        return float(linearised.std())


@functools.cache
def _method(name: str) -> Callable[..., Array]:
    """Cached, since compiled code is looked up by its function."""
    return functools.partial(_ask_on_rows, name)


def _ask_on_rows(name: str, family: Any, arrays: Sequence[Array]) -> Array:
    return family._ask(name, arrays[1:], arrays[0])


class Factored(Family):
    """A family that gives `log_varying`, and `split` if some of its work can be kept from the nodes."""

    def log_kernel(self, y: Float[Array, "*rows"], *predictors: Array) -> Float[Array, "*rows"]:
        steady, *given = self.split(y, *predictors[1:])
        return steady + self.log_varying(predictors[0], *given)


class Anchored(Factored):
    """Its density is NumPyro's at the parameters' usual values, plus the change in `log_kernel` from there.

    So the kernel needs no term without an unknown in it, and a gradient does not pay for NumPyro's.
    """

    # If no such term has `y` in it, NumPyro is asked at this value: a distant one would cancel every digit.
    anchor: ClassVar[float | None] = None

    def log_constant(self, y: Float[Array, " visit"], *known: Array) -> Float[Array, " visit"]:
        at, given = y if self.anchor is None else np.array(self.anchor), iter(known)
        usual = [next(given) if role.is_known else np.array(role.usual) for role in self.roles.values()]
        return self._at("log_prob", usual, at) - self.log_kernel(at, *usual) + np.zeros_like(y)

    def allows(self, y: Float[Array, " visit"], *known: Array) -> Bool[Array, " visit"]:
        """Not by its `support`, for which a marker that is integrated exactly would import NumPyro."""
        return np.isfinite(y)
