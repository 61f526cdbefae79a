"""Traits, ordered categories, estimated links, limits, formulas for parameters, and missed measurements."""

import jax
import numpy as np
import pandas as pd
import pytest
import scales
from scipy import integrate, special, stats

import jmjax as jm
from jmjax.comparators.naive import needed_by
from jmjax.data.design import freeze
from jmjax.study.meaning import is_steady

GRADES = ["none", "mild", "bad"]
ITEMS = jm.JointModel(
    traits={"cog": jm.Trait("~ year + (year | id)")},
    markers={
        "speed": jm.Marker("log(speed) ~ value(cog)", lower_limit="least", upper_limit=6.0),
        "recall": jm.Marker("recall ~ x + value(cog)"),
        "grade": jm.Marker("grade ~ value(cog)", "ordinal", levels=GRADES, nonproportional="~ x"),
        "score": jm.Marker("score ~ value(cog)", link="beta", lower_limit=0, upper_limit=30),
        "gone": jm.Marker("missing(recall) ~ value(cog)", "bernoulli"),
    },
    events={"death": jm.Event("Surv(years, dead) ~ value(recall)", "exponential")},
    time="year",
)
ITEMS_TRUTH = {
    "cog": {"year": -0.2},
    "speed": {"Intercept": 1.0, "sigma": 0.5},
    "recall": {"Intercept": 2.0, "x": 0.3, "value(cog)": -1.2, "sigma": 0.7},
    "grade": {"Intercept": 0.8, "value(cog)": 1.5, "threshold[2]": 1.7},
    "grade.above[1]": {"x": 0.4},
    "grade.above[2]": {"x": -0.3},
    "score": {"Intercept": 0.6, "value(cog)": 0.25, "sigma": 0.15, "shape1": 1.8, "shape2": 0.8},
    "gone": {"Intercept": -1.2, "value(cog)": -0.8},
    "death": {"Intercept": -3.0, "value(recall)": 0.4},
    "ranef": {"sd(cog:Intercept)": 0.7, "sd(cog:year)": 0.2, "cor(cog:Intercept,cog:year)": 0.3},
}


def cohort(model, truth, count, seed=1):
    subjects = pd.DataFrame(
        {"id": range(count), "x": np.arange(count) % 2, "least": 1 + np.arange(count) % 3 / 4}
    )
    return model.simulate(truth, subjects, visit_times=[0, 1, 2, 3], follow_up=3.5, seed=seed)[:2]


def items_given_effects(visits, subject, first, second):
    def cog(t):
        return first + (second - 0.2) * t

    def recall(t):
        return 2 + 0.3 * subject.x - 1.2 * cog(t)

    link, density = scales.beta_link((0, 30), 1.8, 0.8), 1.0
    for row in visits.itertuples():
        trait, missed = cog(row.year), special.expit(-1.2 - 0.8 * cog(row.year))
        density *= scales.limited(np.log(row.speed), 1 + trait, 0.5, np.log(subject.least), np.log(6))
        density *= (
            missed
            if np.isnan(row.recall)
            else (1 - missed) * scales.limited(row.recall, recall(row.year), 0.7)
        )
        cuts = [-0.4 * subject.x, 1.7 + 0.3 * subject.x]
        density *= scales.ordinal(GRADES.index(row.grade), 0.8 + 1.5 * trait, cuts)
        density *= scales.limited(row.score, 0.6 + 0.25 * trait, 0.15, 0, 30, link)
    return density * scales.outcome(lambda t: -3 + 0.4 * recall(t), subject.years, subject.dead)


@pytest.fixture(scope="module")
def items():
    return cohort(ITEMS, ITEMS_TRUTH, 120)


def test_the_likelihood_of_a_traits_items_equals_brute_force(items):
    visits, subjects = items
    assert visits["score"].isin([0, 30]).any()
    assert (visits["speed"] == 6).any()
    assert visits["recall"].isna().any()
    with jax.enable_x64(True):
        found = ITEMS.bind(visits, subjects).subject_log_likelihood(ITEMS_TRUTH)
    first, second, weights = scales.grid(0.7, 0.2, 0.3)
    for subject in subjects.head(8).itertuples():
        density = items_given_effects(visits[visits["id"] == subject.id], subject, first, second)
        assert found[subject.Index] == pytest.approx(np.log(density @ weights), abs=1e-6)


