"""What the priors are: their density and their draws against SciPy, and how they are written."""

import pickle

import cohorts
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.infer.priors.assign import build_prior
from jmjax.infer.priors.coordinates import Coordinates
from jmjax.infer.start import Start

VISITS, SUBJECTS = cohorts.straight_lines(150, 21)
SUBJECTS = SUBJECTS.assign(
    z=np.random.default_rng(1).normal(50, 10, 150), grade=np.resize(["a", "b", "c+"], 150)
)
STRUCTURES = {
    "full": {},
    "blocks": {"covariance": "blocks"},
    "factor": {"covariance": "factor", "rank": 1},
}
BOUNDED = {
    "y": {"t": "Uniform(2, 3)", "sigma": "Uniform(0, 0.3)"},
    "death": {"x": "HalfNormal(1)", "shape": "Uniform(1.5, 4)", "Intercept": "Uniform(-9, -3)"},
    "ranef": {"sd(y:t)": "Uniform(0.5, 2)"},
}
# For each of some dozens of seeded tests of fit.
LEVEL = 1e-3


def lines(priors, hazard="x + z + value(y)", baseline="weibull"):
    return jm.JointModel.from_dict(cohorts.straight_line_model(hazard, baseline) | {"priors": priors})


def two_markers(priors, **options):
    markers = {name: jm.Marker(f"{name} ~ t + (t | id)") for name in "yv"}
    death = jm.Event("Surv(stop, cause > 0) ~ x", baseline="weibull")
    return jm.JointModel(markers, {"death": death}, time="t", priors=priors, **options)


def hazard_alone(priors, formula="x + z", baseline="exponential", **options):
    death = jm.Event(f"Surv(stop, dead) ~ {formula}", baseline=baseline, **options)
    return jm.JointModel(events={"death": death}, priors=priors and {"death": priors})


def prior_draws(model, *tables):
    """`{(part, term): draws}`, with the hyperparameters too."""
    drawn = model.sample(*(tables or (VISITS, SUBJECTS)), prior_only=True, chains=1, draws=4000, seed=1)
    terms = {(part, term): values for part, own in drawn.draws.items() for term, values in own.items()}
    return {name: values[0] for name, values in (terms | drawn.hyperparameters).items()}


def assert_follows(draws, distribution):
    assert stats.kstest(draws, distribution.cdf).pvalue > LEVEL


def assert_density(bound, log_density, spread=2.0):
    """`log_prior` is `log_density` plus a constant."""
    with jax.enable_x64(True):
        vectors = np.random.default_rng(0).normal(0, spread, (5, len(bound.unconstrain(bound.initial))))
        points = [jax.tree.map(float, bound.constrain(vector)) for vector in vectors]
        gaps = [float(bound.log_prior(point)) - log_density(point) for point in points]
    np.testing.assert_allclose(gaps, gaps[0], atol=1e-6, rtol=0)
    assert np.isfinite(gaps).all()


def zellner(columns, mean, unit):
    design = np.column_stack([np.ones(len(columns)), columns])
    covariance = (2.5 * unit) ** 2 * np.linalg.inv(design.T @ design / len(design))
    return stats.multivariate_normal(mean * np.eye(len(covariance))[0], covariance)


def test_the_defaults_are_as_documented():
    unit, log_rate = VISITS["y"].std(ddof=0), np.log(SUBJECTS["dead"].sum() / SUBJECTS["stop"].sum())
    fixed, hazard = zellner(VISITS["t"], VISITS["y"].mean(), unit), zellner(SUBJECTS[["x", "z"]], log_rate, 1)
    sds = stats.halfnorm(0, np.sqrt(np.diag(fixed.cov)))

    def log_density(point):
        y, death, ranef = point["y"], point["death"], point["ranef"]
        return (
            fixed.logpdf([y["Intercept"], y["t"]])
            + stats.halfnorm(0, 2.5 * unit).logpdf(y["sigma"])
            + hazard.logpdf([death["Intercept"], death["x"], death["z"]])
            + sds.logpdf([ranef["sd(y:Intercept)"], ranef["sd(y:t)"]]).sum()
            + stats.beta(2, 2, -1, 2).logpdf(ranef["cor(y:Intercept,y:t)"])
        )

    model = lines("default", "x + z", "exponential")
    assert_density(model.bind(VISITS, SUBJECTS), log_density)
    draws = prior_draws(model)
    for part, terms, normal in [("y", ["Intercept", "t"], fixed), ("death", ["Intercept", "x", "z"], hazard)]:
        centred = np.array([draws[part, term] for term in terms]) - normal.mean[:, None]
        assert_follows((centred * np.linalg.solve(normal.cov, centred)).sum(0), stats.chi2(len(terms)))
    assert_follows(draws["y", "sigma"], stats.halfnorm(0, 2.5 * unit))
    assert_follows(draws["ranef", "sd(y:t)"], stats.halfnorm(0, fixed.cov[1, 1] ** 0.5))


