"""`jm.transitions` and `jm.onset`, against rows worked by hand."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.results.counts import Counts

SUBJECTS = pd.DataFrame(
    {
        "id": ["07", "03", "11", "05", "09", "02"],
        "fell_ill": [np.nan, 2.0, np.nan, 4.0, 0.0, np.nan],
        "years": [5.0, 6.0, 3.0, 4.0, 2.5, 0.0],
        "status": ["alive", "dead", "dead", "alive", "dead", "alive"],
        "entry": [1.0, 3.0, 0.0, 0.5, 0.0, 0.0],
        "age": [50, 60, 70, 40, 55, 65],
    }
)
STATES = {"ill": "fell_ill", "dead": ("years", "status == 'dead'")}


def stays(subjects=SUBJECTS, states=STATES, **options):
    return jm.transitions(subjects, states, **{"initial": "well", "end": "years"} | options)


def rows(*listed, more=()):
    return pd.DataFrame(listed, columns=["id", "start", "stop", "from", "to", *more])


@pytest.mark.quick
@pytest.mark.parametrize("kind", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_each_stay_is_a_row(kind):
    expected = rows(
        ("07", 0.0, 5.0, "well", "censored", 50),
        ("03", 0.0, 2.0, "well", "ill", 60),
        ("03", 2.0, 6.0, "ill", "dead", 60),
        ("11", 0.0, 3.0, "well", "dead", 70),
        ("05", 0.0, 4.0, "well", "ill", 40),
        ("09", 0.0, 2.5, "ill", "dead", 55),
        more=["age"],
    )
    assert_frame_equal(stays(kind(SUBJECTS), keep="age"), expected)


def test_follow_up_runs_from_entry_to_an_absorbing_state():
    expected = rows(
        ("07", 1.0, 9.0, "well", "censored"),
        ("03", 3.0, 6.0, "ill", "dead"),
        ("11", 0.0, 3.0, "well", "dead"),
        ("05", 0.5, 4.0, "well", "ill"),
        ("05", 4.0, 9.0, "ill", "censored"),
    )
    found = stays(SUBJECTS[:4].assign(closed=9), entry="entry", end="closed", absorbing="dead")
    assert_frame_equal(found, expected)


def test_the_rows_are_the_same_history_as_the_subjects_columns():
    def counts(left_sides, table, **tables):
        moves = [("well", "ill"), ("well", "dead"), ("ill", "dead")]
        events = {
            "-".join(move): jm.Event(f"{left} ~ 1", "exponential", transition=move, table=table)
            for move, left in zip(moves, left_sides, strict=True)
        }
        found = Counts.of(freeze(jm.JointModel(events=events).spec, None, subjects, tables))
        return found.events, found.outcomes

    subjects = SUBJECTS[:4].assign(ill=SUBJECTS["fell_ill"].notna(), onset=[5.0, 2.0, 3.0, 4.0])
    wide = counts(["Surv(onset, ill)", *["Surv(years, status == 'dead')"] * 2], None)
    assert [own[:2] for own in wide[0].values()] == [(2, 14), (1, 14), (1, 4)]
    flags = [f"Surv(start, stop, to == '{state}')" for state in ("ill", "dead", "dead")]
    for table in (stays(subjects), stays(subjects).replace("censored", None)):
        assert counts(flags, "stays", stays=table) == wide


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fell_ill": 6.0}, r"'ill' and 'dead' are entered at one time in 1 row \(id 03\)"),
        ({"fell_ill": 7.0}, "'ill' is entered after follow-up ended"),
        ({"fell_ill": -1.0}, "'fell_ill' is negative"),
        ({"years": np.nan}, "'years' is empty"),
        ({"status": None}, "is empty"),
        ({"entry": 7.0}, "'years' is before the entry"),
        ({"entry": 6.0}, "follow-up ends as it begins"),
        ({"id": "07"}, "'id' repeats"),
    ],
)
def test_contradictions_are_refused(changes, cause):
    subjects = SUBJECTS.copy()
    subjects.loc[1, list(changes)] = list(changes.values())
    with pytest.raises(jm.DataError, match=cause):
        stays(subjects, entry="entry")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"states": {"ill": "fell_il"}}, "'fell_ill'"),
        ({"states": {"dead": ("years", "status")}}, "Say which value is the event"),
        ({"states": {"dead": ("years", "age")}}, "neither 0 nor 1"),
        ({"states": {"dead": ("years", "status == 'Dead'")}}, "'dead'"),
        ({"states": {"ill": ("fell_ill", "age > 0")}}, "'fell_ill' is empty"),
        ({"states": {"well": "years"}}, "'well' twice"),
        ({"states": ["ill"]}, "must map each state"),
        ({"absorbing": "ill"}, "'dead' is entered after follow-up ended|ends as it begins"),
        ({"absorbing": "ded"}, "'dead'"),
        ({"keep": "start"}, "of their own"),
        ({"end": 5}, "must name a column"),
    ],
)
def test_wrong_arguments_are_refused(options, cause):
    with pytest.raises(jm.JmjaxError, match=cause):
        stays(**options)


def test_an_onset_lies_between_two_visits():
    grades = {"recovers": [0, 1, 3, 0], "never": [0, 1, 0, None], "at once": [3, 0, 3, 3]}
    grades |= {"missed": [0, None, None, 4], "unknown": [None] * 4}
    visits = pd.DataFrame(grades).assign(t=[0, 1, 2.5, 4]).melt("t", var_name="who", value_name="grade")
    expected = pd.DataFrame(
        {"who": list(grades), "lower": [1, 2.5, 0, 0, 0], "upper": [2.5, np.nan, 0, 4, np.nan]}
    )
    found = jm.onset(visits.sample(frac=1, random_state=0), "grade > 2", time="t", id="who")
    assert_frame_equal(found.set_index("who"), expected.set_index("who"), check_like=True)
    with pytest.raises(jm.DataError, match="neither 0 nor 1"):
        jm.onset(visits, "grade", time="t", id="who")
