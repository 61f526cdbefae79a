"""The simpler methods and the other standard errors: against R, plain NumPy and simulated truth."""

import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.optimize import root
from typer.testing import CliRunner

import jmjax as jm
from jmjax.cli.commands import app
from jmjax.comparators import risk_sets, two_stage
from jmjax.infer.robust import draw_subjects

COMPARATORS = ["two_stage", "regression_calibration", "last_value", "conditional_score", "marker_only"]
LINE = "log(bili) ~ year + (year | id)"


def model(hazard="age + value(bili)", marker=LINE, family="gaussian", baseline="weibull", **options):
    death = jm.Event(f"Surv(years, status == 'dead') ~ {hazard}", baseline)
    return jm.JointModel({"bili": jm.Marker(marker, family)}, {"death": death}, time="year", **options)


def first(count):
    visits, subjects = jm.datasets.pbc()
    return visits[visits["id"] <= count], subjects[:count]


def of(result, part="death", column="estimate"):
    return result.summary().query("part == @part")[column].to_numpy()


def cox(sets):
    """Solves the score equation of risk sets given as `(columns, events)`."""

    def score(beta):
        weights = [np.exp(x @ beta) for x, _ in sets]
        return sum(d @ (x - w @ x / w.sum()) for (x, d), w in zip(sets, weights, strict=True))

    return root(score, np.zeros(sets[0][0].shape[1]), tol=1e-12).x


def histories(visits, subjects):
    """At each death: the time, and for each subject at risk their row, design, earlier values and event."""
    own = {key: rows[["year", "bili"]].to_numpy() for key, rows in visits.groupby("id")}
    for time in np.unique(subjects.query("status == 'dead'")["years"]):
        cases = []
        for row in subjects[subjects["years"] >= time].itertuples():
            year, bili = own[row.id][own[row.id][:, 0] < time].T
            died = row.status == "dead" and row.years == time
            cases.append((row, np.column_stack([year**0, year]), np.log(bili), 1.0 * died))
        yield time, cases


def predicted(parameters, z, y):
    """A subject's intercept and slope given these values."""
    *beta, sigma = parameters["bili"].values()
    a, b, correlation = parameters["ranef"].values()
    d = np.array([[a * a, a * b * correlation], [a * b * correlation, b * b]])
    return beta + d @ z.T @ np.linalg.solve(z @ d @ z.T + sigma**2 * np.eye(len(y)), y - z @ beta)


# From R: nlme's lme(method="ML"), then survival's coxph(ties="breslow", cluster=id) on start-stop rows.
# Each is the estimates, their standard errors and the robust ones.
FROM_R = {
    "two_stage": {
        "death": [
            [0.057207836, 1.103618831, 1.455007552],
            [0.0079957395, 0.1097858716, 0.9467960017],
            [0.0091168218, 0.1070572025, 0.8176203035],
        ],
        "transplant": [[1.04703389], [0.16294043], [0.13998131]],
    },
    "last_value": {
        "death": [[0.063078792, 1.382709571], [0.0080073741, 0.0922338013], [0.010441847, 0.100954074]],
        "transplant": [[0.99874222], [0.16861894], [0.16400797]],
    },
}


@pytest.mark.quick
@pytest.mark.parametrize("method", FROM_R)
def test_agrees_with_r_under_ties_delayed_entry_and_competing_events(pbc, method):
    visits, subjects = pbc
    years = np.ceil(subjects["years"] * 4) / 4
    subjects = subjects.assign(years=years, entry=np.minimum(1, years - 0.25) * (subjects["id"] % 3 == 0))
    slope = " + slope(bili)" * (method == "two_stage")
    events = {
        "death": jm.Event(f"Surv(entry, years, status == 'dead') ~ age + value(bili){slope}"),
        "transplant": jm.Event("Surv(entry, years, status == 'transplant') ~ value(bili)"),
    }
    both = jm.JointModel({"bili": jm.Marker(LINE)}, events, time="year")
    plain, robust = (both.fit(visits, subjects, method=method, std_errors=e) for e in ("model", "sandwich"))
    for part, expected in FROM_R[method].items():
        found = [of(plain, part), of(plain, part, "std_error"), of(robust, part, "std_error")]
        assert_allclose(found, expected, rtol=1e-4)
    if method == "two_stage":
        assert_allclose(of(plain, "bili"), [0.49576775, 0.17742482, 0.34900877], rtol=1e-5)
        assert_allclose(of(plain, "ranef")[:2], [0.99732199, 0.17110980], rtol=1e-5)