def test_own_priors_have_their_density_and_their_draws():
    # Made while float64 is off, as users will.
    stated = {
        ("y", "Intercept"): (dist.StudentT(3, 1.1, 0.7), stats.t(3, 1.1, 0.7)),
        ("y", "t"): (dist.TruncatedNormal(0.1, 0.3, low=-0.2), stats.truncnorm(-1, np.inf, 0.1, 0.3)),
        ("y", "sigma"): ("InverseGamma(3, 0.9)", stats.invgamma(3, scale=0.9)),
        ("death", "Intercept"): ("Normal(-3, 0.4)", stats.norm(-3, 0.4)),
        ("death", "shape"): ("gamma(4, rate=3)", stats.gamma(4, scale=1 / 3)),
        ("death", "x"): (dist.Uniform(0.3, 0.9), stats.uniform(0.3, 0.6)),
        ("death", "z"): ("Laplace(0.01, 0.02)", stats.laplace(0.01, 0.02)),
        ("death", "value(y)"): ("dist.Cauchy(0, 2.5)", stats.cauchy(0, 2.5)),
        ("ranef", "sd(y:Intercept)"): ("half_cauchy(0.3)", stats.halfcauchy(0, 0.3)),
        ("ranef", "sd(y:t)"): (dist.Normal(-2.5, 1), stats.truncnorm(2.5, np.inf, -2.5, 1)),
        ("ranef", "cor(y:Intercept,y:t)"): (dist.LKJ(2, 3.5), stats.beta(3.5, 3.5, -1, 2)),
    }
    priors = {}
    for (part, term), (prior, _) in stated.items():
        priors.setdefault(part, {})[term] = prior
    model = pickle.loads(pickle.dumps(lines(priors)))
    for text in ["'x': Uniform(low=0.3, high=0.9)", "'shape': Gamma(4, rate=3)", "LKJ(concentration=3.5)"]:
        assert text in repr(model)

    assert_density(
        model.bind(VISITS, SUBJECTS),
        lambda point: sum(truth.logpdf(point[part][term]) for (part, term), (_, truth) in stated.items()),
    )
    draws = prior_draws(model)
    for name, (_, truth) in stated.items():
        assert_follows(draws[name], truth)


def test_vague_priors_give_finite_draws():
    vague = {"y": {"sigma": "Gamma(0.001, 0.001)"}, "ranef": {"sd(*)": "InverseGamma(0.001, 0.001)"}}
    assert np.isfinite(list(prior_draws(lines(vague)).values())).all()


@pytest.mark.parametrize(("structure", "size"), [("full", 4), ("blocks", 2), ("factor", 1)])
def test_lkj(structure, size):
    model = two_markers({"ranef": {"cor": "LKJ(3)"}}, **STRUCTURES[structure])
    bound = model.bind(*cohorts.awkward())
    joint = [term for term in bound.initial["ranef"] if not term.startswith("sd")]

    def log_density(ranef):
        if structure == "factor":
            return 2 * sum(np.log(1 - ranef[term] ** 2) for term in joint if term.startswith("loading"))
        upper = np.array([[ranef.get(f"cor({a},{b})", 0) for a in bound.effects] for b in bound.effects])
        return 2 * np.linalg.slogdet(np.eye(4) + upper + upper.T)[1]

    gaps = []
    for values in np.random.default_rng(0).uniform(-0.3, 0.3, (4, len(joint))):
        ranef = bound.initial["ranef"] | dict(zip(joint, values, strict=True))
        with jax.enable_x64(True):
            gaps.append(float(bound.log_prior(bound.initial | {"ranef": ranef})) - log_density(ranef))
    np.testing.assert_allclose(gaps, gaps[0], atol=1e-9)

    draws, shape = prior_draws(model, *cohorts.awkward()), 2 + max(size, 2) / 2
    # The first loading is positive by convention.
    for term in joint[-3:] if structure == "factor" else joint:
        assert_follows(draws["ranef", term], stats.beta(shape, shape, -1, 2))


