"""The Hessian of the Gaussian part of a subject's likelihood, in closed form.

Take `y` to be the Gaussian markers' residuals, then `u`, then a constant 1. It is normal, and each parameter
changes its covariance by a sum of *pairs* `x w' + w x'`, or its mean by `x`, with the constant for `w`. Let
`a` be the gradient in the mean of `y`, and `X` the likelihood's second derivative there over its value. Then
two pairs have the Hessian `(x X x')(w X w') + (x X w')(w X x') - 2 (x a)(w a)(x' a)(w' a)`.
"""

from __future__ import annotations

import abc
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.integrate.local import Site
from jmjax.kernels.arrays import Array, identity, invert, matmul, transpose
from jmjax.kernels.sparse import Wiring, apply
from jmjax.kernels.terms import GaussianFactor

# Vectors are given in `y`, or by how the effects move `y`, or by those times the effects' covariance.
IN_Y, IN_B, IN_SIGMA = range(3)


class Vectors(NamedTuple):
    """`read` takes an array whose first axis is in `space` to its products with them, along `axes`."""

    space: int
    read: Callable[[Array], Array]
    axes: str
    # The part that each belongs to, if they have one.
    owner: Array = None


Block = tuple[Vectors, Vectors]


def axes_of(block: Block) -> str:
    return f"{block[0].axes}{block[1].axes.upper()}s"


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
    # The part of each effect and of each association, counting the Gaussian markers first.
    owner: Int[Array, " b"]
    read_from: Int[Array, " association"]
    # Each effect's place in its part.
    place: Float[Array, "b place"]


class Lanes(eqx.Module):
    """All that differs between subjects."""

    root: Float[Array, "marker effect effect subject"]
    residual: Float[Array, "marker effect subject"]
    columns: Float[Array, "mean effect subject"]
    projection: Float[Array, "u b subject"]
    multipliers: Float[Array, "association u slot subject"]
    site: Site
    sign: Float[Array, " subject"]


class GaussianPart(abc.ABC):
    """The means, the markers' noises and the associations are `narrow`, and the covariance is `wide`."""

    def __init__(self, covariance: Any, factor: GaussianFactor, indices: Indices, lanes: Lanes) -> None:
        self._covariance, self._indices, self._lanes = covariance, indices, lanes
        self._factor = GaussianFactor(factor.selection, lanes.root, lanes.residual, factor.noise, lanes.sign)
        markers, effects, _ = lanes.residual.shape
        self._rows, self._size = markers * effects, len(lanes.projection)
        rows = Vectors(IN_Y, self._by_marker, "me", np.arange(markers)[:, None])
        read = Vectors(IN_SIGMA, self._associations, "ju", indices.read_from[:, None])
        # A marker's noise, per unit of its variance, stands for its `sigma`.
        self.narrow = [
            Pairs(Vectors(IN_Y, self._means, "j", indices.marker), Vectors(IN_Y, lambda y: y[-1], ""), "j"),
            Pairs(rows, rows, "m"),
            Pairs(Vectors(IN_Y, lambda y: y[self._rows : -1], "u"), read, "j"),
        ]
        self._effects = Vectors(IN_B, lambda b: b, "a", indices.owner)
        self.wide = Pairs(self._effects, self._effects._replace(axes="k"), "ak")

    @abc.abstractmethod
    def _solve(self, values: Float[Array, "k row subject"]) -> Float[Array, "k row subject"]:
        """Times the precision of the Gaussian markers' residuals."""

    @abc.abstractmethod
    def block(self, first: Vectors, second: Vectors) -> Float[Array, "*axes subject"]:
        """`X` between each of the first vectors and each of the second."""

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
    def _slopes(self) -> list[Float[Array, "space 2+u subject"]]:
        """`a`; the same for the Gaussian markers alone; and how `y` moves the whitened `u`, given those."""
        lanes, ones = self._lanes, jnp.ones_like(self._lanes.sign)
        cross = self._factor.observe(self._covariance.times(lanes.projection))
        solved = self._solve(
            jnp.concatenate([lanes.residual[None], cross]).reshape(-1, self._rows, len(ones))
        )
        moves = matmul(lanes.site.whiten, jnp.concatenate([-solved[1:], identity(self._size) * ones], 1))
        moves = jnp.pad(moves, ((0, 0), (0, 1), (0, 0)))
        alone = jnp.concatenate([solved[0], jnp.zeros((self._size, len(ones))), ones[None]])
        whole = alone + (lanes.site.first[:, None] * moves).sum(0)
        in_y = transpose(jnp.concatenate([whole[None], alone[None], moves]))
        return [in_y, in_b := self._into(IN_B, in_y), self._into(IN_SIGMA, in_b)]

    def products(self, first: Pairs, second: Pairs) -> Float[Array, "first second"]:
        """The Hessian's first two terms, summed over the subjects."""
        axes, orders = first.axes + second.axes.upper(), ((second.x, second.w), (second.w, second.x))
        total = [
            self._summed((first.x, left), (first.w, right), axes)
            for left, right in orders[: 2 - (second.x is second.w)]
        ]
        return (total[0] + total[-1]).reshape(len(total[0]), math.prod(total[0].shape[1:]))

    def _summed(self, one: Block, other: Block, axes: str) -> Array:
        """The product of two blocks, over the subjects and all but these axes."""
        both = ((self.block(*each), axes_of(each)) for each in (one, other))
        (small, few), (large, many) = sorted(both, key=lambda each: each[0].size)
        return _contract(large, many, small * self._lanes.sign.astype(small.dtype), few, axes)

    def changes(
        self, pairs: Pairs
    ) -> tuple[Float[Array, "parameter subject"], Float[Array, "parameter moment subject"]]:
        """`(x a)(w a)`, and the change in the mean and covariance of the whitened `u`."""
        x, w = (vectors.read(self._slopes[vectors.space]) for vectors in (pairs.x, pairs.w))

        def product(first: int, second: int) -> Float[Array, "parameter subject"]:
            axes = f"{pairs.x.axes}s", f"{pairs.w.axes}s", f"{pairs.axes}s"
            return by_element(x[..., first, :], axes[0], w[..., second, :], *axes[1:]).reshape(
                -1, x.shape[-1]
            )

        in_u, scores = range(2, 2 + self._size), product(0, 0)
        entries = [*((1, k) for k in in_u), *itertools.combinations_with_replacement(in_u, 2)]
        moved = [product(a, b) + product(b, a) for a, b in entries]
        return scores, jnp.stack(moved, 1) if moved else scores[:, None][:, :0]


