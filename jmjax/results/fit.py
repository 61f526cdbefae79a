"""`Fit`: a model at its maximum likelihood, or at its posterior's mode."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd
from jaxtyping import Float, Int

from jmjax.data.design import Dataset
from jmjax.data.layout import Name
from jmjax.data.split import Given
from jmjax.errors import DataError
from jmjax.infer.estimate import Classified, Errors, Estimate, Starts
from jmjax.infer.likelihood import Likelihood
from jmjax.kernels.arrays import Array
from jmjax.predict.belief import Belief, NormalBelief
from jmjax.predict.jumps import with_jump_errors
from jmjax.predict.mixed import ordinary
from jmjax.results import fit_report, tables
from jmjax.results.base import Result
from jmjax.results.classes import count_classes
from jmjax.runtime.collectives import of_whole_tables
from jmjax.runtime.progress import Progress
from jmjax.spec.centres import refuse_centres
from jmjax.spec.parts import refuse_unknown


@dataclass(frozen=True, repr=False, eq=False)
class Fit(Result):
    """Everything is in the user's units. `print(fit)` gives the whole report."""

    estimate: Estimate
    # The fitted subjects' ids and random effects.
    _effects: tuple[Array, Float[Array, "subject b"] | None] = field(default=(None, None))

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row a parameter: `part, term, estimate, std_error, lower, upper, p_value`."""
        return tables.wald_summary(self.design, self.estimate, level)

    @property
    def boundary(self) -> dict[Name, str]:
        """Terms estimated at the edge of their range, with the reason. They have no standard error."""
        return dict(self.estimate.boundary)

    @property
    def errors(self) -> Errors:
        """Which standard errors it has: `kind`, and for a bootstrap `replicates`, `failed` and `seed`."""
        return self.estimate.errors

    @property
    def precision(self) -> str:
        """That of its search, as in `precision=`."""
        return self.estimate.precision

    @property
    def log_likelihood(self) -> float:
        """Of the left sides as written, with every constant and no penalty or prior."""
        return self.estimate.log_likelihood

    @property
    def degrees_of_freedom(self) -> float:
        """The number of free parameters, counting penalised ones by their effective number."""
        return self.estimate.degrees_of_freedom

    @property
    def starts(self) -> Starts | None:
        """For latent classes or a skew: how many were `tried` and `finished`, and `reached` this optimum."""
        return self.estimate.starts

    @of_whole_tables
    def independence_test(
        self, visits: Any = None, subjects: Any = None, *, tables: Any = None
    ) -> pd.DataFrame:
        """Whether events are independent of markers given the class: `statistic, test_df, p_value, note`.

        It is the likelihood-ratio test of adding `ranef()` of the markers to each hazard. Pass the
        tables that were fitted.
        """
        from jmjax.results.independence import against_shared_effects

        return against_shared_effects(self, Given(visits, subjects, tables))

    def _classified(self, dataset: Dataset | None) -> Classified:
        count_classes(self.design)
        return (dataset is None and self.estimate.classified) or super()._classified(dataset)

    def _subject_means(self, dataset: Dataset | None) -> tuple[Array, Float[Array, "subject b+class"]]:
        (ids, effects), integration = self._effects, self.estimate.integration
        if dataset is not None:
            with Progress(None) as progress:
                likelihood = Likelihood(dataset, progress, exact_gradient=integration.exact_gradient)
                accuracy = integration.accuracy.for_kernel(likelihood.kernel).for_subjects()
                ids, effects = dataset.cohort.ids, likelihood.random_effects([self.estimate.free], accuracy)
        if effects is None:
            raise DataError("This fit holds no subjects. Pass the tables: random_effects(visits, subjects).")
        return ids, effects

    @of_whole_tables
    def pattern_mixture(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        marker: str,
        delta: Any,
        by: str | None = None,
        tables: Any = None,
        imputations: int = 20,
        level: float = 0.95,
        seed: int = 0,
        **extra: Any,
    ) -> pd.DataFrame:
        """`delta`, then the columns of `summary`: the estimates if a marker's empty cells were shifted.

        Args:
            visits, subjects, tables: those that were fitted, with a row for each visit that was missed.
            marker: whose empty cells within follow-up are imputed from the fit.
            delta: a number or several, added to the location's predictor in those cells.
            by: a column with a number for each subject, such as 0 or 1, that multiplies the shift.
        """
        from jmjax.results.pattern_mixture import shifted_fits

        refuse_unknown(
            "pattern_mixture", extra, ["marker", "delta", "by", "tables", "imputations", "level", "seed"]
        )
        refuse_centres(self.design.spec.centre, "pattern_mixture()", "Model the empty cells with missing().")
        given = Given(visits, subjects, tables)
        return shifted_fits(self.design, self._belief, given, marker, delta, by, imputations, level, seed)

    @cached_property
    def _belief(self) -> Belief:
        estimate = self.estimate
        return ordinary(NormalBelief(*with_jump_errors(self.design, estimate.free, estimate.approximation)))

    def _values(self) -> Float[Array, " reported"]:
        return self.estimate.values

    def _covariance_of(self, terms: Int[Array, " term"]) -> Float[Array, "term term"]:
        return self.estimate.covariance_of(self.design.layout, terms)

    def _effects_covariance(self) -> Float[Array, "b b"]:
        return self.design.layout.parameters(self.estimate.free).covariance

    def _spreads(self) -> dict[Name, float]:
        return self.estimate.spreads

    def __repr__(self) -> str:
        return fit_report.write(self, self.estimate)
