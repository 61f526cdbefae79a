"""Latent states: which one each subject was in, and will be."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np
import pandas as pd

from jmjax.data.design import Design, apply
from jmjax.data.history import History
from jmjax.predict.belief import Belief
from jmjax.predict.switching import StateForecaster
from jmjax.runtime.devices import on_its_devices
from jmjax.spec.parts import refuse_unknown
from jmjax.spec.switching import STATE_PART, count_states


class LatentStates(abc.ABC):
    design: Design

    @property
    @abc.abstractmethod
    def _belief(self) -> Belief: ...

    @on_its_devices
    def latent_state_probabilities(
        self, visits: Any, subjects: Any = None, *, tables: Any = None, devices: Any = None, **extra: Any
    ) -> pd.DataFrame:
        """A row a visit: `id`, the time, the likeliest `state`, and the chance of `state 1` and so on.

        They are given all of a subject's visits and outcomes, the later ones too.
        """
        refuse_unknown("latent_state_probabilities", extra, ["visits", "subjects", "tables", "devices"])
        spec, count = self.design.spec, count_states(self.design.spec.latent)
        dataset = apply(self.design, visits, subjects, tables)
        cohort, timeline = dataset.cohort, dataset.timeline
        place = np.arange(len(cohort.time)) - cohort.groups.first[cohort.subject]
        end = np.maximum.reduceat(timeline.bounds[1], timeline.groups.first)
        times = np.repeat(end[:, None], place.max(initial=0) + 1, 1)
        times[cohort.subject, place] = cohort.time
        forecast = StateForecaster(self._belief, History(dataset, end), times).run((), None)
        chances = forecast.estimate[cohort.subject, :, place]
        columns = {
            spec.id: cohort.ids[cohort.subject],
            spec.time: cohort.time,
            STATE_PART: chances.argmax(1) + 1,
        }
        return pd.DataFrame(columns | {f"{STATE_PART} {k + 1}": chances[:, k] for k in range(count)})
