"""The parts of the printed report that a fit and a posterior share."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from jmjax.data.components import components_of
from jmjax.data.curved import CurvedTerm, smooth_terms
from jmjax.data.design import Design
from jmjax.data.layout import Name
from jmjax.kernels.processes import PROCESSES
from jmjax.results import event_report, tables
from jmjax.results.base import Result
from jmjax.results.counts import Counts
from jmjax.spec.latent import CLASS_PART
from jmjax.spec.markers import Marker
from jmjax.spec.model import RANDOM_PART
from jmjax.spec.processes import integrated_over
from jmjax.spec.readings import anchor
from jmjax.spec.serial import RESIDUAL_PART
from jmjax.spec.switching import STATE_PART, SWITCHING_PART, count_states, has_states

WIDTH = 100
MAX_CORRELATION_ROWS = 6
MAX_MATRIX_SIZE = 14
# Past this many, each marker gets a row instead of a table.
MAX_MARKER_TABLES = 20


def join(sections: Iterable[Iterable[str]]) -> str:
    return "\n\n".join("\n".join(section) for section in sections)


def heading(result: Result, method: str, problem: str | None, closing: str) -> Iterator[str]:
    design, counts, spec = result.design, result.counts, result.design.spec
    kind = (
        "Joint model" if spec.markers and spec.events else "Mixed model" if spec.markers else "Survival model"
    )
    yield f"{kind}, {method}"
    if problem:
        yield from wrap(f"NOT CONVERGED. {problem}")
    yield from cohort(design, counts)
    yield f"  {closing}"
    if spec.markers and spec.events and not _is_linked(design):
        yield from wrap(
            "Nothing links the markers to the events, so these are separate fits. Add value(marker)."
        )


def _heading(design: Design, part: str) -> tuple[str, str]:
    """A predictor's title, and its formula."""
    spec = design.spec
    if part in spec.traits:
        return f"Trait {part} (in the unit of {anchor(part, spec.markers)})", spec.traits[part].formula
    marker, link = spec.markers[spec.owner(part)], spec.link_of(part)
    if part in spec.markers:
        more = _process(design, part) + _scale(marker)
        return f"Marker {part} ({marker.family}, {marker.link or link} link{more})", marker.formula
    return f"Parameter {part} ({link} link)", marker.own_texts[part.rpartition(".")[2]]


def _scale(marker: Marker) -> str:
    if marker.levels:
        return f"; {' < '.join(map(str, marker.levels))}"
    ends = [
        f"{side} {limit.text}"
        for side, limit in zip(("down to", "up to"), marker.limits, strict=True)
        if limit
    ]
    return f"; measured {' and '.join(ends)}" if ends else ""


def _process(design: Design, name: str) -> str:
    marker = design.spec.markers[name]
    if not marker.serial:
        return ""
    title = PROCESSES[marker.serial].title
    if not marker.has_grid:
        return f", {title} errors"
    knots = design.evaluator.bases[design.spec.grids[name]].edges
    title = f"shared {title}" if marker.shared else f"latent {title}"
    return f", {title} at {len(knots)} knots from {knots[0]:.3g} to {knots[-1]:.3g}"


def _is_linked(design: Design) -> bool:
    """By an association, or by a frailty's correlation with a marker's random effect."""
    spec, of_marker = (
        design.spec,
        np.array([part in design.spec.predictors for part, _ in design.layout.effects]),
    )
    read = {call.arguments[0].name for event in spec.events.values() for call in event.associations}
    first, second = design.layout.pairs
    return bool(
        (spec.latent and spec.latent.classes > 1)
        or read & spec.predictors.keys()
        or (of_marker[first] != of_marker[second]).any()
    )


