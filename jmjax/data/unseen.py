"""Events known only to lie in an interval, when other risks depend on their time.

The likelihood is then an integral over that time. Each node of a rule over it is an *alternative*: a copy of
the subject, to whom the event happened exactly then.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.records import Records
from jmjax.data.spells import Timed
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array
from jmjax.spec.model import ModelSpec
from jmjax.spec.processes import has_unseen_time

# Subjects, and a time for each.
Cuts: TypeAlias = list[tuple[Array, Array]]
MAX_ALTERNATIVES = 50_000_000


def unseen_events(spec: ModelSpec) -> list[str]:
    return [name for name in spec.events if has_unseen_time(name, spec.events)]


def unseen_rule(nodes: int, singular: bool) -> tuple[Float[Array, " node"], Float[Array, " node"]]:
    """On [0, 1]. For hazards that are not finite where a clock starts, nodes crowd towards both ends."""
    x, weights = np.polynomial.legendre.leggauss(nodes)
    if singular:
        x, weights = np.sin(np.pi * x / 2), weights * np.pi / 2 * np.cos(np.pi * x / 2)
    return (x + 1) / 2, weights / weights.sum()


def place_unseen(
    spec: ModelSpec,
    records: Records,
    cuts: dict[str, Cuts],
    rule: tuple[Array, Array],
    events: Sequence[str] = (),
) -> tuple[Int[Array, " alternative"], Float[Array, " alternative"], Records]:
    """Whose each alternative is, its log weight, and its records. Some may contradict themselves.

    `cuts` are the times at which each event's hazard is not smooth. `events` are by default the unseen ones.
    """
    subjects = len(records.entry)
    who, log_weights = np.arange(subjects), np.zeros(subjects)
    together: dict[object, list[str]] = {}
    for name in events or unseen_events(spec):
        together.setdefault(spec.events[name].parsed.response, []).append(name)
    for names in together.values():
        own = records.spells[names[0]]
        # An event that is not terminal may have happened, unseen, after its last check.
        last = np.max([s.extreme(np.maximum, s.stop, own.stop) for s in records.spells.values()], 0)
        upper = np.where(own.status | spec.events[names[0]].terminal, own.stop, last)
        rough = [Timed(*pair).in_order().take(who, subjects) for name in names for pair in cuts.get(name, ())]
        parent, start, stop = _stretches(records, np.asarray(own.lower), upper, rough)
        if len(parent) * len(rule[0]) > MAX_ALTERNATIVES:
            raise DataError(
                f"The unseen times need over {MAX_ALTERNATIVES:,} nodes in all. Fit fewer subjects."
            )
        as_is = np.flatnonzero(~own.status | (own.lower == upper))
        parent = np.append(as_is, np.repeat(parent, len(rule[0])))
        time = np.append(upper[as_is], start[:, None] + np.outer(stop - start, rule[0]))
        weight = np.append(np.ones(len(as_is)), np.outer(stop - start, rule[1]))
        status = np.append(own.status[as_is], np.ones(len(parent) - len(as_is), bool))
        order = np.argsort(parent, kind="stable")
        parent, records = parent[order], records.take(parent[order])
        who, log_weights = who[parent], log_weights[parent] + np.log(weight[order])
        placed = replace(records.spells[names[0]], stop=time[order], status=status[order], lower=None)
        records = replace(records, spells=records.spells | dict.fromkeys(names, placed))
    return who, log_weights, records


def _stretches(
    records: Records, lower: Float[Array, " subject"], upper: Float[Array, " subject"], rough: list[Timed]
) -> tuple[Int[Array, " stretch"], Float[Array, " stretch"], Float[Array, " stretch"]]:
    """Each interval, cut where a hazard is not smooth and where any other event's record says something."""
    cuts = [(each.subject, each.start) for each in rough]
    for spells in records.spells.values():
        cuts += [
            (spells.subject, time) for time in (spells.start, spells.stop, spells.lower) if time is not None
        ]
    subject, time = map(np.concatenate, zip(*cuts, strict=True))
    inside, everyone = (lower[subject] < time) & (time < upper[subject]), np.arange(len(lower))
    # Complex numbers sort by subject, then time.
    keys = np.unique(
        np.concatenate([everyone + 1j * lower, everyone + 1j * upper, (subject + 1j * time)[inside]])
    )
    same = np.diff(keys.real) == 0
    return keys.real[1:][same].astype(int), keys.imag[:-1][same], keys.imag[1:][same]
