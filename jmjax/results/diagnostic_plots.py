"""Figures that check a result: residuals, survival curves, chains, and the page that holds them all."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import pandas as pd

from jmjax.data.design import Dataset, Design, apply
from jmjax.data.split import Given
from jmjax.errors import ModelError
from jmjax.predict.residuals import has_residuals
from jmjax.results import checks, labels
from jmjax.results.baselines import baseline_table, followed_times
from jmjax.results.event_checks import EventChecks, timed_events
from jmjax.results.labels import Names, draw
from jmjax.results.measurements import some_subjects
from jmjax.results.predicting import tails
from jmjax.results.tables import RATIOS, Per, ratio_columns
from jmjax.runtime.collectives import of_whole_tables
from jmjax.spec.parts import check_choice, refuse_unknown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jmjax.plots.canvas import Section
    from jmjax.results.base import Result

# What the page of diagnostics holds at most.
PAGE_SUBJECTS, PAGE_MARKERS, PAGE_TRACES = 3_000, 24, 6
DEFAULT_TRACES, MAX_TRACES = 18, 60


class DiagnosticPlotting:
    design: Design

    @of_whole_tables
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
            scales = labels.scales(self.design, markers)
            table = labels.only(self._result.marker_residuals(visits, subjects, tables=tables), scales)
            sections.append(
                residuals(
                    table, labels.clock(spec), scales, labels.of_family(spec, "gaussian") & scales.keys()
                )
            )
        if timed := timed_events(apply(self.design, visits, subjects, tables), required=not sections):
            table = self._result.event_residuals(visits, subjects, tables=tables)
            section = replace(
                cox_snell(table[table["event"].isin(timed)]), title=labels.left_out(spec, timed)
            )
            sections.append(
                replace(section, columns=sections[0].columns, height=1.85) if sections else section
            )
        elif spec.events:
            sections[0] = replace(sections[0], title=labels.left_out(spec, timed))
        return draw(*sections)

    def plot_survival(self, visits: Any = None, subjects: Any = None, **options: Any) -> "Figure":
        """Of `survival_check`, with its arguments: the model against Kaplan-Meier or Aalen-Johansen."""
        from jmjax.plots.events import survival
        from jmjax.plots.population import group_names

        table = self._result.survival_check(visits, subjects, **options)
        groups = None if options.get("by") is None else group_names(table.iloc[:, [1]])
        section = survival(table, labels.check_axes(self.design.spec), options.get("level", 0.95), groups)
        timed = timed_events(apply(self.design, visits, subjects, options.get("tables")))
        return draw(replace(section, title=labels.left_out(self.design.spec, timed)))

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
        return draw(self._traces(table, DEFAULT_TRACES if parts is None and terms is None else MAX_TRACES))

    @of_whole_tables
    def plot_diagnostics(
        self, visits: Any = None, subjects: Any = None, *, tables: Any = None, **extra: Any
    ) -> "Figure":
        """One page: hazard ratios, each event's checks, each marker's residuals, and a posterior's traces.

        A cohort of over 3,000 subjects is checked on so many, drawn at random. Up to 24 markers are shown.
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
            if spec.events and dataset.switches:
                sections.append(replace(self._event_section(dataset), title="Baseline hazards"))
            elif spec.events:
                title = ". ".join(
                    filter(None, ["Events" + among, labels.left_out(spec, timed_events(dataset))])
                )
                sections.append(replace(self._event_section(dataset), title=title))
            if any(len(marker.response) for marker in dataset.markers) and has_residuals(dataset):
                table, normal = (
                    checks.marker_residuals(result._belief, dataset, PAGE_MARKERS),
                    labels.of_family(spec, "gaussian"),
                )
                if len(spec.markers) <= 2:
                    section = markers.residuals(
                        table, labels.clock(spec), labels.scales(self.design, None), normal
                    )
                else:
                    section = markers.residuals_in_time(table, labels.clock(spec))
                few = len(spec.markers) <= PAGE_MARKERS
                title = "Markers" if few else f"The first {PAGE_MARKERS} of {len(spec.markers)} markers"
                sections.append(replace(section, title=title + among))
        if hasattr(self, "draws"):
            section = self._traces(result.summary(), PAGE_TRACES)
            sections.append(replace(section, title=section.title or "Chains"))
        return draw(*sections, width=canvas.FULL_WIDTH)

    def _event_section(self, dataset: Dataset) -> "Section":
        from jmjax.plots import events

        belief = self._result._belief
        baselines = baseline_table(belief, followed_times(dataset), tails(0.95))
        if dataset.switches or not (timed := timed_events(dataset)):
            return events.baseline(baselines, labels.baseline_axes(self.design.spec))
        found = EventChecks(belief, dataset)
        return events.checks(
            found.curves(0.95),
            found.residuals(timed),
            baselines,
            labels.check_axes(self.design.spec),
            labels.baseline_axes(self.design.spec),
        )

    def _traces(self, table: pd.DataFrame, most: int) -> "Section":
        from jmjax.plots.estimates import traces

        worst = table.sort_values("ess_bulk", kind="stable").head(most).sort_index()
        title = f"The {most} of {len(table):,} terms that mix worst" * (len(table) > most)
        return replace(traces(worst, cast(Any, self).draws), title=title)

    def _forests(self, per: Per, level: float) -> dict[str, "Section"]:
        from jmjax.plots.estimates import forest

        terms = {kind: {term for _, term in ratio_columns(self.design, kind)} for kind in RATIOS}
        sections = {}
        for kind in (kind for kind in RATIOS if terms[kind]):
            elsewhere = set().union(*terms.values()) - terms[kind]
            own = {k: v for k, v in per.items() if k not in elsewhere} if isinstance(per, Mapping) else per
            sections[kind] = forest(getattr(self, f"{kind}_ratios")(own, level), level, kind)
        return sections

    @property
    def _result(self) -> "Result":
        return cast("Result", self)
