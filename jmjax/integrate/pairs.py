"""The Hessian of the Gaussian part of a subject's likelihood, in closed form.

Take `y` to be the Gaussian markers' residuals, then `u`, then a constant 1. It is normal, and each parameter
changes its covariance by a sum of *pairs* `x w' + w x'`, or its mean by `x`, with the constant for `w`. Let
`a` be the gradient in the mean of `y`, and `X` the likelihood's second derivative there over its value. Then
two pairs have the Hessian `(x X x')(w X w') + (x X w')(w X x') - 2 (x a)(w a)(x' a)(w' a)`.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Float, Int

from jmjax.integrate.local import Site
from jmjax.kernels.arrays import Array, identity, matmul, matvec, transpose
from jmjax.kernels.latent import DenseCovariance, FactorCovariance
from jmjax.kernels.sparse import Wiring, apply
from jmjax.kernels.terms import GaussianFactor

# Vectors are given in `y`, or by how the effects move `y`, or by those times the effects' covariance.
IN_Y, IN_B, IN_SIGMA = range(3)


class Vectors(NamedTuple):
    """`read` takes an array whose first axis is in `space` to its products with them, along `axes`."""

    space: int
    read: Callable[[Array], Array]
    axes: str


class Pairs(NamedTuple):
    """A parameter for each index of `axes`. Any other axis of its vectors is summed over."""

    x: Vectors
    w: Vectors
    axes: str


class Indices(eqx.Module):
    # The marker of each coefficient of a mean.
    marker: Int[Array, " mean"]
    # The effects that each association puts in each coordinate of `u`.
    effect: Int[Array, "association u slot"]
    # The transpose of the factor's selection.
    to_effects: Wiring


class Lanes(eqx.Module):
    """All that differs between subjects."""

    root: Float[Array, "marker effect effect subject"]
    residual: Float[Array, "marker effect subject"]
    columns: Float[Array, "mean effect subject"]
    projection: Float[Array, "u b subject"]
    multipliers: Float[Array, "association u slot subject"]
    site: Site
    sign: Float[Array, " subject"]


class GaussianPart:
    def __init__(
        self,
        covariance: DenseCovariance | FactorCovariance,
        factor: GaussianFactor,
        indices: Indices,
        lanes: Lanes,
    ) -> None:
        self._covariance, self._indices, self._lanes = covariance, indices, lanes
        self._factor = GaussianFactor(factor.selection, lanes.root, lanes.residual, factor.noise, lanes.sign)
        self._rows, self._size = lanes.residual.shape[0] * lanes.residual.shape[1], len(lanes.projection)
        self._blocks: dict[tuple[object, object], Array] = {}
        rows, effects = Vectors(IN_Y, self._by_marker, "me"), Vectors(IN_B, lambda values: values, "a")
        in_u = Vectors(IN_Y, lambda values: values[self._rows : -1], "u")
        # A marker's noise, per unit of its variance, stands for its `sigma`.
        self.narrow = [
            Pairs(Vectors(IN_Y, self._means, "j"), Vectors(IN_Y, lambda values: values[-1], ""), "j"),
            Pairs(rows, rows, "m"),
            Pairs(in_u, Vectors(IN_SIGMA, self._associations, "ju"), "j"),
        ]
        self.wide = Pairs(effects, effects._replace(axes="k"), "ak")
        if isinstance(covariance, FactorCovariance):
            self.narrow.append(Pairs(effects, effects, "a"))
            loaded = functools.partial(apply, covariance.loadings.T)
            self.wide = Pairs(effects, Vectors(IN_B, loaded, "k"), "ak")

    def _by_marker(self, values: Float[Array, "y k subject"]) -> Float[Array, "marker effect k subject"]:
        return values[: self._rows].reshape(*self._lanes.residual.shape[:2], *values.shape[1:])

    def _means(self, values: Float[Array, "y k subject"]) -> Float[Array, "mean k subject"]:
        return (self._by_marker(values)[self._indices.marker] * self._lanes.columns[:, :, None]).sum(1)

    def _associations(self, values: Float[Array, "b k subject"]) -> Float[Array, "association u k subject"]:
        return (values[self._indices.effect] * self._lanes.multipliers[:, :, :, None]).sum(2)

    def _into(self, space: int, values: Float[Array, "before k subject"]) -> Float[Array, "b k subject"]:
        """From the space before this one."""
        if space == IN_SIGMA:
            return transpose(self._covariance.times(transpose(values)))
        rooted = (self._lanes.root[:, :, :, None] * self._by_marker(values)[:, :, None]).sum(1)
        through_u = matmul(transpose(self._lanes.projection), values[self._rows : -1])
        return apply(self._indices.to_effects, rooted.reshape(self._rows, *values.shape[1:])) + through_u

    @functools.cached_property
    def _precision(self) -> Float[Array, "row row subject"]:
        return self._covariance.precision(self._factor)

    @functools.cached_property
    def slopes(self) -> Float[Array, "y 2+u subject"]:
        """`a`; the same for the Gaussian markers alone; and how `y` moves the whitened `u`, given those."""
        lanes, ones = self._lanes, jnp.ones_like(self._lanes.sign)
        cross = self._factor.observe(self._covariance.times(lanes.projection))
        explained = matmul(cross.reshape(self._size, self._rows, len(ones)), self._precision)
        moves = matmul(lanes.site.whiten, jnp.concatenate([-explained, identity(self._size) * ones], 1))
        moves = jnp.pad(moves, ((0, 0), (0, 1), (0, 0)))
        alone = matvec(self._precision, lanes.residual.reshape(self._rows, -1))
        alone = jnp.concatenate([alone, jnp.zeros((self._size, len(ones))), ones[None]])
        whole = alone + (lanes.site.first[:, None] * moves).sum(0)
        return transpose(jnp.concatenate([whole[None], alone[None], moves]))

    def _between(self, first: int, second: int) -> Float[Array, "first second subject"]:
        """`X` in two spaces."""
        if first < second:
            return transpose(self._between(second, first))
        if (first, second) not in self._blocks:
            if first == IN_Y:
                whole, moves, rest = self.slopes[:, 0], self.slopes[:, 2:], (0, self._size + 1)
                found = whole[:, None] * whole - jnp.pad(self._precision, (rest, rest, (0, 0)))
                pulled = matmul(self._lanes.site.second, transpose(moves))
                found += sum(moves[:, k, None] * pulled[k] for k in range(self._size))
            else:
                found = self._into(first, self._between(first - 1, second))
            if (first, second) == (IN_SIGMA, IN_B):
                # An association also changes how the effects move `u`, which brings in their own covariance.
                found += identity(len(found))
            self._blocks[first, second] = found
        return self._blocks[first, second]

    def block(self, first: Vectors, second: Vectors) -> Float[Array, "*axes subject"]:
        if (key := (first.read, second.read)) not in self._blocks:
            half = first.read(self._between(first.space, second.space))
            *own, size, subjects = half.shape
            both = second.read(transpose(half.reshape(-1, size, subjects)))
            self._blocks[key] = jnp.moveaxis(both, -2, 0).reshape(*own, *both.shape[:-2], subjects)
        return self._blocks[key]

    def products(self, first: Pairs, second: Pairs) -> Float[Array, "first second"]:
        """The Hessian's first two terms, summed over the subjects."""
        total: Array = 0.0
        for left, right in ((second.x, second.w), (second.w, second.x)):
            axes = f"{first.x.axes}{left.axes.upper()}s,{first.w.axes}{right.axes.upper()}s"
            blocks = self.block(first.x, left), self.block(first.w, right) * self._lanes.sign
            total += jnp.einsum(f"{axes}->{first.axes}{second.axes.upper()}", *blocks)
        return total.reshape(len(total), functools.reduce(int.__mul__, total.shape[1:]))

    def changes(
        self, pairs: Pairs, slopes: Float[Array, "y 2+u subject"]
    ) -> tuple[Float[Array, "parameter subject"], Float[Array, "parameter moment subject"]]:
        """`(x a)(w a)`, and the change in the mean and covariance of the whitened `u`."""
        spaces = list(itertools.accumulate((IN_B, IN_SIGMA), lambda v, k: self._into(k, v), initial=slopes))
        x, w = (vectors.read(spaces[vectors.space]) for vectors in pairs[:2])

        def product(first: int, second: int) -> Float[Array, "parameter subject"]:
            axes = f"{pairs.x.axes}s,{pairs.w.axes}s->{pairs.axes}s"
            return jnp.einsum(axes, x[..., first, :], w[..., second, :]).reshape(-1, x.shape[-1])

        in_u, scores = range(2, 2 + self._size), product(0, 0)
        entries = [*((1, k) for k in in_u), *itertools.combinations_with_replacement(in_u, 2)]
        moved = [product(a, b) + product(b, a) for a, b in entries]
        return scores, jnp.stack(moved, 1) if moved else scores[:, None][:, :0]
