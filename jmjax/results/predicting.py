"""Dynamic predictions as tables."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.results.forecasts import (
    Quantiles,
    Request,
    Tabulate,
    count_table,
    cure_table,
    latent_state_table,
    risk_table,
    state_table,
)
from jmjax.results.tables import check_level
from jmjax.runtime.devices import on_its_devices
from jmjax.spec.parts import is_number, refuse_unknown

MIN_DRAWS, MAX_DRAWS = 64, 32_768
_ARGUMENTS = ("visits", "subjects", "tables", "landmark", "times", "within", "level", "draws", "devices")


class Predictor(abc.ABC):
    @on_its_devices
    def predict_risk(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        landmark: Any = None,
        times: Any = None,
        within: Any = None,
        level: float | None = 0.95,
        draws: int | None = None,
        devices: Any = None,
        **extra: Any,
    ) -> pd.DataFrame:
        """`id, event, landmark, time, risk, lower, upper`: each event's cumulative incidence.

        It is given the history up to the landmark, with no terminal event by then. For a recurrent event or
        a transition, it is the chance of the next one.

        Args:
            visits, subjects: the tables. They need hold no outcomes, and no visits. A subject gets no rows
                if they show a terminal event by the landmark, or entry after it; nor for an event that they
                have had, unless it is recurrent or a transition.
            tables: the start-stop rows of events with `table=`, as far as they are known.
            landmark: a number, several, or a column; by default each subject's last visit. The column of
                visit times makes a landmark of every visit.
            times, within: one number or several, on the clock or counted from the landmark.
            level: of the intervals, which carry the uncertainty of the parameters and of the subject's random
                effects. None leaves them out, which is quicker.
            draws: how many are behind the intervals; 1,024 by default.
            devices: as in `fit`. They share the batches of subjects.
        """
        refuse_unknown("predict_risk", extra, _ARGUMENTS)
        request = Request(visits, subjects, landmark, times, within, tails(level), _read_draws(draws), tables)
        return with_interval(*self._events(risk_table, request), "risk")

    @on_its_devices
    def predict_markers(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        landmark: Any = None,
        times: Any = None,
        within: Any = None,
        markers: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        measurement: bool = False,
        back_transform: bool = False,
        level: float | None = 0.95,
        draws: int | None = None,
        devices: Any = None,
        **extra: Any,
    ) -> pd.DataFrame:
        """`id, marker, landmark, time, estimate, lower, upper`: the mean of each marker's left side.

        Args:
            visits, subjects, tables, landmark, times, within, level, draws, devices: as in `predict_risk`.
                Times before the landmark give the fitted trajectory.
            markers: only these. One with clusters has a row for each, and their column is added.
            at: covariates to set at those times, each to one value or several, such as the positions along
                a curve. They are added to the table.
            measurement: the interval is for a new measurement, not for the true trajectory.
            back_transform: undo the left side, so that `log(bili)` comes back as `bili`. The estimate is
                then a geometric mean.
        """
        refuse_unknown(
            "predict_markers", extra, [*_ARGUMENTS, "markers", "at", "measurement", "back_transform"]
        )
        check_flags(measurement=measurement, back_transform=back_transform)
        request = Request(visits, subjects, landmark, times, within, tails(level), _read_draws(draws), tables)
        table, quantiles = self._markers(replace(request, at=at), markers, measurement, back_transform)
        # A whole number's bounds need not hold its mean.
        return with_interval(table, quantiles, "estimate", enclose=not measurement)

    @on_its_devices
    def predict_categories(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        landmark: Any = None,
        times: Any = None,
        within: Any = None,
        markers: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        level: float | None = 0.95,
        draws: int | None = None,
        devices: Any = None,
        **extra: Any,
    ) -> pd.DataFrame:
        """`id, marker, category, landmark, time, estimate, lower, upper`: the chance of each category.

        There are rows for each ordinal marker. The arguments are as in `predict_markers`.
        """
        refuse_unknown("predict_categories", extra, [*_ARGUMENTS, "markers", "at"])
        request = Request(visits, subjects, landmark, times, within, tails(level), _read_draws(draws), tables)
        return with_interval(*self._categories(replace(request, at=at), markers), "estimate")

    @on_its_devices
    def predict_counts(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        landmark: Any = None,
        times: Any = None,
        within: Any = None,
        level: float | None = 0.95,
        draws: int | None = None,
        devices: Any = None,
        **extra: Any,
    ) -> pd.DataFrame:
        """`id, event, landmark, time, estimate, lower, upper`: the expected number of further events.

        There are rows for each event that can happen more than once. A terminal event stops them. The
        arguments are as in `predict_risk`.
        """
        refuse_unknown("predict_counts", extra, _ARGUMENTS)
        request = Request(visits, subjects, landmark, times, within, tails(level), _read_draws(draws), tables)
        return with_interval(*self._events(count_table, request), "estimate")

    @on_its_devices
    def predict_states(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        landmark: Any = None,
        times: Any = None,
        within: Any = None,
        level: float | None = 0.95,
        draws: int | None = None,
        devices: Any = None,
        **extra: Any,
    ) -> pd.DataFrame:
        """`id, state, landmark, time, estimate, lower, upper`: the chance of being in each state.

        A terminal event that is no transition is a state of its own name. With no transitions, the only
        other state is `event-free`. The arguments are as in `predict_risk`.
        """
        refuse_unknown("predict_states", extra, _ARGUMENTS)
        request = Request(visits, subjects, landmark, times, within, tails(level), _read_draws(draws), tables)
        return with_interval(*self._events(state_table, request), "estimate")

    @on_its_devices
    def predict_latent_states(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        landmark: Any = None,
        times: Any = None,
        within: Any = None,
        level: float | None = 0.95,
        draws: int | None = None,
        devices: Any = None,
        **extra: Any,
    ) -> pd.DataFrame:
        """`id, state, landmark, time, estimate, lower, upper`: the chance of each of `latent_states=`.

        It is given the history up to the landmark, and times may be before that. After it, the states
        switch as if no event ended them. The arguments are as in `predict_risk`.
        """
        refuse_unknown("predict_latent_states", extra, _ARGUMENTS)
        request = Request(visits, subjects, landmark, times, within, tails(level), _read_draws(draws), tables)
        return with_interval(*self._events(latent_state_table, request), "estimate")

    @on_its_devices
    def predict_cure(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        landmark: Any = None,
        level: float | None = 0.95,
        draws: int | None = None,
        devices: Any = None,
        **extra: Any,
    ) -> pd.DataFrame:
        """`id, event, landmark, estimate, lower, upper`: the chance of being cured, given the history.

        There are rows for each event with `cure=`. The arguments are as in `predict_risk`.
        """
        refuse_unknown(
            "predict_cure", extra, [name for name in _ARGUMENTS if name not in ("times", "within")]
        )
        request = Request(visits, subjects, landmark, None, 0, tails(level), _read_draws(draws), tables)
        return with_interval(*self._events(cure_table, request), "estimate").drop(columns="time")

    @abc.abstractmethod
    def _events(self, tabulate: Tabulate, request: Request) -> Quantiles: ...

    @abc.abstractmethod
    def _categories(self, request: Request, markers: str | Sequence[str] | None) -> Quantiles: ...

    @abc.abstractmethod
    def _markers(
        self, request: Request, markers: str | Sequence[str] | None, measurement: bool, back_transform: bool
    ) -> Quantiles: ...


def tails(level: float | None) -> tuple[float, ...]:
    if level is None:
        return ()
    check_level(level)
    return (1 - level) / 2, (1 + level) / 2


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise ModelError(f"{name} must be true or false; got {value!r}.")


def with_interval(
    table: pd.DataFrame, bounds: Float[Array, "row bound"], column: str, enclose: bool = True
) -> pd.DataFrame:
    """The mean of a very skewed risk can lie outside its quantiles. `enclose` stretches them to it."""
    if not bounds.shape[1]:
        return table.assign(lower=np.nan, upper=np.nan)
    estimate = table[column].to_numpy() if enclose else np.nan
    return table.assign(lower=np.fmin(bounds[:, 0], estimate), upper=np.fmax(bounds[:, 1], estimate))


def _read_draws(draws: Any) -> int | None:
    """Rounded up to a power of two, which the points need."""
    if draws is None:
        return None
    if not (is_number(draws) and draws == int(draws) and MIN_DRAWS <= draws <= MAX_DRAWS):
        raise ModelError(f"draws must be a whole number from {MIN_DRAWS} to {MAX_DRAWS:,}; got {draws!r}.")
    return 1 << (int(draws) - 1).bit_length()