def spread_given_effects(visits, subject, first, second):
    def mean(t):
        return 1 + 0.3 * t + first

    def log_sigma(t):
        return -0.5 + 0.2 * subject.x - 0.1 * t + second

    def log_hazard(t):
        return -1.5 + 0.4 * mean(t) + 0.8 * log_sigma(t)

    rows = [stats.norm.pdf(row.y, mean(row.year), np.exp(log_sigma(row.year))) for row in visits.itertuples()]
    return np.prod(rows, 0) * scales.outcome(log_hazard, subject.years, subject.dead)


def hurdle_given_effects(visits, subject, first, second):
    def rate(t):
        return np.exp(0.6 + 0.1 * t + first)

    def zero(t):
        return special.expit(-0.4 + 0.2 * t + second)

    def above(t):
        return (1 - zero(t)) / stats.poisson.sf(0, rate(t))

    def log_hazard(t):
        return -2 + 0.1 * above(t) * rate(t) - 0.5 * special.logit(zero(t))

    rows = [
        above(row.year) * stats.poisson.pmf(row.y, rate(row.year)) if row.y else zero(row.year)
        for row in visits.itertuples()
    ]
    return np.prod(rows, 0) * scales.outcome(log_hazard, subject.years, subject.dead)


def reader_given_effects(visits, subject, first, second):
    def true(t):
        return 1 - 0.3 * t + first

    def score(t):
        return 0.3 + 0.25 * true(t) + second

    link, density = scales.spline_link((0, 30), [10, 22], [2, 0.4, 1.5, 3]), 1.0
    for row in visits.itertuples():
        density *= scales.limited(row.cd4, true(row.year), 0.6)
        density *= scales.limited(row.y, score(row.year), 0.2, 0, 30, link)
    return density * scales.outcome(lambda t: -1 - 1.5 * score(t), subject.years, subject.dead)


# The markers, the hazard's terms, the parameters, and the density given two random effects.
READINGS = {
    "random sigma": (
        {"y": jm.Marker("y ~ year + (1 | id)", formulas={"sigma": "~ x + year + (1 | id)"})},
        "value(y) + value(y.sigma)",
        {
            "y": {"Intercept": 1.0, "year": 0.3},
            "y.sigma": {"Intercept": -0.5, "x": 0.2, "year": -0.1},
            "death": {"Intercept": -1.5, "value(y)": 0.4, "value(y.sigma)": 0.8},
            "ranef": {
                "sd(y:Intercept)": 0.5,
                "sd(y.sigma:Intercept)": 0.4,
                "cor(y:Intercept,y.sigma:Intercept)": 0.3,
            },
        },
        spread_given_effects,
    ),
    "random hurdle": (
        {"y": jm.Marker("y ~ year + (1 | id)", "hurdle_poisson", formulas={"zero": "~ year + (1 | id)"})},
        "expected(y) + value(y.zero)",
        {
            "y": {"Intercept": 0.6, "year": 0.1},
            "y.zero": {"Intercept": -0.4, "year": 0.2},
            "death": {"Intercept": -2.0, "expected(y)": 0.1, "value(y.zero)": -0.5},
            "ranef": {
                "sd(y:Intercept)": 0.4,
                "sd(y.zero:Intercept)": 1.1,
                "cor(y:Intercept,y.zero:Intercept)": -0.5,
            },
        },
        hurdle_given_effects,
    ),
    "I-spline link on a noisy covariate": (
        {
            "cd4": jm.Marker("cd4 ~ year + (1 | id)"),
            "y": jm.Marker(
                "y ~ value(cd4) + (1 | id)", link="ispline", lower_limit=0, upper_limit=30, knots=[10, 22]
            ),
        },
        "value(y)",
        {
            "cd4": {"Intercept": 1.0, "year": -0.3, "sigma": 0.6},
            "y": {"Intercept": 0.3, "value(cd4)": 0.25, "sigma": 0.2}
            | {"slope[2]": 2.0, "slope[3]": 0.4, "slope[4]": 1.5, "slope[5]": 3.0},
            "death": {"Intercept": -1.0, "value(y)": -1.5},
            "ranef": {"sd(cd4:Intercept)": 0.8, "sd(y:Intercept)": 0.2},
        },
        reader_given_effects,
    ),
}


@pytest.mark.parametrize("name", READINGS)
def test_the_likelihood_of_what_a_hazard_reads_equals_brute_force(name):
    markers, terms, truth, given_effects = READINGS[name]
    death = jm.Event(f"Surv(years, dead) ~ {terms}", "exponential")
    model = jm.JointModel(markers, {"death": death}, time="year")
    visits, subjects = cohort(model, truth, 16)
    assert 4 < subjects["dead"].sum() < 14
    assert name == "random sigma" or (visits["y"] == 0).any()
    with jax.enable_x64(True):
        found = model.bind(visits, subjects).subject_log_likelihood(truth)
    *effects, weights = scales.grid(*[*truth["ranef"].values(), 0][:3], size=101)
    expected = [
        np.log(given_effects(visits[visits["id"] == subject.id], subject, *effects) @ weights)
        for subject in subjects.itertuples()
    ]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def family_of(**arguments):
    return jm.Marker("y ~ 1", **arguments).distribution


