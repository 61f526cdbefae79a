"""The optimiser's vector, with the covariance as a factor, and its way to and from the reported terms."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.places import Places
from jmjax.data.predictors import Name as Name
from jmjax.data.reporting import Reporting, Standardised
from jmjax.errors import ModelError, unknown
from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.mixture import Mixture
from jmjax.kernels.parameters import Parameters
from jmjax.kernels.structured import Correlations, block_diagonal
from jmjax.spec.model import RANDOM_PART
from jmjax.spec.readings import read_by


@dataclass(frozen=True)
class Layout(Places):
    """The *free* vector is the coefficients, then the entries of `F`, where the covariance is `F @ F.T`.

    `F` is unconstrained, so a singular covariance is an ordinary point; each `covariance=` structure
    is a pattern of zeros in it. It covers the first `estimated` effects. The others are in blocks, whose
    covariances follow from coefficients. The *reported* vector matches `names`.
    """

    # The order of the random effects in which `F`, or its loadings, are triangular, if not their own.
    pivots: tuple[int, ...] = ()

    @property
    def mixture(self) -> Mixture | None:
        return None

    @property
    def incidental(self) -> tuple[int, ...]:
        """Terms that mean little one by one, and on which a sampler's convergence is not judged."""
        return ()

    def nest(self, reported: Sequence[Any]) -> dict[str, dict[str, Any]]:
        nested: dict[str, dict[str, Any]] = {}
        for (part, term), value in zip(self.names, reported, strict=True):
            nested.setdefault(part, {})[term] = value
        return nested

    def flatten(self, nested: Mapping[str, Mapping[str, Any]], advice: str) -> list[Any]:
        """The inverse of `nest`. `advice` goes with the error for a term that is missing."""
        known = self.nest(self.names)
        for part, terms in nested.items():
            if part not in known:
                raise ModelError(unknown("part", part, known))
            for term in terms.keys() - known[part].keys():
                raise ModelError(unknown(f"term of {part!r}:", term, known[part]))
        for part, term in self.names:
            if term not in nested.get(part, {}):
                raise ModelError(f"The parameters lack {term!r} of {part!r}. {advice}")
        return [nested[part][term] for part, term in self.names]

    def _group_of(self, part: str) -> object:
        """A marker that reads a trajectory has its own effects for what that leaves, so they stand apart."""
        structure = self.spec.covariance
        owner = self.spec.owner(part)
        if not isinstance(structure, str):
            listed = [k for name in (part, owner) for k, group in enumerate(structure) if name in group]
            return listed[0] if listed else (owner, 0)
        if structure not in ("full", "factor"):
            return part, 0
        return (owner, 0) if owner in self.spec.markers and read_by(self.spec.markers[owner]) else "all"

    @cached_property
    def _groups(self) -> list[object]:
        def group(part: str, bracket: int) -> object:
            return (part, bracket) if bracket else self._group_of(part)

        own = [group(p.name, bracket) for p in self.parts for bracket in p.brackets]
        for k in self.copies.effects:
            own[k] = "below", own[k]
        return own + [("above", c.spatial, group(part, c.bracket)) for part, c in self.centre_columns]

    @cached_property
    def correlated(self) -> Bool[Array, "b b"]:
        """Which pairs of random effects may be correlated."""
        structure, groups = self.spec.covariance, self._groups
        first = np.array([*map(groups.index, groups)], int)
        return np.eye(len(groups), dtype=bool) if structure == "diagonal" else first[:, None] == first

    @cached_property
    def rank(self) -> int:
        return self.spec.rank or 0

    @cached_property
    def mask(self) -> Bool[Array, "b column"]:
        """The free entries of `F`. Under `"factor"` it is the loadings beside a diagonal."""
        if not self.rank:
            place = np.argsort(self.pivots or np.arange(self.estimated))
            return self.correlated & (place[:, None] >= place)
        return np.hstack([self._loaded(self.pivots), np.eye(self.estimated, dtype=bool)])

    def _loaded(self, pivots: Sequence[int] = ()) -> Bool[Array, "b rank"]:
        """The loadings that are free. With no `pivots`, they are those that are reported."""
        shared = [k for k in pivots or range(self.estimated) if self._groups[k] == "all"]
        count = len(shared)
        if self.rank and (self.rank >= count or (count - self.rank) ** 2 < count + self.rank):
            raise ModelError(
                f"rank={self.rank} is too high to identify with {count} correlated random effects. "
                "Lower it, or use covariance='full'."
            )
        loadings = np.zeros((self.estimated, self.rank), bool)
        loadings[shared] = np.tri(count, self.rank, dtype=bool)
        return loadings

    @cached_property
    def below(self) -> Bool[Array, "b column"]:
        """The free entries but for each effect's own."""
        return self.mask & ~np.eye(len(self.mask), self.mask.shape[1], self.rank, bool)

    @cached_property
    def pairs(self) -> tuple[Array, Array]:
        possible = self.mask[:, : self.rank] @ self.mask[:, : self.rank].T if self.rank else self.correlated
        first, second = np.nonzero(np.triu(possible, 1))
        return first, second

    @cached_property
    def names(self) -> list[Name]:
        labels = self.labels[: self.estimated]
        terms = [f"sd({label})" for label in labels]
        terms += [f"cor({labels[a]},{labels[b]})" for a, b in np.transpose(self.pairs).tolist()]
        terms += [f"loading({labels[a]},{k + 1})" for a, k in np.argwhere(self._loaded()).tolist()]
        return self.coefficients + [(RANDOM_PART, term) for term in terms]

    @cached_property
    def kinds(self) -> Array:
        """For each reported term: `real`, `scale`, `shape`, `error_cor`, `sd`, `cor` or `loading`."""
        shapes = {(event.name, term) for event in self.events for term in event.baseline.positive_terms}
        shapes |= {name for name, role in self.constants.items() if role.link == "log"}
        scales = {name for name, role in self.constants.items() if role.is_scale}
        own = [
            "scale" if name in scales else "shape" if name in shapes else "real" for name in self.coefficients
        ]
        for k in itertools.chain(*self.error_pairs.values()):
            own[k] = "error_cor"
        return np.array(own + [term.partition("(")[0] for _, term in self.names[len(own) :]])

    @cached_property
    def size(self) -> int:
        return len(self.coefficients) + int(self.mask.sum())

    @cached_property
    def entry(self) -> Array:
        """Where the free vector has each entry of `F` that the mask leaves free."""
        return len(self.coefficients) - 1 + np.cumsum(self.mask).reshape(self.mask.shape)

    def factor(self, free: Float[Array, " free"]) -> Float[Array, "b column"]:
        return namespace(free).where(self.mask, free[self.entry], 0.0)

    def adopt(self, other: "Layout", free: Float[Array, " free"]) -> Float[Array, " free"]:
        """The same parameters as `free`, which is in a layout with other pivots."""
        if self.pivots == other.pivots:
            return free
        return np.concatenate([free[: len(self.coefficients)], self.entries(other.factor(free))])

    def entries(self, factor: Float[Array, "b column"]) -> Float[Array, " entry"]:
        """The free entries for the same covariance as a factor of any rotation."""
        turned, order = np.zeros(self.mask.shape), list(self.pivots or range(self.estimated))
        if rank := self.rank:
            anchors = [k for k in order if self.mask[k, 0]][:rank]
            turned = np.hstack([factor[:, :rank] @ self.turn(factor, anchors), factor[:, rank:]])
        else:
            triangle = np.transpose(np.linalg.qr(factor[order].T, mode="r"))
            turned[np.ix_(order, order)] = triangle * np.where(np.diag(triangle) < 0, -1, 1)
        return turned[self.mask]

    def turn(self, factor: Float[Array, "b column"], anchors: Sequence[int]) -> Float[Array, "rank rank"]:
        """The rotation that makes these effects' loadings triangular, with a positive diagonal."""
        rotation, triangle = np.linalg.qr(factor[anchors, : self.rank].T)
        return rotation * np.where(np.diag(triangle) < 0, -1, 1)

    def parameters(self, free: Float[Array, " free"]) -> Parameters:
        factor = self.factor(free)
        return self.reporting.parameters(free[: len(self.coefficients)], factor @ factor.T)

    def whole_factors(self, free: Float[Array, "draw free"]) -> Float[Array, "draw b column"]:
        """Of the covariance of all the effects."""
        roots = (structure.root(free[:, own]) for structure, own in self.reporting.blocks)
        factors = np.zeros((len(free), *self.mask.shape))
        factors[:, self.mask] = free[:, len(self.coefficients) :]
        return block_diagonal(factors, *roots, *self.copies.of(factors))

    def pull(
        self, free: Float[Array, " free"], in_coefficients: Array, in_covariance: Float[Array, "b b"]
    ) -> Float[Array, " free"]:
        """A gradient in the `parameters`, as one in the free vector."""
        first, in_covariance = self.estimated, self.copies.pull(in_covariance)
        in_factor = 2 * in_covariance[:first, :first] @ self.factor(free)
        gradient = np.concatenate([in_coefficients, in_factor[self.mask]])
        for structure, own in self.reporting.blocks:
            block = slice(first, first := first + structure.size)
            gradient[own] += structure.pull(free[own], in_covariance[block, block])
        return gradient

    @property
    def rising(self) -> list[int]:
        """Terms that are reported as their coefficient added to the term before, if that is one too."""
        return [self.position[name] for name, role in self.constants.items() if role.adds_to_last]

    def _totals(self) -> Float[Array, "2 coefficient coefficient"] | None:
        rising, names = self.rising, self.coefficients
        later = np.array([k for k in rising if k - 1 in rising and names[k - 1][0] == names[k][0]], int)
        if not len(later):
            return None
        differences = np.eye(len(names))
        differences[later, later - 1] = -1
        return np.stack([np.linalg.inv(differences), differences])

    @cached_property
    def reporting(self) -> Reporting:
        loaded, mixed = (
            self._loaded(),
            [*map(self.baseline_of, self.events), *self.error_pairs.values()],
        )
        return Reporting(
            self.is_logged,
            self._totals(),
            tuple(event.baseline for event in self.events if event.baseline.terms()),
            tuple((own[0], own[-1] + 1) for own in mixed if own),
            self.pairs,
            np.nonzero(loaded),
            loaded.argmax(0) if self.rank else np.zeros(0, int),
            self.is_folded if self.folded else None,
            tuple(
                (block.structure, np.array([self.position[each.name, term] for term in block.terms]))
                for each in self.predictors
                for block in each.blocks
            ),
            tuple(Correlations(len(group)) for group in self.error_pairs),
            self.copies,
        )

    def to_reported(self, free: Float[Array, " free"], *, orient: bool = True) -> Float[Array, " reported"]:
        xp, factor = namespace(free), self.factor(free)
        sd = xp.sqrt((factor**2).sum(1))
        unit = factor / xp.where(sd > 0, sd, 1.0)[:, None]
        if self.rank and self.pivots:
            unit[:, : self.rank] = unit[:, : self.rank] @ self.turn(unit, self.reporting.anchors)
        return self.reporting.terms(Standardised(free[: len(self.coefficients)], sd, unit), orient)

    def _read_reported(self, reported: Array) -> tuple[Array, Array, Array, Array]:
        """Coefficients, standard deviations, the correlation matrix and the loadings."""
        xp, size = namespace(reported), self.estimated

        def fill(kind: str, shape: tuple[int, int], at: tuple[Array, ...]) -> Array:
            index = np.full(shape, len(reported))
            index[at] = np.flatnonzero(self.kinds == kind)
            return xp.append(reported, 0.0)[index]

        loadings = fill("loading", (size, self.rank), self.reporting.loadings)
        upper = xp.triu(loadings @ loadings.T, 1) if self.rank else fill("cor", (size, size), self.pairs)
        coefficients = self.reporting.free_coefficients(reported[: len(self.coefficients)])
        return coefficients, reported[self.kinds == "sd"], upper + upper.T + np.eye(size), loadings

    def in_range(self, reported: Float[Array, " reported"]) -> Bool[Array, ""]:
        """Whether these are parameters at all. The edges of a covariance's range count."""
        xp = namespace(reported)
        coefficients, sd, correlation, loadings = self._read_reported(reported)
        least = xp.linalg.eigvalsh(correlation)[:1] if len(sd) else sd
        slack = xp.concatenate([least, 1 - (loadings**2).sum(1)])
        return xp.isfinite(coefficients).all() & (sd >= 0).all() & (slack > -1e-9).all()

    def parameters_from_reported(self, reported: Float[Array, " reported"]) -> Parameters:
        """Under `"factor"` the correlations follow from the loadings, and are not read."""
        coefficients, sd, correlation, _ = self._read_reported(reported)
        return self.reporting.parameters(coefficients, correlation * sd * sd[:, None])

    def standardise(self, reported: Float[Array, " reported"]) -> Standardised:
        xp = namespace(reported)
        coefficients, sd, correlation, loadings = self._read_reported(reported)
        # The tiny ridge lets a fitted, singular correlation through.
        if self.rank:
            unit = xp.hstack([loadings, xp.diag(xp.sqrt(1 + 1e-14 - (loadings**2).sum(1)))])
        else:
            unit = xp.linalg.cholesky(correlation + 1e-14 * np.eye(len(sd))) if len(sd) else correlation
        return Standardised(coefficients, sd, unit)

    def from_reported(self, reported: Float[Array, " reported"]) -> Float[Array, " free"]:
        point = self.standardise(reported)
        return namespace(reported).concatenate([point.coefficients, point.factor[self.mask]])
