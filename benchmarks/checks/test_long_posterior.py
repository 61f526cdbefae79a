"""Longer checks on the cases of `tests/test_posterior.py`."""

import cohorts
import jax
import numpy as np
import pytest
from blackjax import diagnostics
from test_posterior import flat, nuts, posterior, visits

import jmjax as jm
from jmjax.infer.sampling import pointwise

__all__ = ["nuts", "posterior", "visits"]


def test_diagnostics_are_those_of_blackjax(nuts):
    table, draws = nuts.summary(), flat(nuts).reshape(4, -1, 3)
    with jax.enable_x64():
        # The match with ArviZ is exact; BlackJAX sometimes differs from both in the third digit.
        np.testing.assert_allclose(table["r_hat"], jax.jit(diagnostics.rhat)(draws), atol=1e-3)
        np.testing.assert_allclose(table["ess_bulk"], jax.jit(diagnostics.ess_bulk)(draws), rtol=0.02)
        # BlackJAX counts a tie at the upper quantile on the other side.
        np.testing.assert_allclose(table["ess_tail"], jax.jit(diagnostics.ess_tail)(draws), rtol=0.1)
    assert nuts.problem is None


@pytest.fixture(scope="module")
def late():
    """A joint model with a P-spline baseline, where half of the subjects enter late."""
    visits, subjects = cohorts.straight_lines(150, 3)
    subjects = subjects.assign(entry=subjects["stop"] * 0.3 * (subjects["id"] % 2))
    model = jm.JointModel(
        {"y": jm.Marker("y ~ t + (1 | id)")},
        {"death": jm.Event("Surv(entry, stop, dead) ~ x + value(y)")},
        time="t",
    )
    tables = visits, subjects.sample(frac=1, random_state=0)
    return model, tables, model.sample(*tables, draws=50, chains=2, seed=0)


def test_pointwise_values_are_the_bound_models_in_any_blocks(late, monkeypatch):
    model, tables, posterior = late
    whole = posterior.to_datatree()["log_likelihood"]["joint"]
    monkeypatch.setattr(pointwise, "CELLS_AT_ONCE", 1)
    np.testing.assert_allclose(posterior.to_datatree()["log_likelihood"]["joint"], whole, atol=1e-8)
    np.testing.assert_allclose(
        posterior.waic().effective_parameters, whole.var(["chain", "draw"], ddof=1).sum()
    )
    with jax.enable_x64():
        bound = model.bind(*tables)
        each = jax.jit(bound.subject_log_likelihood)
        last = jax.tree.map(lambda draws: draws[1, -1], posterior.draws)
        np.testing.assert_allclose(whole.sel(subject=bound.ids)[1, -1], each(last), atol=5e-3)
        at_mean = each(jax.tree.map(np.float64, posterior.parameters))
        assert posterior.log_likelihood == pytest.approx(float(at_mean.sum()), abs=0.05)


def test_a_joint_models_report_and_hazard_ratios(late):
    posterior = late[2]
    ratios, draws = posterior.hazard_ratios(2).set_index("term"), posterior.draws["death"]["x"]
    expected = np.exp(2 * np.array([draws.mean(), *np.quantile(draws, [0.025, 0.975])]))
    np.testing.assert_allclose(ratios.loc["x", ["hazard_ratio", "lower", "upper"]].astype(float), expected)
    assert posterior.hyperparameters["death", "smoothing"].shape == (2, 50)
    assert not posterior.influence()["term"].str.startswith("log_hazard").any()
    report = " ".join(str(posterior).split())
    for words in ("75 entered after", f"x {draws.mean():.4f}", "smoothing penalty has a median", "seed=0"):
        assert words in report
