"""Models that hold every pair of a family, a baseline, an association, an event and a structure."""

import functools
import itertools
import random
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import jmjax as jm
from jmjax.data.planned import plan
from jmjax.kernels.baselines import BASELINES
from jmjax.kernels.baselines.spline_laws import SplineLaw
from jmjax.kernels.families import FAMILIES
from jmjax.results.parameters import design_for

FOLLOW_UP, VISITS, KNOTS = 5.0, [0, 0.7, 1.4, 2.1, 2.8, 3.5, 4.2], [1.5, 3]
LEVEL, LINE = "year + (1 | id)", "year + (year | id)"
# The marker's right side, and what the hazard reads of it.
ASSOCIATIONS = {
    "value": (LEVEL, "value(y)"),
    "expected": (LEVEL, "expected(y)"),
    "slope": (LINE, "slope(y)"),
    "curvature": ("year + I(year**2 / 5) + (0 + I(year**2 / 5) | id)", "curvature(y)"),
    "area": (LEVEL, "area(y, decay=0.5)"),
    "average": (LEVEL, "average(y, window=2)"),
    "change": ("year + (0 + year | id)", "change(y, lag=0.5)"),
    "ranef": (LEVEL, "ranef(y)"),
    "coef": (LEVEL, "coef(y)"),
    "squared": (LEVEL, "I(value(y)**2 / 3)"),
    "changing": (LEVEL, "value(y) + value(y):I(year / 5 - 0.5)"),
}
DEATH, ROWS = "Surv(years, dead) ~ x + {}", {"table": "rows"}
OTHER = {"formula": "Surv(years, other) ~ 1", "baseline": "exponential"}
FLARES = {"formula": "Surv(start, stop, flare) ~ x + {} + (1 | id)", "recurrent": True, **ROWS}
FALLING_ILL = {"transition": ["well", "ill"], **ROWS}
DEATH_WHEN_ILL = OTHER | {
    "formula": "Surv(start, stop, to == 'dead') ~ 1",
    "transition": ["ill", "dead"],
    **ROWS,
}
# The first event of each gets the baseline and the association.
EVENTS: dict[str, dict[str, dict[str, Any]]] = {
    "one": {"death": {"formula": DEATH}},
    "competing": {"death": {"formula": DEATH}, "other": OTHER},
    "late entry": {"death": {"formula": "Surv(entry, years, dead) ~ x + {}"}},
    "age scale": {"death": {"formula": DEATH, "time_offset": "age"}},
    "strata": {"death": {"formula": "Surv(years, dead) ~ strata(x) + {}"}},
    "accelerated": {"death": {"formula": DEATH, "scale": "aft"}},
    "cure": {"death": {"formula": DEATH, "cure": "~ 1"}},
    "interval": {"illness": {"formula": "Interval(lower, upper) ~ x + {}", "terminal": False}},
    "recurrent": {"flare": FLARES, "other": OTHER},
    "gap time": {"flare": FLARES | {"clock": "reset", "frailty": "gamma"}},
    "multistate": {
        "illness": FALLING_ILL | {"formula": "Surv(start, stop, to == 'ill') ~ x + {}"},
        "death": DEATH_WHEN_ILL,
    },
    "counts at checks": {
        "flare": {"formula": "Interval(start, stop, n) ~ x + {}", "recurrent": True, **ROWS},
        "other": OTHER,
    },
    "states at checks": {
        "relapse": FALLING_ILL | {"formula": "Interval(start, stop, to == 'ill') ~ x + {}"},
        "remission": OTHER
        | {"formula": "Interval(start, stop, to == 'well') ~ 1", "transition": ["ill", "well"], **ROWS},
        "death": DEATH_WHEN_ILL,
    },
}


class Structure(NamedTuple):
    options: Mapping[str, Any] = {}
    # A term for the marker, and what becomes of each reading of it in the hazard.
    term: str = ""
    reading: str = "{}"
    # The column, and its values, that each visit has a row for.
    rows: Mapping[str, list[float]] = {}