@pytest.mark.parametrize("structure", ["full", "blocks", "factor"])
def test_log_jacobian_is_that_of_constrain(structure):
    bound = two_markers(BOUNDED, **STRUCTURES[structure]).bind(*cohorts.awkward())

    def free_terms(vector):
        nested = bound.constrain(vector)
        skipped = "cor(" if structure == "factor" else "loading("
        return jax.numpy.array([v for own in nested.values() for t, v in own.items() if skipped not in t])

    with jax.enable_x64(True):
        start = np.asarray(bound.unconstrain(bound.initial))
        np.testing.assert_allclose(start, 0, atol=1e-8)
        jacobian, gaps = jax.jit(jax.jacfwd(free_terms)), []
        for vector in np.random.default_rng(0).normal(0, 1, (5, len(start))):
            gaps.append(np.linalg.slogdet(jacobian(vector))[1] - float(bound.log_jacobian(vector)))
            assert np.isfinite(bound.log_prior(bound.constrain(vector)))
            np.testing.assert_allclose(bound.unconstrain(bound.constrain(vector)), vector, atol=1e-6)
    np.testing.assert_allclose(gaps, gaps[0], atol=1e-8)


@pytest.mark.parametrize("structure", ["full", "factor"])
def test_the_samplers_coordinates_have_their_jacobian(structure):
    start = Start.of(freeze(two_markers(BOUNDED, **STRUCTURES[structure]).spec, *cohorts.awkward()))
    layout, coordinates = start.dataset.design.layout, Coordinates.of(start, build_prior(start), closed=False)
    free = layout.kinds != ("cor" if structure == "factor" else "loading")

    def terms(point):
        return layout.reporting.terms(coordinates.constrain(point)[0], orient=False)[free]

    both = jax.jit(lambda point: (jax.jacfwd(terms)(point), coordinates.constrain(point)[1]))
    with jax.enable_x64(True):
        found = map(both, np.random.default_rng(0).normal(0, 1, (5, layout.size)))
        gaps = [np.linalg.slogdet(jacobian)[1] - float(claimed) for jacobian, claimed in found]
    np.testing.assert_allclose(gaps, gaps[0], atol=1e-8)


def averaged(log_given, strength):
    """The log of a density's mean over the distribution of its strength."""
    grid = np.linspace(-25, 25, 4001)
    weights = np.exp(log_given(np.exp(grid)[:, None]).sum(1) + strength.logpdf(np.exp(grid)) + grid)
    return np.log(integrate.trapezoid(weights, grid))


def normal_given(rows):
    return lambda precision: stats.norm.logpdf(rows, 0, precision**-0.5)


def laplace_given(rows):
    return lambda rate: stats.laplace.logpdf(rows, 0, 1 / rate)


@pytest.mark.parametrize(
    ("prior", "log_density"),
    [
        (jm.Ridge(0.3), lambda rows: stats.norm(0, 0.3).logpdf(rows).sum()),
        (jm.Lasso(0.3), lambda rows: stats.laplace(0, 0.3).logpdf(rows).sum()),
        (jm.Ridge(), lambda rows: averaged(normal_given(rows), stats.gamma(0.5, scale=200))),
        (jm.Lasso(), lambda rows: averaged(laplace_given(rows), stats.gamma(1, scale=10))),
    ],
    ids=["fixed ridge", "fixed lasso", "ridge", "lasso"],
)
def test_shrinkage_is_on_effects_per_standard_deviation(prior, log_density):
    bound = hazard_alone({"*": prior, "Intercept": "Flat"}).bind(subjects=SUBJECTS)
    assert_density(bound, lambda p: log_density([p["death"][name] * SUBJECTS[name].std() for name in "xz"]))


