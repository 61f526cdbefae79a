"""Dynamic predictions as tables."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jmjax.data.design import Design
from jmjax.data.history import History, check_reach, read_history, read_times
from jmjax.data.inverse import undo_left_side
from jmjax.data.markers import MarkerDesign
from jmjax.data.rows import Rows
from jmjax.errors import DataError, ModelError
from jmjax.kernels.arrays import Array
from jmjax.predict.belief import Belief
from jmjax.predict.forecast import Forecast
from jmjax.predict.markers import MarkerForecaster
from jmjax.predict.risk import RiskForecaster
from jmjax.results.tables import check_level
from jmjax.spec.parts import as_list, check_choice, is_number, refuse_unknown

MIN_DRAWS, MAX_DRAWS = 64, 32_768
MAX_ROWS = 100_000_000
_ARGUMENTS = ("visits", "subjects", "tables", "landmark", "times", "within", "level", "draws")

# A table without its interval, and each row's quantiles.
Quantiles = tuple[pd.DataFrame, Float[Array, "row probability"]]


@dataclass(frozen=True)
class Request:
    visits: Any
    subjects: Any
    landmark: Any
    times: Any
    within: Any
    # Of the quantiles. There may be none.
    probabilities: Sequence[float]
    draws: int | None
    tables: Any = None


class Predictor(abc.ABC):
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
        **extra: Any,
    ) -> pd.DataFrame:
        """`id, event, landmark, time, risk, lower, upper`: each event's cumulative incidence.

        It is given that the subject is event-free at the landmark, and given the visits up to then.

        Args:
            visits, subjects: the tables. They need hold no outcomes, and no visits. A subject gets no rows
                if they show the event or a terminal one by the landmark, or entry after it.
            tables: the start-stop rows of events with `table=`, as far as they are known.
            landmark: a number, several, or a column; by default each subject's last visit. The column of
                visit times makes a landmark of every visit.
            times, within: one number or several, on the clock or counted from the landmark.
            level: of the intervals, which carry the uncertainty of the parameters and of the subject's random
                effects. None leaves them out, which is quicker.
            draws: how many are behind the intervals; 1,024 by default.
        """
        refuse_unknown("predict_risk", extra, _ARGUMENTS)
        request = Request(visits, subjects, landmark, times, within, tails(level), _read_draws(draws), tables)
        return with_interval(*self._risks(request), "risk")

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
        measurement: bool = False,
        back_transform: bool = False,
        level: float | None = 0.95,
        draws: int | None = None,
        **extra: Any,
    ) -> pd.DataFrame:
        """`id, marker, landmark, time, estimate, lower, upper`: the mean of each marker's left side.

        Args:
            visits, subjects, tables, landmark, times, within, level, draws: as in `predict_risk`. Times
                before the landmark give the fitted trajectory.
            markers: only these.
            measurement: the interval is for a new measurement, not for the true trajectory.
            back_transform: undo the left side, so that `log(bili)` comes back as `bili`. The estimate is
                then a geometric mean.
        """
        refuse_unknown("predict_markers", extra, [*_ARGUMENTS, "markers", "measurement", "back_transform"])
        check_flags(measurement=measurement, back_transform=back_transform)
        request = Request(visits, subjects, landmark, times, within, tails(level), _read_draws(draws), tables)
        table, quantiles = self._markers(request, markers, measurement, back_transform)
        # A whole number's bounds need not hold its mean.
        return with_interval(table, quantiles, "estimate", enclose=not measurement)

    @abc.abstractmethod
    def _risks(self, request: Request) -> Quantiles: ...

    @abc.abstractmethod
    def _markers(
        self, request: Request, markers: str | Sequence[str] | None, measurement: bool, back_transform: bool
    ) -> Quantiles: ...


def risk_table(belief: Belief, request: Request) -> Quantiles:
    design = belief.design
    if not design.spec.events:
        raise ModelError("This model has no events, so it has no risks. Use predict_markers.")
    history, times = _read(design, request, len(design.spec.events))
    ahead = times >= history.landmark[:, None]
    # Each subject's own landmark may have passed a time. A time that no stated landmark can use is a mistake.
    own = request.within is None and (request.landmark is None or isinstance(request.landmark, str))
    if not (ahead.any() if own else ahead.any(0).all()):
        raise ModelError(
            f"The time {times.min():g} is before the landmark, {history.landmark.min():g}. times= are on the "
            "clock; within= counts on from the landmark."
        )
    forecast = RiskForecaster(belief, history, times).run(request.probabilities, request.draws)
    once = [not (event.recurrent or event.transition) for event in design.spec.events.values()]
    happened = np.stack([risk.status for risk in history.past.events], 1) & once
    kept = ahead[:, None] & ~happened[..., None]
    if not kept.any():
        raise DataError("Every subject has had the event by the landmark, so none is at risk.")
    return _table(history, "event", list(design.spec.events), times, "risk", forecast, kept)


def marker_table(
    belief: Belief, request: Request, names: str | Sequence[str] | None, measurement: bool, back: bool
) -> Quantiles:
    design = belief.design
    markers = choose_markers(design, names)
    history, times = _read(design, request, len(markers))
    forecaster = MarkerForecaster(belief, history, times, markers, measurement)
    forecast = forecaster.run(request.probabilities, request.draws)
    if back:
        rows = Rows.at_times(history.past.cohort, times)
        for k, marker in enumerate(markers):
            both = np.concatenate([forecast.estimate[:, k, :, None], forecast.quantiles[:, k]], -1).T
            raw = undo_left_side(marker.spec, both.reshape(len(both), -1), rows, design.evaluator)
            raw = raw.reshape(both.shape).T
            # A falling transformation turns the quantiles round.
            forecast.estimate[:, k], forecast.quantiles[:, k] = raw[..., 0], np.sort(raw[..., 1:], -1)
    kept = np.ones(forecast.estimate.shape, bool)
    return _table(history, "marker", [m.name for m in markers], times, "estimate", forecast, kept)


def choose_markers(design: Design, names: str | Sequence[str] | None) -> list[MarkerDesign]:
    markers = {marker.name: marker for marker in design.layout.markers}
    if not markers:
        raise ModelError("This model has no markers, so it has no trajectories.")
    chosen = as_list(names) or [names]
    for name in chosen if names is not None else ():
        check_choice("marker", name, markers)
    return [marker for name, marker in markers.items() if names is None or name in chosen]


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


def _read(design: Design, request: Request, parts: int) -> tuple[History, Float[Array, "case time"]]:
    if (request.times is None) == (request.within is None):
        raise ModelError("Give either times=, on the clock, or within=, counted from the landmark.")
    name = "times" if request.within is None else "within"
    asked = read_times(name, getattr(request, name))
    history = read_history(design, request.visits, request.subjects, request.landmark, request.tables)
    if len(history.landmark) * parts * len(asked) > MAX_ROWS:
        raise ModelError(f"That is over {MAX_ROWS:,} predictions. Ask for fewer times or subjects at once.")
    times = asked + history.landmark[:, None] * (name == "within")
    check_reach(design, "A time", times, earliest=-np.inf)
    return history, times


def _table(
    history: History,
    kind: str,
    parts: list[str],
    times: Float[Array, "case time"],
    column: str,
    forecast: Forecast,
    kept: Bool[Array, "case part time"],
) -> Quantiles:
    case, part, time = np.nonzero(kept)
    estimate, ids = forecast.estimate[kept], history.past.cohort.ids
    if np.isnan(estimate).any():
        first = np.isnan(estimate).argmax()
        raise ModelError(
            f"The model is not finite for id {ids[case[first]]} by time {times[case, time][first]:g}. Check "
            "its functions of time, and look for extreme values."
        )
    columns = {
        "id": ids[case],
        kind: pd.Index(parts).take(part),
        "landmark": history.landmark[case],
        "time": times[case, time],
        column: estimate,
    }
    return pd.DataFrame(columns), forecast.quantiles[kept]
