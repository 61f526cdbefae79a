"""Residuals and survival checks, against brute force, other software and simulated truth."""

from dataclasses import dataclass

import cohorts
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jmjax as jm
from jmjax.data.design import Design, freeze
from jmjax.predict.belief import NormalBelief
from jmjax.predict.product_limit import AtRisk
from jmjax.results.checks import Checks

pytestmark = pytest.mark.optimised

# Every family, two competing events and one that is not terminal, late entry, and a dose that changes.
MODEL = jm.JointModel(
    markers={
        "y": jm.Marker("y ~ t + (1 | id)"),
        "flag": jm.Marker("flag ~ t + (1 | id)", family="bernoulli"),
        "count": jm.Marker("count ~ t + (1 | id)", family="poisson"),
    },
    events={
        "death": jm.Event("Surv(entry, stop, cause == 1) ~ x + dose + value(y)", "exponential"),
        "other": jm.Event("Surv(entry, stop, cause == 2) ~ value(flag)", "exponential"),
        "ill": jm.Event("Surv(entry, onset, diagnosed) ~ value(count)", "exponential", terminal=False),
    },
    time="t",
    origin=0,
    covariance="diagonal",
)
SDS = np.array([1.0, 1.8, 0.8])
TRUTH = {
    "y": {"Intercept": 0.0, "t": 0.2, "sigma": 0.6},
    "flag": {"Intercept": -1.0, "t": 0.3},
    "count": {"Intercept": 0.5, "t": -0.1},
    "death": {"Intercept": -2.5, "x": 0.5, "dose": 0.7, "value(y)": 0.9},
    "other": {"Intercept": -2.5, "value(flag)": 0.4},
    "ill": {"Intercept": -2.2, "value(count)": 0.8},
    "ranef": {f"sd({name}:Intercept)": sd for name, sd in zip(["y", "flag", "count"], SDS, strict=True)},
}


def predictors(b, t):
    return b[0] + 0.2 * t, b[1] - 1 + 0.3 * t, b[2] + 0.5 - 0.1 * t


def log_hazards(b, t, x, dose):
    y, flag, count = predictors(b, t)
    return -2.5 + 0.5 * x + 0.7 * dose + 0.9 * y, -2.5 + 0.4 * flag, -2.2 + 0.8 * count


def simulate(count, seed):
    """Those with a high `x` enter late, and are censored early."""
    rng = np.random.default_rng(seed)
    b, x = cohorts.draw_effects(rng, count, SDS), rng.standard_normal((count, 1))
    times = cohorts.draw_schedule(rng, count, 5, 5)
    switch = np.where(rng.uniform(size=(count, 1)) < 0.5, times[:, 2:3], np.inf)
    entry = np.where(x[:, 0] > 0, rng.uniform(0, 1.5, count), 0)
    censoring = (entry + rng.exponential(8 * np.exp(-x[:, 0] / 2))).clip(max=5)

    def draw(k, since):
        def log_hazard(t):
            return np.where(t > since, log_hazards(b, t, x, t > switch)[k], -50)

        return cohorts.draw_event_times(rng, log_hazard, 5)

    death, other, ill = draw(0, 0), draw(1, 0), draw(2, entry[:, None])
    y, flag, rate = predictors(b, times)
    measured = {
        "y": rng.normal(y, 0.6),
        "flag": rng.binomial(1, special.expit(flag)),
        "count": rng.poisson(np.exp(rate)),
        "dose": 1.0 * (times >= switch),
    }
    visits, subjects = cohorts.tables(times, measured, np.minimum(death, other), censoring, x=x, entry=entry)
    ill = np.maximum(ill, entry + 1e-3)
    subjects = subjects.assign(
        cause=subjects["dead"] * np.where(death < other, 1, 2),
        onset=np.minimum(ill, subjects["stop"]),
        diagnosed=ill < subjects["stop"],
        high=np.where(x[:, 0] > 0.5, "high", "low"),
    )
    subjects = subjects[subjects["stop"] > entry]
    return visits[visits["id"].isin(subjects["id"])], subjects


