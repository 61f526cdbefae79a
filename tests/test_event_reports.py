"""What results say of each kind of event: counts, ratios, the report, and which models compare."""

from pathlib import Path
from types import SimpleNamespace

import histories
import numpy as np
import pandas as pd
import pytest
from histories import DEATH, FLARE, TRANSPLANT
from scipy import optimize, stats

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.results import comparison, report, tables
from jmjax.results.counts import Counts

VISITS, SUBJECTS, TABLES = histories.pbc()
FLARES = TABLES["flares"]


def saved(name):
    return jm.load(Path(__file__).with_name("saved") / "format-2" / f"{name}.jmjax")


def unfitted(markers=None, covariance="full", rows=TABLES, **events):
    model = jm.JointModel(markers, events, time="year", covariance=covariance)
    dataset = freeze(model.spec, **histories.arguments(model, VISITS if markers else None, SUBJECTS, rows))
    return SimpleNamespace(design=dataset.design, counts=Counts.of(dataset))


def death(terms="1", baseline="weibull", **options):
    return jm.Event(DEATH + terms, baseline, **options)


def transplant(terms="1", **options):
    return jm.Event(TRANSPLANT + terms, "weibull", **options)


def flare(terms="1", baseline="exponential", **options):
    return jm.Event(FLARE + terms, baseline, table="flares", recurrent=True, **options)


def fitted(event, **given):
    return jm.JointModel(events={"e": event}).fit(subjects=SUBJECTS, **given)


@pytest.mark.quick
def test_the_report_says_what_each_event_is():
    flared, ill = FLARES.query("flare"), SUBJECTS.query("upper > 0")
    said = {
        "fit": [
            f"flare: {len(flared)} events in {flared['id'].nunique()} subjects",
            f"over a time at risk of {FLARES.eval('stop - start').sum():,.0f}",
            "(weibull baseline, recurrent)",
            "the time since the previous event",
            "frailty is gamma",
            "time plus age. Each level of sex",
        ],
        "multistate": [
            f"ascites: {len(ill)} events ({len(ill) / 312:.1%}), {len(ill)} known only to an interval",
            "transition from ill to dead",
            "age has the coefficient listed under death",
        ],
        "posterior": ["accelerated failure time", "Time ratios", "Cure transplant.cure (mixture model)"],
    }
    for name, phrases in said.items():
        text = " ".join(str(saved(name)).split())
        assert [phrase for phrase in phrases if phrase not in text] == [] and "Nothing links" not in text


def test_each_ratio_goes_by_its_own_name():
    result = saved("posterior")
    estimates = result.summary().set_index(["part", "term"])["estimate"]
    expected = {
        "hazard": [("transplant", "ranef(bili)[Intercept]")],
        "time": [("death", "drug[T.placebo]"), ("death", "value(bili)")],
        "odds": [("transplant.cure", "scale(age)")],
    }
    for kind, names in expected.items():
        table = getattr(result, f"{kind}_ratios")().set_index(["part", "term"])
        assert list(table.index) == names
        np.testing.assert_allclose(np.log(table[f"{kind}_ratio"]), estimates[table.index])
    assert result.odds_ratios("sd")["per"].item() == pytest.approx(1, abs=0.01)
    with pytest.raises(jm.ModelError, match=r"scale='aft'.* Use hazard_ratios"):
        saved("fit").time_ratios()
    assert saved("fit").hazard_ratios("doubling").iloc[-1][["term", "per"]].tolist() == [
        "ranef(flare)[Intercept]",
        np.log(2),
    ]


@pytest.mark.parametrize(
    ("terms", "kept"),
    [
        ("ns(age, 2) + value(bili) * sex", ["value(bili)", "sex[T.m]", "value(bili):sex[T.m]"]),
        ("age + value(bili) + I(value(bili)**2)", ["age"]),
        ("ns(value(bili), 2) + I(slope(bili) / 2)", ["I(slope(bili) / 2)"]),
        ("value(bili) + value(bili):area(bili)", ["value(bili)"]),
    ],
)
def test_curves_have_no_one_ratio(terms, kept):
    design = unfitted(histories.BILI, death=death(terms)).design
    assert [term for _, term in tables.ratio_columns(design)] == kept


def test_a_frailty_links_an_event_to_the_markers_only_if_they_may_be_correlated():
    events = {"flare": flare("(1 | id)"), "death": death("ranef(flare)")}
    for covariance, linked in (("full", True), ("blocks", False)):
        assert report._is_linked(unfitted(histories.BILI, covariance, **events).design) == linked


def test_a_history_has_one_fingerprint_however_it_is_cut():
    def digest(rows):
        return unfitted(rows={"flares": rows}, e=flare()).counts.outcomes

    middle = FLARES.eval("(start + stop) / 2")
    halves = pd.concat([FLARES.assign(start=middle), FLARES.assign(stop=middle, flare=False)])
    inner = FLARES.index[FLARES["flare"] & FLARES["id"].eq(FLARES["id"].shift(-1))][-1]
    others = [
        FLARES.assign(flare=FLARES["flare"] & (FLARES.index != inner)),
        halves.drop(halves.index[-3:-2]),
    ]
    assert digest(halves) == digest(FLARES) not in map(digest, others)
    rows = FLARES.merge(SUBJECTS).eval("dies = (stop == years) & (status == 'dead')")[[*FLARES, "dies"]]
    from_rows = [
        unfitted(
            rows={"flares": rows.eval("late = start > 3")},
            e=jm.Event(f"Surv(start, stop, dies) ~ {terms}", table="flares"),
        ).counts
        for terms in ("swollen", "swollen + late")
    ]
    assert from_rows[0].outcomes == unfitted(e=death()).counts.outcomes
    assert from_rows[0].columns["swollen"] == from_rows[1].columns["swollen"]


