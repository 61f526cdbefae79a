"""Markers that read a latent trait, or another marker's true trajectory."""

from __future__ import annotations

from collections.abc import Mapping

from jmjax.errors import ModelError, unknown
from jmjax.spec.expressions import Expression, call, column
from jmjax.spec.formula import Formula
from jmjax.spec.markers import Marker
from jmjax.spec.predictors import Trait, reads


def read_by(marker: Marker) -> list[Expression]:
    return [each for formula in (marker.parsed, *marker.own_formulas.values()) for each in reads(formula)]


def items(name: str, markers: Mapping[str, Marker]) -> list[str]:
    """The markers that read this predictor."""
    return [m for m, marker in markers.items() if name in [c.arguments[0].name for c in read_by(marker)]]


def anchor(trait: str, markers: Mapping[str, Marker]) -> str:
    """The marker that gives a trait its unit."""
    value = call("value", column(trait))
    for name, marker in markers.items():
        if set(reads(marker.parsed)) == {value} and (value,) in marker.parsed.terms:
            return name
    raise ModelError(
        f"The trait {trait!r} has no unit. Give some marker the term {value.text}, and no other value()."
    )


def check_readings(
    traits: Mapping[str, Trait], markers: Mapping[str, Marker], predictors: Mapping[str, Formula]
) -> None:
    for name, marker in markers.items():
        for each in read_by(marker):
            target = each.arguments[0]
            if target.kind != "column" or target.name not in predictors:
                raise ModelError(f"In {each.text}: " + unknown("trait or marker", target.text, predictors))
            if (
                target.name in markers
                and markers[target.name].curve
                and any(each in reads(own) for own in marker.own_formulas.values())
            ):
                raise ModelError(
                    f"Only the main formula of {name!r} can read the nonlinear marker {target.name!r}. In "
                    "formulas=, read one of that marker's parameters."
                )
            if reads(predictors[target.name]):
                raise ModelError(
                    f"{name!r} reads {target.name!r}, which reads {reads(predictors[target.name])[0].text} "
                    "in turn. Only a trait or a marker that reads no other can be read."
                )
            if each.is_call("ranef") and not predictors[target.name].random:
                raise ModelError(f"{each.text} needs random effects, and {target.name!r} has none.")
    for name in traits:
        anchor(name, markers)
