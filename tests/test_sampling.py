"""`sample()` draws from the exact posterior, as closed forms and brute force find it, and obeys its options.

Tests share a few models, since each new shape must be compiled.
"""

import dataclasses
import functools

import cohorts
import jax
import numpy as np
import pandas as pd
import posteriors
import pytest
from scipy import special, stats

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.infer.chart import PriorChart
from jmjax.infer.priors.assign import build_prior
from jmjax.infer.sampling import chains, metric, schedule
from jmjax.infer.sampling.block import advance, statistic
from jmjax.infer.sampling.spread import Spread
from jmjax.infer.sampling.transport import Transport
from jmjax.infer.start import Start
from jmjax.runtime import threads

pytestmark = pytest.mark.optimised


def named(posterior):
    draws = posterior.draws
    return {(part, term): values for part in draws for term, values in draws[part].items()}


def standardised(values):
    return (values - values.mean(0)) / values.std(0)


@functools.cache
def conjugate_case():
    """A regression on 14 values, 5 deaths, and 12 relapses whose prior cuts the likelihood near its peak."""
    rng, count = np.random.default_rng(1), 14
    x, ids = rng.normal(2, 1, count), np.arange(count)
    visits = pd.DataFrame({"id": ids, "t": 0.0, "y": rng.normal(1 + 0.5 * x, 0.7)})
    subjects = pd.DataFrame(
        {"id": ids, "x": x, "stop": rng.uniform(1, 3, count), "dead": ids < 5, "ill": ids >= 2}
    ).assign(onset=lambda table: table["stop"] / 2)
    model = jm.JointModel(
        {"y": jm.Marker("y ~ x")},
        {
            "death": jm.Event("Surv(stop, dead) ~ 1", baseline="exponential"),
            "relapse": jm.Event("Surv(onset, ill) ~ 1", baseline="exponential", terminal=False),
        },
        time="t",
        priors={
            "y": {"Intercept": "Flat()", "x": "Flat()", "sigma": "Flat()"},
            "death": {"Intercept": "Flat()"},
            "relapse": {"Intercept": "Uniform(-0.6, -0.1)"},
        },
    )
    return model, visits, subjects


def sample_conjugate(**options):
    model, *tables = conjugate_case()
    return model.sample(*tables, **options)


def closed_forms(count=200_000):
    _, visits, subjects = conjugate_case()
    rng, design = np.random.default_rng(0), np.vander(subjects["x"], 2, increasing=True)
    fitted, (squares,), *_ = np.linalg.lstsq(design, visits["y"])
    sigma = np.sqrt(squares / rng.chisquare(len(design) - 3, count))
    noise = rng.multivariate_normal([0, 0], np.linalg.inv(design.T @ design), count).T
    level, slope = fitted[:, None] + sigma * noise
    relapse = stats.gamma(subjects["ill"].sum(), scale=1 / subjects["onset"].sum())
    return {
        ("y", "Intercept"): level,
        ("y", "x"): slope,
        ("y", "sigma"): sigma,
        ("death", "Intercept"): np.log(rng.gamma(subjects["dead"].sum(), 1 / subjects["stop"].sum(), count)),
        ("relapse", "Intercept"): np.log(relapse.ppf(rng.uniform(*relapse.cdf(np.exp([-0.6, -0.1])), count))),
    }


@pytest.mark.quick
def test_nuts_matches_closed_forms_and_keeps_within_a_bounded_prior():
    draws = named(sample_conjugate(draws=2500, seed=1))
    posteriors.check(draws, closed_forms())
    assert -0.6 <= draws["relapse", "Intercept"].min() < draws["relapse", "Intercept"].max() <= -0.1


def test_quarter_turns_with_a_diagonal_metric_match_closed_forms(monkeypatch):
    monkeypatch.setattr(chains, "LARGE", 0)
    monkeypatch.setattr(metric, "MOST_DENSE", 0)
    posterior = sample_conjugate(draws=4000, seed=1)
    assert "Hamiltonian" in str(posterior)
    posteriors.check(named(posterior), closed_forms())


def test_quarter_turns_that_yield_little_give_way_to_nuts(monkeypatch):
    monkeypatch.setattr(chains, "LARGE", 0)
    monkeypatch.setattr(metric, "MOST_DENSE", 0)
    monkeypatch.setattr(schedule, "LEAST_YIELD", 2.0)
    monkeypatch.setattr(schedule, "FIRST_CHECK", 40)
    depths = sample_conjugate(seed=1).samples.statistics["tree_depth"]
    assert not depths[:, :40].any() and depths[:, 40:].all()


