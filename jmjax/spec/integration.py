"""The `integration=` argument, with which an expert fixes a rule that would otherwise be refined."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jmjax.errors import ModelError
from jmjax.spec.parts import check_choice, is_count, refuse_unknown

MAX_TIME_NODES = 128


@dataclass(frozen=True)
class Integration:
    """`None` leaves a choice to refinement."""

    method: str | None = None
    nodes: int | None = None
    time_nodes: int | None = None

    @classmethod
    def read(cls, given: Any) -> "Integration":
        """From `None`, a method's name, a number of Gauss-Hermite nodes, or a mapping of the fields."""
        if given is None or isinstance(given, str):
            given = {"method": given}
        elif not isinstance(given, Mapping):
            given = {"nodes": given}
        fields = ("method", "nodes", "time_nodes")
        refuse_unknown("integration", {key: None for key in given if key not in fields}, fields)
        method, nodes, time_nodes = (given.get(name) for name in fields)
        for name, count in (("nodes", nodes), ("time_nodes", time_nodes)):
            if count is not None and (not is_count(count)):
                raise ModelError(f"integration: {name} must be a whole number from 1 up; got {count!r}.")
        if (time_nodes or 0) > MAX_TIME_NODES:
            raise ModelError(f"integration: time_nodes is limited to {MAX_TIME_NODES}.")
        if method is not None:
            check_choice("integration method", method, ["auto", "laplace", "gauss_hermite", "sobol"])
        if method == "laplace":
            if nodes not in (None, 1):
                raise ModelError("integration: laplace has one node. Remove nodes, or use gauss_hermite.")
            method, nodes = "gauss_hermite", 1
        if method in (None, "auto"):
            method = "gauss_hermite" if nodes else None
        return cls(method, nodes, time_nodes)
