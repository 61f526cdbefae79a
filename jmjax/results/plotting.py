"""A result's figures. Each is a matplotlib `Figure` of one of its tables, to change or to save."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from jmjax.data.design import Dataset, Design, apply
from jmjax.data.history import join_new
from jmjax.data.split import Given
from jmjax.errors import ModelError
from jmjax.kernels.curves import COMPARISONS
from jmjax.results import checks
from jmjax.results.baselines import baseline_table, followed_times
from jmjax.results.event_checks import EventChecks, counts_hazard, timed_events
from jmjax.results.forecasts import choose_markers
from jmjax.results.measurements import groups_of, measurements, one_subject, outcomes_of, some_subjects
from jmjax.results.patient import Patient
from jmjax.results.predicting import check_flags, tails
from jmjax.results.tables import RATIOS, Per, ratio_columns
from jmjax.spec.events import Event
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
        tables: Any = None,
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
            "tables",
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
        id, given = one_subject(design, Given(visits, subjects, tables), id)
        own = Patient.read(design, given, landmark)
        ends, scales = own.ends(horizon, within), {}
        measured = fitted = risks = pd.DataFrame(columns=["event", "time"])
        if spec.markers or markers is not None:
            scales = self._scales(markers, back_transform)
            measured = own.measured(list(scales), back_transform)
            fitted = own.fitted(
                self._result, ends, markers=markers, back_transform=back_transform, level=level
            )
        if spec.events:
            risks = own.ahead(self._result.predict_risk, ends, level)
        titles = {at: f"{spec.id} {id}, {self._clock} = {at:.5g}" for at in own.landmarks}
        return patient(measured, fitted, risks, titles, self._clock, scales, self._of_family("bernoulli"))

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
        return _draw(stacked(table, f"{self.design.spec.id} {id}", self._clock))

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
        scales, dataset = self._scales(markers), apply(self.design, *given)
        groups = outcomes_of(dataset)
        if by is not None:
            groups = groups_of(dataset, given, by)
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
        """Of `hazard_ratios`, with its arguments, then of any `time_ratios` and `odds_ratios`."""
        refuse_unknown("plot_forest", extra, ["per", "level"])
        if not (sections := self._forests(per, level)):
            raise ModelError("This model has no terms in a hazard, so it has no hazard ratios to plot.")
        return _draw(*sections.values(), width=5.6)

    def plot_baseline(self, times: Any = None, level: float | None = 0.95, **extra: Any) -> "Figure":
        """Of `baseline_hazard`, with its arguments, on a log scale."""
        from jmjax.plots.events import baseline

        refuse_unknown("plot_baseline", extra, ["times", "level"])
        return _draw(baseline(self._result.baseline_hazard(times, level), self._baseline_axes))

    def plot_residuals(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        markers: Names = None,
        **extra: Any,
    ) -> "Figure":
        """Standardised residuals against time, predictions and normal quantiles; then Cox-Snell residuals."""
        from jmjax.plots.events import cox_snell
        from jmjax.plots.markers import residuals

        refuse_unknown("plot_residuals", extra, ["visits", "subjects", "tables", "markers"])
        spec, sections = self.design.spec, []
        if spec.markers or markers is not None:
            scales = self._scales(markers)
            table = _only(self._result.marker_residuals(visits, subjects, tables=tables), scales)
            sections.append(
                residuals(table, self._clock, scales, self._of_family("gaussian") & scales.keys())
            )
        if timed := timed_events(apply(self.design, visits, subjects, tables), required=not sections):
            table = self._result.event_residuals(visits, subjects, tables=tables)
            section = replace(cox_snell(table[table["event"].isin(timed)]), title=self._left_out(timed))
            sections.append(
                replace(section, columns=sections[0].columns, height=1.85) if sections else section
            )
        elif spec.events:
            sections[0] = replace(sections[0], title=self._left_out(timed))
        return _draw(*sections)

    def plot_survival(self, visits: Any = None, subjects: Any = None, **options: Any) -> "Figure":
        """Of `survival_check`, with its arguments: the model against Kaplan-Meier or Aalen-Johansen."""
        from jmjax.plots.events import survival
        from jmjax.plots.population import group_names

        table = self._result.survival_check(visits, subjects, **options)
        groups = None if options.get("by") is None else group_names(table.iloc[:, [1]])
        section = survival(table, self._check_axes, options.get("level", 0.95), groups)
        timed = timed_events(apply(self.design, visits, subjects, options.get("tables")))
        return _draw(replace(section, title=self._left_out(timed)))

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

    def plot_diagnostics(
        self, visits: Any = None, subjects: Any = None, *, tables: Any = None, **extra: Any
    ) -> "Figure":
        """One page: hazard ratios, each event's checks, each marker's residuals, and a posterior's traces.

        A cohort of over 3,000 subjects is checked on so many, drawn at random.
        """
        from jmjax.plots import canvas, markers

        refuse_unknown("plot_diagnostics", extra, ["visits", "subjects", "tables"])
        result, spec, sections = self._result, self.design.spec, []
        for kind, section in self._forests("sd", 0.95).items():
            sections.append(replace(section, title=f"{kind.title()} ratios"))
        if result._belief.informed:
            count, given = some_subjects(self.design, Given(visits, subjects, tables), PAGE_SUBJECTS)
            dataset = apply(result._belief.design, *given)
            among = f", in {PAGE_SUBJECTS:,} of {count:,} subjects" * (count > PAGE_SUBJECTS)
            if spec.events:
                title = ". ".join(filter(None, ["Events" + among, self._left_out(timed_events(dataset))]))
                sections.append(replace(self._event_section(dataset), title=title))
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

    def _event_section(self, dataset: Dataset) -> "Section":
        from jmjax.plots import events

        belief = self._result._belief
        baselines = baseline_table(belief, followed_times(dataset), tails(0.95))
        if not (timed := timed_events(dataset)):
            return events.baseline(baselines, self._baseline_axes)
        found = EventChecks(belief, dataset)
        return events.checks(
            found.curves(0.95), found.residuals(timed), baselines, self._check_axes, self._baseline_axes
        )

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
        event = next(iter(spec.events.values()), None)
        if spec.time or event is None or event.table or event.is_interval:
            return spec.time or "time"
        return event.parsed.response.arguments[-2].text

    def _clock_of(self, event: Event) -> str:
        if event.clock == "reset":
            return f"{self._clock} " + ("since the last event" if event.recurrent else "in the state")
        return f"{self._clock} + {event.time_offset}" if event.time_offset else self._clock

    @property
    def _check_axes(self) -> dict[str, tuple[str, str]]:
        def height(event: Event) -> str:
            if event.recurrent and event.clock == "forward":
                return "Mean number of events"
            return "Cumulative hazard" if counts_hazard(event) else "Cumulative incidence"

        return {name: (self._clock_of(e), height(e)) for name, e in self.design.spec.events.items()}

    @property
    def _baseline_axes(self) -> dict[str, tuple[str, str]]:
        def height(event: Event) -> str:
            kind = "chance in the period" if event.baseline == "discrete" else "hazard"
            return f"Baseline {kind}" + ", if not cured" * bool(event.cure)

        return {name: (self._clock_of(e), height(e)) for name, e in self.design.spec.events.items()}

    def _left_out(self, timed: list[str]) -> str:
        names = ", ".join(name for name in self.design.spec.events if name not in timed)
        return names and f"Not checked, for want of exact times: {names}"

    def _forests(self, per: Per, level: float) -> dict[str, "Section"]:
        from jmjax.plots.estimates import forest

        terms = {kind: {term for _, term in ratio_columns(self.design, kind)} for kind in RATIOS}
        sections = {}
        for kind in (kind for kind in RATIOS if terms[kind]):
            elsewhere = set().union(*terms.values()) - terms[kind]
            own = {k: v for k, v in per.items() if k not in elsewhere} if isinstance(per, Mapping) else per
            sections[kind] = forest(getattr(self, f"{kind}_ratios")(own, level), level, kind)
        return sections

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
