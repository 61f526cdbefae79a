"""Gaussian markers beside latent states: for each path through the visits, one dense normal."""

import itertools

import numpy as np
from scipy import linalg, special, stats
from state_systems import FIRST, GENERATOR


def over_paths(times, visit, values, means, covariance):
    """Each path's log density. `values` are at these of the `times`, and `means` are by state and value."""
    paths = np.array(list(itertools.product(range(2), repeat=len(times))))
    moves = np.log([linalg.expm(GENERATOR * gap) + 1e-300 for gap in np.diff(times, prepend=0)])
    first = np.log(FIRST @ np.exp(moves[0]))[paths[:, 0]]
    chances = first + moves[np.arange(1, len(times)), paths[:, :-1], paths[:, 1:]].sum(1)
    residuals = values - means[paths[:, visit], np.arange(len(values))]
    return chances + stats.multivariate_normal(cov=covariance).logpdf(residuals)


def log_likelihood(*given):
    return special.logsumexp(over_paths(*given))
