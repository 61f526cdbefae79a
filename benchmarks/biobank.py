"""A seeded cohort of any size, as Parquet: ten visits a subject, text ids and two competing events."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.cohorts import MEAN_LINE, SD_LINE, SIGMA, _association, _correlation, marker_names
from benchmarks.models import Model, simulated_lines

SUBJECTS_IN_A_FILE = 125_000
CENSORING_YEARS = (4.0, 16.0)
VISITS_A_YEAR = 1.21
# The log hazard at the mean of everything, and its coefficients of age, placebo and the markers.
HAZARDS = {"death": (-4.5, 0.05, 0.2, 1.0), "stroke": (-4.3, 0.02, -0.1, 0.5)}


def model(markers: int = 1) -> Model:
    found = simulated_lines(markers)
    death = found["events"]["death"]
    found["events"]["stroke"] = death | {"formula": death["formula"].replace("'dead'", "'stroke'")}
    return found


def truth(markers: int = 1) -> dict[tuple[str, str], float]:
    """The hazards' coefficients, by part and term."""
    found = {}
    for part, (_, age, placebo, strength) in HAZARDS.items():
        found |= {(part, "shape"): 1.0, (part, "age"): age, (part, "drug[T.placebo]"): placebo}
        found |= {
            (part, f"value({name})"): strength * _association(markers) for name in marker_names(markers)
        }
    return found


def write(folder: Path, subjects: int, markers: int = 1, seed: int = 0) -> int:
    """Files visits-K.parquet and subjects-K.parquet. Returns the number of visits."""
    visits = 0
    for part, first in enumerate(range(0, subjects, SUBJECTS_IN_A_FILE)):
        numbers = np.arange(first, min(first + SUBJECTS_IN_A_FILE, subjects))
        tables = simulate(numbers, markers, np.random.default_rng([seed, part]))
        for name, table in zip(("visits", "subjects"), tables, strict=True):
            pq.write_table(table, folder / f"{name}-{part:03}.parquet", use_dictionary=["status", "drug"])
        visits += len(tables[0])
    return visits


def simulate(numbers: np.ndarray, markers: int, random: np.random.Generator) -> tuple[pa.Table, pa.Table]:
    """Straight-line markers, and constant baseline hazards on their current values."""
    count = len(numbers)
    standard = random.standard_normal((count, 2 * markers)) @ np.linalg.cholesky(_correlation(markers)).T
    effects = standard.reshape(count, markers, 2) * list(SD_LINE.values())
    lines = effects + list(MEAN_LINE.values())
    age, placebo = random.normal(50, 10, count), random.random(count) < 0.5
    times = [random.uniform(*CENSORING_YEARS, count)]
    for intercept, per_year, of_placebo, strength in HAZARDS.values():
        association = strength * _association(markers)
        trend = association * lines[:, :, 1].sum(1)
        level = (
            intercept + per_year * (age - 50) + of_placebo * placebo + association * effects[:, :, 0].sum(1)
        )
        level -= 7 * (markers * association - strength) * MEAN_LINE["year"]
        growth = 1 + trend * random.exponential(size=count) * np.exp(-level)
        times.append(np.where(growth > 0, np.log(np.abs(growth)) / trend, np.inf))
    years, status = np.min(times, 0), np.argmin(times, 0)

    schedule = np.arange(np.ceil(CENSORING_YEARS[1] * VISITS_A_YEAR))
    planned = (schedule + random.uniform(-0.3, 0.3, (count, len(schedule))) * (schedule > 0)) / VISITS_A_YEAR
    attended = planned < years[:, None]
    owner, year = np.nonzero(attended)[0], planned[attended]
    values = {
        name: random.normal(lines[owner, k, 0] + lines[owner, k, 1] * year, SIGMA)
        for k, name in enumerate(marker_names(markers))
    }
    ids = pc.binary_join_element_wise("P", pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 9, "0"), "")
    subjects = {
        "id": ids,
        "years": years,
        "status": pa.array(["alive", "dead", "stroke"]).take(status),
        "age": age,
        "drug": pa.array(["active", "placebo"]).take(placebo * 1),
    }
    return pa.table({"id": ids.take(owner), "year": year, **values}), pa.table(subjects)
