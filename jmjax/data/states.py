"""Which state each subject is in at each time, from their transitions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from jmjax.data.records import Records
from jmjax.data.spells import Steps
from jmjax.kernels.arrays import Array
from jmjax.spec.model import ModelSpec
from jmjax.spec.processes import depth


@dataclass(frozen=True)
class Fault:
    """Subjects whose events cannot all be true."""

    subjects: Int[Array, " faulty"]
    problem: str
    advice: str


def trace_states(spec: ModelSpec, records: Records) -> tuple[Steps, list[Fault]]:
    """States are numbered as in `spec.states`."""
    number = spec.states.index
    moves = {
        name: (
            records.spells[name][records.spells[name].status],
            number(event.transition[0]),
            number(event.transition[1]),
        )
        for name, event in spec.events.items()
        if event.transition
    }
    known = [(records.stated.subject, records.stated.start, records.stated.value)]
    in_order = (moves[name] for name in sorted(moves, key=lambda name: depth(spec.events[name], spec.events)))
    known += [(own.subject, own.stop, np.full(len(own.stop), target * 1.0)) for own, _, target in in_order]
    steps = Steps.of(np.zeros(len(records.entry)), *map(np.concatenate, zip(*known, strict=True)))
    changes: Bool[Array, " row"] = np.diff(steps.value, prepend=-1) != 0
    tied = changes & ~steps.is_first & (np.diff(steps.start, prepend=0) == 0)
    # Several may have led to the state at entry.
    follows = np.isin(np.roll(steps.value, 1) + 1j * steps.value, [a + 1j * b for _, a, b in moves.values()])
    tied &= ~(follows & (steps.start == records.entry[steps.subject]))
    faults = [
        Fault(
            steps.subject[tied],
            "two states are entered at one time",
            "If one transition followed the other, give the earlier one a slightly earlier time.",
        )
    ]
    steps = steps[steps.is_first | changes]
    # One flag may stand for several transitions into a state. One of them must start where the subject is.
    keys = {name: own.subject + 1j * own.stop for name, (own, _, _) in moves.items()}
    possible = [
        keys[name][
            (steps.at(own.subject, own.stop, "left") == origin) | (own.stop == records.entry[own.subject])
        ]
        for name, (own, origin, _) in moves.items()
    ]
    # A search is several times as quick as `isin`, which hashes complex numbers.
    made = np.sort(np.concatenate(possible), kind="stable")
    for name, (own, origin, _) in moves.items():
        faults.append(
            Fault(
                own.subject[made.searchsorted(keys[name]) == made.searchsorted(keys[name], "right")],
                f"{name!r} happens to someone who is not then in the state {spec.states[origin]!r}",
                f"Correct the times, or add the transition that they made. Subjects start in "
                f"{spec.states[0]!r}, unless a table's `from` column says otherwise.",
            )
        )
        if spec.events[name].terminal:
            faults.append(
                Fault(
                    own.subject[own.stop == records.entry[own.subject]],
                    f"{name!r} happens as follow-up starts",
                    "Give it a slightly later time, or leave those subjects out.",
                )
            )
    return steps, faults + _unexplained(spec, records, steps)


def _unexplained(spec: ModelSpec, records: Records, steps: Steps) -> list[Fault]:
    """Changes of state that only a `from` column tells of, where the model needed to see them."""
    if not len(records.stated.subject):
        return []
    moves = {name: event.transition for name, event in spec.events.items() if event.transition}
    ends = {name: records.spells[name].subject + 1j * records.spells[name].stop for name in moves}
    flagged = np.concatenate([ends[name][records.spells[name].status] for name in moves])
    keys, before = steps.subject + 1j * steps.start, np.roll(steps.value, 1)
    silent = (steps.start > records.entry[steps.subject]) & ~np.isin(keys, flagged)
    after_gap = silent & ~np.isin(keys, np.concatenate(list(ends.values())))
    faults = []
    for name, states in moves.items():
        origin, target = map(spec.states.index, states)
        faults.append(
            Fault(
                steps.subject[
                    silent & (before == origin) & (steps.value == target) & np.isin(keys, ends[name])
                ],
                f"a row in {states[0]!r} runs into one in {states[1]!r} without {name!r}",
                "Flag the row that ends in the transition, or correct the states.",
            )
        )
        if spec.events[name].clock == "reset":
            could_be_seen = np.isin(before, [spec.states.index(other[0]) for other in moves.values()])
            faults.append(
                Fault(
                    steps.subject[after_gap & could_be_seen & (steps.value == origin)],
                    f"{states[0]!r} is entered between two rows",
                    f"The clock of {name!r} needs to know when. Add the rows, or write clock='forward'.",
                )
            )
    return faults