LESIONS = {"term": " + (1 | id:lesion)", "rows": {"lesion": [1, 2]}}
STRUCTURES = {
    "normal": Structure(),
    "classes": Structure({"classes": 2, "membership": "~ x"}),
    "student_t": Structure({"distribution": "student_t"}),
    "skew_normal": Structure({"distribution": "skew_normal"}),
    "mixture": Structure({"distribution": "mixture", "classes": 2}),
    "mass_points": Structure({"distribution": "mass_points", "classes": 2}),
    "dirichlet_process": Structure({"distribution": "dirichlet_process", "classes": 3}),
    "groups": Structure({"covariance_by": "x"}),
    "centres": Structure(term=" + (1 | centre)"),
    "latent states": Structure({"latent_states": 2}),
    "sum of lesions": Structure(reading="sum({})", **LESIONS),
    "greatest lesion": Structure(reading="max({})", **LESIONS),
    "baseline curve": Structure(term=" + ns(signal(curve1, curve5, at=[0, 1]), 2)"),
    "visit curves": Structure(
        term=" + s + (1 | id:year)", reading="signal({}, s, at=[0, 1])", rows={"s": [0, 0.5, 1]}
    ),
}
READING = re.compile(r"(?!ranef|coef)\b\w+\(y\b[^()]*\)")
FAMILY_ARGUMENTS = {
    "quantile": {"quantile": 0.3},
    **{name: {"trials": 8} for name in ("binomial", "beta_binomial")},
    **{name: {"levels": [1, 2, 3]} for name in ("ordinal", "continuation_ratio")},
}
TRIES = 30


class Combination(NamedTuple):
    family: str = "gaussian"
    baseline: str = "weibull"
    association: str = "value"
    event: str = "one"
    structure: str = "normal"

    def __str__(self) -> str:
        return ", ".join(self)

    def model(self) -> jm.JointModel:
        (right, reads), (options, term, reading, _) = (
            ASSOCIATIONS[self.association],
            STRUCTURES[self.structure],
        )
        reads = READING.sub(lambda found: reading.format(found[0]), reads)
        marker = {
            "formula": f"y ~ {right}{term}",
            "family": self.family,
            **FAMILY_ARGUMENTS.get(self.family, {}),
        }
        (name, first), *others = EVENTS[self.event].items()
        # A Cox baseline is common to latent classes.
        reads += " + by_class(0)" * (self.structure == "classes" and self.baseline == "cox")
        first = first | {"formula": first["formula"].format(reads), "baseline": self.baseline}
        if BASELINES[self.baseline].takes_knots and self.baseline != "pspline":
            first["knots"] = [1, 2, 3, 4] if self.baseline == "discrete" else KNOTS
        parts = {"markers": {"y": marker}, "events": {name: first, **dict(others)}}
        return jm.JointModel.from_dict({"time": "year", "covariance": "blocks", **parts, **options})

    @property
    def refusal(self) -> str | None:
        try:
            self.model()
        except jm.ModelError as error:
            return str(error)
        return None

    @property
    def pairs(self) -> set["Pair"]:
        return set(itertools.combinations(zip(self._fields, self, strict=True), 2))

    @property
    def positions(self) -> Mapping[str, list[float]] | None:
        """Where along a curve the marker is predicted."""
        rows = STRUCTURES[self.structure].rows
        return rows if "s" in rows else None

    def simulate(self, subjects: int, seed: int) -> dict[str, Any]:
        """The tables, as arguments."""
        # A Cox baseline has no terms to draw from.
        model = (self._replace(baseline="weibull") if self.baseline == "cox" else self).model()
        rng = np.random.default_rng(seed)
        people = pd.DataFrame({"id": range(subjects), "x": rng.integers(2, size=subjects), "age": 0.0})
        people = people.assign(centre=people["id"] % 12, age=rng.integers(3, size=subjects) / 1.0)
        people["entry"] = rng.choice([0.0, 1.0], subjects)
        people[[f"curve{k}" for k in range(1, 6)]] = rng.normal(size=(subjects, 5))
        # An interval in the last period needs a visit to close it.
        visits: Any = VISITS + [FOLLOW_UP] * (
            self.baseline == "discrete" and model.spec.events[next(iter(EVENTS[self.event]))].is_interval
        )
        if rows := STRUCTURES[self.structure].rows:
            grid = {"id": people["id"], "year": visits, **rows}
            visits = pd.DataFrame(itertools.product(*grid.values()), columns=list(grid))
        options = {"visit_times": visits, "follow_up": FOLLOW_UP}
        layout = design_for(model.spec, {}, plan(model.spec, people, visits, FOLLOW_UP), True).layout
        tables = model.simulate(truth(layout), people, **options, knots="planned", seed=seed)
        return dict(zip(("visits", "subjects", "tables"), tables, strict=True))


