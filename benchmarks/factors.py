"""A seeded cohort with many markers, whose random effects follow a factor model. NumPy alone draws it."""

from typing import Any

import numpy as np

from benchmarks.cohorts import MEAN_LINE, SD_LINE, Cohort, from_lines, marker_names

RANK = 10
# Of the markers, those with an association: each has one of these.
ASSOCIATIONS = (0.4, -0.3, 0.25, -0.2, 0.15)


def true_loadings(markers: int, rank: int) -> Any:
    """Neighbours share a main factor, as in a panel of assays. Factors explain 30% to 80% of each effect."""
    random = np.random.default_rng(markers)
    loadings = 0.25 * random.standard_normal((2 * markers, rank))
    loadings[np.arange(2 * markers), np.arange(2 * markers) // 2 * rank // markers] += 1
    share = random.uniform(0.3, 0.8, (2 * markers, 1))
    return loadings * np.sqrt(share / (loadings**2).sum(1, keepdims=True))


def true_correlation(markers: int, rank: int) -> Any:
    common = (loadings := true_loadings(markers, rank)) @ loadings.T
    return common + np.diag(1 - np.diag(common))


def true_associations(markers: int, sparse: bool = False) -> dict[str, float]:
    """Five large ones, spread through the markers. The others are small and all differ, or are zero."""
    values = np.zeros(markers) if sparse else np.cos(np.arange(markers) * 2.4) * 0.5 / markers**0.5
    values[np.arange(len(ASSOCIATIONS)) * markers // len(ASSOCIATIONS)] = ASSOCIATIONS
    return {f"value({name})": float(value) for name, value in zip(marker_names(markers), values, strict=True)}


def simulate(subjects: int, markers: int, rank: int, seed: int = 0, sparse: bool = False) -> Cohort:
    random = np.random.default_rng(seed)
    root = np.linalg.cholesky(true_correlation(markers, rank))
    standard = (random.standard_normal((subjects, 2 * markers)) @ root.T).reshape(subjects, markers, 2)
    lines = standard * list(SD_LINE.values()) + list(MEAN_LINE.values())
    return from_lines(random, lines, np.array(list(true_associations(markers, sparse).values())))