class DensePart(GaussianPart):
    """Each subject's `X` is made whole."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._precision = invert(self._covariance.marginal(self._factor))[0]
        self._between = functools.cache(self._in_spaces)

    def _solve(self, values: Float[Array, "k row subject"]) -> Float[Array, "k row subject"]:
        return matmul(values, self._precision)

    def _in_spaces(self, first: int, second: int) -> Float[Array, "first second subject"]:
        if first < second:
            return transpose(self._between(second, first))
        if first == IN_Y:
            whole, moves, rest = self._slopes[IN_Y][:, 0], self._slopes[IN_Y][:, 2:], (0, self._size + 1)
            pulled = matmul(self._lanes.site.second, transpose(moves))
            found = whole[:, None] * whole - jnp.pad(self._precision, (rest, rest, (0, 0)))
            return found + sum(moves[:, k, None] * pulled[k] for k in range(self._size))
        found = self._into(first, self._between(first - 1, second))
        # An association also changes how the effects move `u`, which brings in their own covariance.
        return found + identity(len(found)) if (first, second) == (IN_SIGMA, IN_B) else found

    def block(self, first: Vectors, second: Vectors) -> Float[Array, "*axes subject"]:
        half = first.read(self._between(first.space, second.space))
        *own, size, subjects = half.shape
        both = second.read(transpose(half.reshape(math.prod(own), size, subjects)))
        return jnp.moveaxis(both, -2, 0).reshape(*own, *both.shape[:-2], subjects)


def by_element(first: Array, in_first: str, second: Array, in_second: str, kept: str) -> Array:
    """An `einsum` as a sum of products, into which what makes its arguments can be fused."""
    order = kept + "".join(
        sorted(set(in_first + in_second) - set(kept), key=lambda axis: (axis == "s", axis))
    )

    def aligned(values: Array, axes: str) -> Array:
        values = values.transpose([axes.index(axis) for axis in order if axis in axes])
        return jnp.expand_dims(values, [k for k, axis in enumerate(order) if axis not in axes])

    return (aligned(first, in_first) * aligned(second, in_second)).sum(tuple(range(len(kept), len(order))))


def row_products(left: Float[Array, "i ..."], right: Float[Array, "j ..."]) -> Float[Array, "i j"]:
    """Over one flat axis, since XLA would copy and transpose for two."""
    return jnp.inner(jax.lax.collapse(left, 1), jax.lax.collapse(right, 1))


def _contract(large: Array, many: str, small: Array, few: str, kept: str) -> Array:
    """An `einsum` that leaves the large argument's subjects last, since XLA transposes slowly."""
    if set(few) <= set(many) or not large.size:
        return by_element(large, many, small, few, kept)
    shared, summed = ([a for a in many if a in few and (a in kept) == is_kept] for is_kept in (True, False))
    if len(summed) > 1:
        # Merged with the subjects' axis, another would keep the loop that makes `large` from vectorising.
        axis, shorter = summed[0], [each.replace(summed[0], "") for each in (many, few)]
        pairs = zip(
            *(jnp.unstack(v, axis=own.index(axis)) for v, own in ((large, many), (small, few))), strict=True
        )
        return sum(_contract(one, shorter[0], other, shorter[1], kept) for one, other in pairs)
    over, along = (([*map(many.index, axes)], [*map(few.index, axes)]) for axes in (summed, shared))
    found = [*shared, *(a for a in many if a not in few), *(a for a in few if a not in many)]
    return jax.lax.dot_general(large, small, (over, along)).transpose([found.index(a) for a in kept])
