"""What a posterior reports, against an exact one and ArviZ."""

import pickle

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy import signal, stats
from scipy.special import logsumexp, softmax

import jmjax as jm
from jmjax.infer.sampling.diagnostics import Diagnostics
from jmjax.infer.sampling.smoothed import smooth

pytestmark = [pytest.mark.optimised, pytest.mark.filterwarnings(r"ignore:\s*ArviZ is undergoing")]

# A name that a tree would read as a path, and ids that are not their own positions.
PART, ODD_ONE = "y/ml", "s 007"
PRIOR_MEAN, PRIOR_SD = 1.5, 0.2
LEVELS = jm.JointModel(
    {PART: jm.Marker("y ~ 1 + (1 | id)")},
    time="t",
    priors={
        PART: {"Intercept": f"Normal({PRIOR_MEAN}, {PRIOR_SD})", "sigma": "HalfNormal(2)"},
        "ranef": {"sd(*)": "HalfNormal(2)"},
    },
)


def draw_levels(count, seed):
    rng = np.random.default_rng(seed)
    subject = np.repeat(np.arange(count), rng.integers(2, 6, count))
    level = rng.normal(1, 0.8, count)
    level[7 % count] = 3.5
    y = level[subject] + rng.normal(0, 0.5, len(subject))
    return pd.DataFrame({"id": [f"s {k:03}" for k in subject], "t": rng.uniform(size=len(y)), "y": y})


class Exact:
    """The posterior of `LEVELS` on a grid of its three parameters, in the order of `summary()`."""

    def __init__(self, visits):
        axes = np.linspace(0.5, 2, 31), np.linspace(0.3, 0.8, 31), np.linspace(0.35, 1.7, 31)
        self.points = np.stack(np.meshgrid(*axes), -1).reshape(-1, 3)
        mean, sigma, sd = self.points.T
        self.log_prior = stats.norm.logpdf(mean, PRIOR_MEAN, PRIOR_SD) - (sigma**2 + sd**2) / 8
        self.each = self.log_likelihoods(visits, self.points)
        self.weights = softmax(self.log_prior + self.each.sum(0))
        self.mean = self.weights @ self.points
        self.covariance = np.cov(self.points.T, aweights=self.weights, ddof=0)
        self.sd = np.sqrt(np.diag(self.covariance))

    @staticmethod
    def log_likelihoods(visits, points):
        (mean, sigma, sd), y = points.T, visits.groupby("id")["y"]
        n, average, spread = (column.to_numpy()[:, None] for column in (y.size(), y.mean(), y.var(ddof=0)))
        within = -(n - 1) / 2 * np.log(2 * np.pi * sigma**2) - n * spread / (2 * sigma**2) - np.log(n) / 2
        return within + stats.norm.logpdf(average, mean, np.sqrt(sd**2 + sigma**2 / n))

    def effects(self, visits):
        (mean, sigma, sd), y = self.points.T, visits.groupby("id")["y"]
        n, average = y.size().to_numpy()[:, None], y.mean().to_numpy()[:, None]
        return (average - mean) * sd**2 / (sd**2 + sigma**2 / n) @ self.weights


def flat(posterior):
    return np.column_stack(
        [posterior.draws[r.part][r.term].ravel() for r in posterior.summary().itertuples()]
    )


@pytest.fixture(scope="module")
def visits():
    return draw_levels(40, 0)


@pytest.fixture(scope="module")
def exact(visits):
    return Exact(visits)


@pytest.fixture(scope="module")
def nuts(visits):
    return LEVELS.sample(visits, draws=1000, seed=1)


@pytest.fixture(scope="module")
def laplace(visits):
    return LEVELS.sample(visits, method="laplace", draws=4000, seed=1)


@pytest.fixture(params=["nuts", "laplace"])
def posterior(request):
    return request.getfixturevalue(request.param)


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(1, 8), (1, 203), (2, 9), (4, 11), (4, 300)])
@pytest.mark.parametrize("tied", [False, True])
def test_diagnostics_are_those_of_arviz(shape, tied):
    import arviz

    noise = np.random.default_rng(0).standard_normal((20, *shape))
    series = np.concatenate([signal.lfilter([1], [1, -memory], noise) for memory in (-0.7, 0, 0.95)])
    series = (2 * series).round() if tied else series
    found = Diagnostics.of(np.moveaxis(series, 0, -1))
    np.testing.assert_allclose(found.ess_bulk, [arviz.ess(x, method="bulk") for x in series])
    tails = [arviz.ess(x, method="tail", prob=(0.05, 0.95)) for x in series]
    np.testing.assert_allclose(found.ess_tail, tails)
    if shape[0] > 1:
        np.testing.assert_allclose(found.r_hat, [arviz.rhat(x) for x in series])


