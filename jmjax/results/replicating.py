"""The covariates, visit times and censoring for simulating a cohort like an observed one.

A terminal event hides the visits that were to come and the time of censoring. They are borrowed from someone
who was followed longer, then from a third subject if that one had the event too, and so on. This is Efron's
redistribution to the right, so the times of censoring are draws from the reverse Kaplan-Meier curve.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jmjax.data.cleaning import observed, timed_rows
from jmjax.data.cohort import Cohort
from jmjax.data.design import Dataset, Design, apply
from jmjax.data.follow_up import at_rest
from jmjax.data.gaps import Gaps
from jmjax.data.inverse import solve
from jmjax.data.markers import MarkerVisits
from jmjax.data.ragged import Groups
from jmjax.data.rows import Rows
from jmjax.data.tables import as_column, comparable, is_empty
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.predict.censoring import CENSORED
from jmjax.predict.watch import cause_at_end
from jmjax.results.simulating import Options, Simulating
from jmjax.spec.model import FROM, ModelSpec

# No formula can name this column.
FOLLOW_UP = "`follow_up`"
# Where entry times or changing covariates tell lenders apart, the nearest of so many is taken.
CANDIDATES = 32
LEAST_WATCHED = 0.95

Seed = int | Sequence[int] | None


def replicate(result: Simulating, dataset: Dataset, seed: Seed) -> Dataset:
    """A cohort like this one. Its left sides are as drawn, even those that no measurement gives."""
    design = result.design
    subjects, options = like_dataset(dataset, seed)
    simulator = result._simulator(subjects, Options(**options))
    gaps = _gaps(dataset, _apart(seed, 1))
    planned, drawn = replace(simulator, planned=replace(simulator.planned, gaps=gaps)).draw(seed)
    # Off its range a left side may have no finite column, and an empty one would lose the measurement.
    columns = {name: _filled(values) for name, values in drawn.columns.items()}
    left_sides = {f"`{name}`": values for name, values in drawn.left_sides.items()}
    visits, subjects, tables = simulator.tables(planned, drawn, columns | left_sides)
    visits = as_scheduled(design.spec, visits, options)
    new = apply(design, visits, subjects, tables)

    def as_drawn(marker: MarkerVisits) -> MarkerVisits:
        left = visits[f"`{marker.design.name}`"].to_numpy(float)
        left = left[observed(marker.design.spec, new.cohort)]
        return replace(marker, response=left if marker.limits is None else left.clip(*marker.limits))

    return replace(new, markers=tuple(map(as_drawn, new.markers)))


def _apart(seed: Seed, stream: int) -> np.random.Generator:
    """From any that the same seed gives elsewhere."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(2**31 + stream,)))


def _filled(column: Array) -> Array:
    return np.where(np.isnan(column), np.nanmedian(column), column) if column.dtype == float else column


