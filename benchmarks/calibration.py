"""Simulation-based calibration of `sample()`, as Markdown tables.

Parameters are drawn from the prior, and data from them. If the posterior is exact, the truth's rank among
the draws is uniform. Priors, simulation and the log-likelihood here use NumPy and SciPy alone.
"""

import argparse
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

import jmjax as jm
from benchmarks import command
from benchmarks.cohorts import Cohort
from benchmarks.report import Section, seconds, verdict

Name = tuple[str, str]
# Each term's draws, on a leading axis.
Values = dict[Name, Any]

SUBJECTS = 80
CENSORING_YEARS = (3.0, 6.0)
# A default run is worth at least 400 independent draws, so this many, evenly spaced, are nearly independent.
KEPT = 99
LEVEL = 0.05
SD_LEVEL, SD_SLOPE = ("ranef", "sd(y:Intercept)"), ("ranef", "sd(y:year)")
CORRELATION, ASSOCIATION = ("ranef", "cor(y:Intercept,y:year)"), ("death", "value(y)")
LOG_LIKELIHOOD = ("all", "log-likelihood")
NOTES = [
    f"Each data set has {SUBJECTS} subjects. The truth is ranked among {KEPT} evenly spaced draws of a "
    "default run. Shift and spread are the mean and standard deviation of the ranks' normal scores: 0 and 1 "
    "for an exact posterior. Each has an exact test, and Kolmogorov-Smirnov's is a third. p is the smallest "
    f"of the three, times three. A case passes if every p is above {LEVEL} over its number of rows, and no "
    "run failed."
]


@dataclass(frozen=True)
class Prior:
    """A distribution as jmjax reads it, and as SciPy draws it."""

    text: str
    distribution: Any


def normal(mean: float, sd: float) -> Prior:
    return Prior(f"Normal({mean}, {sd})", stats.norm(mean, sd))


def log_normal(mean: float, sd: float) -> Prior:
    return Prior(f"LogNormal({mean}, {sd})", stats.lognorm(sd, scale=np.exp(mean)))


def gamma(shape: float, rate: float) -> Prior:
    return Prior(f"Gamma({shape}, {rate})", stats.gamma(shape, scale=1 / rate))


def half_normal(sd: float) -> Prior:
    return Prior(f"HalfNormal({sd})", stats.halfnorm(scale=sd))


def lkj(concentration: float) -> Prior:
    """For two effects."""
    return Prior(f"LKJ({concentration})", stats.beta(concentration, concentration, -1, 2))


@dataclass(frozen=True)
class Case:
    formula: str
    family: str
    # At most this many: one at entry, then one in each year.
    visits: int
    priors: dict[Name, Prior]

    def model(self, **wrong: str) -> jm.JointModel:
        stated: dict[str, dict[str, str]] = {}
        for (part, term), prior in self.priors.items():
            key = "cor" if (part, term) == CORRELATION else term
            stated.setdefault(part, {})[key] = wrong.get(term, prior.text)
        return jm.JointModel(
            {"y": jm.Marker(self.formula, family=self.family)},
            {"death": jm.Event("Surv(years, dead) ~ x + value(y)", baseline="weibull")},
            time="year",
            priors=stated,
        )


HAZARD = {
    ("death", "Intercept"): normal(-2.3, 0.4),
    ("death", "shape"): log_normal(0.1, 0.25),
    ("death", "x"): normal(0, 0.5),
}
CASES = {
    "gaussian": Case(
        "y ~ year + (year | id)",
        "gaussian",
        6,
        {
            ("y", "Intercept"): normal(0, 0.5),
            ("y", "year"): normal(0, 0.2),
            ("y", "sigma"): log_normal(-0.7, 0.3),
            **HAZARD,
            ASSOCIATION: normal(0.3, 0.4),
            SD_LEVEL: gamma(6, 6),
            # Reaches zero, where the correlation is not identified.
            SD_SLOPE: half_normal(0.3),
            CORRELATION: lkj(2),
        },
    ),
    "binary": Case(
        "y ~ year + (1 | id)",
        "bernoulli",
        3,
        {
            ("y", "Intercept"): normal(-0.5, 0.7),
            ("y", "year"): normal(0, 0.3),
            **HAZARD,
            ASSOCIATION: normal(0.2, 0.3),
            SD_LEVEL: gamma(4, 2.5),
        },
    ),
}
# The association's prior, moved up by two of its standard deviations or a little more.
MISMATCHED = {"value(y)": "Normal(1.1, 0.3)"}


