"""One table of families gives each its tests: density, tails, moments, draws, gradient and extreme values."""

import jax
import numpy as np
import pandas as pd
import pytest
from family_table import TABLE
from scipy import stats

import jmjax as jm
from jmjax.kernels.families import FAMILIES
from jmjax.kernels.links import LINKS
from jmjax.runtime.compilation import executable

PROBABILITIES = np.array([1e-6, 0.01, 0.13, 0.31, 0.52, 0.77, 0.9, 0.99, 1 - 1e-6])
every_family = pytest.mark.parametrize("name", TABLE)


def at_row(name):
    """The family, its predictors, and values from all over its range."""
    family = jm.Marker("y ~ 1", name, **TABLE[name].arguments).distribution
    each = zip(family.roles.values(), TABLE[name].values, strict=True)
    predictors = [LINKS[role.link].apply(np.array([float(value)])) for role, value in each]
    return family, predictors, family.quantile(PROBABILITIES, *predictors)


def known(family, predictors):
    return [x for role, x in zip(family.roles.values(), predictors, strict=True) if role.is_known]


def test_the_table_has_every_family():
    assert list(TABLE) == list(FAMILIES)


@every_family
def test_density_and_moments_equal_scipys(name):
    (family, predictors, y), law = at_row(name), TABLE[name].law
    assert family.allows(y, *known(family, predictors)).all()
    density = family.log_kernel(y, *predictors) + family.log_constant(y, *known(family, predictors))
    np.testing.assert_allclose(density, np.log(law.density(y)), atol=1e-9)
    np.testing.assert_allclose(family.mean(*predictors), law.moment(1), rtol=1e-7)
    np.testing.assert_allclose(family.variance(*predictors), law.moment(2) - law.moment(1) ** 2, rtol=1e-7)


@pytest.mark.parametrize("name", ["gaussian", "contaminated_normal", "quantile"])
def test_a_density_keeps_its_digits_far_from_zero(name):
    family, (location, *others), y = at_row(name)
    y = np.round(y)
    density = family.log_kernel(y + 1e12, location + 1e12, *others) + family.log_constant(y + 1e12)
    np.testing.assert_allclose(density, np.log(TABLE[name].law.density(y)), atol=1e-9)


@pytest.mark.parametrize("shape", [(0,), (3, 700)])
def test_the_host_takes_any_number_of_rows(shape):
    y, family = np.random.default_rng(0).integers(0, 10_000, shape) * 1.0, FAMILIES["poisson"]
    density = family.log_kernel(y, np.log(y + 1)) + family.log_constant(y)
    np.testing.assert_allclose(density, stats.poisson.logpmf(y, y + 1), atol=1e-9, strict=True)


@every_family
def test_draws_are_the_quantiles_of_scipys(name):
    (family, _, y), law = at_row(name), TABLE[name].law
    before = y - np.where(family.discrete | np.isin(y, family.masses), 1e-9, 0)
    assert (law.sf(y) <= (1 - PROBABILITIES) * (1 + 1e-4)).all()
    assert (1 - law.sf(before) <= PROBABILITIES * (1 + 1e-4)).all()


@pytest.mark.parametrize("name", [name for name in TABLE if not FAMILIES[name].discrete])
def test_tails_equal_scipys(name):
    (family, predictors, y), law = at_row(name), TABLE[name].law
    y = y[~np.isin(y, family.masses)]
    for side, expected in ((1.0, law.sf(y)), (-1.0, 1 - law.sf(y))):
        np.testing.assert_allclose(np.exp(family.log_tail(y, side, *predictors)), expected, rtol=2e-6)


def _with_gradient(family, y, predictors):
    def each(predictors):
        tail = 0 if family.discrete else family.log_tail(y[4], -1.0, *predictors)
        return family.log_kernel(y[:, None], *predictors).sum(0) + tail

    value, pull_back = jax.vjp(each, predictors)
    return value, pull_back(1 + 0 * value)[0]


