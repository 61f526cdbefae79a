"""Start-stop rows, states and intervals as users give them: the same time at risk, or a clear error."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from process_cases import episodes, people, stays, with_intervals

import jmjax as jm
from jmjax.data.design import freeze

VISITS, SUBJECTS = people()
VISITS, SUBJECTS = VISITS[VISITS["id"] != 4], SUBJECTS[SUBJECTS["id"] != 4].assign(entry=0.0)
ROWS, STAYS = episodes(SUBJECTS, without=()), stays(SUBJECTS)
MOVES = [("healthy", "ill"), ("ill", "healthy"), ("healthy", "dead"), ("ill", "dead")]
NUMBERS = {"healthy": 1, "ill": 2, "dead": 3}
MARKER = {"y": jm.Marker("y ~ t + (t | id)")}


def at_risk(events, subjects=SUBJECTS, visits=None, unit=1, **tables):
    """For each event, every piece at risk: its subject, bounds, flag and covariates. Nothing is compiled."""
    dataset = freeze(jm.JointModel(events=events, time="t").spec, visits, subjects, tables or None)
    found = []
    for risk in dataset.events:
        piece = np.flatnonzero(risk.pieces.at_risk)
        ids = [int(str(given).removeprefix("p")) for given in dataset.cohort.ids[risk.pieces.subject[piece]]]
        columns = [ids, *risk.pieces.bounds[:, piece] / unit, risk.pieces.event[piece]]
        rows = np.column_stack([*columns, *risk.multiplier_columns(piece)])
        found.append(rows[np.lexsort((rows[:, 1], rows[:, 0]))])
    return found


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)


def flares(right="x + load + count(flare)", flag="kind == 1", **options):
    formula = f"Surv(start, stop, {flag}) ~ {right}"
    return {"flare": jm.Event(formula, "weibull", table="rows", **{"recurrent": True} | options)}


DEATH = {"death": jm.Event("Surv(stop, cause > 0) ~ count(flare)", "weibull")}


def moves(flag="to == {!r}", right="x", pairs=MOVES, table="rows", **options):
    return {
        f"{a}_{b}": jm.Event(
            f"Surv(start, stop, {flag.format(b)}) ~ {right}",
            "weibull",
            table=table.format(a, b),
            transition=(a, b),
            **options,
        )
        for a, b in pairs
    }


def illness_death(illness="Surv(onset, diagnosed)"):
    lefts = [illness, *["Surv(stop, cause > 0)"] * 2]
    return {
        f"{a}_{b}": jm.Event(f"{left} ~ x", "weibull", transition=(a, b))
        for left, (a, b) in zip(lefts, [MOVES[0], *MOVES[2:]], strict=True)
    }


def one_for_each_way_out(rows):
    """As R's mstate has them."""
    long = rows.merge(pd.DataFrame(MOVES, columns=["from", "way"]))
    return long.assign(status=long["to"] == long["way"], to=long["way"])


def changed(table, who, **values):
    return table.assign(**{name: table[name].mask(who, value) for name, value in values.items()})


def with_rows(table, *rows):
    return pd.concat([table, pd.DataFrame(rows, columns=table.columns)], ignore_index=True)


ONSETS = SUBJECTS.assign(onset=SUBJECTS["onset"].where(SUBJECTS["diagnosed"] == 1, SUBJECTS["stop"]))
INTERVALS = with_intervals(SUBJECTS)
WAYS = one_for_each_way_out(STAYS)


def test_rows_are_read_as_written():
    (found,) = at_risk(flares("load"), rows=ROWS)
    expected = ROWS.assign(kind=ROWS["kind"] == 1).to_numpy(float)
    np.testing.assert_allclose(found[:, :5], expected)