def like_observed(
    design: Design, visits: Any, subjects: Any, seed: Seed
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The subjects, and `visit_times` and `follow_up` for `simulate`, which may be given the same seed.

    In `visit_times` a marker's column is empty where it is not to be measured: see `as_scheduled`.
    """
    return like_dataset(apply(design, visits, subjects), seed)


def like_dataset(dataset: Dataset, seed: Seed) -> tuple[pd.DataFrame, dict[str, Any]]:
    spec, cohort = dataset.design.spec, dataset.cohort
    for risk in (risk for risk in dataset.events if risk.part_periods):
        raise ModelError(
            f"{risk.design.name!r} is recorded inside its periods, and simulated cohorts have it only at "
            "their ends, so they would not be like it. Use 'piecewise', or the bootstrap over subjects."
        )
    for flag in (flag for flag in spec.missing_flags.values() if is_empty(cohort.by_visit[flag]).any()):
        raise ModelError(
            f"Covariates change between visits, and in a simulated cohort {flag} would count those changes "
            "as visits, so it would not be like this one. Use the bootstrap over subjects, or residuals."
        )
    constant = {
        name: as_column(values) for name, values in cohort.by_subject.items() if name in cohort.source
    }
    subjects = pd.DataFrame({spec.id: cohort.ids, **constant})
    subjects = subjects.assign(**_starting_points(dataset))
    subject, visit = cohort.subject, np.arange(len(cohort.time))
    if spec.events:
        subjects[FOLLOW_UP], subject, visit = _complete(dataset, _apart(seed, 0))
    else:
        subjects[FOLLOW_UP] = cohort.time.max(initial=0)
    if name := _visit_event(dataset):
        return subjects, {"visit_times": name, "follow_up": FOLLOW_UP}
    if not (spec.markers or cohort.changing or any(event.is_interval for event in spec.events.values())):
        return subjects, {"visit_times": None, "follow_up": FOLLOW_UP}
    if spec.time is None or not len(cohort.time):
        raise ModelError(
            "Cohorts like this one need visits, for the covariates that change or the checks that bound an "
            "Interval(). Give the model time=, and give it a table of visits."
        )
    time = cohort.time[visit]
    if spec.cluster and spec.cluster == spec.time:
        # Nobody is lent more visits than the model has room for.
        kept = pd.Series(time).groupby(subject).rank(method="dense").to_numpy() <= spec.max_clusters
        subject, time, visit = subject[kept], time[kept], visit[kept]
    elif spec.cluster:
        subject, time, visit = _with_own_clusters(cohort, subject, visit)
        # The empty rows of a cluster that is not there have no covariates to draw from.
        absent = np.any([is_empty(cohort.by_visit[name]) for name in cohort.nested], 0)
        kept = (timed_rows(spec, cohort, cohort.nested) | ~absent)[visit]
        subject, time, visit = subject[kept], time[kept], visit[kept]
    changing = {name: as_column(cohort.by_visit[name][visit]) for name in sorted(cohort.changing)}
    schedule = pd.DataFrame({spec.id: cohort.ids[subject], str(spec.time): time, **changing})
    return subjects, {"visit_times": schedule, "follow_up": FOLLOW_UP}


def _with_own_clusters(
    cohort: Cohort, subject: Int[Array, " row"], visit: Int[Array, " row"]
) -> tuple[Int[Array, " own"], Float[Array, " own"], Int[Array, " own"]]:
    """Another subject lends only a visit's time. Its rows are those of the borrower's last visit."""
    lent, groups = cohort.subject[visit] != subject, cohort.groups
    keys = np.unique((subject + 1j * cohort.time[visit])[lent & (groups.count[subject] > 0)])
    who = keys.real.astype(int)
    past = (groups.first + groups.count)[who]
    first = cohort.visit_starts[past - 1]
    place, rows = Groups(first, past - first).rows_of(np.arange(len(who)))
    owner, time = (
        np.append(subject[~lent], who[place]),
        np.append(cohort.time[visit[~lent]], keys.imag[place]),
    )
    order = np.lexsort((time, owner))
    return owner[order], time[order], np.append(visit[~lent], rows)[order]


def _starting_points(dataset: Dataset) -> dict[str, Array]:
    """The columns from which `simulate` takes each subject's first state, and the start of their rows."""
    spec, follow_up, columns = dataset.design.spec, dataset.follow_up, {}
    if follow_up.states:
        state = follow_up.states.at(np.arange(len(follow_up.end)), follow_up.entry).astype(int)
        columns[FROM] = np.array([*spec.states, ""])[np.minimum(state, len(spec.states))]
    for name, event in spec.events.items():
        outcome, rows = follow_up.outcomes[name], Rows.of_subjects(dataset.cohort)
        if not (event.table and event.start):
            continue
        start, column = follow_up.entry if event.transition else outcome.start, min(event.start.columns())
        columns[column] = solve(event.start, column, start, rows, dataset.design.evaluator, "")
        watched = (outcome.spells.stop - outcome.spells.start).sum() / (outcome.stop - start).sum()
        if event.is_panel and event.recurrent and watched < LEAST_WATCHED:
            raise ModelError(
                f"{name!r} is not checked for {1 - watched:.0%} of follow-up, and simulated checks have no "
                "such gaps, so they would not be like it. Use the bootstrap over subjects."
            )
    return columns


def _gaps(dataset: Dataset, random: np.random.Generator) -> dict[str | None, Gaps]:
    """Of each table of exact times, but for transitions, whose states could not be followed through one."""
    spec, outcomes, found = dataset.design.spec, dataset.follow_up.outcomes, dict[str | None, Gaps]()
    for table in spec.tables:
        names = [name for name, event in spec.events.items() if event.table == table]
        if any(spec.events[name].transition or spec.events[name].is_interval for name in names):
            continue
        rows = max((outcomes[name].spells for name in names), key=lambda own: (own.stop - own.start).sum())
        flagged = cause_at_end(dataset.follow_up, names, rows) != CENSORED
        # After an event that happens only once, nothing is left to watch.
        end = _ends(dataset)[0]
        if not any(spec.events[name].recurrent for name in names):
            end = np.minimum(end, rows.first_event(len(end)))
        if gaps := Gaps.of(replace(rows, status=flagged), end, random):
            found[table] = gaps
    return found


def _visit_event(dataset: Dataset) -> str | None:
    """The recurrent event that is the visits themselves, if there is one."""
    cohort = dataset.cohort
    later = (cohort.subject + 1j * cohort.time)[cohort.time > dataset.follow_up.entry[cohort.subject]]
    for name in (
        name for name, event in dataset.design.spec.events.items() if event.recurrent and not event.is_panel
    ):
        rows = dataset.follow_up.outcomes[name].spells
        events = (rows.subject + 1j * rows.stop)[rows.status]
        if len(np.intersect1d(later, events)) >= LEAST_WATCHED * max(len(later), len(events)):
            return name
    return None


def as_scheduled(spec: ModelSpec, visits: Any, options: dict[str, Any]) -> Any:
    """Simulated visits, less the measurements that the schedule of `like_observed` leaves empty."""
    flags = spec.missing_flags
    schedule, columns = options["visit_times"], sorted(spec.measured - flags.keys())
    if flags:
        # The model says which of these are missing.
        visits = visits.assign(
            **{name: visits[name].where(visits[flag] == 0) for name, flag in flags.items()}
        )
    if not columns or isinstance(schedule, str) or schedule[columns].notna().all(axis=None):
        return visits

    def keys(table: pd.DataFrame) -> pd.MultiIndex:
        repeat = table.groupby([spec.id, spec.time]).cumcount()
        return pd.MultiIndex.from_arrays([table[spec.id], table[str(spec.time)], repeat])

    taken = schedule[columns].notna().to_numpy()[keys(schedule).get_indexer(keys(visits))]
    return visits.assign(**{name: visits[name].where(taken[:, k]) for k, name in enumerate(columns)})


def _complete(
    dataset: Dataset, random: np.random.Generator
) -> tuple[Float[Array, " subject"], Int[Array, " row"], Int[Array, " row"]]:
    """Each subject's time of censoring; and for each row of the schedule, whose it is and what it copies."""
    cohort, (stop, hidden) = dataset.cohort, _ends(dataset)
    # NumPy orders complex numbers by real part, then imaginary: here by subject, then time.
    keys, order = cohort.subject + 1j * cohort.time, np.argsort(stop, kind="stable")
    traits, in_order = _Traits(dataset, keys), stop[order]
    subject, visit, censoring = [cohort.subject], [np.arange(len(keys))], stop.copy()
    # Visits go on after an event that is not terminal, so then none is hidden.
    resting = at_rest(dataset.design.spec, dataset.follow_up)
    seen_later = resting | np.isinf(dataset.follow_up.end)
    last_lent = np.where(resting, stop, cohort.time.max(initial=0))
    who = latest = np.flatnonzero(hidden)
    while (going := hidden[latest] & (stop[latest] < in_order[-1])).any():
        who, latest = who[going], latest[going]
        time = stop[latest]
        longer = np.searchsorted(in_order, time, "right")
        candidates = order[random.integers(longer, len(stop), (traits.candidates, len(who)))]
        latest = candidates[traits.distance(who, latest, candidates, time).argmin(0), np.arange(len(who))]
        censoring[who] = stop[latest]
        first, past = (np.searchsorted(keys, latest + 1j * t, "right") for t in (time, last_lent[latest]))
        count = (past - first).clip(0) * ~seen_later[who]
        subject.append(np.repeat(who, count))
        visit.append(np.arange(count.sum()) + np.repeat(first - (count.cumsum() - count), count))
    own = (hidden & seen_later)[cohort.subject]
    np.maximum.at(censoring, cohort.subject[own], cohort.time[own])
    owner, copied = np.concatenate(subject), np.concatenate(visit)
    rows = np.lexsort((cohort.time[copied], owner))
    return censoring, owner[rows], copied[rows]


def _ends(dataset: Dataset) -> tuple[Float[Array, " subject"], Bool[Array, " subject"]]:
    """When each subject was last at risk, and whether an event then hid their time of censoring."""
    events, outcomes = dataset.design.spec.events, dataset.follow_up.outcomes
    resting = at_rest(dataset.design.spec, dataset.follow_up)
    if terminal := [outcomes[name].status for name, event in events.items() if event.terminal]:
        return dataset.follow_up.end, np.any([*terminal, resting], 0)
    over = [resting if e.transition else outcomes[n].status & (not e.recurrent) for n, e in events.items()]
    return np.max([outcome.last for outcome in outcomes.values()], 0), np.all(over, 0)


class _Traits:
    """What a lender should share with a borrower: the time of entry, and changing covariates' values."""

    def __init__(self, dataset: Dataset, keys: Array) -> None:
        cohort, self.keys, self.entry = dataset.cohort, keys, dataset.follow_up.entry
        self.first, self.carried = Groups.of(cohort.subject, len(cohort.ids)).first, []
        for name in sorted(cohort.changing - cohort.nested - dataset.design.spec.measured):
            values = cohort.by_visit[name]
            known = pd.Series(np.where(is_empty(values), np.nan, comparable(values)))
            carried = known.groupby(cohort.subject).ffill().to_numpy() / (known.std() or 1)
            self.carried.append(np.append(carried, np.nan))
        self.candidates = CANDIDATES if self.carried or np.ptp(self.entry) else 1

    def distance(
        self,
        who: Int[Array, " borrower"],
        latest: Int[Array, " borrower"],
        candidates: Int[Array, "candidate borrower"],
        time: Float[Array, " borrower"],
    ) -> Float[Array, "candidate borrower"]:
        """`latest` lent to each borrower last, or is the borrower. Who has yet to enter is a last resort."""
        entry = self.entry[candidates]
        total = np.abs(entry - self.entry[who]) / (self.entry.std() or 1) + 1e6 * (entry > time)
        if self.carried:
            both = np.vstack([latest, candidates])
            row = np.searchsorted(self.keys, both + 1j * time, "right") - 1
            row[row < self.first[both]] = -1
            for values in self.carried:
                total += np.nan_to_num(np.abs(values[row[1:]] - values[row[0]]), nan=1.0)
        return total