@pytest.mark.parametrize("std_errors", ["model", "sandwich"])
def test_the_closed_form_mixed_model_agrees_with_the_engine(pbc, std_errors):
    markers = {
        "bili": jm.Marker("log(bili) ~ ns(year, 2) + sex + (year | id)"),
        "chol": jm.Marker("log(chol) ~ year + offset(age / 100) + (1 | id)"),
    }
    alone = jm.JointModel(markers, time="year")
    found = alone.fit(*pbc, method="marker_only", std_errors=std_errors).summary()
    assert_frame_equal(found, alone.fit(*pbc, std_errors=std_errors).summary(), rtol=2e-3, atol=1e-4)


def test_two_stage_reads_any_association_and_changing_covariates():
    visits, subjects = first(60)
    hazard = "last(edema) + area(bili) + value(bili):age + offset(age / 50)"
    fit = model(hazard).fit(visits, subjects, method="two_stage")
    own = dict(iter(visits.groupby("id")))
    lines = {
        key: predicted(fit.parameters, np.vander(rows["year"], 2, True), np.log(rows["bili"].to_numpy()))
        for key, rows in own.items()
    }
    edema = {key: rows["edema"].to_numpy() for key, rows in own.items()}

    def score(beta):
        total = 0
        for x, d in sets:
            weights = np.exp(x @ [*beta, 1])
            total += d @ (x - weights @ x / weights.sum())[:, :3]
        return total

    sets = []
    for t, cases in histories(visits, subjects):
        x = [
            [edema[r.id][len(y) - 1], lines[r.id] @ [t, t * t / 2], lines[r.id] @ [1, t] * r.age, r.age / 50]
            for r, _, y, _ in cases
        ]
        sets.append((np.array(x), np.array([case[3] for case in cases])))
    assert_allclose(of(fit), root(score, np.zeros(3), tol=1e-12).x, rtol=1e-5)


def test_regression_calibration_refits_to_the_risk_set_and_reads_only_earlier_visits(monkeypatch):
    monkeypatch.setattr(two_stage, "MAX_REFITS", 4)
    visits, subjects = first(70)
    fit = model().fit(visits, subjects, method="regression_calibration")
    alone, parameters = jm.JointModel({"bili": jm.Marker(LINE)}, time="year"), fit.parameters
    every, sets, refits = list(histories(visits, subjects)), [], 0
    for k, (t, cases) in enumerate(every):
        if k in np.arange(4) * len(every) // 4 and sum(len(y) > 2 for _, _, y, _ in cases) >= 20:
            seen = visits[visits["id"].isin([case[0].id for case in cases]) & (visits["year"] < t)]
            parameters, refits = alone.fit(seen, method="marker_only").parameters, refits + 1
        x = [[row.age / 10, predicted(parameters, z, y) @ [1, t]] for row, z, y, _ in cases]
        sets.append((np.array(x), np.array([case[3] for case in cases])))
    assert_allclose(of(fit) * [10, 1], cox(sets), rtol=1e-4)
    assert 0 < refits < 4 and f"refitted at {refits} of the 4" in str(fit)


def test_the_conditional_score_solves_its_equations_and_has_their_sandwich():
    visits, subjects = first(80)
    subjects = subjects.assign(years=np.ceil(subjects["years"] * 4) / 4)
    fit = model().fit(visits, subjects, method="conditional_score")
    sets = []
    for t, cases in histories(visits, subjects):
        rows = [
            [r.id - 1, r.age, np.linalg.lstsq(z, y)[0] @ [1, t], np.linalg.solve(z.T @ z, [1, t]) @ [1, t], d]
            for r, z, y, d in cases
            if len(y) >= 2
        ]
        # Tied events take turns.
        sets += [(*np.transpose(rows)[:4], np.eye(len(rows))[k]) for k, row in enumerate(rows) if row[4]]
    squares, freedom = np.zeros((2, 80))
    for key, rows in visits.groupby("id"):
        if len(rows) > 2:
            squares[key - 1] = np.polyfit(rows["year"], np.log(rows["bili"]), 1, full=True)[1][0]
            freedom[key - 1] = len(rows) - 2

    def by_subject(point):
        sigma, eta, gamma = point
        terms = np.column_stack([squares - freedom * sigma**2, np.zeros((80, 2))])
        for who, age, value, theta, d in sets:
            x = np.column_stack([age, value + gamma * sigma**2 * theta * d])
            log_weights = x @ [eta, gamma] - gamma**2 * sigma**2 * theta / 2
            shares = np.exp(log_weights - np.logaddexp.reduce(log_weights))
            terms[who.astype(int), 1:] += (x - shares @ x) * (d - d.sum() * shares)[:, None]
        return terms

    point = fit.summary()["estimate"].to_numpy()
    slope = (
        np.array([(by_subject(point + h) - by_subject(point - h)).sum(0) for h in 1e-6 * np.eye(3)]) / 2e-6
    )
    influence = np.linalg.solve(slope.T, by_subject(point).T)
    errors = np.linalg.norm(influence, axis=1)
    assert_allclose(influence.sum(1) / errors, 0, atol=1e-4)
    assert_allclose(fit.summary()["std_error"], errors, rtol=1e-4)