@every_family
def test_the_gradient_equals_differences_and_stays_finite_far_out(name):
    family, predictors, y = at_row(name)
    unknown = np.array([not role.is_known for role in family.roles.values()])
    steps = np.eye(len(unknown))[:, unknown]
    far = np.hstack([8 * steps, 60 * steps[:, :1]])
    points = np.array(predictors) + np.hstack([0 * steps[:, :1], 1e-5 * steps, -1e-5 * steps, far, -far])
    arguments = (family, y, list(points))
    with jax.enable_x64(True):
        value, gradient = map(np.array, executable(_with_gradient, *arguments)(*jax.tree.leaves(arguments)))
    up, down = value[1 : 1 + 2 * unknown.sum()].reshape(2, -1)
    np.testing.assert_allclose(gradient[unknown, 0], (up - down) / 2e-5, rtol=1e-5, atol=1e-6)
    tail = 0 if family.discrete else family.log_tail(y[4], -1.0, *predictors)
    np.testing.assert_allclose(value[0], family.log_kernel(y, *predictors).sum() + tail, rtol=1e-10)
    assert np.isfinite(value).all()
    assert np.isfinite(gradient).all()


class Gumbel(jm.Family):
    parameters = {"mode": "identity", "spread": jm.Parameter("log", is_scale=True)}  # noqa: RUF012

    def distribution(self, mode, spread):
        from numpyro import distributions

        return distributions.Gumbel(mode, spread)


def test_a_users_family_is_simulated_fitted_and_saved_by_its_name(tmp_path):
    with pytest.raises(jm.ModelError, match=r"jm\.register"):
        jm.Marker("y ~ 1", "extreme")
    jm.register("extreme", Gumbel)
    model = jm.JointModel({"y": jm.Marker("y ~ 1", "extreme")}, time="t")
    visits = model.simulate({"y": {"Intercept": 2, "spread": 3}}, 100, visit_times=range(4), seed=1)[0]
    model.fit(visits).save(tmp_path / "fit.jmjax")
    estimates = jm.load(tmp_path / "fit.jmjax").summary()["estimate"]
    np.testing.assert_allclose(estimates, stats.gumbel_r.fit(visits["y"]), atol=0.005)
    np.testing.assert_allclose(estimates, [2, 3], atol=0.4)


def test_a_users_quantiles_may_be_scipys():
    from numpyro import distributions

    class Law(distributions.Gumbel):
        def icdf(self, q):
            return stats.gumbel_r.ppf(q)

    family = type("Own", (Gumbel,), {"distribution": lambda self, *values: Law(*values)})()
    drawn = family.draw(PROBABILITIES, np.zeros(()), np.zeros(()))
    np.testing.assert_array_equal(drawn, stats.gumbel_r.ppf(PROBABILITIES))


class Unordered(Gumbel):
    def distribution(self, mode, spread):
        from numpyro import distributions

        return type("Bare", (distributions.Gumbel,), {"icdf": distributions.Distribution.icdf})(mode, spread)


def test_a_family_with_no_quantiles_is_simulated_and_fitted_but_has_no_residuals_at_a_limit():
    jm.register("unordered", Unordered)
    model = jm.JointModel({"y": jm.Marker("y ~ 1", "unordered", lower_limit=0.5)}, time="t")
    visits = model.simulate({"y": {"Intercept": 2, "spread": 3}}, 100, visit_times=range(4), seed=1)[0]
    fit = model.fit(visits)
    np.testing.assert_allclose(fit.summary()["estimate"], [2, 3], atol=0.4)
    with pytest.raises(jm.ModelError, match="icdf, which that of Unordered lacks"):
        fit.marker_residuals(visits)


@pytest.mark.parametrize(
    ("family", "values", "arguments", "message"),
    [
        ("gamma", [0, 1, 2, 3], {}, "above 0"),
        ("beta", [0.2, 1, 0.4, 0.3], {}, "neither of them"),
        ("binomial", [1, 2, 3, 4], {"trials": 3}, "from 0 to its trials"),
        ("hurdle_gamma", [1, 2, 3, 4], {}, "needs values of 0"),
    ],
)
def test_values_that_do_not_suit_a_family_are_refused(family, values, arguments, message):
    model = jm.JointModel({"y": jm.Marker("y ~ 1", family, **arguments)}, time="t")
    with pytest.raises(jm.DataError, match=message):
        model.fit(pd.DataFrame({"id": range(4), "t": 0, "y": values}))


def test_a_family_at_its_limit_is_labelled_and_gives_the_simpler_fit():
    visits = pd.DataFrame({"id": range(60), "t": 0, "y": [2, 3, 4] * 20})
    fit = jm.JointModel({"y": jm.Marker("y ~ 1", "negative_binomial")}, time="t").fit(visits)
    assert fit.boundary == {("y", "shape"): "at or near a limit of the family"}
    assert fit.log_likelihood == pytest.approx(stats.poisson.logpmf(visits["y"], 3).sum(), abs=1e-3)
    assert fit.summary()["std_error"][0] == pytest.approx(180**-0.5, rel=1e-3)