@pytest.mark.parametrize(
    "recast",
    [
        lambda table: table.sample(frac=1, random_state=0),
        lambda table: table.assign(id="p" + table["id"].astype(str)).iloc[::-1],
        lambda table: pl.DataFrame(table.astype(object).where(table.notna(), None).to_dict("list")),
    ],
    ids=["shuffled", "text ids", "polars"],
)
@pytest.mark.parametrize(
    ("events", "rows"),
    [(flares(clock="reset") | DEATH, ROWS), (moves(clock="reset"), STAYS), (moves("status"), WAYS)],
    ids=["recurrent", "stays", "ways out"],
)
def test_the_form_of_the_tables_changes_nothing(recast, events, rows):
    assert_same(at_risk(events, recast(SUBJECTS), rows=recast(rows)), at_risk(events, rows=rows))


def test_days_for_years():
    subjects, rows = SUBJECTS.assign(stop=SUBJECTS["stop"] * 365.25), ROWS.copy()
    rows[["start", "stop"]] *= 365.25
    events = flares() | DEATH
    assert_same(at_risk(events, subjects, unit=365.25, rows=rows), at_risk(events, rows=ROWS))


def test_a_row_of_no_length_changes_nothing():
    for rows in (extra := with_rows(ROWS, (2, 1.0, 1.0, 0, 9.0)), extra[::-1]):
        assert_same(at_risk(flares(), rows=rows), at_risk(flares(), rows=ROWS))


@pytest.mark.parametrize(
    ("events", "tables"),
    [
        (moves(), {"rows": STAYS.fillna({"to": "censored"})}),
        (moves("status"), {"rows": STAYS.assign(status=STAYS["to"].notna())}),
        (moves("status"), {"rows": WAYS}),
        (
            moves(pairs=[(NUMBERS[a], NUMBERS[b]) for a, b in MOVES]),
            {"rows": STAYS.assign(**{side: STAYS[side].map(NUMBERS) for side in ("from", "to")})},
        ),
        (moves("status", table="{}_{}"), {f"{a}_{b}": own for (a, b), own in WAYS.groupby(["from", "to"])}),
    ],
    ids=["censored", "one flag", "ways out", "numbered", "a table each"],
)
def test_every_layout_of_stays_is_the_same(events, tables):
    assert_same(at_risk(events, **tables), at_risk(moves(), rows=STAYS))


def test_a_row_a_subject_is_the_same_as_stays():
    ill, last = ONSETS["diagnosed"] == 1, np.where(ONSETS["cause"] > 0, "dead", "censored")
    first = ONSETS.assign(start=0.0, stop=ONSETS["onset"], to=np.where(ill, "ill", last))
    rows = pd.concat([first, ONSETS.assign(start=ONSETS["onset"], to=last)[ill]])[
        ["id", "start", "stop", "to"]
    ]
    events = moves(pairs=[MOVES[0], *MOVES[2:]])
    assert_same(at_risk(illness_death(), ONSETS), at_risk(events, rows=rows))


def test_an_infinite_upper_bound_is_an_empty_one():
    events = illness_death("Interval(lower, upper)")
    assert_same(at_risk(events, INTERVALS.fillna({"upper": np.inf, "lower": 0})), at_risk(events, INTERVALS))