def test_wild_extrapolations_give_the_conditional_score_an_error_and_no_false_root(pbc):
    curved = model(marker="log(bili) ~ ns(year, 2) + (ns(year, 2) | id)")
    with pytest.raises(jm.FitError, match="false root"):
        curved.fit(*pbc, method="conditional_score")


def test_trimming_leaves_out_lines_through_two_close_visits_and_nothing_else():
    random, count = np.random.default_rng(0), 300
    level, wild = random.normal(size=count), np.arange(count) % 3 == 0
    time = np.minimum(1 + random.exponential(size=count) * np.exp(1 - 0.6 * level), 4)
    times = np.where(wild[:, None], [0, 1e-4, np.inf, np.inf], np.arange(4))
    subject, visit = np.nonzero(times < time[:, None])
    values = np.exp(random.normal(level[subject], 0.3))
    visits = pd.DataFrame({"id": subject, "year": times[subject, visit], "bili": values})
    subjects = pd.DataFrame(
        {"id": range(count), "years": time, "status": np.where(time < 4, "dead", "alive")}
    )
    trimmed = model("value(bili)").fit(visits, subjects, method="trimmed_score")
    others = model("value(bili)").fit(visits[~wild[subject]], subjects[~wild], method="conditional_score")
    assert_frame_equal(trimmed.summary(), others.summary(), rtol=1e-4)
    assert f"trajectory: {(wild & (time < 4)).sum()}." in " ".join(str(trimmed).split())


def test_the_conditional_score_finds_the_truth_where_the_last_value_is_attenuated():
    random, count, times = np.random.default_rng(1), 1500, np.arange(0, 5, 0.5)
    # Two groups far apart: nothing like normal random effects.
    level, slope = (
        random.choice([-1, 1], count) + random.normal(0, 0.3, count),
        random.uniform(0.1, 0.5, count),
    )
    time = np.minimum(np.log1p(slope * random.exponential(size=count) * np.exp(2.8 - level)) / slope, 5)
    values = level[:, None] + slope[:, None] * times + random.normal(0, 0.7, (count, len(times)))
    subject, visit = np.nonzero(times < time[:, None])
    visits = pd.DataFrame({"id": subject, "year": times[visit], "bili": np.exp(values[subject, visit])})
    status = np.where(time < 5, "dead", "alive")
    subjects = pd.DataFrame({"id": range(count), "years": time, "status": status})
    score, last = (
        model("value(bili)").fit(visits, subjects, method=method).summary().iloc[-1]
        for method in ("conditional_score", "last_value")
    )
    assert score["lower"] < 1 < score["upper"] and score["std_error"] < 0.1
    assert last["upper"] < 0.8


@pytest.mark.parametrize("method", [*COMPARATORS, "joint"])
def test_a_bootstrap_replicate_is_a_fit_to_the_resampled_tables(method, monkeypatch):
    monkeypatch.setattr(two_stage, "MAX_REFITS", 1)
    visits, subjects = first(60)
    estimates = []
    for index in range(3):
        chosen = draw_subjects(np.random.default_rng(np.random.SeedSequence(5, spawn_key=(index,))), 60)
        drawn = subjects.iloc[chosen].assign(copy=range(60))
        tables = visits.merge(drawn[["id", "copy"]]), drawn
        refit = model().fit(*(table.assign(id=table["copy"]) for table in tables), method=method)
        estimates.append(refit.summary()["estimate"])
    fit = model().fit(visits, subjects, method=method, bootstrap=3, seed=5)
    assert_allclose(fit.summary()["std_error"], np.std(estimates, 0, ddof=1), rtol=2e-3)
    assert "Bootstrap over subjects, 3 replicates with seed 5; 0 failed" in str(fit)


def test_failed_replicates_are_counted_and_too_many_are_an_error():
    visits, subjects = first(40)
    subjects = subjects.assign(rare=subjects["id"].isin([3, 5, 6, 7]), unique=subjects["id"] == 6)
    fit = model("rare + value(bili)").fit(visits, subjects, method="last_value", bootstrap=100, seed=1)
    assert (
        0 < fit.errors.failed < 30
        and f"{fit.errors.failed} failed" in str(fit)
        and "rare" in fit.errors.reason
    )
    subjects["other"] = subjects["id"] == 8
    with pytest.raises(jm.FitError, match="bootstrap fits failed"):
        model("unique + other + value(bili)").fit(
            visits, subjects, method="last_value", bootstrap=100, seed=1
        )


