"""Predictive checks: summaries of the observed cohort, beside those of like cohorts that are simulated."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from jaxtyping import Float

from jmjax.data.design import Dataset, Design, apply
from jmjax.data.markers import MarkerVisits
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.predict.checking import measured_at
from jmjax.predict.product_limit import AtRisk
from jmjax.results import labels
from jmjax.results.replicating import replicate
from jmjax.results.tables import check_level
from jmjax.runtime.collectives import of_whole_tables
from jmjax.runtime.progress import Progress
from jmjax.spec.parts import check_whole, refuse_unknown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jmjax.results.base import Result

MAX_REPLICATES = 100_000
# A marker's times are grouped into so many bins, and one with fewer measurements is left out.
BINS, FEWEST = 12, 5
EVENT_TIMES = 50
_ARGUMENTS = ("visits", "subjects", "tables", "replicates", "seed", "level", "progress")


class Predictive:
    design: Design

    @of_whole_tables
    def predictive_check(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        replicates: int = 200,
        seed: int = 0,
        level: float = 0.95,
        progress: bool | None = None,
        **extra: Any,
    ) -> pd.DataFrame:
        """`part, statistic, time, n, observed, expected, lower, upper, p_value`.

        `statistic` is a marker's `mean` or `sd` among those still measured, or an event's cumulative
        `incidence` or, if it has rows at risk, `cumulative_rate`. An `Interval` counts at its middle. `n`
        counts the measurements, or the subjects at risk. `expected` and its band are the
        median and quantiles over the simulated cohorts, and `p_value` is two-sided, for that row alone.

        Args:
            replicates, seed: how many cohorts, each with these subjects' covariates and entry times, and
                like visits and censoring. A fit simulates at its estimates, and a posterior at a draw each.
        """
        refuse_unknown("predictive_check", extra, _ARGUMENTS)
        check_level(level)
        check_whole("replicates", replicates, 2, MAX_REPLICATES)
        check_whole("seed", seed, 0, 2**63 - 1)
        design, found = self.design, []
        dataset = apply(design, visits, subjects, tables)
        summaries = _Summaries(dataset)
        with Progress(progress) as meter:
            meter.begin("Simulating cohorts")
            for index in range(replicates):
                found.append(summaries.of(replicate(cast("Result", self), dataset, (seed, index))))
                meter.update(index + 1, replicates)
        return summaries.table(np.array(found), level)

    def plot_predictive(self, visits: Any = None, subjects: Any = None, **options: Any) -> "Figure":
        """Of `predictive_check`, with its arguments."""
        from jmjax.plots.canvas import draw
        from jmjax.plots.predictive import predictive

        table = self.predictive_check(visits, subjects, **options)
        scales = labels.scales(self.design, None) if self.design.spec.markers else {}
        return draw(predictive(table, labels.clock(self.design.spec), scales, options.get("level", 0.95)))


class _Summaries:
    """The bins and times are the observed cohort's, for every replicate."""

    def __init__(self, dataset: Dataset) -> None:
        self.edges = {m.design.name: _edges(_times(dataset, m)) for m in dataset.markers if len(m.response)}
        self.times = {
            name: np.linspace(outcome.start.min(), outcome.stop.max(), EVENT_TIMES + 1)
            for name, outcome in dataset.follow_up.outcomes.items()
        }
        self.observed = [
            pd.DataFrame(dict(zip(["part", "statistic", "time", "n", "observed"], curve, strict=True)))
            for curve in self._curves(dataset)
        ]
        if not any((curve["n"] >= FEWEST).any() for curve in self.observed):
            raise ModelError(f"A predictive check needs {FEWEST} or more subjects or measurements at a time.")

    def of(self, dataset: Dataset) -> Float[Array, " row"]:
        return np.concatenate([curve[-1] for curve in self._curves(dataset)])

    def _curves(self, dataset: Dataset) -> Iterator[tuple[str, str, Array, Array, Array]]:
        for marker in (marker for marker in dataset.markers if marker.design.name in self.edges):
            name, time = marker.design.name, _times(dataset, marker)
            where, count, mean, sd = _binned(time, marker.response, self.edges[name])
            yield name, "mean", where, count, mean
            # A share's spread follows from the share.
            if marker.design.spec.family != "bernoulli":
                yield name, "sd", where, count, sd
        for name, times in self.times.items():
            if rows := dataset.follow_up.outcomes[name].rows:
                at_risk, seen = AtRisk(rows.start, rows.stop, rows.status, ~rows.status), rows[rows.status]
                seen = seen[np.argsort(seen.stop)]
                steps = (1 if seen.found is None else seen.found) / at_risk.count(seen.stop)
                rate = np.append(0, np.cumsum(steps))[np.searchsorted(seen.stop, times, "right")]
                yield name, "cumulative_rate", times, at_risk.count(times), rate
                continue
            at_risk = _at_risk(dataset, name)
            yield name, "incidence", times, at_risk.count(times), at_risk.observed(times, 0.95)[0]

    def table(self, found: Float[Array, "replicate row"], level: float) -> pd.DataFrame:
        """A replicate with nobody left in a bin does not count there."""
        table = pd.concat(self.observed, ignore_index=True)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            # These plotting positions give a band its level however few the replicates.
            bands = np.nanquantile(found, [0.5, (1 - level) / 2, (1 + level) / 2], 0, method="weibull")
        observed, usable = table["observed"].to_numpy(), np.isfinite(found).sum(0)
        beyond = np.minimum((found <= observed).sum(0), (found >= observed).sum(0))
        p_value = np.where(usable, np.minimum(2 * (beyond + 1) / (usable + 1), 1), np.nan)
        table = table.assign(expected=bands[0], lower=bands[1], upper=bands[2], p_value=p_value)
        return table[(table["n"] >= FEWEST) | table["part"].isin(list(self.times))].reset_index(drop=True)


def _times(dataset: Dataset, marker: MarkerVisits) -> Float[Array, " measurement"]:
    return dataset.cohort.time[measured_at(dataset, marker)]


def _edges(time: Float[Array, " measurement"]) -> Float[Array, " edge"]:
    """A bin for each time if there are few; else halfway between bins of one width and of one count."""
    distinct = np.unique(time)
    if len(distinct) <= 2 * BINS:
        return (distinct[1:] + distinct[:-1]) / 2
    shares = np.linspace(0, 1, BINS + 1)[1:-1]
    return (np.quantile(time, shares) + distinct[0] + shares * np.ptp(distinct)) / 2


@np.errstate(all="ignore")
def _binned(
    time: Float[Array, " measurement"], values: Float[Array, " measurement"], edges: Float[Array, " edge"]
) -> tuple[Array, Array, Array, Array]:
    """Each bin's mean time, and its values' count, mean and standard deviation."""
    place, size = np.searchsorted(edges, time), len(edges) + 1
    count = np.bincount(place, minlength=size)
    where, mean = (np.bincount(place, column, size) / count for column in (time, values))
    squares = np.bincount(place, (values - mean[place]) ** 2, size)
    return where, count, mean, np.sqrt(squares / np.maximum(count - 1, 0))


def _at_risk(dataset: Dataset, name: str) -> AtRisk:
    outcomes, events = dataset.follow_up.outcomes, dataset.design.spec.events
    own = outcomes[name]
    ended = [o.status & (o.stop == own.stop) for other, o in outcomes.items() if events[other].terminal]
    return AtRisk(own.start, own.stop, own.status, np.any([own.status, *ended], 0) & ~own.status)