def test_chains_that_never_move_do_not_pass():
    assert Diagnostics.of(np.ones((4, 500, 1))).shortfall > 1


def test_pareto_k_tells_equal_weights_from_one_that_swamps_the_rest():
    z = np.random.default_rng(0).standard_normal(4000)
    _, shapes = smooth(np.array([0 * z, 1e-17 * z, 2000 * z**2, 0.4 * z**2]))
    assert list(shapes[:3]) == [0, 0, np.inf]
    assert shapes[3] == pytest.approx(0.75, abs=0.4)


def test_summaries_are_of_the_draws_and_near_the_exact_posterior(posterior, exact):
    table, draws = posterior.summary(0.8), flat(posterior)
    np.testing.assert_allclose(table["estimate"], draws.mean(0))
    np.testing.assert_allclose(table[["lower", "upper"]].T, np.quantile(draws, [0.1, 0.9], 0))
    np.testing.assert_allclose(posterior.covariance(), np.cov(draws.T))
    np.testing.assert_allclose(posterior.random_effects_covariance(), np.mean(draws[:, 2] ** 2))
    assert posterior.parameters[PART]["sigma"] == pytest.approx(draws[:, 1].mean())
    np.testing.assert_allclose((table["estimate"] - exact.mean) / exact.sd, 0, atol=0.15)
    np.testing.assert_allclose(table["std_error"], exact.sd, rtol=0.12)
    assert posterior.hazard_ratios().empty and posterior.hyperparameters == {}


def test_random_effects_average_over_the_parameters(nuts, exact, visits):
    new = draw_levels(3, 5).assign(id=lambda table: "new " + table["id"])
    for table, effects in ((visits, nuts.random_effects()), (new, nuts.random_effects(new[::-1]))):
        found = effects.set_index("id").loc[table["id"].unique(), f"{PART}:Intercept"]
        np.testing.assert_allclose(found, exact.effects(table), atol=0.03)


def test_loo_is_exact_leave_one_out(posterior, exact):
    left_out, loo = -logsumexp(-exact.each, 1, exact.weights), posterior.loo()
    np.testing.assert_allclose(loo.pointwise, left_out, atol=0.2)
    assert loo.elpd == pytest.approx(left_out.sum(), abs=0.35)
    assert loo.std_error == pytest.approx(left_out.std() * 40**0.5, rel=0.03)
    fitted = logsumexp(exact.each, 1, exact.weights).sum()
    assert loo.effective_parameters == pytest.approx(fitted - left_out.sum(), abs=0.35)
    assert f"PSIS-LOO {-2 * loo.elpd:.2f}" in str(loo)


def test_waic_dic_and_the_log_likelihood_follow_their_definitions(posterior, visits):
    draws = flat(posterior)
    each, at_mean = (Exact.log_likelihoods(visits, at) for at in (draws, draws.mean(0, keepdims=True)))
    waic = logsumexp(each, 1, 1 / len(draws)) - each.var(1, ddof=1)
    np.testing.assert_allclose(posterior.waic().pointwise, waic)
    assert posterior.waic().unreliable == (each.var(1, ddof=1) > 0.4).sum()
    assert posterior.log_likelihood == pytest.approx(at_mean.sum())
    assert posterior.dic().deviance == pytest.approx(2 * at_mean.sum() - 4 * each.sum(0).mean())
    assert posterior.aic == pytest.approx(posterior.dic().deviance)


def test_influence_is_what_leaving_a_subject_out_does(nuts, exact):
    table = nuts.influence()
    without = softmax(np.log(exact.weights) - exact.each, 1)
    divergence = np.log(exact.weights / without) @ exact.weights
    np.testing.assert_allclose(table["divergence"], divergence, rtol=0.35, atol=0.005)
    shifts = (without @ exact.points - exact.mean) / exact.sd
    moved = pd.Index(nuts.summary()["term"]).get_indexer(table["term"])
    np.testing.assert_allclose(table["shift"], shifts[np.arange(40), moved], rtol=0.3, atol=0.02)
    np.testing.assert_allclose(table["shift"].abs(), abs(shifts).max(1), rtol=0.3, atol=0.02)
    assert list(table["part"]) == list(nuts.summary()["part"][moved])
    assert ODD_ONE in set(table.nlargest(2, "divergence")["id"])


def test_prior_sensitivity_predicts_the_posterior_under_a_scaled_prior(nuts, exact):
    table = nuts.prior_sensitivity(1.5)
    for column, power in (("weaker", 1 / 1.5), ("stronger", 1.5)):
        moved = softmax(power * exact.log_prior + exact.each.sum(0)) @ exact.points - exact.mean
        np.testing.assert_allclose((table[column] - table["estimate"] - moved) / exact.sd, 0, atol=0.07)
        assert abs(moved[0]) > 0.15 * exact.sd[0]
    assert list(table["diagnosis"][:2]) == ["prior-data conflict", ""]
    with pytest.raises(jm.ModelError, match="power"):
        nuts.prior_sensitivity(0.8)


