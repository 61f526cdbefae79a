"""Checking the rule over what was not seen. It is laid out with the data, so a finer one starts anew."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jmjax.data.design import Dataset, with_unseen
from jmjax.data.unseen import Fineness, unseen_events
from jmjax.infer.likelihood import Likelihood, net_and_error
from jmjax.infer.refinement import Difference
from jmjax.infer.search import Search
from jmjax.spec.processes import timed_between_checks

MOST_NODES, MOST_POINTS, MOST_BLOCKS = 64, 1024, 256
# Where times are sampled, the rule's own log-likelihood need only be this many tolerances from right.
LEVEL_SLACK = 100
# Halving a hidden path's cells divides its error by about 16, or by at least 4 near a pole or a reset.
ERROR_LEFT, ERROR_LEFT_AT_POLE = 1 / 10, 1 / 3


class _Check(NamedTuple):
    other: Fineness
    # What takes over if the two differ too much.
    finer: Fineness
    # The share of their difference that is the rule's own error, and the tolerances its level may be off.
    share: float = 1.0
    slack: float = 1.0


def samples_times(dataset: Dataset) -> bool:
    return bool(dataset.unseen and timed_between_checks(dataset.design.spec.events))


def _checks(dataset: Dataset) -> Iterator[_Check]:
    if (own := dataset.fineness) is None:
        return
    in_time = _Check(own._replace(rough=True), own._replace(nodes=2 * own.nodes))
    if dataset.hidden:
        steep = dataset.hidden.filter.system.aged or any(risk.has_pole for risk in dataset.events)
        yield in_time._replace(share=ERROR_LEFT_AT_POLE if steep else ERROR_LEFT)
        if any(move.repeats for move in dataset.hidden.filter.system.counted):
            yield _Check(own._replace(block=1), own._replace(points=4 * own.points))
    elif unseen_events(dataset.design.spec):
        yield in_time
    if samples_times(dataset):
        yield _Check(own._replace(block=1), own._replace(points=4 * own.points), slack=LEVEL_SLACK)


def generously(dataset: Dataset) -> Dataset:
    """For use at any parameters, with nothing to refine it."""
    if (own := dataset.fineness) and dataset.hidden:
        return with_unseen(dataset, Fineness(2 * own.nodes, 4 * own.points))
    return (
        with_unseen(dataset, own._replace(points=MOST_POINTS)) if own and samples_times(dataset) else dataset
    )


def check_unseen(search: Search, shift: float, value: float) -> tuple[list[Difference], Dataset | None]:
    """What other rules change; and if that is past these tolerances, the data under a finer one."""
    dataset, found = search.start.dataset, []
    for check in _checks(dataset):
        difference = _compare(search, _under(search, check.other))
        difference = replace(
            difference, error=check.share * difference.error, shifts=check.share * difference.shifts
        )
        if difference.shifts.max() <= shift and difference.error <= check.slack * value:
            found += [difference]
        elif check.finer.nodes <= MOST_NODES and check.finer.points <= MOST_POINTS:
            return [], with_unseen(dataset, check.finer)
        else:
            raise difference.failure("the unseen times")
    return found, None


def level_sampled_times(search: Search, last: Difference, value: float) -> Difference:
    """The check of `last`, once further blocks of points have brought the log-likelihood within `value`."""
    point, accuracy, own = [search.free], search.objective.accuracy, search.start.dataset.fineness
    assert own
    first = total = next(search.likelihood.by_subject_at(point, accuracy))
    before, blocks, error = first, 1, np.inf
    search.progress.begin("integrating over the unseen times")
    while error > value:
        if blocks == MOST_BLOCKS:
            raise Difference(accuracy, 0.0, last.gradient, error, last.shifts).failure("the unseen times")
        for block in range(blocks, 2 * blocks):
            other = _under(search, own._replace(block=block))
            total = np.logaddexp(total, next(other.by_subject_at(point, accuracy)))
        blocks *= 2
        changes, before = total - np.log(blocks) - before, total - np.log(blocks)
        error = net_and_error(changes)[1]
    return Difference(accuracy, net_and_error(before - first)[0], last.gradient, error, last.shifts)


def _under(search: Search, fineness: Fineness) -> Likelihood:
    own, changed = search.likelihood, with_unseen(search.start.dataset, fineness)
    other = type(own)(changed, search.progress, exact_gradient=not own.hold_nodes)
    other.follow(own)
    return other


def _compare(search: Search, other: Likelihood) -> Difference:
    objective, own = search.objective, search.likelihood
    before, after = (each.at(search.free, objective.accuracy) for each in (own, other))
    change, error = net_and_error(other.of_subjects(after.values) - own.of_subjects(before.values))
    tangent = search.chart.tangent(objective.point(search.ascent.x), objective.scale)
    gradient = (after.gradient - before.gradient) @ tangent
    shifts = search.reported().shift(search.ascent, gradient)
    return Difference(objective.accuracy, change, gradient, error, shifts)
