"""Dealing subjects into folds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jmjax.data.cohort import COUNT, SLOT
from jmjax.data.design import Dataset
from jmjax.data.markers import marker_rows
from jmjax.data.risk import piece_rows
from jmjax.data.rows import Rows
from jmjax.data.tables import Categories
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.predict.panel import Panel
from jmjax.spec.expressions import Expression

# The fold of a subject who is in every fit, and is never predicted.
ALWAYS_FITTED = 0


def centres_in(panel: Panel) -> Int[Array, " subject"] | None:
    """Each subject's centre, in the order of their labels, if any of the models has centres."""
    pairs = zip(panel.datasets, panel.positions, strict=True)
    found = {own.design.spec.centre: (own, rows) for own, rows in pairs if own.design.spec.centre}
    if len(found) > 1:
        raise ModelError(
            f"Folds go by centre, and these models have different ones: {', '.join(map(repr, found))}."
        )
    for dataset, rows in found.values():
        return np.unique(dataset.centres.of_subject[rows], return_inverse=True)[1]
    return None


def _by_centre(
    centres: Int[Array, " subject"], events: Array, count: int, seed: int
) -> Int[Array, " subject"]:
    """Each run of `count` centres, by falling number of events, is dealt at random."""
    if count > (total := centres.max() + 1):
        raise ModelError(f"Folds go by centre, so folds must be at most {total}; got {count}.")
    random, folds = np.random.default_rng(seed), np.empty(total, int)
    order = np.lexsort([random.permutation(total), -np.bincount(centres, events)])
    folds[order] = np.concatenate([random.permutation(count) for _ in range(0, total, count)])[:total] + 1
    return folds[centres]


def deal(panel: Panel, ids: pd.Index, count: int, seed: int) -> tuple[Int[Array, " subject"], list[str]]:
    """Folds from 1 up, each with its share of every pattern of events, and the terms that held anyone back.

    A category that lies wholly in one fold, or whose events do, could not be estimated without that fold.
    One of its subjects is then always fitted. A centre's subjects stay together.
    """
    order = np.argsort(ids.to_numpy(str), kind="stable")
    luck = np.empty(len(ids), int)
    luck[order] = np.random.default_rng(seed).permutation(len(ids))
    outcomes, rows = panel.datasets[0].follow_up.outcomes, panel.positions[0]
    folds = np.empty(len(ids), int)
    folds[np.lexsort([luck, *(outcomes[name].status[rows] for name in sorted(outcomes))])] = (
        np.arange(len(ids)) % count + 1
    )
    if (centres := centres_in(panel)) is not None:
        folds = _by_centre(centres, np.sum([own.status[rows] for own in outcomes.values()], 0), count, seed)
    terms = []
    for dataset, rows in zip(panel.datasets, panel.positions, strict=True):
        in_panel = np.full(len(dataset.cohort.ids), -1)
        in_panel[rows] = np.arange(len(rows))
        for term, subjects in _categories(dataset):
            own = in_panel[subjects]
            if own.min() >= 0 and folds[own].min() == folds[own].max() != ALWAYS_FITTED:
                chosen = own[luck[own].argmin()]
                folds[chosen if centres is None else centres == centres[chosen]] = ALWAYS_FITTED
                terms.append(term)
    return folds, list(dict.fromkeys(terms))


def _categories(dataset: Dataset) -> Iterator[tuple[str, Int[Array, " row"]]]:
    """For each category of each factor, the subjects who make it estimable."""
    cohort, clock = dataset.cohort, dataset.design.spec.time
    for risk in dataset.events:
        rows = replace(piece_rows(cohort, clock, risk.pieces), idle=~risk.pieces.at_risk)
        factors = [factor for atom in risk.design.atoms for factor, _ in atom.own.covariates]
        yield from _holders(dataset, factors, rows, risk.ends_in_event)
    for marker in dataset.design.layout.markers:
        rows = marker_rows(marker.spec, cohort, clock)
        factors = [
            factor for own in marker.sums for each in (*own.fixed, *own.random) for factor, _ in each.choices
        ]
        yield from _holders(dataset, factors, rows, np.ones(len(rows.subject), bool))
    if membership := dataset.design.membership:
        yield from _holders(
            dataset, membership.factors, Rows.of_subjects(cohort), np.ones(len(cohort.ids), bool)
        )


def _holders(
    dataset: Dataset, factors: list[Expression], rows: Rows, telling: Bool[Array, " row"]
) -> Iterator[tuple[str, Int[Array, " row"]]]:
    # Clusters share their terms, so it does not matter how few subjects have so many.
    for factor in (factor for factor in dict.fromkeys(factors) if not factor.columns() & {SLOT, COUNT}):
        values = dataset.design.evaluator.factor(factor, rows)
        codes = values.codes if isinstance(values, Categories) else values[0]
        levels = np.unique(codes)
        for level in levels if isinstance(values, Categories) or len(levels) == 2 else ():
            holds = codes == level
            yield factor.text, rows.subject[holds & telling if (holds & telling).any() else holds]
