"""`Fit`: a model at its maximum likelihood."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jmjax.data.design import Design, apply
from jmjax.data.layout import Name
from jmjax.errors import DataError
from jmjax.infer.estimate import Estimate
from jmjax.infer.likelihood import Likelihood
from jmjax.kernels.arrays import Array
from jmjax.results import report, tables
from jmjax.results.counts import Counts
from jmjax.runtime.progress import Progress


@dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """Everything is in the user's units. `print(fit)` gives the whole report."""

    design: Design
    estimate: Estimate
    counts: Counts
    # The fitted subjects' ids and random effects.
    _effects: tuple[Array, Float[Array, "subject b"] | None] = field(default=(None, None))

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row a parameter: `part, term, estimate, std_error, lower, upper, p_value`."""
        return tables.summary(self.design, self.estimate, level)

    def hazard_ratios(self, per: tables.Per = "unit", level: float = 0.95) -> pd.DataFrame:
        """A row a hazard term: `part, term, per, hazard_ratio, lower, upper, p_value`.

        `per` is `"unit"`, `"sd"`, `"doubling"`, a number, or a mapping from terms to those. Categories
        are always compared whole, and `"doubling"` applies to terms on a log scale. The `per` column
        gives the increase that each ratio is for.
        """
        return tables.hazard_ratios(self.design, self.estimate, per, level)

    @property
    def parameters(self) -> dict[str, dict[str, float]]:
        return self.design.layout.nest(self.estimate.values.tolist())

    @property
    def boundary(self) -> dict[Name, str]:
        """Terms estimated at the edge of their range, with the reason. They have no standard error."""
        return dict(self.estimate.boundary)

    @property
    def log_likelihood(self) -> float:
        """Of the left sides as written, with every constant and no penalty."""
        return self.estimate.log_likelihood

    @property
    def degrees_of_freedom(self) -> float:
        """The number of free parameters, counting a penalised baseline by its effective number."""
        return self.estimate.degrees_of_freedom

    @property
    def aic(self) -> float:
        return 2 * self.degrees_of_freedom - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return float(np.log(self.counts.subjects)) * self.degrees_of_freedom - 2 * self.log_likelihood

    def covariance(self) -> pd.DataFrame:
        """The estimates' covariance, with the `(part, term)` rows of `summary()` on both axes."""
        order = tables.display_order(self.design)
        index = pd.MultiIndex.from_tuples(
            [self.design.layout.names[k] for k in order], names=["part", "term"]
        )
        return pd.DataFrame(self.estimate.covariance[np.ix_(order, order)], index, index)

    def random_effects_covariance(self) -> pd.DataFrame:
        """The estimated covariance of the random effects."""
        layout = self.design.layout
        return pd.DataFrame(layout.parameters(self.estimate.free).covariance, layout.labels, layout.labels)

    def random_effects(self, visits: Any = None, subjects: Any = None) -> pd.DataFrame:
        """Posterior means given visits and outcomes, a row a subject. With no tables, the fitted ones."""
        ids, effects = self._effects
        if visits is not None or subjects is not None:
            dataset, integration = apply(self.design, visits, subjects), self.estimate.integration
            with Progress(None) as progress:
                likelihood = Likelihood(dataset, progress, exact_gradient=integration.exact_gradient)
                accuracy = integration.accuracy.for_kernel(likelihood.kernel)
                ids, effects = dataset.cohort.ids, likelihood.random_effects(self.estimate.free, accuracy)
        if effects is None:
            raise DataError("This fit holds no subjects. Pass the tables: random_effects(visits, subjects).")
        return pd.DataFrame(
            {self.design.spec.id: ids, **dict(zip(self.design.layout.labels, effects.T, strict=True))}
        )

    def __repr__(self) -> str:
        criteria = {"AIC": self.aic, "BIC": self.bic}
        return report.write(self.design, self.estimate, self.counts, criteria)
