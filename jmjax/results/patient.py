"""The tables behind one patient's plot."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jmjax.data.design import Design
from jmjax.data.history import History, read_history
from jmjax.data.inverse import undo_left_side
from jmjax.data.markers import marker_rows
from jmjax.data.split import Given
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.results.measurements import measurements
from jmjax.results.predicting import Predictor
from jmjax.spec.parts import is_number
from jmjax.spec.systems import of_first

MAX_LANDMARKS = 12
# Points along a trajectory, and along a risk curve.
BEFORE, AFTER = 60, 30
# More than a table needs, so that a band's edge is smooth.
DRAWS = 4096


@dataclass(frozen=True)
class Patient:
    """One subject's rows of the tables, and the landmarks at which they were alive."""

    design: Design
    given: Given
    history: History

    @classmethod
    def read(cls, design: Design, given: Given, landmark: Any) -> "Patient":
        history = read_history(design, given.visits, given.subjects, landmark, given.tables)
        if len(history.landmark) > MAX_LANDMARKS:
            raise ModelError(
                f"That is {len(history.landmark)} landmarks. A plot takes up to {MAX_LANDMARKS}."
            )
        return cls(design, given, history)

    @property
    def landmarks(self) -> Array:
        return np.sort(self.history.landmark)

    def ends(self, horizon: Any, within: Any) -> Array:
        """Where each landmark's curves stop."""
        given = [value for value in (horizon, within) if value is not None]
        if len(given) > 1 or not all(map(is_number, given)):
            raise ModelError(
                "Give one number: horizon=, on the clock, or within=, counted from the landmark."
            )
        design, landmarks = self.design, self.landmarks
        if not given:
            last = max(design.origin + design.span, landmarks[-1] + design.span / 10)
            return np.full(len(landmarks), last) if design.spec.events else landmarks
        ends = landmarks + within if horizon is None else np.full(len(landmarks), horizon * 1.0)
        if ends[-1] <= landmarks[-1]:
            raise ModelError(f"The horizon, {ends[-1]:g}, must be after the landmark, {landmarks[-1]:g}.")
        return ends

    def measured(self, names: Sequence[str], back_transform: bool) -> pd.DataFrame:
        """`landmark, marker, time, observed`."""
        past, tables = self.history.past, []
        every = measurements(past)
        for marker in (marker for marker in past.markers if marker.design.name in names):
            spec, values = marker.design.spec, marker.response
            rows = marker_rows(spec, past.cohort, self.design.spec.time)
            if back_transform:
                values = undo_left_side(spec, values, rows, self.design.evaluator)
            own = every[every["marker"] == marker.design.name]
            tables.append(own.assign(landmark=self.history.landmark[rows.subject], observed=values))
        return pd.concat(tables)

    def fitted(self, result: Predictor, ends: Array, **options: Any) -> pd.DataFrame:
        """From the first visit to each landmark; with no risk to show, on to its end."""
        times = self.history.past.cohort.time
        first = min(times.min() if len(times) else self.design.origin, self.landmarks[0])
        stops = self.landmarks if self.design.spec.events else ends
        return pd.concat(
            result.predict_markers(
                **self.given.named,
                landmark=at,
                times=np.linspace(first, stop, BEFORE),
                draws=DRAWS,
                **options,
            )
            for at, stop in zip(self.landmarks, stops, strict=True)
        )

    def ahead(self, predict: Callable[..., pd.DataFrame], ends: Array, level: float | None) -> pd.DataFrame:
        """From each landmark to its end."""
        # Recurrences and states are followed step by step, which is too slow for so many draws.
        spec = self.design.spec
        draws = DRAWS if all(of_first(spec.events, name).is_plain for name in spec.events) else None
        return pd.concat(
            predict(
                **self.given.named, landmark=at, times=np.linspace(at, end, AFTER), level=level, draws=draws
            )
            for at, end in zip(self.landmarks, ends, strict=True)
        )