@dataclass
class Known(Checks):
    """A result whose parameters are given."""

    design: Design
    parameters: dict

    @property
    def _belief(self):
        layout = self.design.layout
        reported = np.array([self.parameters[part][term] for part, term in layout.names])
        return NormalBelief(self.design, layout.from_reported(reported), None)

    def but(self, part, **terms):
        return Known(self.design, self.parameters | {part: self.parameters[part] | terms})


@pytest.fixture(scope="module")
def tables():
    return simulate(4000, 0)


@pytest.fixture(scope="module")
def truth(tables):
    return Known(freeze(MODEL.spec, *tables).design, TRUTH)


@pytest.fixture(scope="module")
def by_marker(truth, tables):
    return truth.marker_residuals(*tables)


@pytest.fixture(scope="module")
def by_event(truth, tables):
    return truth.event_residuals(*tables)


class Brute:
    """One subject, on a dense grid of the random effects, along each of which the posterior is separate."""

    b = np.linspace(-6, 6, 601) * SDS[:, None]

    def __init__(self, tables, id):
        self.visits, self.person = tables[0].query("id == @id"), tables[1].set_index("id").loc[id]
        self.measured = [self._log_densities(visit) for visit in self.visits.itertuples()]
        person = self.person
        cuts = [0, person.entry, person.onset, person.stop, *self.visits["t"]]
        self.edges = np.union1d(cuts, np.linspace(0, person.stop, 200))

    def _log_densities(self, visit):
        y, flag, count = predictors(self.b, visit.t)
        return np.stack(
            [
                stats.norm.logpdf(visit.y, y, 0.6),
                stats.bernoulli.logpmf(visit.flag, special.expit(flag)),
                stats.poisson.logpmf(visit.count, np.exp(count)),
            ]
        )

    def filter(self):
        """The hazards accrued given the past alone, and the log posterior at the end."""
        person, seen = self.person, dict(zip(self.visits["t"], self.measured, strict=True))
        log_weight, accrued = -((self.b / SDS[:, None]) ** 2) / 2, np.zeros(3)
        for start, stop in zip(self.edges, self.edges[1:], strict=False):
            log_weight = log_weight + seen.get(start, 0)
            dose = self.visits["dose"][self.visits["t"] <= start].iloc[-1]
            step = np.exp(log_hazards(self.b, (start + stop) / 2, person.x, dose)) * (stop - start)
            step[2] *= person.entry <= start < person.onset
            chances = special.softmax(log_weight, 1) * np.exp(-step)
            accrued -= np.log(chances.sum(1)) * (start >= person.entry)
            happened = [stop == person.stop and person.cause == k for k in (1, 2)]
            happened.append(stop == person.onset and person.diagnosed)
            log_weight += np.array(happened)[:, None] * log_hazards(self.b, stop, person.x, dose) - step
        return accrued, log_weight

    def residuals(self):
        log_weight, prior = self.filter()[1], special.softmax(-((self.b / SDS[:, None]) ** 2) / 2, 1)
        for visit, own in zip(self.visits.itertuples(), self.measured, strict=True):
            y, flag, count = predictors(self.b, visit.t)
            means = np.stack([y, special.expit(flag), np.exp(count)])
            noise = np.stack([0.36 + 0 * y, means[1] * (1 - means[1]), means[2]])
            rest = special.softmax(log_weight - own, 1)
            left_out = (rest * means).sum(1)
            variance = (rest * (noise + (means - left_out[:, None]) ** 2)).sum(1)
            yield pd.DataFrame(
                {
                    "id": visit.id,
                    "marker": ["y", "flag", "count"],
                    "time": visit.t,
                    "fitted": (special.softmax(log_weight, 1) * means).sum(1),
                    "population": (prior * means).sum(1),
                    "standardised": ([visit.y, visit.flag, visit.count] - left_out) / np.sqrt(variance),
                }
            )