@pytest.mark.parametrize("link", scales.CHANCE)
@pytest.mark.parametrize("name", ["ordinal", "continuation_ratio"])
def test_categories_have_their_textbook_chances(name, link):
    family, location = family_of(family=name, link=link, levels=[0, 1, 2, 5]), np.linspace(-3, 2, 7)
    cuts, textbook = [0, 0.6, 1.9], scales.ordinal if name == "ordinal" else scales.continuation
    others = list(np.log(np.diff(cuts)) if name == "ordinal" else np.array(cuts[1:]))
    chances = np.array([textbook(k, location, cuts, link) for k in range(4)])
    found = [family.log_kernel(np.float64(score), location, *others) for score in family.scores]
    np.testing.assert_allclose(np.exp(found), chances, atol=1e-12)
    np.testing.assert_allclose(family.mean(location, *others), family.scores @ chances)
    drawn = family.quantile((np.arange(4000)[:, None] + 0.5) / 4000, location, *others)
    np.testing.assert_allclose([(drawn == score).mean(0) for score in family.scores], chances, atol=1e-3)
    far = family.log_kernel(np.array(family.scores)[:, None], np.array([-200.0, 200.0]), *others)
    assert np.isfinite(far).all()


@pytest.mark.parametrize("link", ["beta", "ispline"])
def test_an_estimated_link_gives_a_distribution_on_the_scale(link):
    if link == "beta":
        family, shape = family_of(link=link, lower_limit=2, upper_limit=12), np.array([2.5, 0.6])
        textbook = scales.beta_link((2, 12), *shape)
    else:
        family = family_of(link=link, lower_limit=2, upper_limit=12, knots=[5, 9])
        shape = np.log([2, 0.3, 1.5, 4])
        textbook = scales.spline_link((2, 12), [5, 9], np.exp(shape))
    predictors, y = (np.array(0.55), np.log(0.25), *shape), np.linspace(2.1, 11.9, 9)

    def density(y):
        return scales.limited(y, 0.55, 0.25, 2, 12, textbook)

    np.testing.assert_allclose(np.exp(family.log_kernel(y, *predictors)), list(map(density, y)), rtol=1e-8)
    mean = 2 * density(2) + 12 * density(12) + integrate.quad(lambda y: y * density(y), 2, 12)[0]
    assert family.mean(*predictors) == pytest.approx(mean, abs=1e-4)
    below = special.ndtr((textbook[0](y) - 0.55) / 0.25)
    np.testing.assert_allclose(family.quantile(below, *predictors), y, atol=2e-3)


def one_marker(values, **arguments):
    visits = pd.DataFrame({"id": np.arange(len(values)) // 2, "t": np.arange(len(values)) % 2, "y": values})
    marker = jm.Marker(arguments.pop("formula", "y ~ (1 | id)"), **arguments)
    return freeze(jm.JointModel({"y": marker}, time="t").spec, visits, None).markers[0]


def test_categories_are_read_in_their_order_however_they_come():
    text = ["bad", "none", "mild", "none"]
    stated = one_marker(["Bad", "none ", "mild", "none "], family="ordinal", levels=GRADES)
    ordered = one_marker(pd.Categorical(text, [*GRADES, "unused"], ordered=True), family="ordinal")
    assert list(stated.response) == list(ordered.response) == [3, 1, 2, 1]
    assert list(one_marker([4, 0, 1, 0], family="ordinal").response) == [4, 0, 1, 0]
    for values, levels, message in [
        (text, None, "lowest to highest"),
        (pd.Categorical(text), None, "lowest to highest"),
        (text, GRADES[:2], "'bad', which is not a level"),
        (text, [*GRADES, "dead"], "is never 'dead'"),
    ]:
        with pytest.raises(jm.DataError, match=message):
            one_marker(values, family="ordinal", levels=levels)


def test_limits_are_on_the_raw_scale_and_follow_a_falling_left_side():
    marker = one_marker([0, 0.5, 2, 4], formula="I(-log(y)) ~ (1 | id)", lower_limit=0.5)
    np.testing.assert_allclose(marker.response, -np.log([0.5, 0.5, 2, 4]))
    assert list(marker.side) == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"formulas": {"sigm": "~ 1"}}, "sigma"),
        ({"formulas": {"sigma": "age"}}, "no left side"),
        ({"formulas": {"mean": "~ 1"}}, "main formula"),
        ({"family": "poisson", "lower_limit": 1}, "continuous families"),
        ({"lower_limit": 2, "upper_limit": 1}, "must be below"),
        ({"levels": [1, 2]}, "are for the ordinal"),
        ({"family": "ordinal", "levels": ["a", "A"]}, "different categories"),
        ({"family": "ordinal", "nonproportional": "~ t"}, "take it out of the main formula"),
        ({"link": "beta", "lower_limit": "least"}, "must be numbers"),
        ({"formula": "log(y) ~ t", "link": "ispline"}, "plain column"),
        ({"formula": "y ~ slope(cog)"}, "belongs in an event's formula"),
        ({"formula": "y ~ I(value(cog)**2)"}, "by itself"),
        ({"formula": "y ~ value(cgo)"}, "cog"),
        ({"formula": "y ~ t:value(cog)"}, "has no unit"),
        ({"formula": "y ~ value(y)"}, "in turn"),
        ({"formula": "missing(y) ~ t"}, "bernoulli"),
        ({"formula": "y ~ missing(y)"}, "whole left side"),
    ],
)
def test_a_wrong_marker_is_refused_by_name(arguments, message):
    arguments = {"formula": "y ~ t + value(cog)"} | arguments
    with pytest.raises(jm.ModelError, match=message):
        jm.JointModel({"y": jm.Marker(**arguments)}, traits={"cog": jm.Trait("~ (1 | id)")}, time="t")


