"""Checking the rule over what was not seen. It is laid out with the data, so a finer one starts anew."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.design import Dataset, Unseen, with_unseen
from jmjax.data.hidden import PathFineness
from jmjax.data.unseen import Fineness, unseen_events
from jmjax.infer.estimate import Failure
from jmjax.infer.likelihood import Likelihood, net_and_error
from jmjax.infer.refinement import Difference
from jmjax.infer.search import Search
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives
from jmjax.runtime.threads import map_on_cores
from jmjax.spec.processes import timed_between_checks

MOST_NODES, MOST_POINTS, MOST_BLOCKS = 64, 1024, 256
MOST_PAIRS, MOST_SPARE_LEVELS = 64, 1024
# For sampled times and a hidden path, the search's own log-likelihood may be so many tolerances from right.
SAMPLED_SLACK, HIDDEN_SLACK = 100, 20
# Halving a hidden path's cells divides its error by 7 or more, but by as little as 2.5 if hazards have poles.
ERROR_LEFT, ERROR_LEFT_AT_POLE = 1 / 6, 2 / 3
# The standard deviation of a rule's error over so many draws of a posterior.
CHECKED_DRAWS, MOST_DISTORTION = 128, 0.2

# Ever better corrections to each subject's log-likelihood, each with the error that it leaves.
Corrections: TypeAlias = Iterator[tuple[Float[Array, " subject"], float]]


class _Check(NamedTuple):
    other: Fineness | PathFineness
    # What takes over if the two differ too much, unless it is past the limits.
    finer: Fineness | PathFineness
    can_refine: bool
    # The share of their difference that is the rule's own error.
    share: float = 1.0
    # The tolerances that its level may be off, if there are corrections, given what the check found and one.
    slack: float = 1.0
    corrections: Callable[[Search, "Compared", float], Corrections] | None = None


@dataclass(frozen=True)
class Compared(Difference):
    check: _Check
    changes: Float[Array, " subject"]


def _checks(dataset: Dataset) -> Iterator[_Check]:
    if hidden := dataset.hidden:
        path, steep = hidden.fineness, any(risk.has_pole for risk in dataset.events)
        yield _Check(
            path._replace(rough=True),
            path._replace(pairs=2 * path.pairs),
            2 * path.pairs <= MOST_PAIRS,
            ERROR_LEFT_AT_POLE if steep else ERROR_LEFT,
            HIDDEN_SLACK,
            partial(_in_shorter_cells, path),
        )
        if any(move.repeats for move in hidden.filter.system.counted):
            spare = 4 * path.spare_levels
            yield _Check(
                path._replace(capped=True), path._replace(spare_levels=spare), spare <= MOST_SPARE_LEVELS
            )
    elif unseen := dataset.unseen:
        own = unseen.fineness
        if unseen_events(dataset.design.spec):
            yield _Check(
                own._replace(rough=True), own._replace(nodes=2 * own.nodes), 2 * own.nodes <= MOST_NODES
            )
        if timed_between_checks(dataset.design.spec.events):
            yield _Check(
                own._replace(block=1),
                own._replace(points=4 * own.points),
                4 * own.points <= MOST_POINTS,
                slack=SAMPLED_SLACK,
                corrections=partial(_on_more_points, unseen),
            )


def generously(dataset: Dataset) -> Dataset:
    """For use at any parameters, with nothing to refine it."""
    if hidden := dataset.hidden:
        return with_unseen(dataset, PathFineness(2 * hidden.fineness.pairs, 4 * hidden.fineness.spare_levels))
    if dataset.unseen and timed_between_checks(dataset.design.spec.events):
        return with_unseen(dataset, dataset.unseen.fineness._replace(points=MOST_POINTS))
    return dataset


def check_unseen(search: Search, shift: float, value: float) -> tuple[list[Compared], Dataset | None]:
    """What other rules change; and if that is past these tolerances, the data under a finer one."""
    dataset, found = search.start.dataset, []
    for check in _checks(dataset):
        compared = _compare(search, check)
        if compared.shifts.max() <= shift and compared.error <= check.slack * value:
            found += [compared]
        elif check.can_refine:
            return [], with_unseen(dataset, check.finer)
        else:
            raise compared.failure("the unseen times")
    return found, None


def finer_for(search: Search, draws: Float[Array, "draw free"]) -> Dataset | None:
    """If a hidden path's rule, which suited the mode, distorts a posterior that reaches to faster events."""
    dataset, accuracy = search.start.dataset, search.objective.accuracy
    points = list(draws[:: -(-len(draws) // CHECKED_DRAWS)]) if dataset.hidden and len(draws) else []
    for check in _checks(dataset) if points else ():
        own, other = (
            np.array([at.value for at in each.at_many(points, accuracy)])
            for each in (search.likelihood, _under(search, check.other))
        )
        if not check.share * np.std(own - other) <= MOST_DISTORTION:
            if not check.can_refine:
                raise Failure(
                    "The posterior reaches to events that are too fast for the finest cells between checks. "
                    "Give the unseen events' rates narrower priors, or use fit()."
                )
            return with_unseen(dataset, check.finer)
    return None


def level(search: Search, compared: Compared, value: float) -> Difference:
    """The same check, once finer values alone have brought the log-likelihood within `value`."""
    if not compared.check.corrections:
        return compared
    search.progress.begin("integrating over the unseen times")
    error = np.inf
    for correction, error in compared.check.corrections(search, compared, value):
        if error <= value:
            change = net_and_error(correction)[0]
            search.ascent.value += change
            return replace(compared, value=change, error=error)
    raise replace(compared, error=error).failure("the unseen times")


def _values(search: Search, likelihood: Likelihood) -> Float[Array, " subject"]:
    return next(likelihood.by_subject_at([search.free], search.objective.accuracy))


def _in_shorter_cells(own: PathFineness, search: Search, compared: Compared, value: float) -> Corrections:
    if compared.error <= value / 2:
        yield 0 * compared.changes, compared.error
    first = before = _values(search, search.likelihood)
    while (own := own._replace(pairs=2 * own.pairs)).pairs <= MOST_PAIRS:
        after = _values(search, _under(search, own))
        yield after - first, compared.check.share * net_and_error(after - before)[1]
        before = after


def _on_more_points(unseen: Unseen, search: Search, compared: Compared, value: float) -> Corrections:
    """Doubles the points, but in time only for those with many events, whose errors are far the largest.

    A small change may be luck. So subjects stop together, by their number of events, and after two such.
    """
    each = sum(r.groups.sum(1.0 * r.pieces.event) for r in unseen.events if r.design.spec.is_panel)
    events, fewest = np.ceil(unseen.groups.sum(each) / unseen.groups.count), 0
    # The second block was the check's.
    changes, blocks = np.logaddexp(0, compared.changes) - np.log(2), 2
    first = _values(search, search.likelihood)
    values = first + changes
    while blocks < MOST_BLOCKS:
        going_on, earlier = events >= fewest, changes.copy()
        total = values[going_on] + np.log(blocks)
        for block in range(blocks, 2 * blocks, 2):
            total = np.logaddexp(total, _on_two_blocks(search, unseen.fineness, block, going_on))
        blocks *= 2
        changes[going_on] = total - np.log(blocks) - values[going_on]
        values += going_on * changes
        yield values - first, net_and_error(changes)[1]
        recent = changes, going_on * earlier / 2
        # With anything profiled out, each subject's value depends on the others'.
        while search.likelihood.plain and all(
            net_and_error(own[events <= fewest])[1] <= value / 3 for own in recent
        ):
            fewest += 1


def _on_two_blocks(
    search: Search, own: Fineness, first: int, going_on: Bool[Array, " subject"]
) -> Float[Array, " chosen"]:
    """The log of the sum of their likelihoods. Laying one out takes far longer than evaluating it."""
    rules, under = [own._replace(block=first + k) for k in (0, 1)], partial(_under, search, unread=~going_on)
    # A job's processes must agree on things in one order.
    both = map(under, rules) if collectives.is_shared() else map_on_cores(under, rules)
    return np.logaddexp(*(_values(search, each)[: going_on.sum()] for each in both))


def _under(
    search: Search, fineness: Fineness | PathFineness, unread: Bool[Array, " subject"] | None = None
) -> Likelihood:
    own, changed = search.likelihood, with_unseen(search.start.dataset, fineness, unread=unread)
    # A process of a job has one at least, since it must add its share to each sum.
    among = None if unread is None else np.union1d(np.flatnonzero(~unread), unread.argmin())
    other = type(own)(changed, search.progress, exact_gradient=not own.hold_nodes, among=among)
    other.follow(own)
    return other


def _compare(search: Search, check: _Check) -> Compared:
    objective, own, other = search.objective, search.likelihood, _under(search, check.other)
    before, after = (each.at(search.free, objective.accuracy) for each in (own, other))
    changes = other.of_subjects(after.values) - own.of_subjects(before.values)
    change, error = net_and_error(changes)
    tangent = search.chart.tangent(objective.point(search.ascent.x), objective.scale)
    gradient = (after.gradient - before.gradient) @ tangent
    shifts = check.share * search.reported().shift(search.ascent, gradient)
    return Compared(objective.accuracy, change, gradient, check.share * error, shifts, check, changes)
