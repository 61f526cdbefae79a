"""Estimates of how well a posterior would predict a new subject: PSIS-LOO, WAIC and DIC."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float

from jmjax.infer.sampling.pointwise import Pointwise
from jmjax.infer.sampling.smoothed import pareto_limit
from jmjax.kernels.arrays import Array

# Past this variance in a subject's log-likelihood, WAIC is unreliable (Vehtari, Gelman and Gabry 2017).
MAX_WAIC_VARIANCE = 0.4


@dataclass(frozen=True, repr=False, eq=False)
class Criterion:
    """`elpd` is the expected log predictive density, summed over subjects: higher is better."""

    name: str
    elpd: float
    std_error: float
    effective_parameters: float
    # How many subjects are too influential for the approximation.
    unreliable: int
    # Each subject's share of `elpd`, by id.
    pointwise: pd.Series
    # Or "centre", in a model with centres, which then stand for subjects throughout.
    unit: str = "subject"

    @property
    def deviance(self) -> float:
        """`-2 * elpd`, the scale on which WAIC and DIC are usually quoted: lower is better."""
        return -2 * self.elpd

    def __repr__(self) -> str:
        doubt = f"; unreliable for {self.unreliable:,} of {len(self.pointwise):,} {self.unit}s" * bool(
            self.unreliable
        )
        return (
            f"{self.name} {self.deviance:.2f} (elpd {self.elpd:.2f}, standard error {self.std_error:.2f}; "
            f"{self.effective_parameters:.1f} effective parameters{doubt})"
        )


def standard_error(shares: Float[Array, " subject"]) -> float:
    """Of their sum."""
    return float(np.sqrt(len(shares) * np.var(shares)))


def _criterion(name: str, ids: pd.Index, fitted: Array, penalty: Array, doubtful: Array) -> Criterion:
    shares = pd.Series(fitted - penalty, ids, name="elpd")
    total, freedom = float(shares.sum()), float(penalty.sum())
    return Criterion(name, total, standard_error(shares), freedom, int(np.sum(doubtful)), shares)


def loo(ids: pd.Index, each: Pointwise) -> Criterion:
    penalty = each.log_predictive - each.left_out
    doubtful = each.pareto_k > pareto_limit(len(each.by_draw))
    return _criterion("PSIS-LOO", ids, each.log_predictive, penalty, doubtful)


def waic(ids: pd.Index, each: Pointwise) -> Criterion:
    return _criterion("WAIC", ids, each.log_predictive, each.variance, each.variance > MAX_WAIC_VARIANCE)


def dic(ids: pd.Index, each: Pointwise, at_mean: Float[Array, " subject"]) -> Criterion:
    return _criterion("DIC", ids, at_mean, 2 * (at_mean - each.mean_share), 0)
