"""Check correlated errors against brute force, subject by subject, as Markdown."""

import sys
from pathlib import Path

import jax
import numpy as np

import jmjax as jm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests import correlated
from tests.test_serial import KINDS, KNOTS, MODEL, SHARED_TRUTH, TRUTH, joint, people

TOLERANCE = 2e-3
TIMES = [0, 0.7, 0.7, 1.5, 2.5, 4]


def with_hazard(kind: str, shared: bool, family: str = "gaussian") -> float:
    knots = KNOTS if shared or family != "gaussian" else None
    model = joint(serial=kind, family=family, shared=shared, grid=knots)
    unused = set() if family == "gaussian" else {"sigma"}
    unused |= {"serial_range"} if kind == "brownian" else set()
    truth = SHARED_TRUTH | {"y": {k: v for k, v in SHARED_TRUTH["y"].items() if k not in unused}}
    visits, subjects, _ = model.simulate(truth, people(10), visit_times=TIMES, follow_up=5, seed=3)
    expected = [
        correlated.joint_log_likelihood(
            kind, knots, truth, visits[visits["id"] == own["id"]], own, 2**17, shared
        )
        for own in subjects.assign(x=0.0).to_dict("records")
    ]
    return float(abs(model.bind(visits, subjects).subject_log_likelihood(truth) - np.array(expected)).max())


def dense(model: jm.JointModel, kinds: dict, truth: dict, subjects: int, times: list[float]) -> float:
    visits, cohort, _ = model.simulate(truth, people(subjects), visit_times=times, follow_up=5, seed=3)
    visits[list(kinds)] = visits[list(kinds)].mask(
        np.random.default_rng(0).random((len(visits), len(kinds))) < 0.2
    )
    visits = visits.drop(columns="x", errors="ignore").merge(people(subjects))
    expected = [correlated.log_likelihood(kinds, truth, own) for _, own in visits.groupby("id")]
    return float(abs(model.bind(visits, cohort).subject_log_likelihood(truth) - np.array(expected)).max())


def many_visits() -> float:
    model = jm.JointModel({"y": jm.Marker("y ~ t + (1 | id)", serial="iou")}, time="t")
    truth = {part: SHARED_TRUTH[part] for part in ("y", "ranef")}
    return dense(model, {"y": "iou"}, truth, 3, np.linspace(0, 4, 1000).tolist())


def main() -> int:
    jax.config.update("jax_enable_x64", True)
    checks = {
        "five markers, three with correlated noise": lambda: dense(MODEL, KINDS, TRUTH, 20, TIMES),
        "iou errors, 1,000 visits": many_visits,
        "ar1 errors, with a hazard": lambda: with_hazard("ar1", False),
        "shared iou": lambda: with_hazard("iou", True),
        "shared brownian, Poisson": lambda: with_hazard("brownian", True, "poisson"),
        "latent ar1, Poisson": lambda: with_hazard("ar1", False, "poisson"),
    }
    print("| Model | Largest error in a subject's log-likelihood |\n|---|---|")
    errors = []
    for name, check in checks.items():
        errors.append(check())
        print(f"| {name} | {errors[-1]:.1e} |", flush=True)
    return int(not np.all(np.array(errors) < TOLERANCE))


if __name__ == "__main__":
    sys.exit(main())
