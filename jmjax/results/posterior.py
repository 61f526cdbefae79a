"""`Posterior`: draws from a model's posterior, and what they say."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jmjax.data.curved import smooth_terms
from jmjax.data.design import Dataset
from jmjax.data.layout import Name
from jmjax.errors import DataError, ModelError
from jmjax.infer.sampling.diagnostics import MAX_R_HAT, MIN_ESS
from jmjax.infer.sampling.pointwise import Marginal, Pointwise, mean_effects
from jmjax.infer.sampling.samples import Samples
from jmjax.infer.sampling.transport import Draw
from jmjax.integrate.accuracy import Accuracy
from jmjax.kernels.arrays import Array
from jmjax.kernels.joint import Parameters
from jmjax.predict.belief import Belief, SampledBelief
from jmjax.predict.mixed import ordinary
from jmjax.results import criteria, posterior_report, sensitivity, tables
from jmjax.results.base import Result
from jmjax.results.criteria import Criterion
from jmjax.spec.parts import is_number

if TYPE_CHECKING:
    import xarray

# Up to this many subjects x draws, `to_datatree` includes their log-likelihoods unasked.
DATATREE_CELLS = 10_000_000
LEAST_DRAWS_TO_REWEIGH = 100


@dataclass(frozen=True)
class Remembered:
    """What a saved posterior keeps in place of the fitted data. None was not computed before saving."""

    hyperparameters: list[Name]
    spreads: dict[Name, float]
    accuracy: Accuracy | None
    log_likelihood: float | None
    degrees_of_freedom: float | None


@dataclass(frozen=True, repr=False, eq=False)
class Posterior(Result):
    """Everything is in the user's units. `print(posterior)` gives the whole report."""

    samples: Samples
    _fitted: Marginal | Remembered

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row a parameter: `part, term, estimate, std_error, lower, upper, ess_bulk, ess_tail, r_hat`.

        They are the posterior's mean, standard deviation and equal-tailed interval.
        """
        return tables.posterior_summary(self.design, self._flat.values, self.samples.diagnostics, level)

    @property
    def draws(self) -> dict[str, dict[str, Float[Array, "chain draw"]]]:
        """`{part: {term: array}}`, with a row for each chain."""
        return self.design.layout.nest(np.moveaxis(self.samples.draws.values, -1, 0).copy())

    @property
    def hyperparameters(self) -> dict[Name, Float[Array, "chain draw"]]:
        """Draws of each P-spline's penalty and of each shrunk group's strength, by `(part, name)`."""
        arrays = np.moveaxis(self.samples.draws.shared, -1, 0).copy()
        return dict(zip(self._remember().hyperparameters, arrays, strict=True))

    @property
    def seed(self) -> int:
        """Given as `seed=`, it repeats the run."""
        return self.samples.seed

    @property
    def problem(self) -> str | None:
        """Why these draws cannot be trusted, or None. With `draws=`, failing diagnostics raise nothing."""
        samples = self.samples
        if samples.problem or samples.method != "nuts" or samples.diagnostics.shortfall.max() <= 1:
            return samples.problem
        return (
            f"R-hat is above {MAX_R_HAT} or an effective sample size is below {MIN_ESS}. Without draws=, "
            "sampling goes on until both pass."
        )

    @property
    def log_likelihood(self) -> float:
        """At `parameters`, with the random effects integrated out."""
        if isinstance(self._fitted, Remembered) and self._fitted.log_likelihood is not None:
            return self._fitted.log_likelihood
        return float(self._at_mean.sum())

    @property
    def degrees_of_freedom(self) -> float:
        """DIC's effective number of parameters, so that `aic` is DIC."""
        if isinstance(self._fitted, Remembered) and self._fitted.degrees_of_freedom is not None:
            return self._fitted.degrees_of_freedom
        return self.dic().effective_parameters

    def loo(self) -> Criterion:
        """Leaving out each subject, or any centres instead, by Pareto-smoothed importance sampling."""
        return replace(criteria.loo(self._ids, self._pointwise), unit=self.design.spec.unit)

    def waic(self) -> Criterion:
        """On each subject's marginal likelihood."""
        return replace(criteria.waic(self._ids, self._pointwise), unit=self.design.spec.unit)

    def dic(self) -> Criterion:
        """On the marginal likelihood."""
        found = replace(criteria.dic(self._ids, self._pointwise, self._at_mean), unit=self.design.spec.unit)
        # Neighbours have no shares of their own to take a standard error from.
        return replace(found, std_error=np.nan) if self.design.spec.neighbours else found

    def influence(self) -> pd.DataFrame:
        """What leaving out each subject would do: `id, divergence, part, term, shift, elpd_loo, pareto_k`.

        `divergence` is Kullback-Leibler's, from the posterior to the one without the subject. `term` is the
        one whose mean would move most, and `shift` that move in posterior standard deviations.
        """
        each = self._pointwise
        parts, terms = np.array(self.design.layout.names, object)[each.moved].T
        return pd.DataFrame(
            {
                self._ids.name: self._ids,
                "divergence": each.mean - each.left_out,
                "part": parts,
                "term": terms,
                "shift": each.shift,
                "elpd_loo": each.left_out,
                "pareto_k": each.pareto_k,
            }
        )

    def prior_sensitivity(self, power: float = 1.25) -> pd.DataFrame:
        """`part, term, prior, likelihood, diagnosis, estimate, weaker, stronger`, by reweighting the draws.

        `prior` and `likelihood` say how far a term's posterior moves when each is raised to a power; above
        0.05 it is sensitive. The last two are its mean under the prior to the powers `1 / power` and
        `power`, or empty where the draws cannot tell.
        """
        if not (is_number(power) and 1 < power <= 100):
            raise ModelError(f"power must be above 1 and at most 100; got {power!r}.")
        columns = sensitivity.columns(self._flat.values, self._flat.log_prior, self._pointwise.by_draw, power)
        return tables.by_term(self.design, columns)

    def _subject_means(self, dataset: Dataset | None) -> tuple[Array, Float[Array, "subject b+class"]]:
        self._require_data()
        fitted = self._fitted
        if dataset is None and isinstance(fitted, Marginal):
            dataset = fitted.start.dataset
        elif dataset is None:
            raise DataError(
                "A saved posterior holds no subjects. Pass the tables: random_effects(visits, subjects)."
            )
        show = fitted.show if isinstance(fitted, Marginal) else None
        effects = mean_effects(dataset, self._flat.free, None if self._is_share else fitted.accuracy, show)
        return dataset.cohort.ids, effects

    def to_datatree(self, log_likelihood: bool | None = None) -> "xarray.DataTree":
        """The draws as ArviZ reads them, with a variable for each part.

        `log_likelihood` adds each subject's at each draw. By default it does so up to ten million values,
        and not for a saved posterior. With centres it has each centre's, and must be asked for.
        """
        from jmjax.results.datatree import build

        flat, pointwise, ids = self._flat, None, pd.Index([])
        if log_likelihood is None:
            log_likelihood = (
                self.samples.method != "prior"
                and isinstance(self._fitted, Marginal)
                and not (self._is_share or self.design.spec.centre)
                and len(flat.free) * self.counts.subjects <= DATATREE_CELLS
            )
        if log_likelihood:
            self._require_data()
            pointwise, ids = np.concatenate(list(self._marginal.at_draws(flat.free))), self._ids
        return build(self.design, self.samples, ids, pointwise)

    def _require_data(self) -> None:
        if self.samples.method == "prior":
            raise ModelError("These draws are from the prior alone. Sample without prior_only=True.")

    @property
    def _is_share(self) -> bool:
        return isinstance(self._fitted, Marginal) and self._fitted.start.is_share

    @property
    def _marginal(self) -> Marginal:
        if self._is_share:
            raise ModelError(
                "loo(), waic(), dic(), influence(), prior_sensitivity() and log_likelihood need every "
                "subject, and this posterior holds one process's share. Sample in one process for those."
            )
        if isinstance(self._fitted, Remembered):
            raise DataError(
                "This needs the fitted subjects, which a saved posterior does not hold. Ask for it before "
                f"saving, or sample again with seed={self.seed}."
            )
        return self._fitted

    def _remember(self) -> Remembered:
        """Only what needs no more integration."""
        if isinstance(fitted := self._fitted, Remembered):
            return fitted
        cached = vars(self).keys()
        return Remembered(
            fitted.prior.shared,
            fitted.start.spreads(self._mean),
            vars(fitted).get("accuracy"),
            self.log_likelihood if "_at_mean" in cached else None,
            self.degrees_of_freedom if {"_at_mean", "_pointwise"} <= cached else None,
        )

    @property
    def _ids(self) -> pd.Index:
        name, values = self._marginal.units
        return pd.Index(values, name=name)

    @cached_property
    def _flat(self) -> Draw:
        rows = self.samples.draws.log_prior.size
        return jax.tree.map(lambda leaf: leaf.reshape(rows, *leaf.shape[2:]), self.samples.draws)

    @cached_property
    def _mean(self) -> Parameters:
        layout = self.design.layout
        mean = layout.parameters_from_reported(self._flat.values.mean(0))
        # A factor's sign can change from draw to draw, and then the mean of its loadings says nothing.
        return Parameters(mean.coefficients, self._effects_covariance()) if layout.rank else mean

    @cached_property
    def _at_mean(self) -> Float[Array, " subject"]:
        self._require_data()
        return self._marginal.shares(self._mean)

    @cached_property
    def _pointwise(self) -> Pointwise:
        self._require_data()
        if len(self._flat.free) < LEAST_DRAWS_TO_REWEIGH:
            raise ModelError(f"This needs at least {LEAST_DRAWS_TO_REWEIGH} draws in all. Raise draws=.")
        layout = self.design.layout
        splines = [
            k for e in layout.events if e.baseline.penalty_root() is not None for k in layout.baseline_of(e)
        ]
        splines += [k for term in smooth_terms(layout) for k in term.penalised]
        others = np.setdiff1d(np.arange(len(layout.names)), splines)
        return self._marginal.pointwise(self._flat, others if len(others) else np.array(splines))

    @cached_property
    def _belief(self) -> Belief:
        return ordinary(SampledBelief(self.design, self._flat.free, informed=self.samples.method != "prior"))

    def _values(self) -> Float[Array, " reported"]:
        return self._flat.values.mean(0)

    def _covariance_of(self, terms: Int[Array, " term"]) -> Float[Array, "term term"]:
        return np.atleast_2d(np.cov(self._flat.values[:, terms].T))

    def _combine(self, weights: Float[Array, "point reported"], level: float) -> tuple[Array, Array, Array]:
        draws = self._flat.values @ weights.T
        return draws.mean(0), *np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], 0)

    def _effects_covariance(self) -> Float[Array, "b b"]:
        layout, free = self.design.layout, self._flat.free
        return sum(layout.parameters(draw).covariance for draw in free) / len(free)

    def _spreads(self) -> dict[Name, float]:
        return self._remember().spreads

    def __repr__(self) -> str:
        return posterior_report.write(self, self.samples, self.hyperparameters, self.problem)
