"""A result's figures. Each is a matplotlib `Figure` of one of its tables, to change or to save."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from jmjax.data.design import Design, apply
from jmjax.data.history import join_new
from jmjax.errors import ModelError
from jmjax.kernels.curves import COMPARISONS
from jmjax.predict.compensator import compensator
from jmjax.results import checks
from jmjax.results.measurements import groups_of, measurements, one_subject, outcomes_of, some_subjects
from jmjax.results.patient import Patient
from jmjax.results.predicting import check_flags, choose_markers
from jmjax.results.tables import Per, ratio_columns
from jmjax.spec.parts import check_choice, refuse_unknown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jmjax.plots.canvas import Section
    from jmjax.results.base import Result
    from jmjax.results.scoring import Scoring

Names = str | Sequence[str] | None
# What the page of diagnostics holds at most.
PAGE_SUBJECTS, PAGE_TRACES = 3_000, 6
DEFAULT_TRACES, MAX_TRACES = 18, 60


class ScorePlotting:
    """For whatever can be scored, an average of models too."""

    def plot_calibration(self, visits: Any = None, subjects: Any = None, **options: Any) -> "Figure":
        """Of `calibration`, with its arguments."""
        from jmjax.plots.accuracy import calibration

        table = cast("Scoring", self).calibration(visits, subjects, **options)
        return _draw(calibration(table, options.get("smooth", False)))

    def plot_roc(self, visits: Any = None, subjects: Any = None, **options: Any) -> "Figure":
        """Of `roc`, with its arguments, and the area under each curve."""
        from jmjax.plots.accuracy import roc

        return _draw(roc(cast("Scoring", self).roc(visits, subjects, **options)))


class Plotting(ScorePlotting):
    design: Design

    def plot_patient(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        id: Any = None,
        landmark: Any = None,
        horizon: float | None = None,
        within: float | None = None,
        markers: Names = None,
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
            markers, back_transform, level: as in `predict_markers`.
        """
        from jmjax.plots.patient import patient

        names = [
            "visits",
            "subjects",
            "id",
            "landmark",
            "horizon",
            "within",
            "markers",
            "back_transform",
            "level",
        ]
        refuse_unknown("plot_patient", extra, names)
        check_flags(back_transform=back_transform)
        design, spec = self.design, self.design.spec
        id, visits, subjects = one_subject(design, visits, subjects, id)
        own = Patient.read(design, visits, subjects, landmark)
        ends, scales = own.ends(horizon, within), {}
        measured = fitted = risks = pd.DataFrame(columns=["event", "time"])
        if spec.markers or markers is not None:
            scales = self._scales(markers, back_transform)
            measured = own.measured(list(scales), back_transform)
            fitted = own.fitted(
                self._result, ends, markers=markers, back_transform=back_transform, level=level
            )
        if spec.events:
            risks = own.risks(self._result, ends, level=level)
        titles = {at: f"{spec.id} {id}, {self._clock} = {at:.5g}" for at in own.landmarks}
        return patient(measured, fitted, risks, titles, self._clock, scales, self._of_family("bernoulli"))

    def plot_trajectories(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        by: str | None = None,
        markers: Names = None,
        **extra: Any,
    ) -> "Figure":
        """Subjects' measurements and their mean, in a panel for each outcome, or for each value of `by`."""
        from jmjax.plots.markers import trajectories
        from jmjax.plots.population import group_names

        refuse_unknown("plot_trajectories", extra, ["visits", "subjects", "by", "markers"])
        scales, dataset = self._scales(markers), apply(self.design, visits, subjects)
        groups = outcomes_of(dataset)
        if by is not None:
            groups = groups_of(dataset, visits, subjects, by)
            names = group_names(pd.DataFrame({by: groups.categories}))
            groups = groups.rename_categories(dict(zip(groups.categories, names, strict=True)))
        table = _only(measurements(dataset), scales)
        table = table.assign(group=groups[pd.Index(dataset.cohort.ids).get_indexer(pd.Index(table["id"]))])
        return _draw(trajectories(table, self._clock, scales, self._of_family("bernoulli")))

    def plot_mean_trajectory(self, visits: Any = None, subjects: Any = None, **options: Any) -> "Figure":
        """Of `mean_trajectory`, with its arguments."""
        from jmjax.plots.population import mean_trajectory

        if not self.design.spec.events and options.get("times") is None:
            times = join_new(self.design, visits, subjects).time
            options["times"] = np.linspace(np.nanmin(times), np.nanmax(times), 25) if len(times) else None
        table = self._result.mean_trajectory(visits, subjects, **options)
        scales = self._scales(None, options.get("back_transform", False))
        return _draw(mean_trajectory(table, self._clock, scales))

    def plot_mean_risk(self, visits: Any = None, subjects: Any = None, **options: Any) -> "Figure":
        """Of `mean_risk`, with its arguments."""
        from jmjax.plots.population import mean_risk

        return _draw(mean_risk(self._result.mean_risk(visits, subjects, **options), self._clock))

    def plot_forest(self, per: Per = "unit", level: float = 0.95, **extra: Any) -> "Figure":
        """Of `hazard_ratios`, with its arguments."""
        from jmjax.plots.estimates import forest

        refuse_unknown("plot_forest", extra, ["per", "level"])
        if not self._has_ratios:
            raise ModelError("This model has no terms in a hazard, so it has no hazard ratios to plot.")
        return _draw(forest(self._result.hazard_ratios(per, level), level), width=5.6)

    def plot_baseline(self, times: Any = None, level: float | None = 0.95, **extra: Any) -> "Figure":
        """Of `baseline_hazard`, with its arguments, on a log scale."""
        from jmjax.plots.events import baseline

        refuse_unknown("plot_baseline", extra, ["times", "level"])
        return _draw(baseline(self._result.baseline_hazard(times, level), self._clock))

    def plot_residuals(
        self, visits: Any = None, subjects: Any = None, *, markers: Names = None, **extra: Any
    ) -> "Figure":
        """Standardised residuals against time, predictions and normal quantiles; then Cox-Snell residuals."""
        from jmjax.plots.events import cox_snell
        from jmjax.plots.markers import residuals

        refuse_unknown("plot_residuals", extra, ["visits", "subjects", "markers"])
        spec, sections = self.design.spec, []
        if spec.markers or markers is not None:
            scales = self._scales(markers)
            table = _only(self._result.marker_residuals(visits, subjects), scales)
            sections.append(
                residuals(table, self._clock, scales, self._of_family("gaussian") & scales.keys())
            )
        if spec.events:
            section = cox_snell(self._result.event_residuals(visits, subjects))
            sections.append(
                replace(section, columns=sections[0].columns, height=1.85) if sections else section
            )
        return _draw(*sections)

    def plot_survival(self, visits: Any = None, subjects: Any = None, **options: Any) -> "Figure":
        """Of `survival_check`, with its arguments: the model against Kaplan-Meier or Aalen-Johansen."""
        from jmjax.plots.events import survival
        from jmjax.plots.population import group_names

        table = self._result.survival_check(visits, subjects, **options)
        groups = None if options.get("by") is None else group_names(table.iloc[:, [1]])
        return _draw(survival(table, self._clock, options.get("level", 0.95), groups))

    def plot_traces(self, parts: Names = None, terms: Names = None, **extra: Any) -> "Figure":
        """A posterior's chains, for these parts and terms; by default, the 18 terms that mix worst."""
        refuse_unknown("plot_traces", extra, ["parts", "terms"])
        if not hasattr(self, "draws"):
            raise ModelError("Only a posterior has traces, and this is a fit. Use model.sample().")
        table = self._result.summary()
        for column, wanted in (("part", parts), ("term", terms)):
            if wanted is not None:
                names = list(wanted) if isinstance(wanted, list | tuple) and wanted else [wanted]
                for name in names:
                    check_choice(column, name, set(table[column]))
                table = table[table[column].isin(names)]
        return _draw(self._traces(table, DEFAULT_TRACES if parts is None and terms is None else MAX_TRACES))

    def plot_diagnostics(self, visits: Any = None, subjects: Any = None, **extra: Any) -> "Figure":
        """One page: hazard ratios, each event's checks, each marker's residuals, and a posterior's traces.

        A cohort of over 3,000 subjects is checked on so many, drawn at random.
        """
        from jmjax.plots import canvas, estimates, events, markers

        refuse_unknown("plot_diagnostics", extra, ["visits", "subjects"])
        result, spec, sections = self._result, self.design.spec, []
        if self._has_ratios:
            sections.append(
                replace(estimates.forest(result.hazard_ratios("sd"), 0.95), title="Hazard ratios")
            )
        if result._belief.informed:
            count, visits, subjects = some_subjects(self.design, visits, subjects, PAGE_SUBJECTS)
            dataset = apply(result._belief.design, visits, subjects)
            among = f", in {PAGE_SUBJECTS:,} of {count:,} subjects" * (count > PAGE_SUBJECTS)
            if spec.events:
                hazards = compensator(result._belief, dataset)
                section = events.side_by_side(
                    events.survival(checks.survival_check(dataset, hazards, 0.95), self._clock, 0.95),
                    events.cox_snell(checks.event_residuals(dataset, hazards)),
                    events.baseline(result.baseline_hazard(), self._clock),
                )
                sections.append(replace(section, title="Events" + among))
            if any(len(marker.response) for marker in dataset.markers):
                table, normal = checks.marker_residuals(result._belief, dataset), self._of_family("gaussian")
                if len(spec.markers) <= 2:
                    section = markers.residuals(table, self._clock, self._scales(None), normal)
                else:
                    section = markers.residuals_in_time(table, self._clock)
                sections.append(replace(section, title="Markers" + among))
        if hasattr(self, "draws"):
            section = self._traces(result.summary(), PAGE_TRACES)
            sections.append(replace(section, title=section.title or "Chains"))
        return _draw(*sections, width=canvas.FULL_WIDTH)

    def _traces(self, table: pd.DataFrame, most: int) -> "Section":
        from jmjax.plots.estimates import traces

        worst = table.sort_values("ess_bulk", kind="stable").head(most).sort_index()
        title = f"The {most} of {len(table):,} terms that mix worst" * (len(table) > most)
        return replace(traces(worst, cast(Any, self).draws), title=title)

    @property
    def _result(self) -> "Result":
        return cast("Result", self)

    @property
    def _clock(self) -> str:
        """Without `time=`, the name of an event's follow-up time."""
        spec = self.design.spec
        return spec.time or next(iter(spec.events.values())).parsed.response.arguments[-2].text

    @property
    def _has_ratios(self) -> bool:
        return bool(ratio_columns(self.design))

    def _of_family(self, family: str) -> set[str]:
        return {name for name, marker in self.design.spec.markers.items() if marker.family == family}

    def _scales(self, markers: Names, back_transform: bool = False) -> dict[str, str]:
        """What each marker's axis shows: its left side as written, or the column that it measures."""
        scales = {}
        for marker in choose_markers(self.design, markers):
            side = marker.spec.parsed.response
            undone = back_transform and not any(node.name in COMPARISONS for node in side.walk())
            scales[marker.name] = marker.spec.column if undone or side.kind == "column" else side.text
        return scales


def _only(table: pd.DataFrame, markers: dict[str, str]) -> pd.DataFrame:
    table = table[table["marker"].isin(list(markers))]
    if table.empty:
        raise ModelError(f"These tables hold no measurement of {' or '.join(map(repr, markers))} to plot.")
    return table


def _draw(*sections: "Section", width: float | None = None) -> "Figure":
    from jmjax.plots.canvas import draw

    return draw(*sections, width=width)
