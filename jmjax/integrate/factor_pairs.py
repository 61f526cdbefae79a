"""`pairs` under common factors, where `X` is a few products of features, and a block for each marker.

A loading's and an association's second vector stand for a latent variable: a factor, or some effects. Their
entries of `X` then hold its covariance too, which is the Hessian's term in the second derivatives.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.integrate.pairs import (
    IN_B,
    IN_SIGMA,
    Block,
    GaussianPart,
    Pairs,
    Vectors,
    axes_of,
    by_element,
    row_products,
)
from jmjax.kernels.arrays import Array, identity, invert, matmul, transpose
from jmjax.kernels.sparse import apply

# Two sets of features, whose products add up to a part of `X`.
Features = tuple[Float[Array, "*axes feature subject"], Float[Array, "*axes feature subject"]]


class FactorPart(GaussianPart):
    def __init__(self, real: type, *arguments: Any) -> None:
        """The features are rounded to the type `real` before they are multiplied."""
        super().__init__(*arguments)
        self._real = real
        loadings, (markers, effects, subjects) = self._covariance.loadings, self._lanes.residual.shape
        own = invert(self._covariance.by_block(self._factor))[0]
        self._own = own.reshape(effects, effects, markers, subjects).transpose(2, 0, 1, 3)
        loaded = self._factor.observe(loadings.T[..., None]).reshape(-1, self._rows, subjects)
        self._pulled = self._within(loaded)
        self._common = invert(matmul(self._pulled, transpose(loaded)) + identity(len(loaded)))[0]
        self._factors = Vectors(IN_B, functools.partial(apply, loadings.T), "k")
        self.narrow.append(Pairs(self._effects, self._effects, "a"))
        self.wide = Pairs(self._effects, self._factors, "ak")
        self._found: dict[object, tuple[Features, Features | None]] = {}

    def _within(self, values: Float[Array, "k row subject"]) -> Float[Array, "k row subject"]:
        """Times each marker's precision, given the factors."""
        by_marker = values.reshape(len(values), len(self._own), 1, -1, values.shape[-1])
        return (self._own * by_marker).sum(3).reshape(values.shape)

    def _solve(self, values: Float[Array, "k row subject"]) -> Float[Array, "k row subject"]:
        on_factors = matmul(matmul(values, transpose(self._pulled)), self._common)
        return self._within(values) - matmul(on_factors, self._pulled)

    def _read(self, vectors: Vectors, rows: Float[Array, "row k subject"], less: Array = 0.0) -> Array:
        """Products with something of the markers' rows alone. Effects count without their factors."""
        values = jnp.pad(rows, ((0, self._size + 1), (0, 0), (0, 0)))
        if vectors.space >= IN_B:
            values = self._into(IN_B, values)
        if vectors.space == IN_SIGMA:
            values = values * self._covariance.own[:, None, None] - less
        return vectors.read(values)

    def _shared(self, vectors: Vectors) -> Features:
        """Those of the gradient, of the factors, and of `u`."""
        slopes, ones = vectors.read(self._slopes[vectors.space]), jnp.ones_like(self._lanes.sign)
        loadings = self._covariance.loadings[..., None]
        on_factors = (
            -identity(loadings.shape[1]) * ones
            if vectors is self._factors
            else self._read(vectors, transpose(self._pulled), loadings)
        )
        whole, moves = slopes[..., :1, :], slopes[..., 2:, :]
        weighed = [
            (each[..., None, :] * by).sum(-3)
            for each, by in ((on_factors, self._common), (moves, self._lanes.site.second))
        ]
        return jnp.concatenate([whole, on_factors, moves], -2), jnp.concatenate([whole, *weighed], -2)

    def _local(self, vectors: Vectors) -> Features:
        """Those that meet within one part: in its rows, and in its effects, as an association reads them."""
        ones, effects = jnp.ones_like(self._lanes.sign), self._own.shape[1]
        rows = self._read(vectors, np.tile(identity(effects), (len(self._own), 1, 1)) * ones)
        solved = -self._read(vectors, self._own.reshape(self._rows, effects, -1))
        if vectors.space < IN_B:
            return rows, solved
        places = self._indices.place[..., None] * ones
        own, none = vectors.read(places), 0 * vectors.read(places)
        spread = vectors.read(places * self._covariance.own[:, None, None])
        left, right = (
            ([own, none], [spread, own]) if vectors.space == IN_SIGMA else ([none, own], [own, none])
        )
        return jnp.concatenate([rows, *left], -2), jnp.concatenate([solved, *right], -2)

    def _features(self, vectors: Vectors) -> tuple[Features, Features | None]:
        if vectors.read not in self._found:
            found = self._shared(vectors), self._local(vectors) if vectors.owner is not None else None
            self._found[vectors.read] = self._rounded(found) if self._real is np.float32 else found
        return self._found[vectors.read]

    def _rounded(self, features: Any) -> Any:
        """In a branch, or XLA would round each feature again for every product that it is in."""
        single = functools.partial(jax.tree.map, jnp.float32, features)
        return jax.lax.cond(self._lanes.sign.any(), single, lambda: jax.tree.map(jnp.zeros_like, single()))

    def _meeting(self, first: Vectors, second: Vectors) -> tuple[Features, Features | None]:
        """The features of each whose products make their block: anywhere, and within one part."""
        (shared, local), (others, own) = self._features(first), self._features(second)
        if local is None or own is None:
            return (shared[0], others[1]), None
        reads = min(first.space, second.space) >= IN_B and IN_SIGMA in (first.space, second.space)
        count = None if reads else self._own.shape[1]
        return (shared[0], others[1]), (local[0][..., :count, :], own[1][..., :count, :])

    def block(self, first: Vectors, second: Vectors) -> Float[Array, "*axes subject"]:
        (shared, local), more = self._meeting(first, second), (None,) * len(second.axes)

        def products(left: Array, right: Array) -> Array:
            return sum(left[..., k, :][..., *more, :] * right[..., k, :] for k in range(left.shape[-2]))

        if local is None:
            return products(*shared)
        same = first.owner[..., *more] == second.owner
        return products(*shared) + jnp.where(same[..., None], products(*local), 0.0)

    def _summed(self, one: Block, other: Block, axes: str) -> Array:
        """A small block joins one side's features, and the large one is then never made."""
        small, large = sorted((one, other), key=_between_parts)
        if _between_parts(small) or not _between_parts(large) or len(axes) > 2:
            return super()._summed(one, other, axes)
        weights, few = self.block(*small) * self._lanes.sign.astype(self._real), axes_of(small)
        side, names = int(axes[1] in few), (large[0].axes, large[1].axes.upper())

        def products(*features: Array) -> Float[Array, "first second"]:
            kept, sides = f"{axes[side]}{names[1 - side][1:]}fs", list(features)
            sides[side] = by_element(sides[side], f"{names[side]}fs", weights, few, kept)
            return row_products(*sides)

        shared, local = self._meeting(*large)
        assert local is not None
        same = large[0].owner.reshape(-1, 1) == large[1].owner.reshape(-1)
        return products(*shared) + jnp.where(same, products(*local), 0.0)


def _between_parts(block: Block) -> bool:
    return all(vectors.owner is not None for vectors in block)
