"""Checking the rule over unseen event times. It is laid out with the data, so a finer one starts anew."""

from jmjax.data.design import Dataset, with_unseen
from jmjax.infer.refinement import Difference
from jmjax.infer.search import Search

MOST_NODES = 64


def check_unseen(search: Search, shift: float, value: float) -> tuple[list[Difference], Dataset | None]:
    """What a coarser rule changes; and if that is past these tolerances, the data under a finer one."""
    dataset, objective = search.start.dataset, search.objective
    if dataset.unseen is None:
        return [], None
    nodes, accuracy = dataset.unseen.nodes, objective.accuracy
    coarser = type(search.likelihood)(
        with_unseen(dataset, nodes, spare=nodes // 4),
        search.progress,
        exact_gradient=not search.likelihood.hold_nodes,
    )
    coarser.follow(search.likelihood)
    before, after = (each.at(search.free, accuracy) for each in (search.likelihood, coarser))
    point, (change, spread) = objective.point(search.ascent.x), after.change_from(before)
    gradient = (after.gradient - before.gradient) @ search.chart.tangent(point, objective.scale)
    shifts = search.reported().shift(search.ascent, gradient)
    difference = Difference(accuracy, change, gradient, max(abs(change), spread), shifts)
    if shifts.max() <= shift and difference.error <= value:
        return [difference], None
    if nodes >= MOST_NODES:
        raise difference.failure("the unseen times")
    return [], with_unseen(dataset, 2 * nodes)
