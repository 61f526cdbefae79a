"""`pairs` under common factors, where `X` is a few products of features, and a block for each marker.

A loading's and an association's second vector stand for a latent variable: a factor, or some effects. Their
entries of `X` then hold its covariance too, which is the Hessian's term in the second derivatives.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.integrate.pairs import IN_B, IN_SIGMA, GaussianPart, Pairs, Vectors
from jmjax.kernels.arrays import Array, identity, invert, matmul, transpose
from jmjax.kernels.sparse import apply

# Two sets of features, whose products add up to a part of `X`.
Features = tuple[Float[Array, "*axes feature subject"], Float[Array, "*axes feature subject"]]


class FactorPart(GaussianPart):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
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
            self._found[vectors.read] = found
        return self._found[vectors.read]

    def block(self, first: Vectors, second: Vectors) -> Float[Array, "*axes subject"]:
        (shared, local), (others, own) = self._features(first), self._features(second)
        more = (None,) * len(second.axes)

        def products(left: Array, right: Array, count: int) -> Array:
            return sum(left[..., k, :][..., *more, :] * right[..., k, :] for k in range(count))

        found = products(shared[0], others[1], shared[0].shape[-2])
        if local is None or own is None:
            return found
        count = self._own.shape[1]
        if min(first.space, second.space) >= IN_B and IN_SIGMA in (first.space, second.space):
            count = local[0].shape[-2]
        same = first.owner[..., *more] == second.owner
        return found + jnp.where(same[..., None], products(local[0], own[1], count), 0.0)
