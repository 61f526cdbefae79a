"""A result's figures. Each is a matplotlib `Figure` of one of its tables, to change or to save."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from jmjax.data.design import apply
from jmjax.data.history import join_new
from jmjax.data.split import Given
from jmjax.errors import ModelError
from jmjax.results import labels
from jmjax.results.diagnostic_plots import DiagnosticPlotting
from jmjax.results.labels import Names, draw
from jmjax.results.measurements import groups_of, measurements, one_subject, outcomes_of
from jmjax.results.patient import Patient
from jmjax.results.predicting import check_flags
from jmjax.results.tables import Per
from jmjax.runtime.collectives import of_whole_tables
from jmjax.spec.parts import refuse_unknown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jmjax.results.scoring import Scoring


class ScorePlotting:
    """For whatever can be scored, an average of models too."""

    def plot_calibration(self, visits: Any = None, subjects: Any = None, **options: Any) -> "Figure":
        """Of `calibration`, with its arguments."""
        from jmjax.plots.accuracy import calibration

        table = cast("Scoring", self).calibration(visits, subjects, **options)
        return draw(calibration(table, options.get("smooth", False)))

    def plot_roc(self, visits: Any = None, subjects: Any = None, **options: Any) -> "Figure":
        """Of `roc`, with its arguments, and the area under each curve."""
        from jmjax.plots.accuracy import roc

        return draw(roc(cast("Scoring", self).roc(visits, subjects, **options)))


class Plotting(ScorePlotting, DiagnosticPlotting):
    def plot_patient(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        id: Any = None,
        landmark: Any = None,
        horizon: float | None = None,
        within: float | None = None,
        markers: Names = None,
        at: Mapping[str, Any] | None = None,
        back_transform: bool = False,
        level: float | None = 0.95,
        **extra: Any,
    ) -> "Figure":
        """Visits and fitted trajectories up to the landmark, and each event's risk from there on.

        Args:
            id: the subject, if the tables hold several.
            landmark: as in `predict_risk`. Several give a panel each.
            horizon, within: where the risk stops, on the clock or counted from the landmark. By default,
                where the fitted follow-up did.
            markers, at, back_transform, level: as in `predict_markers`.
        """
        from jmjax.plots.patient import patient

        names = [
            "visits",
            "subjects",
            "tables",
            "id",
            "landmark",
            "horizon",
            "within",
            "markers",
            "at",
            "back_transform",
            "level",
        ]
        refuse_unknown("plot_patient", extra, names)
        check_flags(back_transform=back_transform)
        design, spec = self.design, self.design.spec
        id, given = one_subject(design, Given(visits, subjects, tables), id)
        own = Patient.read(design, given, landmark)
        ends, scales = own.ends(horizon, within), {}
        measured = fitted = risks = pd.DataFrame(columns=["event", "time"])
        if spec.markers or markers is not None:
            scales = labels.scales(self.design, markers, back_transform)
            measured = own.measured(list(scales), back_transform)
            fitted = own.fitted(
                self._result, ends, markers=markers, at=at, back_transform=back_transform, level=level
            )
        if spec.events:
            risks = own.ahead(self._result.predict_risk, ends, level)
        titles = {t: f"{spec.id} {id}, {labels.clock(spec)} = {t:.5g}" for t in own.landmarks}
        return patient(
            measured, fitted, risks, titles, labels.clock(spec), scales, labels.of_family(spec, "bernoulli")
        )

    def plot_states(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        id: Any = None,
        landmark: Any = None,
        horizon: float | None = None,
        within: float | None = None,
        times: Any = None,
        **extra: Any,
    ) -> "Figure":
        """Of `predict_states`: one subject's chances of each state from the landmark on, stacked.

        The arguments are as in `plot_patient`. With `times`, the curves are drawn through just those.
        """
        from jmjax.plots.states import stacked

        names = ["visits", "subjects", "tables", "id", "landmark", "horizon", "within", "times"]
        refuse_unknown("plot_states", extra, names)
        id, given = one_subject(self.design, Given(visits, subjects, tables), id)
        own, predict = Patient.read(self.design, given, landmark), self._result.predict_states
        if times is None:
            table = own.ahead(predict, own.ends(horizon, within), None)
        elif horizon is None and within is None:
            table = predict(**given.named, landmark=landmark, times=times, level=None)
        else:
            raise ModelError("Give only one of horizon=, within= and times=.")
        return draw(stacked(table, f"{self.design.spec.id} {id}", labels.clock(self.design.spec)))

    @of_whole_tables
    def plot_trajectories(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        by: str | None = None,
        markers: Names = None,
        **extra: Any,
    ) -> "Figure":
        """Subjects' measurements and their mean, in a panel for each outcome, or for each value of `by`."""
        from jmjax.plots.markers import trajectories
        from jmjax.plots.population import group_names

        refuse_unknown("plot_trajectories", extra, ["visits", "subjects", "tables", "by", "markers"])
        given = Given(visits, subjects, tables)
        scales, dataset = labels.scales(self.design, markers), apply(self.design, *given)
        groups = outcomes_of(dataset)
        if by is not None:
            groups = groups_of(dataset, given, by)
            names = group_names(pd.DataFrame({by: groups.categories}))
            groups = groups.rename_categories(dict(zip(groups.categories, names, strict=True)))
        table = labels.only(measurements(dataset), scales)
        table = table.assign(group=groups[pd.Index(dataset.cohort.ids).get_indexer(pd.Index(table["id"]))])
        return draw(
            trajectories(
                table, labels.clock(self.design.spec), scales, labels.of_family(self.design.spec, "bernoulli")
            )
        )

    def plot_mean_trajectory(self, visits: Any = None, subjects: Any = None, **options: Any) -> "Figure":
        """Of `mean_trajectory`, with its arguments."""
        from jmjax.plots.population import mean_trajectory

        if not self.design.spec.events and options.get("times") is None:
            times = join_new(self.design, visits, subjects).time
            options["times"] = np.linspace(np.nanmin(times), np.nanmax(times), 25) if len(times) else None
        table = self._result.mean_trajectory(visits, subjects, **options)
        scales = labels.scales(self.design, None, options.get("back_transform", False))
        return draw(mean_trajectory(table, labels.clock(self.design.spec), scales))

    def plot_mean_risk(self, visits: Any = None, subjects: Any = None, **options: Any) -> "Figure":
        """Of `mean_risk`, with its arguments."""
        from jmjax.plots.population import mean_risk

        return draw(
            mean_risk(self._result.mean_risk(visits, subjects, **options), labels.clock(self.design.spec))
        )

    def plot_forest(self, per: Per = "unit", level: float = 0.95, **extra: Any) -> "Figure":
        """Of `hazard_ratios`, with its arguments, then of any `time_ratios` and `odds_ratios`."""
        refuse_unknown("plot_forest", extra, ["per", "level"])
        if not (sections := self._forests(per, level)):
            raise ModelError("This model has no terms in a hazard, so it has no hazard ratios to plot.")
        return draw(*sections.values(), width=5.6)

    def plot_baseline(self, times: Any = None, level: float | None = 0.95, **extra: Any) -> "Figure":
        """Of `baseline_hazard`, with its arguments, on a log scale."""
        from jmjax.plots.events import baseline

        refuse_unknown("plot_baseline", extra, ["times", "level"])
        return draw(
            baseline(self._result.baseline_hazard(times, level), labels.baseline_axes(self.design.spec))
        )
