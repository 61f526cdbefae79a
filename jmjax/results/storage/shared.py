"""What a saved fit and a saved posterior both hold: figures by term, integration rules, working vectors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from jmjax.data.layout import Layout, Name
from jmjax.infer.centres.quadrature import has_level
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.directions import LATTICE_STEPS
from jmjax.integrate.rules import MAX_HERMITE_SIZE, MAX_NODES, Rule
from jmjax.kernels.arrays import Array
from jmjax.results.storage.forms import require
from jmjax.spec.integration import MAX_TIME_NODES

RULES = {
    "method": {"gauss_hermite", "principal", "even", "sobol", "skewed", "lattice"},
    "dimensions": int,
    "nodes": [int],
    "time_nodes": [int],
    "centre_level?": int,
}


def nest(by_name: Mapping[Name, Any], convert: Callable[[Any], Any]) -> dict[str, dict[str, Any]]:
    nested: dict[str, dict[str, Any]] = {}
    for (part, term), value in by_name.items():
        nested.setdefault(part, {})[term] = convert(value)
    return nested


def flatten(nested: Mapping[str, Mapping[str, Any]], convert: Callable[[Any], Any]) -> dict[Name, Any]:
    return {(part, term): convert(value) for part, own in nested.items() for term, value in own.items()}


def rebuild_spreads(saved: Mapping[str, Mapping[str, Any]], layout: Layout) -> dict[Name, float]:
    spreads = flatten(saved, float)
    columns = {(event.name, column.name) for event in layout.events for column in event.columns}
    columns |= {(event.cure_part, column.name) for event in layout.events for column in event.cure_columns}
    require(columns <= spreads.keys(), "a hazard term has no standard deviation")
    return spreads


def describe_rules(accuracy: Accuracy) -> dict[str, Any]:
    rule = accuracy.rule
    return {
        "method": rule.method,
        "dimensions": int(rule.dimension),
        "nodes": list(map(int, rule.sizes)),
        "time_nodes": list(map(int, accuracy.time_nodes)),
        **({"centre_level": int(accuracy.centre_level)} if accuracy.centre_level else {}),
    }


def rebuild_rules(saved: dict[str, Any], layout: Layout) -> Accuracy:
    rule, in_time = Rule(saved["method"], saved["dimensions"], (*saved["nodes"],)), (*saved["time_nodes"],)
    level = saved.get("centre_level", 0)
    axes = rule.dimension if rule.method in ("principal", "even") else min(rule.dimension, 1)
    largest = MAX_NODES if rule.sampled else MAX_HERMITE_SIZE
    require(
        rule.dimension <= len(layout.effects)
        and (len(rule.sizes), len(in_time)) == (axes, len(layout.events))
        and all(1 <= size <= largest for size in rule.sizes)
        and rule.count <= MAX_NODES
        and (rule.method != "lattice" or rule.dimension in LATTICE_STEPS)
        and (not level or has_level(level, len(layout.centre_columns)))
        and all(1 <= count <= MAX_TIME_NODES for count in in_time),
        "its integration rules do not suit its model",
    )
    return Accuracy(rule, in_time, in_time, level)


@np.errstate(all="ignore")
def check_working(layout: Layout, working: Float[Array, " free"], values: Float[Array, " reported"]) -> None:
    """Predictions read the working vector and tables the estimates, so the two must be one model."""
    found, signed = layout.to_reported(working), layout.kinds != "loading"
    require(
        np.allclose(found[signed], values[signed], rtol=1e-6, atol=1e-6),
        "its working parameters are not its estimates",
    )
