"""Discrete time, against binary regressions on a row for each subject and period."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import jmjax as jm
from jmjax.data.assemble import build_kernel
from jmjax.data.batches import make_chunks
from jmjax.data.design import freeze
from jmjax.kernels.hazards import TimeRule
from jmjax.runtime.compilation import executable

CHANCES = {"logit": special.expit, "cloglog": lambda eta: -np.expm1(-np.exp(eta))}
ENDS = np.array([2.0, 4, 6, 9, 15])


def regression(period, x, happened, link, share):
    """The estimates, periods first, and the log-likelihood."""
    design = np.column_stack([period[:, None] == np.arange(period.max() + 1), x])

    def loss(coefficients):
        chance = 1 - (1 - CHANCES[link](design @ coefficients)) ** share
        return -np.log(np.where(happened, chance, 1 - chance) + 1e-300).sum()

    found = optimize.minimize(loss, np.append(np.full(period.max() + 1, -2.0), np.zeros(x.shape[1])))
    return found.x, -found.fun


@pytest.mark.parametrize("grouped", [False, True])
def test_competing_events_take_their_chances_in_turn(pbc, grouped, tmp_path):
    """Either the table holds the periods' ends, or `knots=` groups exact times."""
    subjects = pbc[1].assign(x=(pbc[1]["age"] - 50) / 10, years=pbc[1]["years"].clip(upper=9))
    subjects.loc[subjects["years"] == 9, "status"] = "alive"
    ends, last = ENDS[:-1], np.searchsorted(ENDS, subjects["years"])
    ended = (subjects["status"] != "alive").to_numpy()
    if not grouped:
        subjects["years"] = np.where(ended, ENDS[last], subjects["years"])
    links, knots = {"transplant": "cloglog", "dead": "logit"}, list(ends[:-1]) if grouped else None
    events = {
        name: jm.Event(f"Surv(years, status == '{name}') ~ x + x:year", "discrete", link=link, knots=knots)
        for name, link in links.items()
    }
    fit = jm.JointModel(events=events, time="year").fit(subjects)

    stop, starts = np.where(ended, ENDS[last], subjects["years"])[:, None], np.append(0, ends[:-1])
    shares = ((stop - starts) / (ends - starts)).clip(0, 1) if grouped else 1.0 * (stop >= ends)
    who, period = np.nonzero(shares)
    outcome = np.where(period == last[who], subjects["status"].to_numpy()[who], "alive")
    x = subjects["x"].to_numpy()[who, None] * np.column_stack([period * 0 + 1, ends[period]])
    total, chances, at_risk = 0.0, [], np.ones(len(who), bool)
    for name, link in links.items():
        found, value = regression(
            period[at_risk], x[at_risk], outcome[at_risk] == name, link, shares[who, period][at_risk]
        )
        np.testing.assert_allclose(list(fit.parameters[name].values()), found, atol=2e-3)
        total, at_risk = total + value, at_risk & (outcome != name)
        chances.append(CHANCES[link](found[:-2] - 1.5 * (found[-2] + found[-1] * ends)))
    assert fit.log_likelihood == pytest.approx(total, abs=1e-4)

    fit.save(tmp_path / "fit.jmjax")
    fit, alike = jm.load(tmp_path / "fit.jmjax"), pd.DataFrame({"id": range(6000), "x": -1.5})
    first, second = chances[0], (1 - chances[0]) * chances[1]
    alive = np.cumprod(np.append(1, 1 - first - second))[:-1]
    expected = np.cumsum(alive * [first, second], 1)
    risks = fit.predict_risk(None, alike[:1], landmark=0, times=[2, 5, 6, 9], level=None)
    np.testing.assert_allclose(risks["risk"], expected.ravel(), atol=1e-3)
    drawn = fit.simulate(alike, follow_up=9, seed=0)[1]
    assert set(drawn["years"]) == set(ends)
    seen = [[((drawn["status"] == name) & (drawn["years"] <= end)).mean() for end in ends] for name in links]
    np.testing.assert_allclose(seen, expected, atol=0.02)


