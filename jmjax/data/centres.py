"""Which centre each subject is in, and what a fit has learnt of each centre."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.cohort import Cohort
from jmjax.data.layout import Layout, Name
from jmjax.data.tables import Categories, comparable, refuse
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array
from jmjax.kernels.centres import KnownCentres
from jmjax.spec.centres import Neighbours, label_of
from jmjax.spec.model import ModelSpec

# In a bootstrap, which tells apart the copies of a centre. No formula can name this column.
COPY = "`centre`"


def _naturally(label: str) -> list[str | int]:
    """So that `c2` comes before `c10`."""
    return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"(\d+)", label))]


@dataclass(frozen=True)
class Centres:
    """With neighbours, the labels are all of their regions, with or without subjects."""

    labels: tuple[str, ...]
    of_subject: Int[Array, " subject"]
    neighbours: Neighbours | None

    @classmethod
    def of(cls, spec: ModelSpec, cohort: Cohort) -> "Centres":
        own, codes = read_labels(spec, cohort)
        labels = sorted(spec.neighbours or set(own), key=lambda label: (_naturally(label), label))
        of_subject = Categories(codes, own).recode(tuple(labels))
        if (unlisted := of_subject < 0).any():
            refuse(
                f"{cohort.source[str(spec.centre)]}: {spec.centre!r} has a region that is not in "
                f"neighbours=, {own[codes[unlisted][0]]!r},",
                cohort.ids[unlisted],
                "List it there, with no neighbours if it is an island.",
                "subject",
            )
        return cls(tuple(labels), of_subject, spec.neighbours)

    @cached_property
    def sizes(self) -> Int[Array, " centre"]:
        return np.bincount(self.of_subject, minlength=len(self.labels))

    @cached_property
    def correlation(self) -> Float[Array, "centre centre"] | None:
        """The covariance of an intrinsic CAR whose standard deviation is 1.

        Each connected set of regions sums to zero, and its variances have the geometric mean 1 (Sørbye and
        Rue 2014). An island is independent.
        """
        if self.neighbours is None:
            return None
        from scipy.sparse.csgraph import connected_components, laplacian

        place = {label: k for k, label in enumerate(self.labels)}
        touching, found = np.zeros((len(place),) * 2), np.eye(len(place))
        for region, others in self.neighbours.items():
            touching[place[region], [place[other] for other in others]] = 1
        component = connected_components(touching)[1]
        for k in np.flatnonzero(np.bincount(component) > 1):
            own = np.ix_(component == k, component == k)
            mean = 1 / np.sum(component == k)
            covariance = np.linalg.inv(laplacian(touching[own]) + mean) - mean
            found[own] = covariance / np.exp(np.log(np.diag(covariance)).mean())
        return found

    def check_estimable(self, spec: ModelSpec, cohort: Cohort) -> None:
        where = f"{cohort.source[str(spec.centre)]}: {spec.centre!r}"
        if np.count_nonzero(self.sizes) < 2:
            raise DataError(f"{where} is the same for everyone, so nothing can vary by it. Remove its terms.")
        if self.sizes.max() == 1 and self.neighbours is None:
            raise DataError(
                f"{where} is different for every subject, so it is no level above them. Group their own "
                f"random effects by {spec.id!r}."
            )


def read_labels(spec: ModelSpec, cohort: Cohort) -> tuple[tuple[str, ...], Int[Array, " subject"]]:
    """Those that occur, and each subject's place among them."""
    name = str(spec.centre)
    if name not in cohort.by_subject:
        refuse(
            f"{cohort.source[name]}: {name!r} changes within a subject",
            cohort.ids_at(cohort.changes(cohort.by_visit[name])),
            "Random effects are grouped by it, so give each subject one value, such as that at entry.",
        )
    values = cohort.by_subject.get(COPY, cohort.by_subject[name])
    distinct, codes = np.unique(comparable(values), return_inverse=True)
    found = [values.levels[k] for k in distinct] if isinstance(values, Categories) else distinct.tolist()
    return tuple(map(label_of, found)), codes


def draw_centres(
    centres: Centres, cohort: Cohort, random: np.random.Generator
) -> tuple[Int[Array, " subject"], Cohort]:
    """A bootstrap's subjects, and their cohort, in which a centre that is drawn twice is two."""
    members = np.split(np.argsort(centres.of_subject, stable=True), centres.sizes.cumsum()[:-1])
    drawn = np.sort(random.integers(len(members), size=len(members)))
    chosen = np.concatenate([members[k] for k in drawn])
    cohort, copy = cohort.take(chosen), np.repeat(np.arange(len(drawn), dtype=float), centres.sizes[drawn])
    return chosen, replace(cohort, by_subject=cohort.by_subject | {COPY: copy})


@dataclass(frozen=True)
class CentreEffects:
    """Each centre's effects given the data, as a normal whose mean moves with the coefficients."""

    labels: tuple[str, ...]
    subjects: Int[Array, " centre"]
    mean: Float[Array, "centre effect"]
    # With the uncertainty of every parameter.
    std_errors: Float[Array, "centre effect"]
    # The mean is that at `about`, and the covariance is given the coefficients.
    terms: tuple[Name, ...]
    about: Float[Array, " term"]
    slopes: Float[Array, "centre effect term"]
    covariance: Float[Array, "centre effect effect"]

    def for_subjects(self, layout: Layout, cohort: Cohort) -> tuple[KnownCentres, Int[Array, " subject"]]:
        """With a lane for each centre and a last one for any other, and the lane of each subject."""
        own, codes = read_labels(layout.spec, cohort)
        lanes = Categories(codes, own).recode(self.labels)
        # A Cox baseline brings further terms to a prediction.
        weights = np.zeros((*self.mean.shape, len(layout.coefficients) + 1))
        weights[..., [layout.position[name] for name in self.terms]] = self.slopes
        weights[..., -1] = self.mean - self.slopes @ self.about

        def in_lanes(values: Array) -> Array:
            return np.moveaxis(np.concatenate([values, np.zeros_like(values[:1])]), 0, -1)

        arrays = map(in_lanes, (weights, self.covariance, np.ones(len(weights))))
        return KnownCentres(layout.centre_effects.start, *arrays), np.maximum(lanes, -1)
