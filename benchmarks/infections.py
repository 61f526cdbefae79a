"""A seeded cohort with four markers, one of them binary, and nine recurrent events with a frailty each."""

from itertools import combinations

import numpy as np
import pandas as pd

from benchmarks.models import Model

LINES, BINARY = ("y1", "y2", "y3"), "flag"
MARKERS = (*LINES, BINARY)
TYPES = tuple(f"type{k + 1}" for k in range(9))
# Each effect's mean and standard deviation.
EFFECTS = {
    **{
        f"{name}:{term}": law
        for name in LINES
        for term, law in (("Intercept", (0.5, 1.0)), ("year", (0.1, 0.2)))
    },
    f"{BINARY}:Intercept": (-0.5, 1.5),
    **{f"{name}:Intercept": (0.0, 0.7) for name in TYPES},
}
SIGMA, BINARY_TREND = 0.4, 0.15
MARKER_CORRELATION, FRAILTY_CORRELATION = 0.3, 0.25
YEARS, VISITS_A_YEAR = (2.0, 5.0), 2
# Each baseline falls or rises in a straight line on the log scale.
LOG_RATES, TRENDS = np.linspace(-1.4, -0.6, len(TYPES)), np.linspace(-0.25, 0.05, len(TYPES))
TREATMENT = 0.3 * np.cos(np.arange(len(TYPES)))
ASSOCIATIONS = 0.25 * np.sin(1 + np.arange(len(TYPES))[:, None] * 2 + np.arange(len(MARKERS)) * 1.7)


def model() -> Model:
    """With the default P-spline baselines.

    The frailties are correlated with one another only. Correlated with the binary marker's one effect too,
    they could stand in for its association.
    """
    markers = {name: {"formula": f"{name} ~ year + (year | id)"} for name in LINES}
    markers[BINARY] = {"formula": f"{BINARY} ~ year + (1 | id)", "family": "bernoulli"}
    terms = " + ".join(["treated", *(f"value({name})" for name in MARKERS), "(1 | id)"])
    events = {
        name: {"formula": f"Surv(start, stop, event) ~ {terms}", "table": name, "recurrent": True}
        for name in TYPES
    }
    return {"time": "year", "markers": markers, "events": events, "covariance": [list(MARKERS), list(TYPES)]}


def truth() -> dict[tuple[str, str], float]:
    """Every term but the baselines'."""
    values = {(BINARY, "Intercept"): EFFECTS[f"{BINARY}:Intercept"][0], (BINARY, "year"): BINARY_TREND}
    for name in LINES:
        values |= {(name, term): EFFECTS[f"{name}:{term}"][0] for term in ("Intercept", "year")}
        values[name, "sigma"] = SIGMA
    for name, treatment, associations in zip(TYPES, TREATMENT, ASSOCIATIONS, strict=True):
        values[name, "treated"] = treatment
        values |= {(name, f"value({marker})"): a for marker, a in zip(MARKERS, associations, strict=True)}
    values |= {("ranef", f"sd({effect})"): sd for effect, (_, sd) in EFFECTS.items()}
    correlation = _correlation()
    for (a, first), (b, second) in combinations(enumerate(EFFECTS), 2):
        if correlation[a, b]:
            values["ranef", f"cor({first},{second})"] = correlation[a, b]
    return values


def simulate(count: int, seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, pd.DataFrame]]:
    random, ids = np.random.default_rng(seed), np.arange(count)
    mean, sd = np.array(list(EFFECTS.values())).T
    effects = mean + sd * (random.standard_normal((count, len(sd))) @ np.linalg.cholesky(_correlation()).T)
    own, frailties = np.split(effects, [-len(TYPES)], axis=1)
    levels, trends = own[:, ::2], np.column_stack([own[:, 1::2], np.full(count, BINARY_TREND)])
    treated, years = random.integers(0, 2, count), random.uniform(*YEARS, count)

    schedule = np.arange(YEARS[1] * VISITS_A_YEAR) / VISITS_A_YEAR
    times = schedule + random.uniform(-0.15, 0.15, (count, len(schedule))) * (schedule > 0)
    attended = times < years[:, None]
    owner, year = np.nonzero(attended)[0], times[attended]
    *lines, odds = (levels[owner] + trends[owner] * year[:, None]).T
    values = {name: random.normal(line, SIGMA) for name, line in zip(LINES, lines, strict=True)}
    values[BINARY] = 1 * (random.logistic(size=len(odds)) < odds)

    log_rates = LOG_RATES + treated[:, None] * TREATMENT + levels @ ASSOCIATIONS.T + frailties
    growths = TRENDS + trends @ ASSOCIATIONS.T
    tables = {name: _rows(log_rates[:, k], growths[:, k], years, random) for k, name in enumerate(TYPES)}
    visits = pd.DataFrame({"id": owner, "year": year, **values})
    return visits, pd.DataFrame({"id": ids, "treated": treated}), tables


def _rows(
    log_rate: np.ndarray, growth: np.ndarray, years: np.ndarray, random: np.random.Generator
) -> pd.DataFrame:
    """Start-stop rows of a Poisson process whose rate is `exp(log_rate + growth * t)`."""
    rise, ids = np.expm1(growth * years), np.arange(len(years))
    owner = np.repeat(ids, random.poisson(np.exp(log_rate) * rise / growth))
    times = np.log1p(random.random(len(owner)) * rise[owner]) / growth[owner]
    rows = pd.DataFrame({"id": np.append(owner, ids), "stop": np.append(times, years)})
    rows = rows.assign(event=1 * (rows.index < len(owner))).sort_values(["id", "stop"], ignore_index=True)
    return rows.assign(start=rows.groupby("id")["stop"].shift(fill_value=0.0))


def _correlation() -> np.ndarray:
    is_frailty = np.arange(len(EFFECTS)) >= len(EFFECTS) - len(TYPES)
    matrix = MARKER_CORRELATION * np.outer(~is_frailty, ~is_frailty)
    matrix += FRAILTY_CORRELATION * np.outer(is_frailty, is_frailty)
    np.fill_diagonal(matrix, 1.0)
    return matrix