def test_an_interval_is_not_its_midpoint_but_may_be_counted():
    def counts(left, terms="1"):
        return unfitted(ill=jm.Event(f"{left} ~ 1", terminal=False), death=death(terms)).counts.outcomes

    seen = "Interval(years / 4, years / 2)"
    assert counts(seen) == counts(seen, "count(ill)") != counts("Surv(years * 3 / 8, years > 0)")
    assert counts("Interval(years / 2, years / 2)") == counts("Surv(years / 2, years > 0)")


TIED = {"shared": {"age": "a"}}


@pytest.mark.parametrize(
    ("small", "large", "nested"),
    [
        ([death("age", "exponential", scale="aft")], [death("age", scale="aft")], True),
        ([death("age")], [death("age + sex", scale="aft")], False),
        ([death("sex")], [death("sex + drug", time_offset="age")], False),
        ([death("sex")], [death("strata(sex)")], True),
        ([death("strata(drug)")], [death("age + strata(sex)")], False),
        ([death(cure="~ 1")], [death(cure="~ age")], True),
        ([death(cure="~ 1")], [death(cure="~ age", cure_model="promotion")], False),
        ([death("age"), transplant("age", **TIED)], [death("age"), transplant("age")], True),
        ([death("age"), transplant()], [death("age + sex"), transplant("age", **TIED)], False),
        ([death("age"), transplant("age", **TIED)], [death("age + sex"), transplant()], False),
        ([flare()], [flare("(1 | id)", frailty="gamma")], True),
        ([flare("(1 | id)")], [flare("age + (1 | id)", frailty="gamma")], False),
        ([flare("1", "weibull")], [flare("age", "weibull", clock="reset")], False),
    ],
)
def test_nesting_needs_terms_that_mean_the_same(small, large, nested):
    pair = [unfitted(**dict(zip("ab", events, strict=False))) for events in (small, large)]
    assert comparison._is_nested(*pair) == nested and not comparison._is_nested(*pair[::-1])


def test_a_frailty_is_tested_on_its_boundary():
    """A gamma frailty on a constant rate makes each subject's count negative binomial."""
    rng = np.random.default_rng(3)
    counts = rng.poisson(2 * rng.gamma(8, 1 / 8, len(SUBJECTS)))
    edges = [np.linspace(0, 1, count + 2) for count in counts]
    rows = pd.concat(
        pd.DataFrame({"id": id, "start": own[:-1], "stop": own[1:], "flare": own[1:] < 1})
        for id, own in zip(SUBJECTS["id"], edges, strict=True)
    )
    fits = [fitted(event, tables={"flares": rows}) for event in (flare(), flare("(1 | id)", frailty="gamma"))]
    mean = counts.mean()
    best = optimize.minimize_scalar(
        lambda k: -stats.nbinom.logpmf(counts, k, k / (k + mean)).sum(), bounds=(1, 99)
    )
    statistic = 2 * (-best.fun - stats.poisson.logpmf(counts, mean).sum())
    row = jm.compare(fits).iloc[-1]
    assert row["statistic"] == pytest.approx(statistic, abs=0.02)
    assert row["p_value"] == pytest.approx(stats.chi2.sf(statistic, 1) / 2, rel=0.02)


def test_strata_are_tested_against_a_term_and_a_cure_fraction_is_not():
    term, strata = fitted(death("sex")), fitted(death("strata(sex)"))
    apart = [
        jm.JointModel(events={"e": death()}).fit(own).log_likelihood for _, own in SUBJECTS.groupby("sex")
    ]
    row = jm.compare(term, strata).iloc[-1]
    assert row["test_df"] == 1
    assert row["statistic"] == pytest.approx(2 * (sum(apart) - term.log_likelihood), abs=0.01)
    row = jm.compare(fitted(transplant()), fitted(transplant(cure="~ 1"))).iloc[-1]
    assert np.isnan(row["p_value"]) and "cure fraction" in row["note"]


def test_likelihoods_with_jumps_compare_only_with_their_like():
    def check(*events):
        comparison._check_comparable({k: unfitted(**{f"e{k}": e}) for k, e in enumerate(events)}, {})

    check(death("age", "cox"), death("sex", "cox"))
    check(death("1", "discrete", knots=[4]), death("1", "discrete", knots=[4], link="cloglog"))
    for pair in (
        (death("age", "cox"), death("age")),
        (death("age", "cox"), death("age + strata(sex)", "cox")),
        (death("1", "piecewise", knots=[4]), death("1", "discrete", knots=[4])),
        (death("1", "discrete", knots=[3]), death("1", "discrete", knots=[4])),
    ):
        with pytest.raises(jm.ModelError, match="a scale of its own"):
            check(*pair)