def cohort(design: Design, counts: Counts) -> Iterator[str]:
    spec = design.spec
    late = f", of whom {counts.late_entrants:,} entered after time {design.origin:g}" * bool(
        counts.late_entrants
    )
    yield f"  {counts.subjects:,} subjects{late}"
    if design.centres:
        sizes, kind = design.centres.subjects.tolist(), "regions" if spec.neighbours else "centres"
        yield f"  {spec.centre}: {len(sizes):,} {kind} of {_span(sizes)} subjects"
    for name, event in spec.events.items():
        if counts.late_entrants and not (event.terminal or event.transition or event.recurrent):
            yield f"  Late entry is not conditional on being free of {name}, which is not terminal"
    if len(counts.markers) > MAX_MARKER_TABLES:
        each, among = (_span(column) for column in zip(*counts.markers.values(), strict=True))
        yield f"  {len(counts.markers):,} markers, each with {each} measurements in {among} subjects"
    else:
        for name, (values, subjects) in counts.markers.items():
            yield f"  {name}: {values:,} measurements in {subjects:,} subjects"
    for name in spec.events:
        yield from wrap(event_report.tally(name, spec, counts))
    if unseen := " or ".join(integrated_over(spec.events)):
        yield from wrap(f"The time of {unseen} is integrated over; these counts are of what was seen.")
    for reason, count in counts.dropped.items():
        yield f"  Dropped {reason}: {count:,}"


def _span(counts: Sequence[int]) -> str:
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))


def ratio_table(ratios: pd.DataFrame, kind: str = "hazard") -> Iterator[list[str]]:
    if len(ratios):
        header, cells = _extra_columns(ratios)
        rows = [
            [row.part, row.term, _number(row[f"{kind}_ratio"]), _interval(row.lower, row.upper), *extra]
            for (_, row), extra in zip(ratios.iterrows(), cells, strict=True)
        ]
        yield [
            f"{kind.capitalize()} ratios, per unit{' (above 1 delays the event)' * (kind == 'time')}",
            *grid(["event", "term", "ratio", "95% interval", *header], rows, 2),
        ]


def body(
    result: Result,
    notes: Mapping[str, str],
    boundary: Mapping[Name, str],
    describe: Callable[[CurvedTerm], str],
) -> Iterator[list[str]]:
    """The ratios and each part's table. An event with a note is a P-spline, which the note sums up."""
    design, summary = result.design, result.summary()
    smooth, brief = smooth_terms(design.layout), len(design.spec.markers) > MAX_MARKER_TABLES
    hidden = {design.layout.names[k] for term in smooth for k in term.penalised}
    hidden |= {design.layout.names[k] for k in design.layout.incidental}
    if brief:
        hidden |= {name for kind in tables.RATIOS for name in tables.ratio_columns(design, kind)}
    summary = summary[[name not in hidden for name in zip(summary["part"], summary["term"], strict=True)]]

    def curves(part: str) -> Iterator[str]:
        for term in (term for term in smooth if term.part == part):
            yield from wrap(
                f"{term.name} {describe(term)}. Its [1] is the trend; effect_curve() gives the whole."
            )
        if call := components_of(design.layout).get(part):
            shares = ", ".join(f"{x:.1%}" for x in result.principal_components(part, at=[0])["share"])
            yield from wrap(
                f"{call.text} splits the variance between subjects as {shares}. Intervals take its curves as "
                "known; principal_components() gives them."
            )

    for kind in (kind for kind in tables.RATIOS if tables.ratio_columns(design, kind)):
        yield from ratio_table(getattr(result, f"{kind}_ratios")(), kind)
    if brief:
        yield from _marker_rows(design, summary, boundary)
    for part in () if brief else design.layout.predictors:
        title, formula = _heading(design, part.name)
        own = summary[summary["part"] == part.name]
        yield [title, *wrap(formula), *(coefficients(own, boundary) if len(own) else ()), *curves(part.name)]
    for event in design.layout.events:
        own, note = summary[summary["part"] == event.name], notes.get(event.name, "")
        if note:
            own = own[~own["term"].isin(event.baseline.terms())]
        yield [
            event_report.title(event),
            *wrap(event.spec.formula),
            *wrap(" ".join(event_report.meaning(event))),
            *coefficients(own, boundary),
            *curves(event.name),
            *wrap(note or event_report.knots(event)),
        ]
        if event.spec.cure:
            yield [
                f"Cure {event.cure_part} ({event.spec.cure_model} model)",
                *wrap(event.spec.cure),
                *wrap(event_report.cure(event)),
                *coefficients(summary[summary["part"] == event.cure_part], boundary),
                *curves(event.cure_part),
            ]
    if design.spec.correlated:
        own = summary[summary["part"] == RESIDUAL_PART]
        yield ["Residual correlations within a visit", *coefficients(own, boundary)]
    if design.layout.incidental:
        text = f"Truncated at {design.spec.classes} components. summary() lists their odds and shifts"
        yield ["Dirichlet process", *wrap(text + ", which mean little one by one.")]
    elif (count := design.spec.classes) > 1:
        own = summary[summary["part"] == CLASS_PART]
        title = f"Latent classes (log odds of each against class {count})"
        yield [title, *coefficients(own, boundary), *notes.get(CLASS_PART, "").splitlines()]
    if has_states(latent := design.spec.latent):
        titles = {
            STATE_PART: f"Latent states (log odds against state {count_states(latent)}, at the origin)",
            SWITCHING_PART: "Switching between latent states (log rates)",
        }
        for name, title in titles.items():
            yield [title, *coefficients(summary[summary["part"] == name], boundary)]
    if len(own := summary[summary["part"] == RANDOM_PART]):
        lines = (_briefly if brief else _random_effects)(design, own, boundary)
        yield [f"Random effects ({_structure(design)})", *lines, *wrap(notes.get(RANDOM_PART, ""))]


