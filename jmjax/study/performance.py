"""How well a method estimates a term, with Monte Carlo errors (Morris, White and Crowther 2019, table 6)."""

from __future__ import annotations

import numpy as np
import pandas as pd
from jaxtyping import Float

from jmjax.kernels.arrays import Array


@np.errstate(all="ignore")
def performance(fits: pd.DataFrame, truth: float, level: float) -> dict[str, float]:
    """Each measure is over the fits that give what it needs: one on a boundary has no interval."""
    estimate, error, lower, upper, p_value = (
        fits[name].to_numpy(float) for name in ("estimate", "std_error", "lower", "upper", "p_value")
    )
    estimate, has_interval = estimate[~np.isnan(estimate)], ~np.isnan(lower) & ~np.isnan(upper)
    mean, mean_error = _mean(estimate)
    spread = mean_error * np.sqrt(len(estimate))
    variance, variance_error = _mean(error[~np.isnan(error)] ** 2)
    covered = ((lower <= truth) & (truth <= upper))[has_interval & ~np.isnan(truth)]
    found = {
        "mean": (mean, mean_error),
        "bias": (mean - truth, np.nan if np.isnan(truth) else mean_error),
        "empirical_se": (spread, spread / np.sqrt(2 * (len(estimate) - 1))),
        "model_se": (np.sqrt(variance), variance_error / (2 * np.sqrt(variance))),
        "mse": _mean((estimate - truth) ** 2),
        "coverage": _share(covered),
        "power": _share(p_value[~np.isnan(p_value)] < 1 - level),
    }
    return {
        "truth": truth,
        **{name: value for name, (value, _) in found.items()},
        **{f"{name}_mcse": error for name, (_, error) in found.items()},
        "fits": len(fits),
        "intervals": int(has_interval.sum()),
    }


def _mean(values: Float[Array, " fit"]) -> tuple[float, float]:
    count = len(values)
    return values.mean() if count else np.nan, values.std(ddof=1) / count**0.5 if count > 1 else np.nan


def _share(hits: Array) -> tuple[float, float]:
    share = _mean(hits)[0]
    return share, np.sqrt(share * (1 - share) / np.float64(len(hits)))
