"""The arguments of `sample()`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jmjax.errors import ModelError
from jmjax.spec.parts import check_choice, check_whole

LIMITS = {"draws": (8, 100_000), "chains": (1, 256), "seed": (0, 2**63 - 1)}


@dataclass(frozen=True)
class Sampling:
    """`draws` is for each chain. Left as None, it grows until the diagnostics pass."""

    method: str
    draws: int | None
    chains: int
    seed: int | None
    prior_only: bool

    def __post_init__(self) -> None:
        check_choice("method", self.method, ["nuts", "laplace"])
        if not isinstance(self.prior_only, bool):
            raise ModelError(f"prior_only must be true or false; got {self.prior_only!r}.")
        for name, (least, most) in LIMITS.items():
            value: Any = getattr(self, name)
            if value is None and name != "chains":
                continue
            object.__setattr__(self, name, check_whole(name, value, least, most))
