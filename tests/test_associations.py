"""Lags, windows, decay, change and curvature, against brute force."""

import functools
from dataclasses import replace

import cohorts
import jax
import numpy as np
import oracle
import pytest
from cases import INTERCEPT, LINE, Case, numbered
from scipy.integrate import quad

import jmjax as jm
from jmjax.data.assemble import build_kernel
from jmjax.data.design import freeze
from jmjax.kernels import bases, bends, curves
from jmjax.kernels.associations import Area, Average


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def earlier(at, read, lag):
    return at.moved_to(np.maximum(at.t - lag, read.model.origin))


def lagged(form, lag):
    return lambda at, read: form(earlier(at, read, lag), read)


def value(at, read):
    return read.value("y", at)


def slope(at, read):
    return (value(at.moved_to(at.t + 1e-6), read) - value(at.moved_to(at.t - 1e-6), read)) / 2e-6


def curvature(at, read):
    return sum(w * value(at.moved_to(at.t + k * 1e-4), read) for k, w in ((-1, 1), (0, -2), (1, 1))) / 1e-8


def change(window=np.inf):
    return lambda at, read: value(at, read) - value(earlier(at, read, window), read)


def area(window=np.inf, decay=0.0, average=False):
    def at_time(at, read, start, stop):
        if stop == start:
            return value(at.moved_to([stop]), read)[:, 0] * average
        t, weights = oracle.gauss_legendre(read.subject.edges(start, stop), 10)
        weights = weights * np.exp(-decay * (stop - t))
        return value(at.moved_to(t), read) @ weights / (weights.sum() if average else 1)

    return lambda at, read: np.transpose(
        [at_time(at, read, *ends) for ends in zip(earlier(at, read, window).t, at.t, strict=True)]
    )


def case(marker, truth, terms, kinks, origin=0.0):
    visits, subjects = cohorts.awkward()
    subjects = subjects[subjects["stop"] > origin]
    subjects = subjects.assign(entry=np.maximum(subjects["entry"] * (subjects["id"] % 2), origin))
    death = jm.Event(f"Surv(entry, stop, cause > 0) ~ {' + '.join(terms)}", "exponential")
    model = jm.JointModel({"y": jm.Marker(marker)}, {"death": death}, time="t")
    event = oracle.Event("stop", lambda person: person["cause"] > 0, oracle.exponential, terms, "entry")
    brute = oracle.Model({"y": truth}, {"death": event}, origin, kinks)
    return Case(model, brute, visits[visits["id"].isin(subjects["id"])], subjects, nodes=31)


def times_x(form, power):
    return lambda at, read: form(at, read) * at.x**power


def test_every_form_on_a_bent_trajectory_from_a_late_origin():
    spline, origin = "bs(t, knots=[1.5], boundary=[0, 4])", 0.05
    terms = {
        "value(y, lag=0.7)": lagged(value, 0.7),
        "slope(y, lag=0.4)": lagged(slope, 0.4),
        "curvature(y)": curvature,
        "change(y)": change(),
        "area(y, decay=1.5)": area(decay=1.5),
        "change(y, lag=0.4, window=0.7):x": times_x(lagged(change(0.7), 0.4), 1),
        "area(y, window=1.1):x": times_x(area(1.1), 1),
        "average(y, lag=0.4, decay=3):x": times_x(lagged(area(decay=3, average=True), 0.4), 1),
        "average(y, window=0.7):I(x ** 2)": times_x(area(0.7, average=True), 2),
    }
    fixed = {**INTERCEPT, **numbered(spline, oracle.bs([0, 1.5, 4]))}
    truth = oracle.Marker("y", fixed, {**INTERCEPT, "log(t + 1)": lambda at: np.log1p(at.t)})
    kinks = [start + lag for start in (origin, 1.5) for lag in (0, 0.4, 0.7, 1.1)]
    bent = case(f"y ~ {spline} + (log(t + 1) | id)", truth, terms, kinks, origin)
    bent.check_marginal(bent.parameters())


@functools.cache
def dosed():
    terms = {
        "change(y)": change(),
        "area(y, decay=0.8)": area(decay=0.8),
        "value(y, lag=0.7)": lagged(value, 0.7),
        "change(y, lag=0.4, window=0.7)": lagged(change(0.7), 0.4),
        "average(y, lag=0.4, decay=4):x": times_x(lagged(area(decay=4, average=True), 0.4), 1),
        "average(y, window=1.1):x": times_x(area(1.1, average=True), 1),
    }
    dose = {"dose": lambda at: at.dose}
    truth = oracle.Marker("y", {**LINE, **dose, "t:dose": lambda at: at.t * at.dose}, dose)
    return case("y ~ t*dose + (0 + dose | id)", truth, terms, [])


def with_echoes(whole, id):
    """One subject's case, whose brute force is cut where their doses reach the hazard."""
    visits, subjects = (table[table["id"] == id] for table in (whole.visits, whole.subjects))
    kinks = np.add.outer(visits["t"].to_numpy(), [0.4, 0.7, 1.1]).ravel()
    return replace(whole.truth, kinks=kinks), visits, subjects