OTHERS = STAYS[STAYS["id"] != 1]
WRONG_ROWS = {
    "repeated": (flares(), pd.concat([ROWS, ROWS[:1]]), r"overlaps the next in 1 row \(id 0\)"),
    "gap times": (flares("x"), ROWS.assign(start=0, stop=ROWS["stop"] - ROWS["start"]), "overlaps"),
    "backwards": (flares(), changed(ROWS, ROWS["id"] == 0, start=9), "'stop' is before the start"),
    "flag copied down": (flares("x", "id2", recurrent=False), ROWS.assign(id2=ROWS["id"] % 2), "rows go on"),
    "codes for a flag": (flares(flag="kind"), ROWS, "neither 0 nor 1"),
    "empty flag": (flares(), changed(ROWS, ROWS["id"] == 0, kind=np.nan), "'kind' is empty in 1 row"),
    "empty covariate": (flares(), changed(ROWS, ROWS.index == 2, load=np.nan), "'load' is empty in 1 row"),
    "unknown id": (flares(), changed(ROWS, ROWS["id"] == 0, id=99), r"not in subjects in 1 row \(id 99\)"),
    "two at once": (flares(), with_rows(ROWS, (2, 1.0, 1.0, 1, 0.0)), "ends a row of no length"),
    "days": (
        flares() | DEATH,
        ROWS.assign(start=ROWS["start"] * 365, stop=ROWS["stop"] * 365),
        "after a terminal",
    ),
    "another x": (flares(), ROWS.assign(x=1.0), "'x' differs from subjects"),
    "no first states": (moves(), STAYS.drop(columns="from"), r"not then in the state 'ill' .*\(id 2, 6\)"),
    "misspelt to": (moves(), changed(STAYS, STAYS.index == 1, to="sick"), "without 'healthy_ill'"),
    "misspelt from": (moves(), changed(STAYS, STAYS.index == 2, **{"from": "sick"}), "two states"),
    "a letter short": (moves(), STAYS.replace({"to": {"dead": "ded"}}), "'ded', which is not quite 'dead'"),
    "capitals": (moves(), STAYS.replace({"from": {"ill": "Ill"}}), "not quite 'ill'"),
    "repeated stay": (
        moves("status"),
        pd.concat([STAYS, STAYS[STAYS["to"].isna()]]).pipe(
            lambda rows: rows.assign(status=rows["to"].notna())
        ),
        "overlaps",
    ),
    "unseen reset": (
        moves(clock="reset"),
        with_rows(OTHERS, (1, 0, 1, "healthy", None), (1, 2, 2.6, "ill", "dead")),
        "'ill' is entered between two rows",
    ),
    "a covariate for each way": (
        moves("status", "z"),
        WAYS.assign(z=WAYS["id"] * (WAYS["to"] == "dead")),
        "'z' has two values at one time",
    ),
}


@pytest.mark.parametrize("name", WRONG_ROWS)
def test_wrong_rows_are_refused(name):
    events, rows, message = WRONG_ROWS[name]
    with pytest.raises(jm.DataError, match=message):
        at_risk(events, rows=rows)


@pytest.mark.parametrize("own, other", [("stage 2", "stage 3"), ("class III", "class II"), ("CD4+", "CD4-")])
def test_the_next_state_in_a_series_is_no_slip(own, other):
    events = moves(pairs=[("healthy", own), (own, "healthy")])
    found = at_risk(events, rows=STAYS.replace({"ill": own, "dead": other}))
    assert_same(found, at_risk(events, rows=STAYS.replace({"ill": own})))


@pytest.mark.parametrize("changing", [False, True])
def test_a_subject_with_no_rows_needs_none_of_their_covariates(changing):
    rows = ROWS[ROWS["id"] != 1].assign(load=lambda rows: rows["load" if changing else "id"])
    found = at_risk(flares() | DEATH, rows=rows)
    assert_same(found[:1], at_risk(flares() | DEATH, SUBJECTS[SUBJECTS["id"] != 1], rows=rows)[:1])
    assert 1 in found[1][:, 0]
    with pytest.raises(jm.DataError, match="'load' is empty"):
        at_risk(flares() | {"death": jm.Event("Surv(stop, cause > 0) ~ load", "weibull")}, rows=rows)


def test_a_covariate_cannot_change_in_visits_while_a_row_holds_it():
    rows = SUBJECTS[["id", "stop"]].assign(start=0, kind=1).merge(VISITS.query("t == 0")[["id", "dose"]])
    with pytest.raises(jm.DataError, match="'dose' differs from its value then in visits"):
        at_risk(flares("dose"), visits=VISITS, rows=rows)


