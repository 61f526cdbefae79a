"""The subjects on whom models are scored: who is at risk in each window, and the comparator's risks."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.comparators import landmark as comparator
from jmjax.data.design import Dataset
from jmjax.kernels.arrays import Array
from jmjax.predict.censoring import CENSORED, Window


@dataclass(frozen=True)
class Trial:
    """One event in one window, with each model's risks at `times`. The last of those is the horizon."""

    event: str
    landmark: float
    times: Float[Array, " time"]
    # Positions in the panel.
    subjects: Int[Array, " subject"]
    window: Window
    risks: dict[str, Float[Array, "time subject"]] = field(default_factory=dict)

    def __getitem__(self, kept: Bool[Array, " subject"]) -> "Trial":
        risks = {model: own[:, kept] for model, own in self.risks.items()}
        return Trial(self.event, self.landmark, self.times, self.subjects[kept], self.window[kept], risks)


@dataclass(frozen=True)
class Panel:
    """One pair of tables as several models of the same events read them, for the subjects that all keep."""

    datasets: Sequence[Dataset]
    positions: Sequence[Int[Array, " subject"]]

    def trial(self, event: str, landmark: float, times: Float[Array, " time"]) -> Trial:
        outcomes, rows = self.datasets[0].follow_up.outcomes, self.positions[0]
        own = outcomes[event]
        subjects = np.flatnonzero((own.start[rows] <= landmark) & (own.stop[rows] > landmark))
        rows = rows[subjects]
        # A terminal event competes only if it is what ended this event's follow-up.
        ended = [
            outcomes[name].status[rows] & (outcomes[name].stop[rows] == own.stop[rows])
            for name in self._causes(event)
        ]
        cause = np.select(ended, range(1, len(ended) + 1), CENSORED)
        return Trial(event, landmark, times, subjects, Window(own.stop[rows], cause, float(times[-1])))

    def comparator_risks(
        self, trial: Trial, folds: Int[Array, " subject"] | None = None
    ) -> Float[Array, "time subject"]:
        """Fitted on the trial's subjects or, for each fold from 1 up, on the others."""
        columns = [self._known(name, trial) for name in self._causes(trial.event)]
        everyone, window = np.ones(len(trial.subjects), bool), trial.window
        splits = [(everyone, everyone)]
        if folds is not None:
            splits = [
                (folds[trial.subjects] != k, folds[trial.subjects] == k) for k in range(1, folds.max() + 1)
            ]
        risks = np.full((len(trial.times), len(everyone)), np.nan)
        for fitted, predicted in splits:
            if fitted.any() and predicted.any():
                risks[:, predicted] = comparator.risks(
                    columns, window.time, window.cause, trial.times, fitted, predicted
                )
        return risks

    def _causes(self, event: str) -> list[str]:
        events = self.datasets[0].design.spec.events
        return [event, *(name for name, other in events.items() if other.terminal and name != event)]

    def _known(self, event: str, trial: Trial) -> Float[Array, "subject column"]:
        """What any of the models may use."""
        columns: dict[object, Array] = {}
        for dataset, rows in zip(self.datasets, self.positions, strict=True):
            columns |= comparator.known_at(dataset, event, trial.landmark, rows[trial.subjects])
        return np.reshape(list(columns.values()), (len(columns), len(trial.subjects))).T