def test_long_periods_keep_the_hazard_under_censoring_late_entry_and_a_switch():
    """Most leave during each period, and many start a treatment there that does nothing."""
    rng, count = np.random.default_rng(0), 10_000
    entry = rng.uniform(-2, 2, count).clip(0)
    event, switch = entry + rng.exponential([[2], [1]], (2, count))
    censoring = np.minimum(entry + rng.uniform(0, 4, count), 5)
    subjects = pd.DataFrame({"id": range(count), "start": entry, "stop": np.minimum(event, censoring)})
    kind, treated = (event < censoring) * rng.integers(1, 3, count), switch < subjects["stop"]
    before = subjects.assign(stop=subjects["stop"].clip(upper=switch), kind=kind * ~treated, treated=0)
    rows = pd.concat([before, subjects.assign(start=switch, kind=kind, treated=1)[treated]])
    data = {"subjects": subjects[["id"]], "tables": {"rows": rows}}

    def death(flag, terms="treated"):
        formula = f"Surv(start, stop, {flag}) ~ {terms}"
        return jm.Event(formula, "discrete", knots=[2, 4], link="cloglog", table="rows")

    fit = jm.JointModel(events={"death": death("kind > 0")}).fit(**data)
    table = fit.summary()
    assert (abs(table["estimate"] - np.log([1, 1, 1, 0.5])) < 3 * table["std_error"]).all()
    with pytest.raises(jm.ModelError, match="inside its periods"):
        fit.predictive_check(**data)
    with pytest.raises(jm.ModelError, match="change inside a discrete period"):
        jm.compare(fit, jm.JointModel(events={"death": death("kind > 0", "1")}).fit(**data))
    with pytest.raises(jm.DataError, match="more knots="):
        jm.JointModel(events={"one": death("kind == 1"), "other": death("kind == 2")}).fit(**data)


def test_times_that_make_no_periods_are_refused(pbc):
    model = jm.JointModel(events={"death": jm.Event("Surv(years, age > 0) ~ sex", "discrete")})
    with pytest.raises(jm.DataError, match="knots="):
        model.fit(pbc[1])
    with pytest.raises(jm.DataError, match="add 1"):
        model.fit(pbc[1].assign(years=pbc[1]["years"] // 1))
    with pytest.raises(jm.ModelError, match="link="):
        jm.Event("Surv(years, dead) ~ age", "weibull", link="cloglog")
    death = jm.Event("Surv(years, status == 'dead') ~ value(bili)", "discrete", knots=[4])
    joint = jm.JointModel({"bili": jm.Marker("log(bili) ~ year + (1 | id)")}, {"death": death}, time="year")
    with pytest.raises(jm.ModelError, match="discrete time"):
        joint.fit(*pbc, method="two_stage")
    assert "Marker bili" in str(joint.fit(*pbc, method="marker_only"))


@pytest.mark.parametrize("link", ["logit", "cloglog"])
def test_the_samplers_density_at_one_point_is_the_integrated_term(pbc, link):
    death = jm.Event("Surv(years, status == 'dead') ~ age + value(y)", "discrete", knots=[3, 6], link=link)
    model = jm.JointModel({"y": jm.Marker("log(bili) ~ year + (year | id)")}, {"death": death}, time="year")
    dataset, rng = freeze(model.spec, *pbc), np.random.default_rng(0)
    (hazard,), (data,) = build_kernel(dataset).hazards, make_chunks(dataset)[0].batch.events
    layout, rule = dataset.design.layout, TimeRule.gauss(1, 1)

    def both(parameters, u):
        at_point = jax.value_and_grad(lambda u: hazard.log_density(parameters, data, rule, u).sum())
        return at_point(u), jax.value_and_grad(
            lambda u: hazard.term(parameters, data, rule).log_density(u).sum()
        )(u)

    with jax.enable_x64(True):
        arguments = (
            layout.parameters(rng.normal(0, 0.02, layout.size)),
            rng.normal(size=(2, data.bounds.shape[-1])),
        )
        found, expected = executable(both, *arguments)(*jax.tree.leaves(arguments))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12, equal_nan=False)