def _structure(design: Design) -> str:
    spec = design.spec
    covariance = f"{spec.covariance if isinstance(spec.covariance, str) else 'grouped'} covariance"
    if (latent := spec.latent) is None:
        return covariance
    covariance += f" by {latent.covariance_by}" * bool(latent.covariance_by)
    if latent.distribution == "normal":
        return covariance
    return latent.distribution + f", whose normal part has a {covariance}" * bool(design.layout.estimated)


def _marker_rows(design: Design, summary: pd.DataFrame, boundary: Mapping[Name, str]) -> Iterator[list[str]]:
    """A table for each set of predictors with the same terms."""
    layout, groups = design.layout, dict[tuple[str, ...], list[list[str]]]()
    values = dict(zip(zip(summary["part"], summary["term"], strict=True), summary["estimate"], strict=True))
    for part in layout.predictors:
        own = {layout.names[k][1]: layout.names[k] for k in layout.coefficients_of(part.name)}
        for k in layout.effects_of(part.name):
            own[f"sd({layout.effects[k][1]})"] = RANDOM_PART, f"sd({layout.labels[k]})"
        cells = {t: "*" * (n in boundary) + _number(values[n]) for t, n in own.items() if n in values}
        family = design.spec.markers[part.name].family if part.name in design.spec.markers else ""
        groups.setdefault(tuple(cells), []).append([part.name, family, *cells.values()])
    for terms, rows in groups.items():
        starred = ". A * marks a boundary" * any(cell[:1] == "*" for row in rows for cell in row[2:])
        yield [
            f"Markers; summary() gives their intervals{starred}",
            *grid(["part", "family", *terms], rows, 2),
        ]


def _briefly(design: Design, own: pd.DataFrame, boundary: Mapping[Name, str]) -> Iterator[str]:
    layout = design.layout
    frailties = {f"sd({layout.labels[k]})" for event in layout.events for k in layout.effects_of(event.name)}
    frailties |= {f"sd({label})" for label in layout.labels[layout.centre_effects]}
    yield from coefficients(own[own["term"].isin(frailties)], boundary)
    loadings = f" and {len(layout.reporting.loadings[0]):,} loadings on {layout.rank} factors" * bool(
        layout.rank
    )
    yield f"  summary() lists the {len(layout.pairs[0]):,} correlations{loadings}."
    for label, count in Counter(
        label for (part, _), label in boundary.items() if part == RANDOM_PART
    ).items():
        yield f"  On a boundary ({label}): {count:,}"