def _root(values: Values) -> Any:
    """A Cholesky factor of the covariance of the random level and slope, on the last two axes."""
    level, slope, correlation = values[SD_LEVEL], values.get(SD_SLOPE, 0.0), values.get(CORRELATION, 0.0)
    entries = np.broadcast_arrays(level, 0.0, slope * correlation, slope * np.sqrt(1 - correlation**2))
    return np.stack(entries, -1).reshape(*np.shape(level), 2, 2)


def _cumulative_hazard(t: Any, log_rate: Any, trend: Any, shape: Any) -> Any:
    """The integral of `shape * t**(shape - 1) * exp(log_rate + trend * t)`."""
    return np.exp(log_rate) * t**shape * special.hyp1f1(shape, shape + 1, trend * t)


def simulate(case: Case, truth: Values, random: np.random.Generator) -> Cohort:
    effects = _root(truth) @ random.standard_normal((2, SUBJECTS))
    level, slope = truth["y", "Intercept"] + effects[0], truth["y", "year"] + effects[1]
    x = random.standard_normal(SUBJECTS)
    log_rate = truth["death", "Intercept"] + truth["death", "x"] * x + truth[ASSOCIATION] * level
    hazard = log_rate, truth[ASSOCIATION] * slope, truth["death", "shape"]
    exposure, censoring = random.exponential(size=SUBJECTS), random.uniform(*CENSORING_YEARS, SUBJECTS)
    low, years = np.zeros(SUBJECTS), censoring
    for _ in range(50):
        middle = (low + years) / 2
        reached = _cumulative_hazard(middle, *hazard) > exposure
        low, years = np.where(reached, low, middle), np.where(reached, middle, years)

    times = np.maximum(np.arange(case.visits) - random.uniform(size=(SUBJECTS, case.visits)), 0)
    attended = times < years[:, None]
    owner, year = np.nonzero(attended)[0], times[attended]
    mean = level[owner] + slope[owner] * year
    if case.family == "gaussian":
        y = random.normal(mean, truth["y", "sigma"])
    else:
        y = random.binomial(1, special.expit(mean))
    return Cohort(
        pd.DataFrame({"id": owner, "year": year, "y": y}),
        pd.DataFrame({"id": np.arange(SUBJECTS), "years": years, "dead": years < censoring, "x": x}),
    )


def log_likelihood(case: Case, values: Values, cohort: Cohort) -> Any:
    """Of each draw, up to a constant. Any function of data and parameters must rank uniformly, so a coarse
    rule costs a little power and no validity. Unlike a parameter, it exposes a posterior that ignores data.
    """
    # Axes are draws, subjects, then nodes or visits.
    at = {name: draws[:, None, None] for name, draws in values.items()}
    wide = cohort.visits.assign(visit=cohort.visits.groupby("id").cumcount()).pivot(
        index="id", columns="visit"
    )
    seen, year, y = wide["y"].notna().to_numpy(), *(wide[c].fillna(0).to_numpy() for c in ("year", "y"))
    mean, root = at["y", "Intercept"] + at["y", "year"] * year, _root(values)[:, None]
    if case.family == "gaussian":
        # The marker is integrated exactly, and the nodes follow the effects given the marker.
        points, weights = np.polynomial.hermite_e.hermegauss(3)
        points, weights = points[np.indices((3, 3)).reshape(2, -1)], np.outer(weights, weights).ravel()
        sigma = at["y", "sigma"]
        design = (np.stack([seen, year], -1) @ root) / sigma[..., None]
        residual = ((y - mean) * seen / sigma)[..., None]
        inverse = np.linalg.inv(np.linalg.cholesky(np.eye(2) + design.mT @ design))
        shift = inverse @ design.mT @ residual
        effects = root @ inverse.mT @ (shift + points)
        marker = ((shift**2).sum(2) - (residual**2).sum(2)) / 2 - seen.sum(1)[:, None] * np.log(sigma)
        marker += np.linalg.slogdet(inverse)[1][..., None]
    else:
        points, weights = np.polynomial.hermite_e.hermegauss(21)
        effects = root[..., :1] * points
        logits = mean[..., None] + effects[:, :, :1]
        marker = (special.log_expit((2 * y - 1)[..., None] * logits) * seen[..., None]).sum(2)

    years, dead, x = (cohort.subjects[[column]].to_numpy() for column in ("years", "dead", "x"))
    level, slope = at["y", "Intercept"] + effects[:, :, 0], at["y", "year"] + effects[:, :, 1]
    log_rate = at["death", "Intercept"] + at["death", "x"] * x + at[ASSOCIATION] * level
    trend, shape = at[ASSOCIATION] * slope, at["death", "shape"]
    event = dead * (log_rate + trend * years + np.log(shape) + (shape - 1) * np.log(years))
    total = marker + event - _cumulative_hazard(years, log_rate, trend, shape)
    return special.logsumexp(total, 2, weights).sum(1)