def test_every_form_follows_a_covariate_that_changes():
    parameters, bound = dosed().parameters(), dosed().bound
    found = dict(zip(bound.ids, np.asarray(bound.subject_log_likelihood(parameters)), strict=True))
    for id in (0, 1, 2, 3, 5):
        truth, *tables = with_echoes(dosed(), id)
        assert found[id] == pytest.approx(truth.subjects(parameters, *tables)[0].log_likelihood(31), abs=1e-6)


@pytest.mark.parametrize("decay", [1e-9, 0.3, 40, 1e4])
def test_any_rate_of_decay_is_accurate(decay):
    spline = bases.natural_splines(np.array([0, 1, 3, 10.0])).column(1, curves.Time())
    curve = curves.apply("+", spline, curves.apply(">", curves.Time(), curves.Constant(2)))
    times = np.array([1e-4, 0.6, 2.0001, 2.03, 2.4, 9, 25])

    def weighted(function, t):
        start = max(0, t - 40 / decay)
        kinks = [k for k in (1, 2, 3, 10) if start < k < t]
        return quad(lambda s: np.exp(-decay * (t - s)) * function(np.array([s]))[0], start, t, points=kinks)[
            0
        ]

    areas, totals = (np.array([weighted(function, t) for t in times]) for function in (curve, np.ones_like))
    np.testing.assert_allclose(Area(decay=decay).transform(curve, 0, 10)(times), areas, rtol=1e-7)
    np.testing.assert_allclose(Average(decay=decay).transform(curve, 0, 10)(times), areas / totals, rtol=1e-7)


def pbc_model(terms, marker="log(bili) ~ year + (year | id)"):
    markers = {"bili": jm.Marker(marker), "albumin": jm.Marker("albumin ~ year + (year | id)")}
    return jm.JointModel(
        markers, {"death": jm.Event(f"Surv(years, status == 'dead') ~ {terms}")}, time="year"
    )


@pytest.mark.parametrize(
    ("form", "dimensions"),
    [("value({}, lag=1)", 2), ("average({}, window=2)", 2), ("change({}, window=1)", 1)],
)
def test_markers_read_alike_share_their_dimensions(pbc, form, dimensions):
    model = pbc_model(f"{form.format('bili')} + {form.format('albumin')}")
    assert build_kernel(freeze(model.spec, *pbc)).dimension == dimensions


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("value(bili, lag=-1)", r"In value\(bili, lag=-1\), lag= must be a number from 0 up"),
        ("area(bili, window=0)", "window= must be a number above 0"),
        ("area(bili, decay='fast')", "decay= must be a number"),
        ("slope(bili, lag=True)", "lag= must be a number"),
        ("average(bili, window=1, decay=1)", "Give one of them"),
        ("area(bili, 2)", "name each argument"),
        ("value(bili, window=1)", "window"),
        ("change(bili, decay=1)", "decay"),
        ("ranef(bili, lag=1)", "lag"),
    ],
)
def test_meaningless_arguments_are_refused(terms, message):
    with pytest.raises(jm.ModelError, match=message):
        pbc_model(terms)


def test_a_fast_decay_of_a_covariate_that_changes_is_refused(pbc):
    with pytest.raises(jm.ModelError, match=r"'edema', which changes within subjects.*first\(edema\)"):
        pbc_model("area(bili, decay=50)", "log(bili) ~ year + edema + (year | id)").bind(*pbc)


def test_a_straight_line_has_no_curvature(pbc):
    with pytest.raises(jm.DataError, match=r"curvature\(bili\) is always zero"):
        pbc_model("curvature(bili)").bind(*pbc)


def test_the_last_value_has_no_lag(pbc):
    with pytest.raises(jm.ModelError, match=r"does not give value\(bili, lag=1\)"):
        pbc_model("value(bili, lag=1)").fit(*pbc, method="last_value")


@pytest.mark.parametrize("kind", ["natural", "polynomial"])
def test_a_basis_of_a_reading_is_summed_as_one_curve(kind):
    x, weights = np.linspace(-2, 5, 15)[None, :, None], np.array([0.3, -1.2, 0.8])[:, None, None, None]
    edges = np.array([-1, 0.2, 1.3, 3.4])
    basis = bases.natural_splines(edges) if kind == "natural" else bases.polynomials(edges, 3, raw=False)
    columns = tuple(bends.Through(basis.column(k, curves.Time()), bends.Read(0)) for k in range(3))
    ((positions, merged),) = bends.gather_splines(columns)
    assert positions == [0, 1, 2]

    def derivatives(function):
        def slope(weights, x):
            return jax.grad(lambda x: function(weights, x).sum())(x)

        bent = jax.grad(lambda weights, x: (slope(weights, x) ** 2).sum(), (0, 1))
        return function(weights, x), jax.jacrev(function)(weights, x), *bent(weights, x)

    together = jax.jit(derivatives, static_argnums=0)(lambda w, x: merged.weighed(w)[1]((x,)))
    apart = jax.jit(derivatives, static_argnums=0)(lambda w, x: (w * basis(jax.numpy.asarray(x))).sum(0))
    for found, expected in zip(together, apart, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("term", ["ns(slope(bili), 2)", "ps(change(bili))"])
def test_a_spline_of_what_is_never_measured_needs_its_boundary(pbc, term):
    with pytest.raises(jm.ModelError, match="is never measured"):
        pbc_model(term).bind(*pbc)
