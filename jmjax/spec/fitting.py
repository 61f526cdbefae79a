"""What `fit` is asked for beyond the model: the method, and the kind of standard errors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jmjax.errors import ModelError
from jmjax.spec.parts import as_list, check_choice, is_count

METHODS = (
    "joint",
    "two_stage",
    "regression_calibration",
    "last_value",
    "conditional_score",
    "trimmed_score",
    "marker_only",
)
BOOTSTRAPS = ("bootstrap", "parametric_bootstrap")
STD_ERRORS = ("model", "sandwich", *BOOTSTRAPS)
DEFAULT_REPLICATES = 200
MAX_REPLICATES = 100_000


@dataclass(frozen=True)
class Fitting:
    method: str
    std_errors: str
    # 0 without a bootstrap.
    replicates: int
    seed: tuple[int, ...] | None

    @classmethod
    def read(cls, method: Any, std_errors: Any, bootstrap: Any, seed: Any) -> "Fitting":
        """`bootstrap=` alone asks for the bootstrap over subjects."""
        check_choice("method", method, METHODS)
        if std_errors is None:
            std_errors = "model" if bootstrap is None else "bootstrap"
        check_choice("std_errors", std_errors, STD_ERRORS)
        if bootstrap is not None and std_errors not in BOOTSTRAPS:
            raise ModelError(
                f"bootstrap= has no use with std_errors={std_errors!r}. Remove it, or choose "
                "std_errors='bootstrap' or 'parametric_bootstrap'."
            )
        if bootstrap is not None and not (is_count(bootstrap, 2) and bootstrap <= MAX_REPLICATES):
            raise ModelError(
                f"bootstrap must be a number of replicates from 2 to {MAX_REPLICATES:,}; got {bootstrap!r}."
            )
        seeds = as_list(seed)
        if seed is not None and not (seeds and all(is_count(k, 0) and k < 2**63 for k in seeds)):
            raise ModelError(f"seed must be a whole number from 0 to 2**63 - 1, or several; got {seed!r}.")
        replicates = int(bootstrap or DEFAULT_REPLICATES) if std_errors in BOOTSTRAPS else 0
        return cls(method, std_errors, replicates, None if seed is None else tuple(map(int, seeds)))