FIRST, THIRD = SUBJECTS["id"] == 0, SUBJECTS["id"] == 3
WRONG_SUBJECTS = {
    "ill and dead at once": (changed(ONSETS, THIRD, onset=2.0), r"two states .*\(id 3\)"),
    "ill after death": (changed(ONSETS, THIRD, onset=3.0), r"not then in the state 'healthy' .*\(id 3\)"),
    "dead at entry": (changed(ONSETS, FIRST, stop=0.0, onset=0.0), r"as follow-up starts .*\(id 0\)"),
    "no onset": (changed(ONSETS, FIRST, onset=np.nan), "'onset' is empty"),
    "no bounds": (changed(INTERVALS, FIRST, upper=np.nan), "both times are empty"),
    "bounds swapped": (changed(INTERVALS, THIRD, upper=0.01), "'upper' is before 'lower'"),
    "checked after death": (changed(INTERVALS, THIRD, lower=3, upper=4), "not then in the state 'healthy'"),
}


@pytest.mark.parametrize("name", WRONG_SUBJECTS)
def test_impossible_histories_are_refused(name):
    subjects, message = WRONG_SUBJECTS[name]
    with pytest.raises(jm.DataError, match=message):
        at_risk(illness_death("Interval(lower, upper)") if "upper" in subjects else illness_death(), subjects)


@pytest.mark.parametrize(
    ("right", "options", "message"),
    [
        ("x", {"terminal": True}, "cannot be terminal"),
        ("x", {"transition": ("a", "b")}, "cannot be recurrent"),
        ("x", {"recurrent": False, "clock": "reset"}, "needs something to reset it"),
        ("x", {"clock": "reset", "time_offset": "age"}, "takes no time_offset"),
        ("x", {"time_offset": "t"}, "must be another column"),
        ("x", {"frailty": "gamma"}, r"is the law of \(1 \| id\)"),
        ("x", {"cure_model": "promotion"}, "needs a formula"),
        ("x", {"cure": "~ 1", "cure_model": "promotion"}, "of a first event"),
        ("x", {"cure": "~ value(y)"}, "does not change with time"),
        ("count(flare)", {"recurrent": False}, "is always 0"),
        ("(1 | id)", {"recurrent": False}, "cannot identify"),
        ("ranef(y) + (1 | id)", {}, "say the same thing"),
        ("coef(y) + (1 | id)", {}, "say the same thing"),
    ],
)
def test_arguments_with_no_meaning_together_are_refused(right, options, message):
    with pytest.raises(jm.ModelError, match=message):
        jm.JointModel(MARKER, flares(right, **options), time="t")


def test_a_frailty_is_identified_beside_effects_that_it_is_independent_of_or_told_apart_from():
    events = flares("ranef(y) + (1 | id)")
    with pytest.raises(jm.ModelError, match="covariance='blocks'"):
        jm.JointModel(MARKER, events, time="t", covariance=[["y", "flare"]])
    apart = events | {"death": jm.Event("Surv(stop, cause > 0) ~ ranef(flare)")}
    for model in (
        jm.JointModel(MARKER, events, time="t", covariance="blocks"),
        jm.JointModel(MARKER, apart, time="t"),
    ):
        assert "flare:Intercept" in freeze(model.spec, VISITS, SUBJECTS, {"rows": ROWS}).design.layout.labels


def test_a_category_of_those_never_at_risk_needs_no_estimate():
    subjects = pd.DataFrame({"id": range(6), "site": list("aabbcc")})
    rows = pd.DataFrame({"id": range(4), "start": 0, "stop": [1, 2, 3, 4], "flag": [1, 0, 1, 1]})
    event = jm.Event("Surv(start, stop, flag) ~ site", "exponential", table="rows")
    fit = jm.JointModel(events={"onset": event}).fit(subjects=subjects, tables={"rows": rows})
    expected = {"Intercept": np.log(1 / 3), "site[T.b]": np.log(6 / 7)}
    assert fit.parameters["onset"] == pytest.approx(expected, abs=1e-3)
    with pytest.raises(jm.DataError, match="seen at risk"):
        fit.predict_risk(subjects=subjects, landmark=0, times=1)