def rank(case: Case, model: jm.JointModel, random: np.random.Generator) -> dict[Name, float]:
    """For one data set. A rank is spread over its share of (0, 1), which makes it exactly uniform."""
    truth = {name: prior.distribution.rvs(random_state=random) for name, prior in case.priors.items()}
    cohort = simulate(case, truth, random)
    jitter = random.uniform(size=len(truth) + 1)
    draws = model.sample(*cohort, seed=int(random.integers(2**31)), progress=False).draws
    values = {}
    for (part, term), true in truth.items():
        flat = draws[part][term].ravel()
        values[part, term] = np.append(true, flat[np.arange(KEPT) * len(flat) // KEPT])
    values[LOG_LIKELIHOOD] = log_likelihood(case, values, cohort)
    below = np.array([(each[1:] < each[0]).sum() for each in values.values()])
    return dict(zip(values, ((below + jitter) / (KEPT + 1)).tolist(), strict=True))


def uniformity(ranks: list[float]) -> tuple[float, float, float]:
    """The shift, the spread and the p-value. Most faults move a posterior or change its width."""
    scores, count = special.ndtri(ranks), len(ranks)
    shift, spread = scores.mean(), scores.std(ddof=1)
    narrower = stats.chi2.cdf((count - 1) * spread**2, count - 1)
    p_values = (
        2 * special.ndtr(-abs(shift) * count**0.5),
        2 * min(narrower, stats.chi2.sf((count - 1) * spread**2, count - 1)),
        stats.kstest(ranks, "uniform").pvalue,
    )
    return float(shift), float(spread), float(min(3 * min(p_values), 1))


def calibrate(name: str, data_sets: int, seed: int, mismatched: bool) -> Section:
    case, began = CASES[name], time.perf_counter()
    model = case.model(**(MISMATCHED if mismatched else {}))
    found, failures = [], []
    for index in range(data_sets):
        print(f"\r{name}: {index + 1} of {data_sets}", end="", file=sys.stderr, flush=True)
        try:
            found.append(rank(case, model, np.random.default_rng([seed, list(CASES).index(name), index])))
        except (jm.FitError, jm.DataError) as error:
            failures.append(f"**Failed** on data set {index}: {type(error).__name__}: {error}")
    print(file=sys.stderr)

    section = Section(notes=failures, failed=bool(failures), runs={"ranked": len(found), "quantities": {}})
    if len(found) < 2:
        return section
    threshold = LEVEL / len(found[0])
    for quantity in found[0]:
        ranks = [each[quantity] for each in found]
        shift, spread, p_value = uniformity(ranks)
        label = ": ".join(quantity)
        section.runs["quantities"][label] = {"ranks": ranks, "p_value": p_value}
        section.rows.append(
            {
                "Quantity": label,
                "Prior": case.priors[quantity].text if quantity in case.priors else "",
                "Shift": f"{shift:+.2f}",
                "Spread": f"{spread:.2f}",
                "p": f"{p_value:.2g}",
                "Result": verdict(p_value > threshold),
            }
        )
    least = min(each["p_value"] for each in section.runs["quantities"].values())
    section.notes.append(
        f"{data_sets} data sets in {seconds(time.perf_counter() - began)}, of which {len(failures)} failed. "
        f"The smallest p is {least:.2g}, against {threshold:.2g}: "
        f"{verdict(least > threshold and not failures)}."
    )
    return section


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=CASES, metavar="CASE", help=f"any of {', '.join(CASES)}")
    add("--data-sets", type=int, default=200, metavar="N", help="for each case (default: 200)")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--mismatched", action="store_true", help="sample under a wrong prior, which should be detected")
    add("--json", type=Path, metavar="FILE", help="also write every rank here")
    options = parser.parse_args()
    if options.data_sets < 2 or options.seed < 0:
        parser.error("--data-sets must be at least 2, and --seed at least 0")
    command.check_folders(parser, options.json and options.json.parent)
    sections = {
        name: calibrate(name, options.data_sets, options.seed, options.mismatched)
        for name in CASES
        if name in (options.only or CASES)
    }
    settings = {"Seed": str(options.seed)}
    if options.mismatched:
        settings["Sampled under"] = ", ".join(f"{term} ~ {text}" for term, text in MISMATCHED.items())
    return command.finish("Calibration", settings, sections | {"Method": Section(notes=NOTES)}, options.json)


if __name__ == "__main__":
    sys.exit(main())
