"""Correlated errors as the user asks for them: a marker's `serial=`, and `residual_correlation=`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jmjax.errors import ModelError
from jmjax.kernels.families import Family, Gaussian
from jmjax.kernels.processes import PROCESSES
from jmjax.spec.expressions import Expression, column
from jmjax.spec.parts import as_list, check_choice, check_knots, check_whole, is_count
from jmjax.spec.predictors import reads

if TYPE_CHECKING:
    from jmjax.spec.markers import Marker

RESIDUAL_PART = "residual"
USUAL_KNOTS, MAX_KNOTS = 7, 30
MAX_CORRELATED = 30


def read_grid(knots: Any) -> int | list[float] | None:
    if knots is None or is_count(knots, 0):
        return knots if knots is None else check_whole("A marker's grid=", knots, 2, MAX_KNOTS)
    if not 2 <= len(as_list(knots)) <= MAX_KNOTS:
        raise ModelError(f"A marker's grid= must be a count or a list of times, from 2 to {MAX_KNOTS}.")
    return list(check_knots(knots, "a process"))


def is_linear_gaussian(family: Family) -> bool:
    return type(family) is Gaussian and not family.chosen_links


def obstacle(marker: "Marker") -> str | None:
    """What keeps its errors from being normal, with a covariance that no random effect is in."""
    if marker.family != "gaussian":
        return f"is {marker.family}"
    if not is_linear_gaussian(marker.distribution):
        return "has a link"
    if any(marker.limits):
        return "has a detection limit"
    if (own := marker.own_formulas.get("sigma")) and (own.random or own.calls("value", "ranef")):
        return "has random effects in sigma"
    return None


def check_serial(marker: "Marker") -> None:
    if marker.serial is not None:
        check_choice("serial=", marker.serial, PROCESSES)
    if not (marker.shared is None or marker.shared is True):
        raise ModelError(f"A marker's shared= must be True or False; got {marker.shared!r}.")
    if marker.shared and marker.serial is None:
        raise ModelError("shared=True needs a process to share. Add serial='ar1', 'brownian' or 'iou'.")


def check_grid(marker: "Marker") -> None:
    if marker.grid is not None and not marker.has_grid:
        raise ModelError(
            "A marker's grid= gives the knots of a process in its predictor. Add serial= and shared=True, or "
            "leave it out: a Gaussian marker's serial errors are exact."
        )


def grid(marker: "Marker", clock: str) -> Expression:
    """The functions that interpolate a process between its knots. No formula can call this."""
    knots: Any = marker.grid or USUAL_KNOTS
    options = (("knots", knots if isinstance(knots, int) else tuple(knots)),)
    return Expression("call", "grid", (column(clock),), options, f"grid({clock}, knots={knots})")


def check_derivative(call: Expression, markers: Mapping[str, "Marker"]) -> None:
    """`markers` are those whose trajectories the association reads."""
    order = {"slope": 1, "curvature": 2}.get(call.name, 0)
    for name, marker in markers.items():
        if marker.shared and order > PROCESSES[str(marker.serial)].derivatives:
            raise ModelError(
                f"{call.text} does not exist: the {marker.serial} process of {name!r} is too rough. Use "
                f"change(){', or serial=' + repr('iou') if order == 1 else ''}."
            )


def correlated_groups(asked: Any, markers: Mapping[str, "Marker"]) -> list[tuple[str, ...]]:
    """Each in the model's order."""
    if asked is False:
        return []
    groups = [[name for name, m in markers.items() if m.family == "gaussian"]] if asked is True else asked
    listed = isinstance(groups, Sequence) and all(isinstance(group, list | tuple) for group in groups)
    if isinstance(groups, str) or not listed:
        raise ModelError(
            f"residual_correlation= must be True, or groups of markers such as [['a', 'b']]; got {asked!r}."
        )
    names = [name for group in groups for name in group]
    for name in names:
        check_choice("marker in residual_correlation=", name, markers)
        if names.count(name) > 1:
            raise ModelError(f"{name!r} is listed twice in residual_correlation=.")
        read = (markers.get(call.arguments[0].name) for call in reads(markers[name].parsed))
        bent = any(each and each.curve for each in (markers[name], *read))
        if reason := "is not linear" if bent else obstacle(markers[name]):
            raise ModelError(
                f"residual_correlation= needs plain Gaussian markers, and {name!r} {reason}. List the "
                "others, as in [['a', 'b']]."
            )
    if not all(2 <= len(group) <= MAX_CORRELATED for group in groups):
        raise ModelError(
            f"residual_correlation= needs from 2 to {MAX_CORRELATED} Gaussian markers in a group."
        )
    order = list(markers)
    return sorted((tuple(sorted(g, key=order.index)) for g in groups), key=lambda g: order.index(g[0]))