@pytest.mark.quick
def test_arviz_reads_the_tree(nuts):
    import arviz

    tree, table, loo = nuts.to_datatree(), nuts.summary(), nuts.loo()
    assert list(tree["log_likelihood"]["subject"]) == list(loo.pointwise.index)
    # Before 1.0, ArviZ had a container of its own.
    data = arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree
    theirs = arviz.summary(data, round_to="none")
    assert list(theirs.index) == ["y_ml[Intercept]", "y_ml[sigma]", f"ranef[sd({PART}:Intercept)]"]
    columns = ["ess_bulk", "r_hat"]
    np.testing.assert_allclose(theirs[["mean", "sd", *columns]], table[["estimate", "std_error", *columns]])
    their_loo = arviz.loo(data, pointwise=True, reff=1.0)
    np.testing.assert_allclose(their_loo.pareto_k, nuts.influence()["pareto_k"], atol=0.1)
    assert their_loo.se == pytest.approx(loo.std_error, rel=0.02)
    if data is tree:
        assert their_loo.elpd == pytest.approx(loo.elpd, abs=0.02)
        for group in ("prior", "likelihood"):
            sensed = np.concatenate(list(arviz.psense(tree, group=group).data_vars.values()))
            np.testing.assert_allclose(sensed, nuts.prior_sensitivity()[group], rtol=0.05, atol=0.003)
    else:
        assert their_loo.elpd_loo == pytest.approx(loo.elpd, abs=0.02)


def test_a_pickled_posterior_answers_the_same(visits):
    posterior = LEVELS.sample(visits, draws=30, seed=2)
    copy = pickle.loads(pickle.dumps(posterior))
    assert str(copy) == str(posterior) and copy.seed == 2
    assert_frame_equal(copy.influence(), posterior.influence())


def test_changing_what_was_returned_changes_nothing(nuts):
    before = nuts.summary()
    nuts.draws[PART]["sigma"][:] = 0
    nuts.to_datatree(log_likelihood=False)["posterior"]["y_ml"].values[:] = 0
    assert_frame_equal(nuts.summary(), before)


def test_a_few_draws_are_labelled_and_not_reweighed(visits):
    few = LEVELS.sample(visits, draws=9, chains=1, seed=0)
    assert few.draws[PART]["sigma"].shape == (1, 9)
    assert "NOT CONVERGED" in str(few) and "R-hat" in few.problem and np.isfinite(few.log_likelihood)
    with pytest.raises(jm.ModelError, match="at least 100 draws"):
        few.loo()


def test_draws_from_the_prior_answer_nothing_about_the_data(visits):
    prior = LEVELS.sample(visits, prior_only=True, seed=0)
    intercept = prior.summary().iloc[0]
    assert [intercept["estimate"], intercept["std_error"]] == pytest.approx([PRIOR_MEAN, PRIOR_SD], abs=0.02)
    assert "PRIOR ALONE" in str(prior) and set(prior.to_datatree().children) == {"prior"}
    for ask in (prior.loo, prior.influence, prior.random_effects, lambda: prior.log_likelihood):
        with pytest.raises(jm.ModelError, match="prior alone"):
            ask()


def test_compare_pairs_subjects_by_id(nuts, visits):
    shuffled = LEVELS.sample(visits.sample(frac=1, random_state=0), seed=3)
    table = jm.compare(nuts=nuts, shuffled=shuffled).set_index("model")
    differences = shuffled.loo().pointwise - nuts.loo().pointwise
    assert sorted(table["difference"]) == pytest.approx([-abs(differences.sum()), 0])
    assert sorted(table["difference_se"]) == pytest.approx([0, differences.std(ddof=0) * 40**0.5])
    assert (table["difference_se"] < 0.5).all() and (table["difference"] > -1).all()
    assert table.loc["nuts", "waic"] == nuts.waic().deviance


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda visits: LEVELS.fit(visits), "not a mix"),
        (lambda visits: LEVELS.sample(visits, prior_only=True), "'model 2' is from the prior alone"),
        (lambda visits: LEVELS.sample(visits, draws=30, seed=0), "'model 2' did not converge"),
        (lambda visits: LEVELS.sample(visits.assign(id="x" + visits["id"]), seed=0), "other ids"),
    ],
)
def test_compare_refuses_other_kinds_of_result(nuts, visits, other, cause):
    with pytest.raises(jm.ModelError, match=cause):
        jm.compare(nuts, other(visits))
