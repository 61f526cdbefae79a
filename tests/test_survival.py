"""Models with no marker, on PBC, against R 4.4's survival and `glm`."""

import pytest

import jmjax as jm

VISITS, SUBJECTS = jm.datasets.pbc()
SUBJECTS = SUBJECTS.assign(dead=SUBJECTS["status"] == "dead")


def ascites():
    """Bounds on its first time, in those who began without it."""
    checks = VISITS.dropna(subset="ascites")
    upper = checks[checks["ascites"] == 1].groupby("id")["year"].min()
    lower = checks[~(checks["year"] >= checks["id"].map(upper))].groupby("id")["year"].max()
    subjects = SUBJECTS.assign(lower=SUBJECTS["id"].map(lower), upper=SUBJECTS["id"].map(upper))
    return subjects[(subjects["lower"] > 0) | (subjects["upper"] > 0)]


def between_visits():
    """A row from each visit to the next. `flare` is a rise of bilirubin by half."""
    rows = VISITS[["id", "year", "bili", "hepato"]].merge(SUBJECTS[["id", "years", "dead"]])
    rows = rows[rows["year"] < rows["years"]]
    following = rows.groupby("id")[["year", "bili"]].shift(-1)
    return rows.assign(
        start=rows["year"],
        stop=following["year"].fillna(rows["years"]),
        dead=rows["dead"] & following["year"].isna(),
        flare=following["bili"] > 1.5 * rows["bili"],
    )[["id", "start", "stop", "dead", "flare", "bili"]]


def onsets():
    """Ascites, as if it began at the visit that found it."""
    subjects = ascites()
    ill = subjects["upper"] < subjects["years"]
    return subjects.assign(ill=ill, onset=subjects["upper"].where(ill, subjects["years"]))


def check(fit, log_likelihood, expected):
    """`expected` maps a part and a term to R's estimate, and perhaps its standard error."""
    table = fit.summary().set_index(["part", "term"])
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=2e-3)
    for key, (estimate, *error) in expected.items():
        assert table.loc[key, "estimate"] == pytest.approx(estimate, abs=0.02 * table.loc[key, "std_error"])
        assert not error or table.loc[key, "std_error"] == pytest.approx(error[0], rel=0.01)


@pytest.mark.parametrize(
    ("law", "log_likelihood", "intercept", "age", "male", "shapes"),
    [
        ("weibull", -300.7842, 3.315866, (-0.01062703, 0.01261214), 0.07668901, (0.9035586, 1.057936)),
        ("lognormal", -302.2986, 3.101252, (-0.01188982, 0.01420042), 0.2447071, (0.5685663, 0.5924202)),
        ("loglogistic", -301.2174, 2.942767, (-0.01011858, 0.01327942), 0.183796, (1.028445, 1.161925)),
    ],
)
def test_accelerated_times_in_intervals(law, log_likelihood, intercept, age, male, shapes):
    """`survreg(Surv(lower, upper, type = "interval2") ~ age + sex + strata(sex), dist = law)`.

    There a lower bound of 0 is `NA`, and `scale` is one over the shape.
    """
    event = jm.Event("Interval(lower, upper) ~ age + strata(sex)", law, scale="aft")
    expected = {"age": age, "Intercept[f]": [intercept], "Intercept[m]": [intercept + male]}
    expected |= {"shape[f]": shapes[:1], "shape[m]": shapes[1:]}
    fit = jm.JointModel(events={"ascites": event}).fit(subjects=ascites())
    check(fit, log_likelihood, {("ascites", term): figures for term, figures in expected.items()})


def test_start_stop_rows_in_strata_on_the_age_scale():
    """`glm(dead ~ 0 + factor(band):sex + log(bili) + offset(log(t1 - t0)), poisson)`.

    Its rows are `survSplit(Surv(start + age, stop + age, dead) ~ ., cut = c(50, 60), episode = "band")`.
    Here and below, the offsets of the events are taken off its log-likelihood.
    """
    formula = "Surv(start, stop, dead) ~ log(bili) + strata(sex)"
    event = jm.Event(formula, "piecewise", knots=[50, 60], table="rows", time_offset="age")
    fit = jm.JointModel(events={"death": event}).fit(subjects=SUBJECTS, tables={"rows": between_visits()})
    expected = {
        ("death", "log(bili)"): (1.437210, 0.09094028),
        ("death", "log_hazard[1][f]"): (-5.287695, 0.27545637),
        ("death", "log_hazard[2][m]"): (-4.526045, 0.39876287),
        ("death", "log_hazard[3][m]"): (-3.623005, 0.30122715),
    }
    check(fit, -341.564, expected)


def test_a_semi_markov_model():
    """For each transition, `glm(event ~ 0 + factor(band) + age + offset(log(t - tstart)), poisson)`.

    Its rows are `survSplit(Surv(t, event) ~ age, cut = 2, episode = "band")`, for time `t` in the state.
    """
    moves = {
        "ascites": ("Surv(onset, ill)", ("well", "ill")),
        "death": ("Surv(years, dead)", ("well", "dead")),
        "ill_death": ("Surv(years, dead)", ("ill", "dead")),
    }
    events = {
        name: jm.Event(f"{left} ~ age", "piecewise", knots=[2], transition=states, clock="reset")
        for name, (left, states) in moves.items()
    }
    expected = {
        ("ascites", "age"): (0.007863878, 0.01128521),
        ("death", "age"): (0.05135015, 0.01341102),
        ("death", "log_hazard[1]"): (-7.11638868, 0.84022114),
        ("ill_death", "age"): (0.02614048, 0.01519149),
        ("ill_death", "log_hazard[2]"): (-2.96661301, 0.79000290),
    }
    check(jm.JointModel(events=events).fit(subjects=onsets()), -319.6285 - 235.4631 - 113.3883, expected)


def fit_flares(**options):
    formula = "Surv(start, stop, flare) ~ log(bili) + sex"
    model = jm.JointModel(events={"flare": jm.Event(formula, "exponential", table="rows", recurrent=True)})
    return model.fit(subjects=SUBJECTS, tables={"rows": between_visits()}, **options)


FLARE_TERMS = [("flare", term) for term in ("Intercept", "log(bili)", "sex[T.m]")]
CLUSTERED = [0.07549008, 0.04928069, 0.14965515]


@pytest.mark.parametrize(
    ("options", "errors"),
    [({}, [0.06772289, 0.05262546, 0.16285223]), ({"std_errors": "sandwich"}, CLUSTERED)],
    ids=["information", "sandwich"],
)
def test_recurrent_events(options, errors):
    """`g <- glm(flare ~ log(bili) + sex + offset(log(stop - start)), poisson)`.

    The sandwich is `vcov(g) %*% crossprod(rowsum(model.matrix(g) * resid(g, "response"), id)) %*% vcov(g)`.
    """
    figures = zip([-1.9604927, 0.1629149, 0.2661410], errors, strict=True)
    check(fit_flares(**options), -896.0335, dict(zip(FLARE_TERMS, figures, strict=True)))
