"""Clusters below the subject, against brute force."""

import jax
import lesions
import numpy as np
import pandas as pd
import pytest
from fixed import Fixed
from lesions import BASELINE, CLUSTER, FORMULA, RANEF, SIGMA, SIZE, SUBJECT
from numpy.testing import assert_allclose
from scipy import special, stats

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.study import folds

LINEAR = {"sum(value(size))": 0.25, "mean(value(size))": 0.5}
EXTREME = {"max(value(size))": 0.8, "min(value(size))": -0.4, "sum(exp(value(size)))": 0.03}


def linear(values):
    return 0.25 * np.nansum(values, 1) + 0.5 * np.nanmean(values, 1)


def extreme(values):
    return 0.8 * np.nanmax(values, 1) - 0.4 * np.nanmin(values, 1) + 0.03 * np.nansum(np.exp(values), 1)


def joint(terms=LINEAR, formula=FORMULA, marker=None, **options):
    event = jm.Event(f"Surv(entry, years, dead) ~ {' + '.join(terms)}", baseline="exponential")
    markers = {"size": jm.Marker(formula, **marker or {})}
    return jm.JointModel(markers, {"death": event}, time="year", **options)


def truth(terms=LINEAR):
    return {"size": SIZE | {"sigma": SIGMA}, "death": {"Intercept": BASELINE, **terms}, "ranef": RANEF}


@pytest.fixture(scope="module")
def few():
    """The second and the last have a lesion that is seen late, and the third enters late."""
    rng = np.random.default_rng(0)
    subjects = pd.DataFrame({"id": range(1, 6), "entry": [0, 0, 1.0, 0, 0], "dead": [1, 1, 1, 0, 0]})
    subjects["years"] = [4.5, 3.2, 2.6, 4.0, 4.4]
    visits = lesions.schedule([1, 3, 2, 3, 2], late=(2, 5)).merge(subjects).query("entry <= year <= years")
    visits = visits[["id", "year", "lesion", "liver"]].assign(size=rng.normal(0.8, 0.7, len(visits)))
    return visits.sample(frac=1, random_state=1), subjects


@pytest.mark.parametrize(("terms", "term"), [(LINEAR, linear), (EXTREME, extreme)], ids=["linear", "extreme"])
@jax.enable_x64(True)
def test_the_likelihood_is_that_of_brute_force(few, terms, term):
    found = joint(terms).bind(*few).subject_log_likelihood(truth(terms))
    assert_allclose(found, lesions.log_likelihoods(*few, term), atol=2e-3)


@jax.enable_x64(True)
def test_so_is_that_of_counts_in_each_cluster(few):
    visits, subjects = (table[table["id"].isin([1, 5])] for table in few)
    visits = visits.assign(size=np.round(np.exp(visits["size"])))
    parameters = {
        "size": {"Intercept": 1.0, "year": -0.2},
        "death": {"Intercept": BASELINE, **LINEAR},
        "ranef": {"sd(size:Intercept)": 0.4, "sd(size:Intercept|lesion)": 0.3},
    }
    model, exact = joint(formula="size ~ year + (1 | id/lesion)", marker={"family": "poisson"}), []
    for subject in subjects.itertuples():
        rows = visits[visits["id"] == subject.id]
        own, normal = rows.sort_values("year").drop_duplicates("lesion"), lesions.normal(3, 17)
        level = 1.0 + 0.4 * normal[:, :1] + 0.3 * normal[:, 1 : 1 + len(own)]
        rate = np.exp(
            level[:, pd.Index(own["lesion"]).get_indexer(rows["lesion"])] - 0.2 * rows["year"].values
        )
        lines = np.stack([level, np.full_like(level, -0.2)], -1)
        log = stats.poisson.logpmf(rows["size"], rate).sum(1)
        log -= lesions.accrued(lines, own, 0, subject.years, linear)
        log += subject.dead * np.log(lesions.hazard(lines, own, np.array([subject.years]), linear)[:, 0])
        exact.append(special.logsumexp(log) - np.log(len(log)))
    assert_allclose(model.bind(visits, subjects).subject_log_likelihood(parameters), exact, atol=2e-3)