def test_the_comparison_notices_a_slightly_wrong_posterior():
    exact = closed_forms()["death", "Intercept"]
    draws = exact[:10_000]
    posteriors.check({"a": draws}, {"a": exact})
    for wrong in (draws + 0.1 * draws.std(), draws + 0.1 * (draws - draws.mean())):
        with pytest.raises(AssertionError, match="'a'"):
            posteriors.check({"a": wrong}, {"a": exact})


@functools.cache
def late_entry_case(sd):
    """A binary marker, seen at most three times from entry. Those who died before entry are never seen."""
    rng, count = np.random.default_rng(2), 300
    level = rng.normal(0, sd, (count, 1))
    death = cohorts.draw_event_times(rng, lambda t: -1.5 + 0.5 * (level - 0.5 + 0.2 * t), 5)
    entry, times = rng.integers(0, 3, count), np.tile(np.arange(5.0), (count, 1))
    flag = rng.binomial(1, special.expit(level - 0.5 + 0.2 * times))
    visits, subjects = cohorts.tables(times, {"flag": flag}, death, 5.0, entry=entry)
    subjects = subjects.query("stop > entry").head(80)
    visits = visits.merge(subjects[["id", "entry"]]).query("entry <= t < entry + 3").drop(columns="entry")
    model = jm.JointModel(
        {"flag": jm.Marker("flag ~ t + (1 | id)", family="bernoulli")},
        {"death": jm.Event("Surv(entry, stop, dead) ~ value(flag)", baseline="exponential")},
        time="t",
        priors={
            "flag": {"Intercept": "Normal(0, 1.5)", "t": "Normal(0, 0.5)"},
            "death": {"Intercept": "Normal(-1, 1)", "value(flag)": "Normal(0.3, 0.4)"},
            "ranef": {"sd(flag:Intercept)": "HalfNormal(1.5)"},
        },
    )
    return model, visits, subjects


def unfitted(model, *tables):
    """A start, and a transport that only scales the parameters."""
    start = Start.of(freeze(model.spec, *tables))
    size = start.dataset.design.layout.size
    blank = Transport.blank(PriorChart(start, build_prior(start), closed=False), size)
    return start, dataclasses.replace(blank, on_rest=np.eye(size) / 3)


SHRUNK = {"ridge": "Ridge()", "lasso": "Lasso()", "horseshoe": "Horseshoe(1, 0.5)"}
KNOTS = [0.0, 1.0, 2.0, 3.0, 4.0]


@functools.cache
def shrinkage_case():
    """Unlinked parts: a regression under each prior, with one real effect of two, and a curved hazard."""
    rng, count = np.random.default_rng(3), 60
    x = standardised(rng.standard_normal((count, 2)) @ [[1, 0.5], [0, 1]])
    y = standardised(0.45 * x[:, 0] + rng.standard_normal(count))
    death = cohorts.draw_event_times(rng, lambda t: np.tile(-1.5 + 1.5 * np.sin(t), (count, 1)), 4)
    visits, subjects = cohorts.tables(
        np.zeros((count, 1)), dict.fromkeys(SHRUNK, y[:, None]), death, 4.0, a=x[:, 0], b=x[:, 1]
    )
    priors = {
        name: {"a + b": prior, "Intercept": "Flat()", "sigma": "LogNormal(0, 0.1)"}
        for name, prior in SHRUNK.items()
    }
    model = jm.JointModel(
        {name: jm.Marker(f"{name} ~ a + b") for name in SHRUNK},
        {"death": jm.Event("Surv(stop, dead) ~ 1", knots=KNOTS[1:-1])},
        time="t",
        priors=priors | {"death": {"smoothing": "Gamma(1, 0.05)"}},
    )
    return model, visits, subjects


def test_laplace_refuses_a_posterior_that_is_far_from_normal():
    model, visits, subjects = conjugate_case()
    # Under flat priors, a regression on four values has Cauchy tails.
    with pytest.raises(jm.FitError, match=r"Pareto k.*method='nuts'") as caught:
        model.sample(visits.head(4), subjects, method="laplace", seed=7)
    assert caught.value.partial.samples.method == "laplace"


def sample_lines(visits, subjects, **options):
    return jm.JointModel.from_dict(cohorts.straight_line_model()).sample(visits, subjects, **options)


def test_the_default_run_meets_its_thresholds():
    posterior = sample_lines(*cohorts.straight_lines(100, 4), seed=8)
    table = posterior.summary()
    assert table["r_hat"].to_numpy().max() <= 1.01
    assert table[["ess_bulk", "ess_tail"]].to_numpy().min() >= 400
    assert not posterior.samples.statistics["diverging"].any()
    assert len(posterior.draws["y"]["t"]) == 4