def test_a_pspline_is_averaged_over_its_penalty():
    def log_prior(log_hazards):
        with jax.enable_x64(True):
            return float(bound.log_prior({"death": dict(zip(terms, log_hazards, strict=True))}))

    bound = hazard_alone(None, "1", "pspline", knots=[1, 2, 3, 4]).bind(subjects=SUBJECTS)
    terms, points = list(bound.initial["death"]), np.random.default_rng(0).normal(0, 0.1, (4, 8))
    # The size of its rows is read from the density itself, at a bend so slight that it is quadratic.
    for point in points:
        roughness = (log_prior(0 * point) - log_prior(1e-5 * point)) * 1e10 * 2 * 0.005 / 4
        rows = np.full(6, np.sqrt(roughness / 6))
        truth = [averaged(normal_given(size * rows), stats.gamma(1, scale=200)) for size in (0, 1)]
        assert log_prior(point) - log_prior(0 * point) == pytest.approx(truth[1] - truth[0], rel=1e-5)


def test_draws_of_shrunk_terms():
    rng, count, events = np.random.default_rng(0), 20_000, SUBJECTS["dead"].sum()
    local = abs(rng.standard_cauchy(count) * rng.standard_cauchy(count)) * 0.5 / 1.5 / events**0.5
    slab = stats.invgamma(2, scale=2 * 0.7**2).rvs(count, random_state=rng)
    truths = {
        jm.Ridge(): 0.1 * rng.standard_cauchy(count),
        jm.Lasso(0.3): rng.laplace(0, 0.3, count),
        jm.Lasso(): rng.laplace(size=count) / rng.exponential(10, count),
        jm.Horseshoe(0.5, 0.7): rng.normal(0, np.sqrt(slab * local**2 / (slab + local**2))),
    }
    for prior, truth in truths.items():
        draws = prior_draws(hazard_alone({"x + z": prior}), None, SUBJECTS)
        assert stats.ks_2samp(draws["death", "z"] * SUBJECTS["z"].std(), truth).pvalue > LEVEL
    draws = prior_draws(hazard_alone({"smoothing": "Gamma(3, 0.1)"}, "x", "pspline"), None, SUBJECTS)
    assert_follows(draws["death", "smoothing"], stats.gamma(3, scale=10))


@pytest.mark.parametrize("baseline", ["weibull", "pspline"])
def test_default_draws_are_free_of_units(baseline):
    """Days for years, a marker in another unit, a covariate moved and stretched, another reference level."""

    def comparable(visits, subjects, reference):
        model = lines("default", f"z + C(grade, reference='{reference}') + value(y)", baseline)
        return {term: values for (_, term), values in prior_draws(model, visits, subjects).items()}

    before = comparable(VISITS, SUBJECTS, "a")
    after = comparable(
        VISITS.assign(t=365 * VISITS["t"], y=1000 * VISITS["y"] + 77),
        SUBJECTS.assign(stop=365 * SUBJECTS["stop"], z=SUBJECTS["z"] / 10 - 30),
        "b",
    )
    factors = {"t": 1000 / 365, "sigma": 1000, "z": 10, "value(y)": 1e-3, "sd(y:t)": 1000 / 365}
    for term, factor in factors.items():
        assert stats.ks_2samp(before[term], after[term] / factor, method="asymp").pvalue > LEVEL, term
    (two,), (one,) = ([v for t, v in d.items() if k in t] for d, k in [(before, "[T.b]"), (after, "[T.a]")])
    assert stats.ks_2samp(two, -one, method="asymp").pvalue > LEVEL