def test_empty_rows_show_no_lesion(few):
    visits, subjects = few
    every = visits[["id", "year"]].drop_duplicates().merge(visits[["lesion"]].drop_duplicates(), "cross")
    padded, result = every.merge(visits, "left").fillna({"liver": 0}), Fixed.at(joint(), truth(), *few)
    risks = (result.mean_risk(own, subjects, times=4, level=None)["estimate"] for own in (visits, padded))
    assert_allclose(*risks, atol=1e-3)
    safe = truth() | {"death": {"Intercept": -30, **LINEAR}}
    plan = subjects[["id", "entry"]]
    drawn = joint().simulate(safe, plan, visit_times=padded, follow_up=5, missed=1, seed=0)[0]
    firsts = (own.dropna().groupby(["id", "lesion"])["year"].min().to_dict() for own in (drawn, visits))
    assert next(firsts) == next(firsts)


def test_the_subject_with_the_most_lesions_is_in_a_fold_like_any_other(few):
    visits, subjects = (table[table["id"] != 4] for table in few)
    dataset = freeze(joint(formula="size ~ year + (1 | id/lesion)").spec, visits, subjects)
    assert not list(folds._categories(dataset))


def test_simulated_lesions_have_the_covariance_of_the_model():
    model = jm.JointModel({"size": jm.Marker(FORMULA), "z": jm.Marker("z ~ 1")}, time="year")
    parameters = {"size": SIZE | {"sigma": SIGMA}, "z": {"Intercept": 0, "sigma": 1}, "ranef": RANEF}
    plan = lesions.schedule([2] * 4000).query("year in (0, 3)")
    visits = model.simulate(parameters, 4000, visit_times=plan, seed=0)[0].sort_values(
        ["id", "lesion", "year"]
    )
    errors = visits["size"] - (1 - 0.2 * visits["year"] + 0.4 * visits["liver"])
    line = np.array([[1, 0], [1, 3]])
    exact = SUBJECT[0, 0] + np.kron(np.eye(2), line @ CLUSTER @ line.T) + SIGMA**2 * np.eye(4)
    assert_allclose(errors.values.reshape(-1, 4).T @ errors.values.reshape(-1, 4) / 4000, exact, atol=0.07)
    assert (visits.groupby(["id", "year"])["z"].count() == 1).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"formula": "size ~ (1 | id)"}, "must read a marker that has them"),
        ({"formula": "size ~ (1 | lesion:id)"}, "written with the id first"),
        ({"formula": "size ~ (1 | id:lesion) + (1 | id:eye)"}, "one level below the subject"),
        ({"formula": "size ~ (1 | id:year)"}, "Each visit is a cluster"),
        ({"formula": "size ~ (ps(year) | id:lesion)"}, "cannot differ by id:lesion"),
        ({"terms": ["max(sum(value(size)))"]}, "cannot hold sum"),
        ({"terms": ["value(size)", "(1 | id:lesion)"]}, "Only a marker can"),
        ({"formula": "size ~ (1 | id)", "marker": {"max_clusters": 3}}, "has no clusters"),
        ({"latent_states": 2}, "not available with clusters"),
    ],
)
def test_a_wrong_model_is_refused(arguments, message):
    with pytest.raises(jm.ModelError, match=message):
        joint(**arguments)


def test_wrong_tables_are_refused(few):
    visits, subjects = few
    with pytest.raises(jm.DataError, match="'lesion' is empty"):
        joint().bind(visits.assign(lesion=visits["lesion"].mask(visits["year"] == 2)), subjects)
    with pytest.raises(jm.DataError, match="'liver' differs between a subject's clusters"):
        joint(["value(size)"]).bind(visits, subjects)
    with pytest.raises(jm.DataError, match="Fit it with max_clusters=3"):
        joint(marker={"max_clusters": 2}).bind(visits, subjects)
    both = jm.JointModel({"size": jm.Marker(FORMULA), "z": jm.Marker("z ~ (1 | id)")}, time="year")
    with pytest.raises(jm.DataError, match="'z' repeats another row's value"):
        both.bind(visits.assign(z=visits["id"] * visits["year"]))