def test_marker_residuals_match_brute_force(tables, by_marker):
    expected = pd.concat(table for id in tables[1]["id"][:25] for table in Brute(tables, id).residuals())
    both = expected.merge(by_marker, on=["id", "marker", "time"], suffixes=("_brute", ""), validate="1:1")
    assert len(both) == len(expected)
    np.testing.assert_allclose(both["population"], both["population_brute"], rtol=1e-5, atol=1e-9)
    np.testing.assert_allclose(both["fitted"], both["fitted_brute"], rtol=0.005, atol=0.005)
    np.testing.assert_allclose(both["standardised"], both["standardised_brute"], rtol=0.03, atol=0.03)
    np.testing.assert_array_equal(both["residual"], both["observed"] - both["fitted"])


def test_a_precise_marker_with_slopes_is_left_out_exactly():
    """Leverages come close to one. Given the rest, a normal vector's entries follow from its precision."""
    visits, _ = cohorts.straight_lines(40, 2)
    model = jm.JointModel(markers={"y": jm.Marker("y ~ t + (t | id)")}, time="t")
    ranef = {"sd(y:Intercept)": 2.0, "sd(y:t)": 1.0, "cor(y:Intercept,y:t)": 0.4}
    parameters = {"y": {"Intercept": 1.0, "t": 0.2, "sigma": 0.02}, "ranef": ranef}
    table = Known(freeze(model.spec, visits, None).design, parameters).marker_residuals(visits)
    for _, rows in table.groupby("id"):
        z = np.column_stack([np.ones(len(rows)), rows["time"]])
        precision = np.linalg.inv(z @ [[4, 0.8], [0.8, 1]] @ z.T + 0.02**2 * np.eye(len(z)))
        score = precision @ (rows["observed"] - z @ [1, 0.2])
        np.testing.assert_allclose(rows["standardised"], score / np.sqrt(np.diag(precision)), atol=1e-5)
        np.testing.assert_allclose(rows["residual"], 0.02**2 * score, atol=1e-8)


def test_event_residuals_match_brute_force(tables, by_event):
    ids = tables[1]["id"][:25]
    found = by_event.pivot(index="id", columns="event", values="cox_snell").loc[
        ids, ["death", "other", "ill"]
    ]
    np.testing.assert_allclose(found, [Brute(tables, id).filter()[0] for id in ids], rtol=0.03)
    np.testing.assert_array_equal(by_event["martingale"], by_event["status"] - by_event["cox_snell"])


def z_score(rows, column):
    """Of the mean, from subjects' totals."""
    totals = rows.groupby("id")[column].sum()
    return totals.sum() / np.sqrt((totals**2).sum())


def test_standardised_residuals_have_mean_0_and_variance_1_despite_dropout(by_marker):
    table = by_marker.assign(excess=by_marker["standardised"] ** 2 - 1)
    for _, rows in table.groupby(["marker", table["time"] > 2]):
        assert abs(z_score(rows, "standardised")) < 3
        assert abs(z_score(rows, "excess")) < 3
    late = table.query("marker == 'y' and time > 2")
    assert stats.kstest(late["standardised"], "norm").pvalue > 0.01
    assert z_score(late.assign(raw=late["observed"] - late["population"]), "raw") < -10


def largest_z(rows):
    """Over stretches of the Cox-Snell residuals, of events seen against a unit exponential's."""
    residual, scores = rows["cox_snell"], []
    for low, high in [(0, 0.1), (0.1, 0.3), (0.3, 0.7), (0.7, np.inf)]:
        expected = (residual.clip(low, high) - low).sum()
        scores.append((rows["status"][residual.between(low, high)].sum() - expected) / np.sqrt(expected))
    return np.abs(scores).max()


def test_cox_snell_residuals_are_unit_exponential_and_martingales_have_mean_0(tables, by_event):
    table = by_event.merge(tables[1][["id", "high"]])
    for _, rows in table.groupby(["event", "high"]):
        assert largest_z(rows) < 3
        assert abs(z_score(rows, "martingale")) < 3


