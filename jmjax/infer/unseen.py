"""Checking the rule over unseen event times. It is laid out with the data, so a finer one starts anew."""

import numpy as np

from jmjax.data.design import Dataset, with_unseen
from jmjax.data.unseen import Sampling, unseen_events
from jmjax.infer.likelihood import Likelihood
from jmjax.infer.refinement import Difference
from jmjax.infer.search import Search
from jmjax.runtime import collectives
from jmjax.spec.processes import timed_between_checks

MOST_NODES, MOST_POINTS, MOST_BLOCKS = 64, 1024, 256
# Where times are sampled, the rule's own log-likelihood need only be this many tolerances from right.
LEVEL_SLACK = 100


def check_unseen(search: Search, shift: float, value: float) -> tuple[list[Difference], Dataset | None]:
    """What other rules change; and if that is past these tolerances, the data under a finer one."""
    dataset, found = search.start.dataset, []
    if dataset.unseen is None:
        return [], None
    nodes, points, spec = dataset.unseen.nodes, dataset.unseen.points, dataset.design.spec
    checks = [(nodes // 4, 0, value, 2 * nodes, points)] * bool(unseen_events(spec))
    checks += [(0, 1, LEVEL_SLACK * value, nodes, 4 * points)] * bool(timed_between_checks(spec.events))
    for spare, block, allowed, more_nodes, more_points in checks:
        difference = _compare(search, _under(search, spare, block))
        if difference.shifts.max() <= shift and difference.error <= allowed:
            found += [difference]
        elif more_nodes <= MOST_NODES and more_points <= MOST_POINTS:
            return [], with_unseen(dataset, more_nodes, sampling=Sampling(more_points))
        else:
            raise difference.failure("the unseen times")
    return found, None


def level_sampled_times(search: Search, last: Difference, value: float) -> Difference:
    """The check of `last`, once further blocks of points have brought the log-likelihood within `value`."""
    point, accuracy = [search.free], search.objective.accuracy
    first = total = next(search.likelihood.by_subject_at(point, accuracy))
    before, blocks, error = first, 1, np.inf
    search.progress.begin("integrating over the unseen times")
    while error > value:
        if blocks == MOST_BLOCKS:
            raise Difference(accuracy, 0.0, last.gradient, error, last.shifts).failure("the unseen times")
        for block in range(blocks, 2 * blocks):
            total = np.logaddexp(total, next(_under(search, 0, block).by_subject_at(point, accuracy)))
        blocks *= 2
        changes, before = total - np.log(blocks) - before, total - np.log(blocks)
        error = _net_and_error(changes)[1]
    return Difference(accuracy, _net_and_error(before - first)[0], last.gradient, error, last.shifts)


def _under(search: Search, spare: int, block: int) -> Likelihood:
    dataset, own = search.start.dataset, search.likelihood
    assert dataset.unseen
    changed = with_unseen(
        dataset, dataset.unseen.nodes, spare, sampling=Sampling(dataset.unseen.points, block)
    )
    other = type(own)(changed, search.progress, exact_gradient=not own.hold_nodes)
    other.follow(own)
    return other


def _compare(search: Search, other: Likelihood) -> Difference:
    objective, own = search.objective, search.likelihood
    before, after = (each.at(search.free, objective.accuracy) for each in (own, other))
    change, error = _net_and_error(other.of_subjects(after) - own.of_subjects(before))
    tangent = search.chart.tangent(objective.point(search.ascent.x), objective.scale)
    gradient = (after.gradient - before.gradient) @ tangent
    shifts = search.reported().shift(search.ascent, gradient)
    return Difference(objective.accuracy, change, gradient, error, shifts)


def _net_and_error(changes: np.ndarray) -> tuple[float, float]:
    """Subjects' errors may cancel by luck."""
    net, squares = collectives.total((changes.sum(), changes @ changes))
    return float(net), float(max(abs(net), np.sqrt(squares)))
