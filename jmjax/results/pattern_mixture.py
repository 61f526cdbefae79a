"""How estimates move if empty measurements differ from the others: multiple imputation with a shift."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jmjax.data.cohort import join, wrap_tables
from jmjax.data.design import Dataset, Design, apply, read_dataset
from jmjax.data.history import History, Reading, read_times
from jmjax.data.markers import MarkerDesign
from jmjax.data.rows import Rows
from jmjax.data.split import Given
from jmjax.data.tables import Categories, is_empty, numbers, refuse
from jmjax.data.trajectory import Trajectory
from jmjax.errors import DataError, FitError, ModelError
from jmjax.infer.maximum_likelihood import maximise
from jmjax.kernels.arrays import Array
from jmjax.predict.belief import Belief, Draws
from jmjax.predict.checking import AtCentre
from jmjax.predict.residuals import Effects
from jmjax.predict.summaries import Sample
from jmjax.results.forecasts import choose_markers
from jmjax.results.tables import check_level, wald_table
from jmjax.runtime.progress import Progress
from jmjax.simulate.cohort import as_values, column_for
from jmjax.spec.expressions import HISTORY
from jmjax.spec.integration import Integration
from jmjax.spec.parts import check_whole

MAX_IMPUTATIONS = 1000


@dataclass(frozen=True)
class _AtDraw(AtCentre):
    draw: Draws

    @property
    def centre(self) -> Draws:
        return self.draw


def shifted_fits(
    design: Design,
    belief: Belief,
    given: Given,
    name: str,
    delta: Any,
    by: str | None,
    imputations: int,
    level: float,
    seed: int,
) -> pd.DataFrame:
    shifts = read_times("delta", delta)
    check_level(level)
    count = check_whole("imputations", imputations, 2, MAX_IMPUTATIONS)
    random = np.random.default_rng(check_whole("seed", seed, 0, 2**63 - 1))
    marker = _choose(design, name)
    dataset = apply(design, *given)
    visit, weight = _empty_cells(dataset, given, marker, by)
    rows = Rows.of_visits(dataset.cohort, design.spec.time, visit)
    trajectory, found = Trajectory.at(design.layout, marker, rows, design.evaluator), []
    with Progress(None) as progress:
        progress.begin("imputing and fitting")
        for k, (coefficients, b) in enumerate(_draws(belief, dataset, count, random)):
            progress.update(k, count)
            location, *others = trajectory.predictors(coefficients, b[None, :, rows.subject])
            # Every shift gets the same draws, so that their differences are not lost in noise.
            noise = random.uniform(size=(len(visit), 1))
            for shift in shifts:
                left = marker.family.draw(noise, location + shift * weight[:, None], *others)
                found.append(_refit(dataset, marker, rows, np.ravel(left), shift))
    both: Array = np.reshape(found, (count, len(shifts), 2, -1))
    values, variances = both.transpose(2, 1, 0, 3)
    # Rubin's rules.
    total = variances.mean(1) + (1 + 1 / count) * values.var(1, ddof=1)
    tables = [wald_table(design, *pair, level) for pair in zip(values.mean(1), total, strict=True)]
    return pd.concat(tables, keys=shifts, names=["delta"]).reset_index(level=0).reset_index(drop=True)


def _choose(design: Design, name: str) -> MarkerDesign:
    spec = design.spec
    if spec.latent:
        raise ModelError(
            f"pattern_mixture is not available for a model with {next(iter(spec.latent.arguments))}=."
        )
    if not isinstance(name, str):
        raise ModelError(f"marker= must be one marker's name; got {name!r}.")
    (marker,) = choose_markers(design, name)
    if marker.spec.misses or marker.spec.column in spec.missing_flags:
        raise ModelError(f"This model already says why {name!r} is missing. Fit it without missing().")
    if marker.process or marker.partners:
        raise ModelError(f"pattern_mixture imputes independent errors, and {name!r} has correlated ones.")
    return marker


def _empty_cells(
    dataset: Dataset, given: Given, marker: MarkerDesign, by: str | None
) -> tuple[Int[Array, " cell"], Float[Array, " cell"]]:
    """The user's own rows within follow-up that lack the marker, and what multiplies each one's shift."""
    spec, cohort, column = dataset.design.spec, dataset.cohort, marker.spec.column
    if by is not None and (not isinstance(by, str) or by in {spec.id, spec.time, *spec.measured}):
        raise ModelError(f"by= must name a column with a number for each subject; got {by!r}.")
    reading = Reading.of(spec, spec.outcome_columns | ({by} if by else set()))
    # Start-stop rows add times to the cohort at which nobody meant to measure.
    listed = join(reading, wrap_tables(reading, *given[:2]), spec.covariates)
    place = pd.Index(listed.ids).get_indexer(pd.Index(cohort.ids))[cohort.subject]
    empty = is_empty(cohort.by_visit[column]) & (cohort.time <= dataset.follow_up.end[cohort.subject])
    visit = np.flatnonzero(empty & np.isin(place + 1j * cohort.time, listed.subject + 1j * listed.time))
    if not len(visit):
        raise DataError(f"visits: {column!r} is never empty within follow-up. Give each missed visit a row.")
    read = {name for factor in spec.visit_factors(marker.spec) for name in factor.columns(stop_at=HISTORY)}
    for name in sorted(read & cohort.by_visit.keys()):
        if (lacking := visit[is_empty(cohort.by_visit[name][visit])]).size:
            problem = f"visits: {name!r} is empty where {column!r} is to be imputed,"
            refuse(problem, cohort.ids_at(lacking), "Fill in what it would have been.")
    if by is None:
        return visit, np.ones(len(visit))
    where, ids = f"{listed.source[by]}: {by!r}", cohort.ids_at(visit)
    weight = numbers(
        listed.by_subject[by][place[visit]], where, ids, "Write 1 where the shift applies, else 0."
    )
    if not np.isfinite(weight).all():
        refuse(f"{where} is empty", ids[~np.isfinite(weight)], "Write 0 where there is no shift.")
    return visit, weight


def _draws(
    belief: Belief, dataset: Dataset, count: int, random: np.random.Generator
) -> Iterator[tuple[Float[Array, "1 coefficient"], Float[Array, "b subject"]]]:
    """Parameters, and everybody's random effects given those and all of their data."""
    # The belief's design has further coefficients for a Cox baseline.
    past = read_dataset(belief.design, dataset.cohort, dataset.follow_up, complete=True)
    draws, history = belief.draws(max(256, 1 << count.bit_length())), History(past, past.follow_up.end)
    for k in random.choice(len(draws.coefficients), count, replace=False):
        b = np.zeros((len(belief.design.layout.effects), len(dataset.cohort.ids)))
        chance = random.uniform(size=b.shape[1])

        def choose(who: Int[Array, " lane"], sample: Sample, b: Array = b, chance: Array = chance) -> None:
            chosen = (sample.weights.cumsum(1)[:, :-1] < chance[who, None]).sum(1)
            b[:, who] = sample.output[chosen, :, np.arange(len(who))].T

        Effects(_AtDraw(belief.design, belief, draws[[k]]), history, choose, jointly=True).run((), None)
        yield draws.coefficients[[k], : len(dataset.design.layout.coefficients)], b


def _refit(
    dataset: Dataset, marker: MarkerDesign, rows: Rows, left: Float[Array, " cell"], shift: float
) -> Sequence[Float[Array, " reported"]]:
    design, cohort, name = dataset.design, dataset.cohort, marker.spec.column
    values, impossible = column_for(design, marker, rows, left)
    if impossible.any():
        raise ModelError(
            f"With delta={shift:g}, {marker.spec.parsed.response.text} is drawn outside its range. Put it in "
            "a column of its own, and model that column."
        )
    held = cohort.by_visit[name]
    column = (
        np.array([*held.levels, None], object)[held.codes] if isinstance(held, Categories) else held.copy()
    )
    column[rows.visit] = values
    cohort = replace(cohort, by_visit=cohort.by_visit | {name: as_values(column)})
    with Progress() as progress:
        estimate, _ = maximise(
            read_dataset(design, cohort, dataset.follow_up, complete=True), Integration(), progress
        )
    if estimate.problem:
        raise FitError(f"With delta={shift:g}, a fit failed. {estimate.problem}", estimate.at_fault, None)
    return estimate.values, estimate.variances
