"""The subjects on whom models are scored: who is at risk in each window, and the comparator's risks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.comparators import landmark as comparator
from jmjax.data.design import Dataset
from jmjax.kernels.arrays import Array
from jmjax.predict.censoring import Window
from jmjax.predict.completion import Completions
from jmjax.predict.metric import Metric
from jmjax.predict.watch import causes, next_outcome
from jmjax.spec.processes import finds_states


@dataclass(frozen=True)
class Trial:
    """One event in one window, with each model's risks at `times`. The last of those is the horizon."""

    event: str
    landmark: float
    times: Float[Array, " time"]
    # Positions in the panel.
    subjects: Int[Array, " subject"]
    # At the landmark, if the event is a transition.
    state: Float[Array, " subject"]
    window: Window
    risks: dict[str, Float[Array, "time subject"]] = field(default_factory=dict)
    # Of everybody in the panel, if intervals are to go by centre.
    of_centre: Int[Array, " panel"] | None = None

    @property
    def units(self) -> int:
        """How many independent ones an interval rests on."""
        most = self.window.rarer_outcome
        return most if self.of_centre is None else min(most, len(np.unique(self.of_centre[self.subjects])))

    def by_centre(self, metric: Metric) -> Metric:
        """A centre's subjects are not independent, so their influences add up."""
        who = self.subjects if self.window.owner is None else np.unique(self.subjects)
        if self.of_centre is None or len(metric.influence) != len(who):
            return metric
        count = len(np.unique(centres := self.of_centre[who]))
        return replace(
            metric, influence=np.bincount(centres, metric.influence) * (count / max(count - 1, 1)) ** 0.5
        )

    def __getitem__(self, kept: Bool[Array, " subject"]) -> "Trial":
        risks = {model: own[:, kept] for model, own in self.risks.items()}
        return replace(
            self, subjects=self.subjects[kept], state=self.state[kept], window=self.window[kept], risks=risks
        )


@dataclass(frozen=True)
class Panel:
    """The tables as several models of the same events read them, for the subjects that all keep."""

    datasets: Sequence[Dataset]
    positions: Sequence[Int[Array, " subject"]]
    completions: Completions

    def trial(
        self,
        event: str,
        landmark: float,
        times: Float[Array, " time"],
        copies: Int[Array, " alternative"] | None = None,
    ) -> Trial:
        """Without `copies`, each alternative is taken once."""
        spec, ways = self.datasets[0].design.spec, self.completions
        rows, time, cause = next_outcome(spec, ways.follow_up, event, landmark)
        taken = ~ways.hidden_at(landmark) * (1 if copies is None else copies)
        kept = np.repeat(np.arange(len(rows)), taken[rows])
        subjects, window = ways.subject[rows[kept]], Window(time[kept], cause[kept], float(times[-1]))
        if copies is not None:
            window = replace(window, owner=subjects, copies=int(copies[ways.subject == 0].sum()))
        # On a hidden path, the states are a stand-in that was placed with hindsight.
        states = (
            ways.follow_up.states if spec.events[event].transition and not finds_states(spec.events) else None
        )
        state = np.zeros(len(kept)) if states is None else states.at(rows[kept], landmark)
        return Trial(event, landmark, times, subjects, state, window)

    def comparator_risks(
        self, trial: Trial, folds: Int[Array, " subject"] | None = None
    ) -> Float[Array, "time subject"]:
        """Fitted on the trial's subjects or, for each fold from 1 up, on the others."""
        columns = [self._known(name, trial) for name in causes(self.datasets[0].design.spec, trial.event)]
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

    def _known(self, event: str, trial: Trial) -> Float[Array, "subject column"]:
        """What any of the models may use."""
        columns: dict[object, Array] = {state: trial.state == state for state in np.unique(trial.state)[1:]}
        for dataset, rows in zip(self.datasets, self.positions, strict=True):
            columns |= comparator.known_at(dataset, event, trial.landmark, rows[trial.subjects])
        return np.reshape(list(columns.values()), (len(columns), len(trial.subjects))).T * 1.0