def graded(formulas=None, trait="~ year + (1 | id)", **options):
    markers = {
        "speed": jm.Marker("speed ~ value(cog)", lower_limit="least", formulas=formulas),
        "grade": jm.Marker("grade ~ value(cog)", "ordinal", levels=GRADES),
    }
    return jm.JointModel(markers, traits={"cog": jm.Trait(trait)}, time="year", **options)


def test_thresholds_have_a_prior_that_keeps_them_in_order(items):
    visits, subjects = items
    visits = visits.assign(y=pd.cut(visits["score"], [-1, 10, 18, 24, 30]))
    marker = {"y": jm.Marker("y ~ year", "ordinal")}
    plain, shrunk = (jm.JointModel(marker, time="year", priors=p) for p in (None, {}))
    found, usual = (model.fit(visits, subjects).summary() for model in (shrunk, plain))
    assert (abs(found["estimate"] - usual["estimate"]) < 0.3 * usual["std_error"]).all()
    drawn = shrunk.sample(visits, subjects, prior_only=True).draws["y"]
    assert (drawn["threshold[2]"] < drawn["threshold[3]"]).all()


def test_the_naive_model_of_an_item_keeps_its_trait_and_the_other_items():
    assert needed_by(ITEMS.spec, "recall") == {"cog", "speed", "recall", "grade", "score"}


def test_only_terms_that_hang_on_nothing_learnt_have_a_truth():
    death = {"death": jm.Event("Surv(years, dead) ~ value(speed.sigma)")}
    spec = graded(formulas={"sigma": "~ ns(year, 2)"}, trait="~ center(x) + (1 | id)", events=death).spec
    assert is_steady(spec, "death", "value(speed.sigma)")
    assert is_steady(spec, "grade", "value(cog)")
    assert not is_steady(spec, "speed.sigma", "ns(year, 2)[1]")
    assert not is_steady(spec, "grade", "Intercept")


def test_the_simpler_methods_do_not_take_a_limit_for_a_measurement(items):
    marker = {"y": jm.Marker("log(speed) ~ year", lower_limit=2.5)}
    model = jm.JointModel(marker, time="year")
    found, joint = (model.fit(*items, method=method).summary() for method in ("marker_only", "joint"))
    np.testing.assert_allclose(found["estimate"], joint["estimate"], atol=1e-3)


def test_a_shift_in_the_empty_cells_moves_the_mean_by_their_share(items):
    visits, subjects = items
    fit = jm.JointModel({"y": jm.Marker("recall ~ (1 | id)")}, time="year").fit(visits, subjects)
    table = fit.pattern_mixture(visits, subjects, marker="y", delta=[0, 2])
    (usual, shifted), fitted = table[table["term"] == "Intercept"].itertuples(), fit.summary().iloc[0]
    assert usual.estimate == pytest.approx(fitted.estimate, abs=0.3 * fitted.std_error)
    assert usual.std_error == pytest.approx(fitted.std_error, rel=0.1)
    assert shifted.estimate - usual.estimate == pytest.approx(2 * visits["recall"].isna().mean(), rel=0.1)
