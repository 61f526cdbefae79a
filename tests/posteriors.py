"""Weighted draws from a posterior by NumPy and SciPy alone, and their comparison with a sampler's."""

import numpy as np
from scipy import special, stats

BATCHES = 40
# In Monte Carlo errors. An exact sampler exceeds it about once in 50,000 comparisons.
LIMIT = 4.9


def by_importance(log_density, guess, spread, count=20_000):
    """Draws as rows of terms, and log weights, from a Student's t that is refitted to the posterior."""
    rng, mean, covariance = np.random.default_rng(0), np.array(guess, float), np.diag(spread) ** 2
    for size in [2000] * 6 + [count]:
        proposal = stats.multivariate_t(mean, covariance, df=5)
        draws = proposal.rvs(size, rng)
        with np.errstate(all="ignore"):
            found = np.concatenate([log_density(*part.T) for part in np.array_split(draws, size // 500)])
        log_weights = np.nan_to_num(found, nan=-np.inf, neginf=-np.inf) - proposal.logpdf(draws)
        # Clipped, so that one lucky draw cannot collapse the next proposal.
        weights = special.softmax(log_weights.clip(max=np.sort(log_weights)[-100]))
        mean, covariance = weights @ draws, np.cov(draws.T, aweights=weights)
    return draws.T, log_weights


def errors(chains, exact, log_weights=None):
    """How far the mean, the spread and the mass in each 5% tail are off, in Monte Carlo errors.

    The errors come from means of batches, so they owe nothing to the sampler's own diagnostics.
    """
    weights = special.softmax(np.zeros(len(exact)) if log_weights is None else log_weights)
    exact, weights = exact[weights > 1e-12], weights[weights > 1e-12]
    order = exact.argsort()
    low, median, high = exact[order][np.searchsorted(weights[order].cumsum(), [0.05, 0.5, 0.95])]
    features = {
        "mean": lambda x: x,
        "spread": lambda x: abs(x - median),
        "lower tail": lambda x: 1.0 * (x < low),
        "upper tail": lambda x: 1.0 * (x > high),
    }
    found = {}
    for label, feature in features.items():
        ours, theirs = feature(np.ravel(chains)), feature(exact)
        deviations = theirs - weights @ theirs
        variance = weights @ deviations**2
        batches = [batch.mean() for batch in np.array_split(ours, BATCHES)]
        sampled = max(np.var(batches, ddof=1) / BATCHES, variance / len(ours))
        error = np.sqrt(sampled + weights**2 @ deviations**2)
        assert error < 0.1 * variance**0.5, f"too few effective draws to judge the {label}"
        found[label] = (ours.mean() - weights @ theirs) / error
    return found


def check(draws, exact, log_weights=None):
    """`draws` and `exact` map the same names to arrays."""
    found = {
        (name, label): error
        for name, values in exact.items()
        for label, error in errors(draws[name], values, log_weights).items()
    }
    wrong = {key: error for key, error in found.items() if not abs(error) < LIMIT}
    assert not wrong, f"off by this many Monte Carlo errors: {wrong}"