def test_a_bootstrap_with_no_seed_keeps_the_one_it_chose():
    fit = model().fit(*first(46), method="two_stage", bootstrap=5)
    again = model().fit(*first(46), method="two_stage", bootstrap=5, seed=fit.errors.seed)
    assert_frame_equal(fit.summary(), again.summary())


def test_the_joint_sandwich_is_made_of_the_subjects_likelihoods_with_delayed_entry():
    visits, subjects = first(100)
    subjects = subjects.assign(entry=np.minimum(1, subjects["years"] / 2) * (subjects["id"] % 2))
    death = jm.Event("Surv(entry, years, status == 'dead') ~ value(bili)", "exponential")
    late = jm.JointModel({"bili": jm.Marker("log(bili) ~ year + (1 | id)")}, {"death": death}, time="year")
    plain, robust = late.fit(visits, subjects), late.fit(visits, subjects, std_errors="sandwich")
    with jax.enable_x64():
        each, scores = jax.jit(late.bind(visits, subjects).subject_log_likelihood), []
        for part, term in plain.covariance().index:
            up, down = plain.parameters, plain.parameters
            up[part][term] += 1e-5
            down[part][term] -= 1e-5
            scores.append(np.asarray(each(up) - each(down)) / 2e-5)
    influence = plain.covariance().to_numpy() @ scores
    assert_allclose(robust.summary()["std_error"], np.linalg.norm(influence, axis=1), rtol=5e-3)


@pytest.mark.parametrize("options", [{"std_errors": "sandwich"}, {"bootstrap": 12, "seed": (1, 2)}], ids=str)
@pytest.mark.optimised
def test_other_errors_reach_predictions_and_saved_files(pbc, tmp_path, options):
    plain, fit = model().fit(*pbc), model().fit(*pbc, **options)
    fit.save(tmp_path / "fit.jmjax")
    loaded = jm.load(tmp_path / "fit.jmjax")
    assert loaded.errors == fit.errors != plain.errors and str(loaded) == str(fit)
    assert "Standard errors" in str(fit) and "Standard errors" not in str(plain)
    assert loaded.parameters == plain.parameters
    draws = loaded._belief.draws(200).coefficients
    assert draws[:, 0].std() == pytest.approx(of(fit, "bili", "std_error")[0], rel=0.01)
    assert draws[:, -1].std() == pytest.approx(of(fit, "death", "std_error")[2], rel=0.01)
    risks = [result.predict_risk(*first(3), landmark=1, times=5) for result in (plain, fit, loaded)]
    assert_frame_equal(risks[1], risks[2])
    assert_allclose(risks[0]["risk"], risks[1]["risk"])
    assert not np.allclose(risks[0]["upper"], risks[1]["upper"], rtol=1e-4)


@pytest.mark.parametrize("method", COMPARATORS)
def test_row_order_and_units_change_nothing(method):
    visits, subjects = first(60)
    fit = model().fit(visits, subjects, method=method)
    days = visits.assign(year=visits["year"] * 365), subjects.assign(years=subjects["years"] * 365)
    other = model().fit(*(table.sample(frac=1, random_state=1) for table in days), method=method)
    assert_allclose(other.summary()["p_value"], fit.summary()["p_value"], rtol=1e-3)


@pytest.mark.quick
def test_the_result_says_what_it_is_and_what_it_cannot_do(pbc):
    fit = model().fit(*pbc, method="two_stage")
    assert isinstance(fit, jm.ComparatorFit) and list(fit.parameters["death"]) == ["age", "value(bili)"]
    assert str(fit).startswith("Two-stage method") and "They ignore that the trajectories" in str(fit)
    assert_allclose(fit.hazard_ratios()["hazard_ratio"], np.exp(of(fit)))
    assert fit.hazard_ratios("sd")["per"][0] == pytest.approx(pbc[1]["age"].std())
    for name in ("predict_risk", "save", "simulate", "aic"):
        with pytest.raises(jm.ModelError, match=f"has no {name}.*method='joint'"):
            getattr(fit, name)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("wrong", "options", "message"),
    [
        (model(), {"method": "twostage"}, "Did you mean 'two_stage'"),
        (model(), {"std_errors": "robust"}, "sandwich"),
        (model(), {"std_errors": "sandwich", "bootstrap": 10}, "no use"),
        (model(), {"bootstrap": True}, "number of replicates"),
        (model(), {"bootstrap": 10, "seed": -1}, "seed must be"),
        (model(), {"method": "two_stage", "integration": 5}, "takes no integration"),
        (model(priors="default"), {"method": "two_stage"}, "takes no priors"),
        (model("age"), {"method": "two_stage"}, "needs an event with an association"),
        (model("slope(bili)"), {"method": "last_value"}, r"does not give slope\(bili\)"),
        (model("ranef(bili)"), {"method": "conditional_score"}, r"ranef\(bili\) needs"),
        (model(marker="log(bili) ~ year + (1 | id)"), {"method": "conditional_score"}, "covers year"),
        (model(marker="hepato ~ (1 | id)", family="bernoulli"), {"method": "conditional_score"}, "bernoulli"),
    ],
)
def test_refusals(pbc, wrong, options, message):
    with pytest.raises(jm.ModelError, match=message):
        wrong.fit(*pbc, **options)