Pair = tuple[tuple[str, str], ...]
CHOICES = dict(zip(Combination._fields, (FAMILIES, BASELINES, ASSOCIATIONS, EVENTS, STRUCTURES), strict=True))


def truth(layout: Any) -> dict[str, dict[str, float]]:
    """Values of a moderate size for any model's terms."""
    free = np.zeros(len(layout.coefficients))
    for k, name in enumerate(layout.coefficients):
        free[k] = layout.constants[name].usual if name in layout.constants else _coefficient(layout, *name)
    for event in layout.events:
        baseline, log_rate = event.baseline, np.log(0.6 if event.spec.cure else 0.2)
        # A spline law's own rate puts the events among its knots.
        log_rate = baseline.log_rate if isinstance(baseline, SplineLaw) else log_rate
        free[layout.baseline_of(event)] = baseline.start(log_rate)
    sd = [0.7 if label.partition(":")[2].startswith("Intercept") else 0.3 for label in layout.labels]
    factor = np.diag(sd[: layout.estimated])
    return layout.nest(layout.to_reported(np.append(free, factor[layout.mask])).tolist())


def _coefficient(layout: Any, part: str, term: str) -> float:
    if term.startswith("shift("):
        return -2.0 if "Intercept" in term else -0.6
    if part == "switching":
        # States that last for a few visits can be told apart.
        return -1.5
    if part in layout.spec.predictors:
        apart = term.endswith(("[class 2]", "[state 2]"))
        return 0.2 + 2 * apart if term.startswith("Intercept") else 0.1 - 0.2 * apart
    return -0.7 if part.endswith(".cure") else 0.3


@functools.cache
def covering(seed: int = 0, only: str | None = None) -> tuple[list[Combination], dict[Pair, str]]:
    """Combinations that hold every allowed pair, or `only` that choice's, and why each other is refused."""
    fields = itertools.combinations(CHOICES, 2)
    pairs = [
        tuple(zip(two, own, strict=True))
        for two in fields
        for own in itertools.product(*map(CHOICES.get, two))
    ]
    refused = {pair: why for pair in pairs if (why := Combination(**dict(pair)).refusal)}
    left, found, rng = set(pairs) - refused.keys(), [], random.Random(seed)
    left = {pair for pair in left if only in (None, *dict(pair).values())}
    for pair in (pair for pair in pairs if pair in left):
        tried = (_filled(pair, left, refused.keys(), rng) for _ in range(TRIES))
        found.append(next((own for own in tried if not own.refusal), Combination(**dict(pair))))
        left -= found[-1].pairs
    return found, refused


def _filled(pair: Pair, left: set[Pair], refused: Any, rng: random.Random) -> Combination:
    """Each other choice is one that brings the most new pairs."""
    chosen, order = dict(pair), list(CHOICES).index

    def worth(field: str, choice: str) -> float:
        new = [
            tuple(sorted([(field, choice), own], key=lambda each: order(each[0]))) for own in chosen.items()
        ]
        return sum((own in left) - 10 * (own in refused) for own in new) + rng.random()

    for field in (field for field in CHOICES if field not in chosen):
        chosen[field] = max(CHOICES[field], key=functools.partial(worth, field))
    return Combination(**chosen)
