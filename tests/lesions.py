"""Cohorts with clusters below the subject, and their likelihood by brute force in NumPy and SciPy."""

import numpy as np
import pandas as pd
from scipy import special, stats

SUBJECT = np.array([[0.6**2, 0.0], [0.0, 0.0]])
CLUSTER = np.array([[0.7**2, -0.3 * 0.7 * 0.25], [-0.3 * 0.7 * 0.25, 0.25**2]])
SIZE = {"Intercept": 1.0, "year": -0.2, "liver": 0.4}
SIGMA, BASELINE = 0.4, -2.5
RANEF = {
    "sd(size:Intercept)": 0.6,
    "sd(size:Intercept|lesion)": 0.7,
    "sd(size:year|lesion)": 0.25,
    "cor(size:Intercept|lesion,size:year|lesion)": -0.3,
}
FORMULA = "size ~ year + liver + (1 | id) + (year | id:lesion)"


def schedule(counts, late=()):
    """Yearly rows for each lesion. The last lesion of those who are `late` is first seen at year 1."""
    rows = [
        (k + 1, float(year), "dcbae"[(k + lesion) % 5], (k + lesion) % 3 == 0)
        for k, count in enumerate(counts)
        for lesion in range(count)
        for year in range(k + 1 in late and lesion == count - 1, 5)
    ]
    return pd.DataFrame(rows, columns=["id", "year", "lesion", "liver"]).astype({"liver": float})


def normal(dimension, power=13):
    return special.ndtri(stats.qmc.Sobol(dimension, seed=1).random(2**power) + 2.0**-31)


def posterior(rows, measured=True):
    """Given one subject's Gaussian measurements: their log density, and draws of each lesion's line."""
    lesions = rows.sort_values("year").drop_duplicates("lesion")
    count, which = len(lesions), pd.Index(lesions["lesion"]).get_indexer(rows["lesion"])
    mean = np.column_stack(
        [SIZE["Intercept"] + SIZE["liver"] * lesions["liver"], [SIZE["year"]] * count]
    ).ravel()
    covariance = np.kron(np.ones((count, count)), SUBJECT) + np.kron(np.eye(count), CLUSTER)
    if not measured:
        lines = mean + normal(2 * count) @ np.linalg.cholesky(covariance).T
        return 0.0, lines.reshape(-1, count, 2), lesions
    design = np.zeros((len(rows), count, 2))
    design[np.arange(len(rows)), which] = np.column_stack([np.ones(len(rows)), rows["year"]])
    design = design.reshape(len(rows), -1)
    marginal = design @ covariance @ design.T + SIGMA**2 * np.eye(len(rows))
    gain = covariance @ design.T @ np.linalg.inv(marginal)
    root = np.linalg.cholesky(covariance - gain @ design @ covariance)
    lines = mean + gain @ (rows["size"] - design @ mean) + normal(2 * count) @ root.T
    evidence = stats.multivariate_normal(design @ mean, marginal).logpdf(rows["size"])
    return evidence, lines.reshape(-1, count, 2), lesions


def hazard(lines, lesions, times, term):
    """`term` takes each draw's values by lesion and time, which are NaN until a lesion is seen."""
    since = np.where(lesions["year"] == lesions["year"].min(), 0, lesions["year"])
    values = lines[..., :1] + lines[..., 1:] * times
    return np.exp(BASELINE + term(np.where(times >= since[:, None], values, np.nan)))


def accrued(lines, lesions, start, stop, term):
    edges = np.unique(np.clip([*np.arange(0, stop, 0.25), stop], start, stop))
    nodes, weights = np.polynomial.legendre.leggauss(3)
    half = np.diff(edges)[:, None] / 2
    times = (edges[:-1, None] + half * (nodes + 1)).ravel()
    return hazard(lines, lesions, times, term) @ (half * weights).ravel()


def weighted(rows, stop, dead, term):
    """The measurements' log density, the draws, and each draw's likelihood of the event."""
    evidence, lines, lesions = posterior(rows)
    weights = np.exp(-accrued(lines, lesions, 0, stop, term))
    weights *= hazard(lines, lesions, np.array([stop]), term)[:, 0] ** dead
    return evidence, lines, lesions, weights


def log_likelihoods(visits, subjects, term):
    found = []
    for subject in subjects.itertuples():
        rows = visits[visits["id"] == subject.id]
        evidence, *_, weights = weighted(rows, subject.years, subject.dead, term)
        reached = np.exp(-accrued(*posterior(rows, measured=False)[1:], 0, subject.entry, term))
        found.append(evidence + np.log(weights.mean() / reached.mean()))
    return np.array(found)
