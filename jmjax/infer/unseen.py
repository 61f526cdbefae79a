"""Checking the rule over what was not seen. It is laid out with the data, so a finer one starts anew."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Float

from jmjax.data.design import Dataset, with_unseen
from jmjax.data.unseen import Fineness, unseen_events
from jmjax.infer.estimate import Failure
from jmjax.infer.likelihood import Likelihood, net_and_error
from jmjax.infer.refinement import Difference
from jmjax.infer.search import Search
from jmjax.kernels.arrays import Array
from jmjax.spec.processes import timed_between_checks

MOST_NODES, MOST_POINTS, MOST_BLOCKS = 64, 1024, 256
# For sampled times and a hidden path, the search's own log-likelihood may be so many tolerances from right.
SAMPLED_SLACK, HIDDEN_SLACK = 100, 20
# Halving a hidden path's cells divides its error by 7 or more, but by as little as 2.5 if hazards have poles.
ERROR_LEFT, ERROR_LEFT_AT_POLE = 1 / 6, 2 / 3
# The standard deviation of a rule's error over so many draws of a posterior.
CHECKED_DRAWS, MOST_DISTORTION = 128, 0.2


class _Check(NamedTuple):
    other: Fineness
    # What takes over if the two differ too much.
    finer: Fineness
    # The share of their difference that is the rule's own error, and the tolerances its level may be off.
    share: float = 1.0
    slack: float = 1.0

    @property
    def can_refine(self) -> bool:
        return self.finer.nodes <= MOST_NODES and self.finer.points <= MOST_POINTS


def _samples_times(dataset: Dataset) -> bool:
    return bool(dataset.unseen and timed_between_checks(dataset.design.spec.events))


def _checks(dataset: Dataset) -> Iterator[_Check]:
    if (own := dataset.fineness) is None:
        return
    in_time = _Check(own._replace(rough=True), own._replace(nodes=2 * own.nodes))
    if dataset.hidden:
        steep = any(risk.has_pole for risk in dataset.events)
        yield in_time._replace(share=ERROR_LEFT_AT_POLE if steep else ERROR_LEFT, slack=HIDDEN_SLACK)
        if any(move.repeats for move in dataset.hidden.filter.system.counted):
            yield _Check(own._replace(block=1), own._replace(points=4 * own.points))
    elif unseen_events(dataset.design.spec):
        yield in_time
    if _samples_times(dataset):
        yield _Check(own._replace(block=1), own._replace(points=4 * own.points), slack=SAMPLED_SLACK)


def generously(dataset: Dataset) -> Dataset:
    """For use at any parameters, with nothing to refine it."""
    if (own := dataset.fineness) and dataset.hidden:
        return with_unseen(dataset, Fineness(2 * own.nodes, 4 * own.points))
    return (
        with_unseen(dataset, own._replace(points=MOST_POINTS)) if own and _samples_times(dataset) else dataset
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
        elif check.can_refine:
            return [], with_unseen(dataset, check.finer)
        else:
            raise difference.failure("the unseen times")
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


def level(search: Search, checked: list[Difference], value: float) -> list[Difference]:
    """The same checks, once finer values alone have brought the log-likelihood within `value`."""
    if not (loose := [k for k, check in enumerate(_checks(search.start.dataset)) if check.slack > 1]):
        return checked
    last, found = checked[loose[0]], list(checked)
    if search.start.dataset.hidden and last.error <= value / 2:
        return checked
    search.progress.begin("integrating over the unseen times")
    first = before = _values(search, search.likelihood)
    finer, error = (
        (_in_shorter_cells(search) if search.start.dataset.hidden else _on_more_points(search, first)),
        np.inf,
    )
    for after, share in finer:
        before, error = after, share * net_and_error(after - before)[1]
        if error <= value:
            found[loose[0]] = replace(last, value=net_and_error(after - first)[0], error=error)
            search.ascent.value += found[loose[0]].value
            return found
    raise replace(last, error=error).failure("the unseen times")


def _values(search: Search, likelihood: Likelihood) -> Float[Array, " subject"]:
    return next(likelihood.by_subject_at([search.free], search.objective.accuracy))


def _in_shorter_cells(search: Search) -> Iterator[tuple[Float[Array, " subject"], float]]:
    """Ever better values, each with the share of its change that is left as error."""
    dataset = search.start.dataset
    own = cast(Fineness, dataset.fineness)
    while (own := own._replace(nodes=2 * own.nodes)).nodes <= MOST_NODES:
        yield _values(search, _under(search, own)), next(_checks(dataset)).share


def _on_more_points(
    search: Search, total: Float[Array, " subject"]
) -> Iterator[tuple[Float[Array, " subject"], float]]:
    own = cast(Fineness, search.start.dataset.fineness)
    for block in range(1, MOST_BLOCKS):
        total = np.logaddexp(total, _values(search, _under(search, own._replace(block=block))))
        if block & (block + 1) == 0:
            yield total - np.log(block + 1), 1.0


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
