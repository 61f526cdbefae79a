"""Event processes against brute force and closed forms."""

import jax
import numpy as np
import pytest
from cases import TOLERANCE
from process_cases import BUILDERS, case_named, episodes, people
from scipy import special, stats

import jmjax as jm

# `benchmarks.likelihoods` checks these too, and every model's gradient and joint density.
SLOW = ("markov_illness", "doubly_censored")


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("name", [name for name in BUILDERS if name not in SLOW])
def test_marginal_likelihood_matches_brute_force(name):
    case = case_named(name)
    case.check_marginal(case.parameters())


def test_joint_density_matches_brute_force():
    assert abs(case_named("weibull_illness").joint_error()) < TOLERANCE


def log_gamma_moment(count, accrued, sd):
    shape = sd**-2
    return (
        special.gammaln(shape + count)
        - special.gammaln(shape)
        + shape * np.log(shape)
        - (shape + count) * np.log(shape + accrued)
    )


def log_stable_moment(count, accrued, sd):
    """Derivatives of the Laplace transform `exp(-s**alpha)`, by Leibniz's rule."""
    alpha, moments = (1 + 6 * sd**2 / np.pi**2) ** -0.5, [1.0]
    for n in range(count):
        falling = [alpha * special.poch(1 - alpha, k) * accrued ** (alpha - 1 - k) for k in range(n + 1)]
        moments.append(sum(special.comb(n, k) * falling[k] * moments[n - k] for k in range(n + 1)))
    return np.log(moments[-1]) - accrued**alpha


@pytest.mark.parametrize(
    ("law", "log_moment", "sds"),
    [
        ("gamma", log_gamma_moment, (0.05, 0.3, 1.0, 1.6)),
        ("positive_stable", log_stable_moment, (0.1, 0.3, 0.6, 1.0, 2.5)),
    ],
)
def test_frailties_have_their_closed_forms(law, log_moment, sds):
    """A subject's likelihood is their hazards at their events, times `E[w**events * exp(-w * accrued)]`.

    With a narrow positive stable frailty, that integral has two modes.
    """
    subjects = people()[1]
    rows = episodes(subjects)
    event = jm.Event(
        "Surv(start, stop, kind > 0) ~ x + (1 | id)", "weibull", table="rows", recurrent=True, frailty=law
    )
    model, data = jm.JointModel(events={"flare": event}), {"subjects": subjects, "tables": {"rows": rows}}
    bound = model.bind(**data)
    risk, weibull = np.exp(-0.4 + 0.3 * rows["id"].map(subjects["x"])), stats.weibull_min(0.8)
    rows["accrued"] = risk * (weibull.logsf(rows["start"]) - weibull.logsf(rows["stop"]))
    rows["count"] = rows["kind"] > 0
    rows["at_events"] = rows["count"] * np.log(risk * weibull.pdf(rows["stop"]) / weibull.sf(rows["stop"]))
    totals = rows.groupby("id").sum().to_dict("records")
    for sd in sds:
        expected = np.zeros(len(subjects))
        expected[rows["id"].unique()] = [
            own["at_events"] + log_moment(own["count"], own["accrued"], sd) for own in totals
        ]
        parameters = {
            "flare": {"Intercept": -0.4, "shape": 0.8, "x": 0.3},
            "ranef": {"sd(flare:Intercept)": sd},
        }
        np.testing.assert_allclose(bound.subject_log_likelihood(parameters), expected, rtol=0, atol=TOLERANCE)