def test_what_cannot_be_estimated_or_afforded_is_an_error(pbc, monkeypatch):
    visits, subjects = pbc
    with pytest.raises(jm.FitError, match=r"slope\(bili\) is the same for everyone"):
        model("slope(bili)", "log(bili) ~ year + (1 | id)").fit(*pbc, method="two_stage")
    with pytest.raises(jm.FitError, match=r"spared.* separates"):
        spared = subjects.assign(spared=(subjects["status"] == "alive") & (subjects["id"] < 50))
        model("spared + value(bili)").fit(visits, spared, method="two_stage")
    with pytest.raises(jm.FitError, match="No event of 'death' is left"):
        at_the_end = visits.drop_duplicates("id").assign(year=subjects["years"].to_numpy())
        model(marker="log(bili) ~ 1").fit(at_the_end, subjects, method="last_value")
    with pytest.raises(jm.FitError, match="budget"):
        model().fit(*pbc, method="two_stage", bootstrap=100_000, max_time=0.1)
    monkeypatch.setattr(risk_sets, "MAX_NUMBERS", 10_000)
    with pytest.raises(jm.DataError, match="Round the times"):
        model().fit(*pbc, method="two_stage")


def test_a_marker_of_another_family_goes_through_the_engine():
    visits, subjects = first(100)
    marker = "hepato ~ year + (1 | id)"
    fit = model("value(bili)", marker, "bernoulli").fit(visits, subjects, method="two_stage")
    alone = jm.JointModel({"bili": jm.Marker(marker, "bernoulli")}, time="year").fit(visits, subjects)
    effects = alone.random_effects().iloc[:, 1].to_numpy()
    sets = [
        (effects[[case[0].id - 1 for case in cases], None], np.array([case[3] for case in cases]))
        for _, cases in histories(visits, subjects)
    ]
    assert_allclose(of(fit, "bili"), of(alone, "bili"))
    assert_allclose(of(fit), cox(sets), rtol=1e-5)


def test_the_command_writes_what_a_comparator_has(tmp_path):
    (tmp_path / "model.toml").write_text(
        f'time = "year"\ndata.example = "pbc"\nmarkers.bili.formula = "{LINE}"\n'
        "events.death.formula = \"Surv(years, status == 'dead') ~ value(bili)\"\n"
        '[fit]\nmethod = "two_stage"\nstd_errors = "bootstrap"\nbootstrap = 5\nseed = 3\n'
    )
    (out := tmp_path / "out").mkdir()
    (out / "fit.jmjax").write_text("an earlier fit")
    run = CliRunner().invoke(app, ["fit", str(tmp_path / "model.toml"), "--out", str(out)])
    assert run.exit_code == 0 and "5 replicates with seed 3" in run.stdout
    written = {"summary.csv", "hazard_ratios.csv", "report.txt", "fit-earlier.jmjax"}
    assert {path.name for path in out.iterdir()} == written


def test_the_default_fit_imports_none_of_this():
    code = "import sys, jmjax.model; sys.exit('jmjax.infer.robust' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_comparator_draws_its_parametric_bootstrap_from_the_jumps_of_a_cox_baseline():
    death = jm.Event("Surv(years, status == 'dead') ~ value(bili)", "cox")
    cox = jm.JointModel({"bili": jm.Marker("log(bili) ~ year + (1 | id)")}, {"death": death}, time="year")
    fit = cox.fit(*first(100), method="two_stage", std_errors="parametric_bootstrap", bootstrap=20, seed=0)
    ratios = fit.summary()["std_error"] / cox.fit(*first(100), method="two_stage").summary()["std_error"]
    assert ratios.between(0.5, 1.6).all()
