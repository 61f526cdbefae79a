"""Power against its large-sample and closed forms."""

import numpy as np
import pytest
from scipy import optimize, stats
from test_power import ARMS, JOINT, PLAN, TRUTH, survival

import jmjax as jm
from jmjax.study.hypothesis import TotalEffect


def test_the_routes_agree_on_a_total_effect():
    result = jm.power(JOINT, TRUTH, ARMS, test=("death", "total(drug)"), n=200, replicates=80, **PLAN)
    (row,) = result.summary().itertuples()
    assert result.truth == pytest.approx(-0.2 + 0.6 * -0.2 * 4 / 2)
    assert 0.3 < row.large_sample < 0.8
    assert abs(row.power - row.large_sample) < 2.5 * row.mc_error
    assert (row.replicates, row.failed) == (80, 0)


def test_a_true_zero_is_rejected_at_the_level():
    (row,) = survival(0.0, n=150, alpha=0.2, replicates=200).summary().itertuples()
    assert row.large_sample == pytest.approx(0.2)
    assert abs(row.power - 0.2) < 2.5 * row.mc_error
    assert row.mc_error == pytest.approx(stats.binom.std(200, row.power) / 200)


def test_a_small_trials_size_is_corrected_and_its_failures_are_shown():
    result = survival(-3.0, rate=0.3, replicates=100)
    table, found = result.summary(), result.sample_size().iloc[0]

    def true_power(n):
        """Closed-form fits. An arm with no events has no estimate."""
        rng = np.random.default_rng(0)
        arm = rng.integers(2, size=(20_000, n))
        time = rng.exponential(size=arm.shape) / (0.3 * np.exp(-3.0 * arm))
        events, exposure = (
            np.array([(x * (arm == k)).sum(1) for k in (0, 1)]) for x in (time < 3, time.clip(max=3))
        )
        with np.errstate(all="ignore"):
            z = np.diff(np.log(events / exposure), axis=0) / np.sqrt((1 / events).sum(0))
        return np.mean(abs(z) > stats.norm.isf(0.025))

    first = table.iloc[(table["large_sample"] - 0.8).abs().argmin()]
    assert true_power(first["n"]) < 0.74
    assert first["failed"] > 10
    assert first["power"] <= 1 - first["failed"] / 100
    assert f"{first['failed']} of 100 fits failed" in " ".join(str(result).split())
    assert found["n"] > first["n"]
    assert (
        found["n_lower"]
        <= optimize.bisect(lambda n: true_power(round(n)) - 0.8, 20, 200, xtol=1)
        <= found["n_upper"]
    )
    assert len(result.plot().axes[0].lines[1].get_xdata()) == len(table)


def test_a_total_effects_error_is_the_delta_methods():
    visits, subjects, _ = JOINT.simulate(TRUTH, ARMS, n=200, visit_times=[0, 1, 2, 3], follow_up=4, seed=1)
    fit = JOINT.fit(visits, subjects)
    names = [("death", "drug"), ("death", "value(y)"), ("y", "t:drug")]
    direct, association, slope = (fit.parameters[part][term] for part, term in names)
    gradient = np.array([1, 1.5 * slope, 1.5 * association])
    error = np.sqrt(gradient @ fit.covariance().loc[names, names].to_numpy() @ gradient)
    found = TotalEffect("death", "drug", None, 3.0).measure(fit, visits, subjects)
    assert found == pytest.approx((direct + 1.5 * association * slope, error), rel=1e-6)

    options = {"test": ("death", "total(drug)"), "horizon": 3, "values": [1, 0], "method": "information"}
    assert jm.power(JOINT, fit, ARMS, n=100, **options, **PLAN).truth == pytest.approx(-found[0])
