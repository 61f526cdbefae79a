"""Seeded cohorts: simulated with NumPy alone, or resampled from a real one."""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

Parameters = dict[str, dict[str, float]]

MEAN_LINE = {"Intercept": 0.5, "year": 0.15}
SD_LINE = {"Intercept": 1.0, "year": 0.18}
SIGMA = 0.35
INTERCEPT_SLOPE_CORRELATION = 0.4
MARKER_CORRELATION = 0.3
HAZARD = {"Intercept": -7.3, "shape": 1.2, "age": 0.05, "drug[T.placebo]": 0.2}
CENSORING_YEARS = (2.0, 12.0)


class Cohort(NamedTuple):
    visits: pd.DataFrame
    subjects: pd.DataFrame


def marker_names(markers: int) -> list[str]:
    return [f"y{k + 1}" for k in range(markers)]


def simulate(subjects: int, markers: int = 1, seed: int = 0, with_lines: bool = False) -> Cohort:
    """Straight-line Gaussian markers, and a Weibull hazard on their current values.

    For any number of markers, subjects have about 6 visits each and about 35% of them die. `with_lines`
    adds the first marker's true `level` and `trend` to the subjects.
    """
    random = np.random.default_rng(seed)
    standard = random.standard_normal((subjects, 2 * markers)) @ np.linalg.cholesky(_correlation(markers)).T
    lines = standard.reshape(subjects, markers, 2) * list(SD_LINE.values()) + list(MEAN_LINE.values())
    return from_lines(random, lines, np.full(markers, _association(markers)), with_lines)


def from_lines(
    random: np.random.Generator, lines: Any, associations: Any, with_lines: bool = False
) -> Cohort:
    """Visits and deaths, given each subject's intercept and slope in each marker."""
    subjects, markers, _ = lines.shape
    age = random.normal(50, 10, subjects)
    placebo = random.random(subjects) < 0.5
    level, trend = (associations @ lines).T
    level += _hazard_intercept(associations.sum()) + HAZARD["age"] * age + HAZARD["drug[T.placebo]"] * placebo
    censoring = random.uniform(*CENSORING_YEARS, subjects)
    exposure = random.exponential(size=subjects) * np.exp(-level)
    dead = _cumulative_hazard(censoring, trend) > exposure
    years = np.where(dead, _time_to_reach(exposure, trend, censoring), censoring)

    # A visit at entry, then roughly one a year.
    schedule = np.arange(CENSORING_YEARS[1] + 1)
    times = schedule + random.uniform(-0.3, 0.3, (subjects, len(schedule))) * (schedule > 0)
    attended = times < years[:, None]
    owner, year = np.nonzero(attended)[0], times[attended]
    values = random.normal(lines[owner, :, 0] + lines[owner, :, 1] * year[:, None], SIGMA)
    return Cohort(
        pd.DataFrame({"id": owner, "year": year, **dict(zip(marker_names(markers), values.T, strict=True))}),
        pd.DataFrame(
            {
                "id": np.arange(subjects),
                "years": years,
                "status": np.where(dead, "dead", "alive"),
                "age": age,
                "drug": np.where(placebo, "placebo", "active"),
            }
            | ({"level": lines[:, 0, 0], "trend": lines[:, 0, 1]} if with_lines else {})
        ),
    )


def true_parameters(markers: int) -> Parameters:
    """What `simulate` draws from, under jmjax's names."""
    names = marker_names(markers)
    effects = [f"{name}:{term}" for name in names for term in SD_LINE]
    correlation = _correlation(markers)
    spread = {f"sd({name}:{term})": sd for name in names for term, sd in SD_LINE.items()}
    for a, b in combinations(range(len(effects)), 2):
        spread[f"cor({effects[a]},{effects[b]})"] = float(correlation[a, b])
    death = HAZARD | {"Intercept": _hazard_intercept(markers * _association(markers))}
    death |= {f"value({name})": _association(markers) for name in names}
    return {name: MEAN_LINE | {"sigma": SIGMA} for name in names} | {"death": death, "ranef": spread}


def true_risk(subjects: pd.DataFrame, start: float, stop: float) -> Any:
    """Of death between those times, for subjects simulated `with_lines` and one marker."""
    level = HAZARD["Intercept"] + HAZARD["age"] * subjects["age"] + subjects["level"]
    level += HAZARD["drug[T.placebo]"] * (subjects["drug"] == "placebo")
    first, last = (
        _cumulative_hazard(np.full(len(level), t, float), subjects["trend"]) for t in (start, stop)
    )
    return -np.expm1(np.exp(level) * (first - last))


def resample(cohort: Cohort, seed: int) -> Cohort:
    """Subjects drawn with replacement, each draw under a new id."""
    drawn = cohort.subjects.sample(frac=1, replace=True, random_state=seed, ignore_index=True)
    draws = drawn[["id"]].assign(draw=drawn.index)
    visits = draws.merge(cohort.visits, on="id").drop(columns="id").rename(columns={"draw": "id"})
    return Cohort(visits, drawn.assign(id=drawn.index))


def subset(cohort: Cohort, subjects: int, seed: int) -> Cohort:
    """Subjects drawn without replacement."""
    drawn = cohort.subjects.sample(subjects, random_state=seed).sort_index()
    return Cohort(cohort.visits[cohort.visits["id"].isin(drawn["id"])], drawn)


def with_positive(cohort: Cohort, marker: str) -> Cohort:
    """For peers that need a marker value at every visit, and a visit for every subject."""
    visits = cohort.visits[cohort.visits[marker] > 0]
    return Cohort(visits, cohort.subjects[cohort.subjects["id"].isin(visits["id"])])


def _correlation(markers: int) -> Any:
    between = MARKER_CORRELATION + (1 - MARKER_CORRELATION) * np.eye(markers)
    return np.kron(between, INTERCEPT_SLOPE_CORRELATION + (1 - INTERCEPT_SLOPE_CORRELATION) * np.eye(2))


def _association(markers: int) -> float:
    """Keeps the log hazard's spread between subjects the same for any number of markers."""
    return (markers * (1 + (markers - 1) * MARKER_CORRELATION)) ** -0.5


def _hazard_intercept(associations: float) -> float:
    """Offsets the mean that further markers add, at a typical time of death."""
    typical_value = MEAN_LINE["Intercept"] + 4.5 * MEAN_LINE["year"]
    return HAZARD["Intercept"] - (associations - 1) * typical_value


def _cumulative_hazard(time: Any, trend: Any) -> Any:
    """The integral of `shape * t**(shape - 1) * exp(trend * t)`, by the exponential's series."""
    shape = HAZARD["shape"]
    term, total = np.ones_like(time), np.zeros_like(time)
    for power in range(60):
        total += term / (shape + power)
        term *= trend * time / (power + 1)
    return shape * time**shape * total


def _time_to_reach(exposure: Any, trend: Any, latest: Any) -> Any:
    low, high = np.zeros_like(latest), latest
    for _ in range(30):
        middle = (low + high) / 2
        reached = _cumulative_hazard(middle, trend) > exposure
        low, high = np.where(reached, low, middle), np.where(reached, middle, high)
    return high
