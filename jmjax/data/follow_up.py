"""Each subject's time at risk: the left sides of the events, checked against one another."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.cohort import Cohort
from jmjax.data.expressions import Evaluator
from jmjax.data.rows import Rows
from jmjax.data.tables import Categories, refuse
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines import BASELINES
from jmjax.spec.model import ModelSpec
from jmjax.spec.parts import Event


@dataclass(frozen=True)
class Outcome:
    start: Float[Array, " subject"]
    stop: Float[Array, " subject"]
    status: Bool[Array, " subject"]


@dataclass(frozen=True)
class FollowUp:
    outcomes: dict[str, Outcome]
    origin: float
    # The earliest start over all events, and the time past which no visit may fall.
    entry: Float[Array, " subject"]
    end: Float[Array, " subject"]

    @property
    def span(self) -> float:
        """From the origin to the last time at risk, or 1 when there is none."""
        last = max((float(outcome.stop.max()) for outcome in self.outcomes.values()), default=self.origin)
        return last - self.origin or 1.0


def read_follow_up(spec: ModelSpec, cohort: Cohort, evaluator: Evaluator, origin: float | None) -> FollowUp:
    never = np.full(len(cohort.ids), np.inf)
    if not spec.events:
        return FollowUp({}, 0.0, np.zeros(len(cohort.ids)), never)
    outcomes = {name: _read_outcome(event, cohort, evaluator) for name, event in spec.events.items()}
    entry = np.min([outcome.start for outcome in outcomes.values()], 0)
    origin = float(entry.min() if origin is None else origin)
    if (entry < origin).any():
        refuse(
            f"subjects: follow-up starts before the origin, {origin:g},",
            cohort.ids[entry < origin],
            "Lower origin=.",
            "subject",
        )

    terminal = {name: outcomes[name] for name, event in spec.events.items() if event.terminal}
    ended = np.min(
        [never, *(np.where(outcome.status, outcome.stop, np.inf) for outcome in terminal.values())], 0
    )
    _check_order(cohort, outcomes, terminal, ended)
    outcomes = {
        name: replace(outcome, start=np.minimum(outcome.start, ended), stop=np.minimum(outcome.stop, ended))
        for name, outcome in outcomes.items()
    }
    end = np.max([outcomes[name].stop for name in terminal], 0) if terminal else never
    return FollowUp(outcomes, origin, entry, end)


def _read_outcome(event: Event, cohort: Cohort, evaluator: Evaluator) -> Outcome:
    rows = Rows.of_subjects(cohort)
    response = event.parsed.response
    *times, flag = response.arguments
    where = f"{rows.where(response.columns())}: in {response.text},"
    advice = "Say which value is the event, as in status == 'dead', or as in status == 2."
    status = evaluator.number(flag, rows, advice)
    stop = evaluator.number(times[-1], rows)
    start = evaluator.number(times[0], rows) if len(times) == 2 else np.zeros(len(stop))
    singular = BASELINES[event.baseline].singular
    for wrong, problem, remedy in (
        ((status != 0) & (status != 1), f"{flag.text!r} is neither 0 nor 1", advice),
        ((start < 0) | (stop < 0), "a time is negative", "Correct it, or count time from an earlier origin."),
        (stop < start, f"{times[-1].text!r} is before the start", "Correct the times."),
        (
            (stop == 0) & (status == 1) & singular,
            f"the event is at time 0, where a {event.baseline} hazard is not finite,",
            'Give it a small positive time, or use baseline="pspline".',
        ),
    ):
        if wrong.any():
            refuse(f"{where} {problem}", cohort.ids[wrong], remedy, "subject")
    return Outcome(start, stop, status == 1)


def _check_order(
    cohort: Cohort,
    outcomes: dict[str, Outcome],
    terminal: dict[str, Outcome],
    ended: Float[Array, " subject"],
) -> None:
    several = np.sum([np.zeros(len(ended)), *(outcome.status for outcome in terminal.values())], 0) > 1
    advice = "Terminal events end all other risk. Correct the data, or give the earlier event terminal=False."
    if several.any():
        names = " and ".join(
            repr(name) for name, outcome in terminal.items() if outcome.status[several].any()
        )
        refuse(f"subjects: the terminal events {names} both happen", cohort.ids[several], advice, "subject")
    for name, outcome in outcomes.items():
        after = outcome.status & (outcome.stop > ended)
        if after.any():
            refuse(f"subjects: {name!r} happens after a terminal event", cohort.ids[after], advice, "subject")


def check_happens(name: str, event: Event, outcome: Outcome, cohort: Cohort) -> None:
    response = event.parsed.response
    table = Rows.of_subjects(cohort).where(response.columns())
    if not (outcome.stop > outcome.start).any():
        raise DataError(
            f"{table}: in {response.text}, none of the {len(cohort.ids):,} subjects is ever at risk. "
            "Check the times."
        )
    if outcome.status.any():
        return
    flag, seen = response.arguments[-1], []
    for column in sorted(flag.columns()):
        values = cohort.by_subject[column]
        levels = values.levels if isinstance(values, Categories) else np.unique(values).tolist()
        seen.append(f"{column!r} holds {', '.join(map(repr, levels[:10]))}. ")
    raise DataError(
        f"{table}: the event {name!r} never happens: {flag.text!r} is false for all {len(cohort.ids):,} "
        f"subjects. {''.join(seen)}Correct the condition, or remove the event."
    )
