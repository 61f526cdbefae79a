"""The calls that a fit and a posterior both answer."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jmjax.data.clusters import cluster_labels
from jmjax.data.design import Design, apply
from jmjax.data.layout import Name
from jmjax.data.mixture_layout import MixtureLayout
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.predict.belief import Belief
from jmjax.results import tables
from jmjax.results.centres import centre_table
from jmjax.results.checks import Checks
from jmjax.results.classes import Classes
from jmjax.results.counts import Counts
from jmjax.results.effects import Effects
from jmjax.results.forecasts import Quantiles, Request, Tabulate, category_table, marker_table
from jmjax.results.parameters import with_design
from jmjax.results.plotting import Plotting
from jmjax.results.population import Population
from jmjax.results.predictive import Predictive
from jmjax.results.saving import Saving
from jmjax.results.scoring import Scoring
from jmjax.results.simulating import Simulating
from jmjax.results.switching import LatentStates

MOST_COVARIANCE_TERMS = 10_000


@dataclass(frozen=True, repr=False, eq=False)
class Result(
    Scoring, Population, Checks, Effects, Plotting, Saving, Simulating, Predictive, Classes, LatentStates
):
    """Everything is in the user's units, and printing gives the whole report."""

    design: Design
    counts: Counts

    def __post_init__(self) -> None:
        object.__setattr__(self, "design", self.design.whole)

    @abc.abstractmethod
    def summary(self, level: float = 0.95) -> pd.DataFrame: ...

    @property
    @abc.abstractmethod
    def log_likelihood(self) -> float: ...

    @property
    @abc.abstractmethod
    def degrees_of_freedom(self) -> float: ...

    @abc.abstractmethod
    def _values(self) -> Float[Array, " reported"]: ...

    @abc.abstractmethod
    def _covariance_of(self, terms: Int[Array, " term"]) -> Float[Array, "term term"]: ...

    @abc.abstractmethod
    def _effects_covariance(self) -> Float[Array, "b b"]: ...

    @abc.abstractmethod
    def _spreads(self) -> dict[Name, float]: ...

    @property
    def _beliefs(self) -> Sequence[tuple[Belief, float]]:
        return [(self._belief, 1.0)]

    def _events(self, tabulate: Tabulate, request: Request) -> Quantiles:
        return tabulate(self._belief, request)

    def _categories(self, request: Request, markers: str | Sequence[str] | None) -> Quantiles:
        return category_table(self._belief, request, markers)

    def _markers(
        self, request: Request, markers: str | Sequence[str] | None, measurement: bool, back_transform: bool
    ) -> Quantiles:
        return marker_table(self._belief, request, markers, measurement, back_transform)

    def hazard_ratios(self, per: tables.Per = "unit", level: float = 0.95) -> pd.DataFrame:
        """A row a hazard term: `part, term, per, hazard_ratio, lower, upper`, and from a fit `p_value`.

        `per` is `"unit"`, `"sd"`, `"doubling"`, a number, or a mapping from terms to those. Categories
        are always compared whole, and `"doubling"` applies to terms on a log scale. The `per` column
        gives the increase that each ratio is for. Splines and nonlinear associations have no one ratio.
        """
        return tables.ratios(self.design, self.summary(level), self._spreads(), per)

    def time_ratios(self, per: tables.Per = "unit", level: float = 0.95) -> pd.DataFrame:
        """As `hazard_ratios`, for events with `scale="aft"`. A `time_ratio` above 1 delays the event."""
        return tables.ratios(self.design, self.summary(level), self._spreads(), per, "time")

    def odds_ratios(self, per: tables.Per = "unit", level: float = 0.95) -> pd.DataFrame:
        """As `hazard_ratios`, for being cured in a mixture, and for an event in a period under the logit."""
        return tables.ratios(self.design, self.summary(level), self._spreads(), per, "odds")

    @property
    def parameters(self) -> dict[str, dict[str, float]]:
        return with_design(self.design, self.design.layout.nest(self._values().tolist()))

    @property
    def aic(self) -> float:
        return 2 * self.degrees_of_freedom - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return float(np.log(self.counts.subjects)) * self.degrees_of_freedom - 2 * self.log_likelihood

    def covariance(self, terms: str | Sequence[str | Name] | None = None) -> pd.DataFrame:
        """The estimates' covariance, with the `(part, term)` rows of `summary()` on both axes.

        `terms` keeps to some parts, or to some `(part, term)` pairs. At most 10,000 terms are given at once.
        """
        names, order = self.design.layout.names, tables.chosen_terms(self.design, terms)
        if len(order) > MOST_COVARIANCE_TERMS:
            raise ModelError(
                f"The covariance of {len(order):,} terms would take {len(order) ** 2 / 2**27:.1f} GiB. The "
                f"limit is {MOST_COVARIANCE_TERMS:,} terms. Name some parts or (part, term) pairs, as in "
                f"covariance([{names[0][0]!r}])."
            )
        index = pd.MultiIndex.from_tuples([names[k] for k in order], names=["part", "term"])
        return pd.DataFrame(self._covariance_of(order), index, index)

    def random_effects_covariance(self) -> pd.DataFrame:
        """The estimated covariance of the random effects, with any tails, skew or shifts counted in."""
        layout, covariance = self.design.layout, self._effects_covariance()
        labels = layout.labels
        if isinstance(layout, MixtureLayout):
            labels, covariance = layout.total_covariance(self._values(), covariance)
        kept = len(labels) - layout.copies.size
        return pd.DataFrame(covariance[:kept, :kept], labels[:kept], labels[:kept])

    def centre_effects(self, level: float = 0.95) -> pd.DataFrame:
        """`centre, subjects, part, term, estimate, std_error, lower, upper`: a row a centre and effect.

        They are its mean and standard deviation given the data, with the parameters' uncertainty.
        """
        return centre_table(self.design, level)

    def random_effects(self, visits: Any = None, subjects: Any = None, *, tables: Any = None) -> pd.DataFrame:
        """Posterior means given visits and outcomes, a row a subject. With no tables, the fitted ones."""
        ids, means = self._subject_means(self._applied(visits, subjects, tables))
        columns = dict(zip(self.design.single.layout.labels, means.T, strict=False))
        table, layout = pd.DataFrame({self.design.spec.id: ids, **columns}), self.design.layout
        single = self.design.single.layout
        below = [single.labels[k] for k in single.cluster_effects.ravel()]
        return table.drop(columns=layout.labels[layout.centre_effects] + below)

    def cluster_effects(self, visits: Any, subjects: Any = None, *, tables: Any = None) -> pd.DataFrame:
        """As `random_effects`, with a row for each cluster of `(1 | id:lesion)`."""
        spec, layout = self.design.spec, self.design.single.layout
        if spec.cluster is None:
            raise ModelError(f"This model has no clusters. Write (1 | {spec.id}:lesion) in a marker.")
        dataset = apply(self.design, visits, subjects, tables)
        (ids, means), (labels, exists) = (
            self._subject_means(dataset),
            cluster_labels(dataset.cohort, spec.cluster),
        )
        (subject, slot), effects = np.nonzero(exists), layout.cluster_effects
        columns = {layout.labels[own[0]]: means[subject, own[slot]] for own in effects.T}
        return pd.DataFrame({spec.id: ids[subject], spec.cluster: labels[exists], **columns}).infer_objects()