@pytest.fixture(scope="module")
def weibull():
    """No covariates, so everything has a closed form. The hazard is infinite at time 0."""
    rng = np.random.default_rng(1)
    time, censoring = rng.weibull(0.6, 400).round(2) + 0.01, rng.uniform(0, 3, 400).round(1)
    table = pd.DataFrame({"id": range(400), "stop": np.minimum(time, censoring), "dead": time <= censoring})
    model = jm.JointModel(events={"death": jm.Event("Surv(stop, dead) ~ 1", "weibull")})
    return Known(freeze(model.spec, None, table).design, {"death": {"Intercept": 0.0, "shape": 0.6}}), table


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:The confidence interval is undefined")
def test_one_event_gives_kaplan_meier_and_the_closed_form(weibull):
    result, table = weibull
    curves = result.survival_check(subjects=table, level=0.9)
    assert list(curves) == ["event", "time", "n_at_risk", "expected", "observed", "lower", "upper"]
    survival = stats.ecdf(stats.CensoredData.right_censored(table["stop"], ~table["dead"])).sf
    interval = survival.confidence_interval(0.9, method="log-log")
    for column, curve in (("observed", survival), ("lower", interval.high), ("upper", interval.low)):
        np.testing.assert_allclose(curves[column], 1 - curve.evaluate(curves["time"]), atol=1e-10)
    assert curves["n_at_risk"].tolist() == [(table["stop"] >= time).sum() for time in curves["time"]]
    np.testing.assert_allclose(curves["expected"], 1 - np.exp(-(curves["time"] ** 0.6)), atol=0.005)
    np.testing.assert_allclose(
        result.event_residuals(subjects=table)["cox_snell"], table["stop"] ** 0.6, rtol=1e-3
    )
    assert result.survival_check(subjects=table, times=9)[["expected", "observed"]].isna().all(axis=None)


@pytest.mark.quick
def test_aalen_johansen_matches_r(pbc):
    """survival::survfit(Surv(entry, years, factor(status)) ~ 1, id = id), entering at 0, then id %% 3."""
    subjects, times = pbc[1], np.array([2.5, 5, 10])

    def estimate(entry):
        kept = subjects[subjects["years"] > entry]
        ends = [(kept["status"] == name).to_numpy() for name in ("dead", "transplant")]
        return AtRisk(entry[kept.index].to_numpy(), kept["years"].to_numpy(), *ends).observed(times, 0.95)

    risk, _, upper = estimate(subjects["id"] * 0.0)
    np.testing.assert_allclose(risk, [0.150641, 0.2827737, 0.4873295], atol=1e-6)
    hazard = -np.log1p(-risk)
    error = np.log(-np.log1p(-upper) / hazard) * (1 - risk) * hazard / stats.norm.ppf(0.975)
    np.testing.assert_allclose(error, [0.0202507, 0.02554, 0.0332679], atol=1e-6)
    np.testing.assert_allclose(
        estimate(subjects["id"] % 3.0)[0], [0.1596915, 0.2901606, 0.4921411], atol=1e-6
    )


def test_what_has_no_meaning_is_refused(truth, tables, weibull):
    visits, subjects = tables
    with pytest.raises(jm.ModelError, match="no markers"):
        weibull[0].marker_residuals(subjects=weibull[1])
    with pytest.raises(jm.DataError, match="table of visits"):
        truth.event_residuals()
    with pytest.raises(jm.ModelError, match="Nobody is at risk"):
        weibull[0].survival_check(subjects=weibull[1], landmark=50)
    for options, error, message in (
        ({"time": 1}, jm.ModelError, "Did you mean 'times'"),
        ({"times": "all"}, jm.ModelError, "times= must be"),
        ({"level": 95}, jm.ModelError, "between 0 and 1"),
        ({"landmark": [1, 2]}, jm.ModelError, "one number"),
        ({"by": "y"}, jm.ModelError, "one value for each subject"),
        ({"by": "hihg"}, jm.DataError, "hihg"),
        ({"by": "x"}, jm.DataError, "takes up to"),
        ({"by": "dose"}, jm.DataError, "changes within a subject"),
    ):
        with pytest.raises(error, match=message):
            truth.survival_check(visits, subjects, **options)
    with pytest.raises(jm.DataError, match="'high' is empty in 1 subject"):
        truth.survival_check(visits, subjects.assign(high=subjects["high"].iloc[1:]), by="high")