def priors(design: Design) -> list[str]:
    stated = [
        line
        for part, choices in (design.spec.priors or {}).items()
        for key, choice in choices.items()
        for line in wrap(f"{part}: {key if isinstance(key, str) else ' + '.join(key)} ~ {choice!r}")
    ]
    return [
        "Priors",
        *stated,
        f"  {'Any other' if stated else 'Every'} term has its weakly informative default.",
    ]


def _random_effects(design: Design, own: pd.DataFrame, boundary: Mapping[Name, str]) -> Iterator[str]:
    layout, is_correlation = design.layout, own["term"].str.startswith("cor(")
    many = is_correlation.sum() > MAX_CORRELATION_ROWS
    yield from coefficients(own[~is_correlation] if many else own, boundary)
    if many and layout.estimated <= MAX_MATRIX_SIZE:
        yield "  Correlations; summary() gives their intervals:"
        matrix = np.zeros((layout.estimated,) * 2)
        matrix[layout.pairs] = own["estimate"][is_correlation]
        rows = [
            [f"{k + 1:2} {label}", *(f"{r:.2f}" if j < k else "" for j, r in enumerate(row[:-1]))]
            for k, (label, row) in enumerate(zip(layout.labels, matrix.T, strict=False))
        ]
        yield from grid(["", *map(str, range(1, len(matrix)))], rows, 1, gap=" ")
    elif many:
        yield f"  summary() lists the {is_correlation.sum():,} correlations."


def _extra_columns(table: pd.DataFrame) -> tuple[list[str], list[list[str]]]:
    """A fit's tests, or a posterior's diagnostics."""
    if "p_value" in table:
        return ["p"], [[_p(p)] for p in table["p_value"]]
    if "r_hat" in table:
        pairs = zip(table["ess_bulk"], table["r_hat"], strict=True)
        return ["ESS", "R-hat"], [[f"{ess:,.0f}", "" if np.isnan(r) else f"{r:.3f}"] for ess, r in pairs]
    return [], [[]] * len(table)


def coefficients(table: pd.DataFrame, boundary: Mapping[Name, str]) -> list[str]:
    header, cells = _extra_columns(table)
    rows = [
        [term, _number(value), _number(error), _interval(lower, upper), *extra]
        for (_, term, value, error, lower, upper, *_), extra in zip(
            table.itertuples(index=False), cells, strict=True
        )
    ]
    lines = grid(["term", "estimate", "std. error", "95% interval", *header], rows, 1) if rows else []
    for k, name in enumerate(zip(table["part"], table["term"], strict=True)):
        if name in boundary:
            lines[k + 1] += f"  boundary: {boundary[name]}"
    return lines


def grid(
    header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int, gap: str = "   "
) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    aligned = (
        [
            cell.ljust(w) if k < text_columns else cell.rjust(w)
            for k, (cell, w) in enumerate(zip(row, widths, strict=True))
        ]
        for row in (header, *rows)
    )
    return ["  " + gap.join(cells).rstrip() for cells in aligned]


def wrap(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent="  ", subsequent_indent="    ", break_long_words=False)


def _number(value: float) -> str:
    if np.isnan(value):
        return ""
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e5 or value == 0 else f"{value:.3e}"


def _interval(lower: float, upper: float) -> str:
    return "" if np.isnan(lower) else f"{_number(lower)} to {_number(upper):>7}"


def _p(value: float) -> str:
    return "" if np.isnan(value) else "<0.0001" if value < 1e-4 else f"{value:.4f}"
