"""Measurements known only to be at or past a limit."""

from __future__ import annotations

from typing import Any

from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.kernels.families.base import Family, Parameter


class Censored(Family):
    """Another family's parameters, then the side: -1 for at most the value, and 1 for at least."""

    family: Family

    def declared(self) -> dict[str, Any]:
        return self.family.roles | {"side": Parameter(is_known=True)}

    @property
    def log_concave(self) -> bool:  # type: ignore[override]
        return self.family.log_concave

    @property
    def filler(self) -> float:  # type: ignore[override]
        return self.family.filler

    def log_kernel(self, y: Float[Array, "*rows"], *predictors: Array) -> Float[Array, "*rows"]:
        return self.family.log_tail(y, predictors[-1], *predictors[:-1])