@pytest.mark.parametrize(
    ("priors", "expected"),
    [
        ({"value(*)": 1}, {"value(y)": 1}),
        ({"x + z": 1, ("value(y)",): 2}, {"x": 1, "z": 1, "value(y)": 2}),
        ({"x+I(x * z + 1)": 1}, {"x": 1, "I(x * z + 1)": 1}),
        ({"grade": 1}, {"grade[T.b]": 1, "grade[T.c+]": 1}),
        ({"grade[*]": 1, "x + grade[T.c+]": 2}, {"grade[T.b]": 1, "grade[T.c+]": 2, "x": 2}),
        ({"I(*)": 1, "I(x * z + 1)": 2}, {"I(x * z + 1)": 2}),
        ({"v*": 1, ("value(y)", "g*b]"): 2}, {"value(y)": 2, "grade[T.b]": 2}),
    ],
)
def test_keys_pick_terms(priors, expected):
    """Each prior is a narrow range far from the data, which the starting values must lie in."""
    ranges = {key: f"Uniform({mark}, {mark + 0.001})" for key, mark in priors.items()}
    bound = lines({"death": ranges}, "x + z + grade + I(x * z + 1) + value(y)").bind(VISITS, SUBJECTS)
    starts = bound.initial["death"]
    assert {term: int(starts[term]) for term in list(starts)[2:] if starts[term]} == expected


@pytest.mark.quick
@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ("defaults", "must be 'default'"),
        ({"death": "Normal(0, 1)"}, "a mapping such as"),
        ({"deaths": {"x": "Normal(0, 1)"}}, "Did you mean 'death'"),
        ({"death": {"valu(y)": "Normal(0, 1)"}}, r"Did you mean 'value\(y\)'"),
        ({"death": {"slope(*)": "Normal(0, 1)"}}, r"slope\(\*\)"),
        ({"death": {(): "Normal(0, 1)"}}, "Name the terms"),
        ({"death": {3: "Normal(0, 1)"}}, "Name the terms"),
        ({"death": {"x": "Norml(0, 1)"}}, "Did you mean 'Normal'"),
        ({"death": {"x": "Normal(0, -1)"}}, "wrong arguments"),
        ({"death": {"x": "Normal(0, sd=1)"}}, "wrong arguments"),
        ({"death": {"x": "Uniform(2, 1)"}}, "wrong arguments|range of values"),
        ({"death": {"x": "Flat(1)"}}, "no arguments"),
        ({"death": {"x": "Normal(0, len('a'))"}}, "a name and numbers"),
        ({"death": {"x": "Normal(0, 1).mean"}}, "a name and numbers"),
        ({"death": {"x": "Normal(0, 1e999)"}}, "a name and numbers"),
        ({"death": {"x": "Ridge(0)"}}, "above 0"),
        ({"death": {"x": 1.0}}, "NumPyro distribution"),
        ({"death": {"x": stats.norm()}}, "NumPyro distribution"),
        ({"death": {"x": dist.Poisson(1.0)}}, "continuous"),
        ({"death": {"x": dist.Delta(1.0)}}, "continuous"),
        ({"death": {"x": dist.Normal(np.zeros(2))}}, "one number"),
        ({"death": {"x": "Normal(0, 1)", "x + z": "Ridge"}}, "x already has one"),
        ({"death": {"*": "Ridge", "value(*)": "Lasso"}}, r"value\(y\) already has one"),
        ({"death": {"x + shape": "Ridge"}}, "not shape"),
        ({"death": {"x + z": "Horseshoe(2)"}}, "below its 2 terms"),
        ({"death": {"x": "LKJ(2)"}}, "for correlations"),
        ({"y": {"sigma": "Uniform(-2, -1)"}}, "above 0"),
        ({"ranef": {"cor(*)": "Normal(0, 1)"}}, "share one prior"),
        ({"ranef": {"sd(*)": "LKJ(2)"}}, "share one prior"),
    ],
)
def test_wrong_priors_are_refused(priors, message):
    with pytest.raises(jm.ModelError, match=message):
        lines(priors).bind(VISITS, SUBJECTS)


def test_priors_that_do_not_fit_the_model_or_the_call_are_refused():
    with pytest.raises(jm.ModelError, match="no correlations"):
        two_markers({"ranef": {"cor": "LKJ(2)"}}, covariance="diagonal").bind(*cohorts.awkward())
    for priors, message in [
        ({"log_hazard[2]": "Normal(0, 1)"}, "P-spline"),
        ({"smoothing": "Ridge"}, "Gamma"),
    ]:
        with pytest.raises(jm.ModelError, match=message):
            hazard_alone(priors, "x", "pspline").bind(subjects=SUBJECTS)
    with pytest.raises(jm.ModelError, match="flat"):
        prior_draws(lines({"death": {"x": "Flat"}}))