def test_days_for_years_give_the_same_posterior():
    visits, subjects = cohorts.straight_lines(100, 4)
    years = named(sample_lines(visits, subjects, draws=600, seed=9))
    visits = visits.assign(t=visits["t"] * 365, y=visits["y"] * 50)
    subjects = subjects.assign(stop=subjects["stop"] * 365, x=subjects["x"] / 1000)
    days = named(sample_lines(visits, subjects, draws=600, seed=10))
    days["death", "Intercept"] += days["death", "shape"] * np.log(365)
    units = {"t": 50 / 365, "sd(y:t)": 50 / 365, "sd(y:Intercept)": 50, "x": 1000, "value(y)": 1 / 50}
    for (part, term), values in days.items():
        values /= units.get(term, 50 if part == "y" else 1)
    for name in years:
        # Both are chains, so the batches of each give its own error.
        both = np.reshape([years[name], days[name]], (2, posteriors.BATCHES, -1))
        for feature in (both, abs(both - both.mean())):
            assert abs(stats.ttest_ind(*feature.mean(2)).statistic) < posteriors.LIMIT, name


def test_a_seed_repeats_the_draws_on_any_number_of_cores(monkeypatch):
    tables = cohorts.straight_lines(100, 4)
    monkeypatch.setattr(threads, "cores", lambda: 1)
    first = sample_lines(*tables, draws=20)
    monkeypatch.setattr(threads, "cores", lambda: 3)
    again, other = (sample_lines(*tables, draws=20, seed=first.seed + step) for step in (0, 1))
    np.testing.assert_equal(again.draws, first.draws)
    assert not np.isin(other.draws["y"]["t"], first.draws["y"]["t"]).any()


@pytest.mark.parametrize(("count", "draws"), [(1, 8), (3, 47)])
def test_draws_and_chains_are_as_asked_whatever_the_diagnostics(count, draws):
    posterior = sample_conjugate(chains=count, draws=draws, seed=11)
    assert {values.shape for values in named(posterior).values()} == {(count, draws)}
    assert posterior.summary()["ess_bulk"].min() < 400


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 0}, "draws"),
        ({"draws": 100.5}, "draws"),
        ({"chains": 0}, "chains"),
        ({"chains": None}, "chains"),
        ({"chains": True}, "chains"),
        ({"seed": -1}, "seed"),
        ({"seed": "1"}, "seed"),
        ({"method": "nut"}, "'nuts'"),
        ({"prior_only": "yes"}, "prior_only"),
        ({"max_time": 0}, "max_time"),
        ({"chain": 2}, "'chains'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(jm.ModelError, match=message):
        sample_conjugate(**options)


def diverge_above(monkeypatch, largest):
    """Report a divergence from every transition whose step is above `largest`."""
    receive = Spread.receive

    def with_divergences(self, tree):
        block = receive(self, tree)
        records = np.array(block.records)
        statistic(records, "diverging")[:] += statistic(records, "step_size") > largest
        return dataclasses.replace(block, records=records)

    monkeypatch.setattr(Spread, "receive", with_divergences)


def test_divergences_shrink_the_step_and_their_draws_are_not_kept(monkeypatch):
    usual = sample_conjugate(draws=500, seed=12).samples.statistics["step_size"].min()
    diverge_above(monkeypatch, 0.9 * usual)
    posterior = sample_conjugate(draws=500, seed=12)
    statistics = posterior.samples.statistics
    assert posterior.samples.restarts >= 1
    assert statistics["step_size"].max() <= 0.9 * usual
    assert statistics["diverging"].shape == (4, 500)
    assert not statistics["diverging"].any()


def test_persistent_divergences_raise_with_the_draws_so_far(monkeypatch):
    diverge_above(monkeypatch, 0)
    with pytest.raises(jm.FitError, match="diverge") as caught:
        sample_conjugate(seed=13)
    partial = caught.value.partial
    assert partial.samples.statistics["diverging"].any()
    assert np.isfinite(partial.summary()["estimate"]).all()


def check_transition_lowers(monkeypatch, model, *tables):
    class Lowered(Exception):
        pass

    def export(function, *arguments):
        assert function is advance
        leaves, structure = jax.tree.flatten(arguments)
        flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*structure.unflatten(leaves))))
        with jax.enable_x64(True):
            raise Lowered(jax.export.export(flat, platforms=("cuda", "tpu"))(*leaves))

    monkeypatch.setattr(chains, "side_by_side", lambda: True)
    monkeypatch.setattr(chains, "executable", export)
    with pytest.raises(Lowered) as caught:
        model.sample(*tables)
    (exported,) = caught.value.args
    assert exported.platforms == ("cuda", "tpu")
    assert not any(host_only in exported.mlir_module() for host_only in ("lapack", "callback"))


@pytest.mark.optimised(False)
def test_the_transition_lowers_for_cuda_and_tpu(monkeypatch):
    check_transition_lowers(monkeypatch, *late_entry_case(2.0))
