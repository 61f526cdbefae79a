"""What is kept, left out or refused in a user's tables."""

import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jmjax as jm
from jmjax.data.design import apply, freeze
from jmjax.results.counts import Counts

BILI = "log(bili) ~ year + sex + (year | id)"
DEAD = "Surv(years, status == 'dead') ~ "
DEATH = DEAD + "age + drug + value(bili)"


def joint(marker=BILI, event=DEATH, *, family="gaussian", baseline="weibull", terminal=True, **options):
    return jm.JointModel(
        {"bili": jm.Marker(marker, family)} if marker else None,
        {"death": jm.Event(event, baseline, terminal=terminal)} if event else None,
        **{"time": "year", **options},
    )


def prepare(model, visits, subjects=None):
    return freeze(model.spec, visits, subjects)


def counts(model, visits, subjects=None):
    return Counts.of(prepare(model, visits, subjects))


def assert_same_data(first, second):
    """The likelihood would see the same numbers under the same names."""
    assert first.design.layout.names == second.design.layout.names
    for a, b in zip(first.markers, second.markers, strict=True):
        np.testing.assert_array_equal(a.groups.count, b.groups.count)
        for ours, theirs in zip((a.response, *a.columns[0]), (b.response, *b.columns[0]), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-12)
    for a, b in zip(first.events, second.events, strict=True):
        np.testing.assert_array_equal(a.status, b.status)
        np.testing.assert_allclose(a.pieces.bounds, b.pieces.bounds, rtol=1e-12)
        np.testing.assert_allclose(a.multipliers, b.multipliers, rtol=1e-12)


def assert_refused(model, visits, subjects, *words):
    with pytest.raises(jm.DataError) as caught:
        model.bind(visits, subjects)
    assert [word for word in words if word not in str(caught.value)] == [], caught.value


def edit(frame, ids, **values):
    """A copy with these subjects' cells replaced."""
    chosen = frame["id"].isin(ids)
    cells = {
        name: frame[name].astype(object if isinstance(value, str) else frame[name].dtype).mask(chosen, value)
        for name, value in values.items()
    }
    return frame.assign(**cells)


def add(frame, **row):
    return pd.concat([frame, pd.DataFrame([row])], ignore_index=True)


def estimates(fit):
    return fit.summary().set_index(["part", "term"])


@pytest.fixture
def cohort(shared):
    return lambda name: [
        pd.read_csv(shared / "data" / f"{name}_{part}.csv") for part in ("visits", "subjects")
    ]


@pytest.fixture(scope="module")
def fitted():
    return joint().fit(*jm.datasets.pbc())


# The same fit


def test_row_order_and_text_ids_leave_the_fit_unchanged(pbc):
    visits, subjects = pbc
    visits.loc[::7, "bili"] = np.nan
    plain = joint().fit(visits, subjects)
    visits, subjects = (t.assign(id=t["id"].map("{:04d}".format)).sample(frac=1, random_state=1) for t in pbc)
    shuffled = joint().fit(visits, subjects)

    assert shuffled.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-3)
    a, b = estimates(plain), estimates(shuffled)
    assert (abs(a["estimate"] - b["estimate"]) < 0.01 * a["std_error"]).all()
    effects = shuffled.random_effects().set_index("id")
    assert list(effects.index) == list(subjects["id"])
    np.testing.assert_allclose(effects.sort_index(), plain.random_effects().set_index("id"), atol=1e-3)


def test_units_change_estimates_by_their_factor_only(pbc, fitted):
    visits, subjects = pbc
    days = joint().fit(
        visits.assign(year=visits["year"] * 365.25),
        subjects.assign(years=subjects["years"] * 365.25, age=subjects["age"] * 1e6),
    )
    deaths = (subjects["status"] == "dead").sum()
    assert days.log_likelihood + deaths * np.log(365.25) == pytest.approx(fitted.log_likelihood, abs=0.02)
    a, b = estimates(fitted), estimates(days)
    for name, factor in [(("bili", "year"), 365.25), (("death", "age"), 1e6), (("death", "value(bili)"), 1)]:
        assert abs(b["estimate"][name] * factor - a["estimate"][name]) < 0.05 * a["std_error"][name]
        assert b["std_error"][name] * factor == pytest.approx(a["std_error"][name], rel=0.01)


def text_as(dtype):
    return lambda t: t.astype({name: dtype for name in ("status", "drug", "sex") if name in t})


def polars_categories(table):
    frame = pl.from_pandas(table)
    return frame.with_columns(pl.col(pl.String).cast(pl.Categorical))


def arrow_dictionaries(table):
    columns = {name: pa.array(cells) for name, cells in table.items()}
    return pa.table({n: c.dictionary_encode() if n in ("id", "drug") else c for n, c in columns.items()})


FORMS = {
    "polars": pl.from_pandas,
    "polars categories": polars_categories,
    "arrow": pa.Table.from_pandas,
    "arrow dictionaries": arrow_dictionaries,
    "nullable": lambda t: t.convert_dtypes(),
    "arrow-backed": lambda t: t.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda t: t.astype(object),
    "all text": lambda t: t.astype(str).where(t.notna()),
    "decimals": lambda t: t.map(lambda x: decimal.Decimal(repr(x)) if isinstance(x, float) and x == x else x),
    "categorical": text_as("category"),
    "categorical ids": lambda t: t.astype({"id": "category"}),
    "ids in the index": lambda t: t.set_index([name for name in ("id", "year") if name in t]),
    "a repeated index": lambda t: t.set_axis([0] * len(t)),
    "a blank line": lambda t: t.reindex(range(len(t) + 1)),
    "other columns": lambda t: t.assign(note=[[1]] * len(t), seen=pd.Timestamp(0)),
}


@pytest.mark.quick
@pytest.mark.parametrize("form", FORMS)
def test_any_kind_of_table_gives_the_same_data_and_is_left_alone(pbc, form):
    pbc[0].loc[::7, "bili"] = np.nan
    given = [FORMS[form](table) for table in pbc]
    assert_same_data(prepare(joint(), *given), prepare(joint(), *pbc))
    for table, original in zip(given, pbc, strict=True):
        assert table.equals(FORMS[form](original))


def test_fitting_leaves_the_tables_alone_and_reports_what_it_left_out(pbc):
    visits, subjects = pbc
    visits.loc[5, "year"], subjects.loc[7, "age"] = 99, np.nan
    before = visits.copy(), subjects.copy()
    fit = joint(missing="drop", late_visits="drop").fit(visits, subjects)
    pd.testing.assert_frame_equal(visits, before[0])
    pd.testing.assert_frame_equal(subjects, before[1])
    assert fit.counts.dropped == {
        "subjects with an empty covariate or outcome": 1,
        "visits after the end of follow-up": 1,
    }
    assert all(reason in str(fit) for reason in fit.counts.dropped)


@pytest.mark.parametrize("dtype", [bool, "boolean", object, "category", "Int8", float])
def test_booleans_are_zero_and_one(pbc, dtype):
    visits, subjects = pbc
    flags = subjects.assign(dead=subjects["status"] == "dead", male=subjects["sex"] == "m")
    model = joint("hepato ~ year + (1 | id)", "Surv(years, dead) ~ male + value(bili)", family="bernoulli")
    seen = visits.assign(hepato=visits["hepato"].astype("boolean").astype(object if dtype is bool else dtype))
    assert_same_data(
        prepare(model, seen, flags.astype({"dead": dtype, "male": dtype})),
        prepare(model, visits, flags.astype({"dead": int, "male": int})),
    )


@pytest.mark.parametrize(
    "relabel",
    [
        lambda ids: ids * 1000 + 7,
        lambda ids: ids + 2**60,
        lambda ids: ids / 4,
        lambda ids: ids.map("{:05d}".format),
        lambda ids: ids.map("site {} ".format),
        lambda ids: ids.map("p{}".format).astype("category"),
    ],
)
def test_ids_come_back_as_given(pbc, relabel):
    visits, subjects = (table.assign(id=relabel(table["id"])) for table in pbc)
    ids = joint().bind(visits, subjects).ids.tolist()
    assert list(map(repr, ids)) == list(map(repr, subjects["id"].tolist()))


@pytest.mark.parametrize("in_visits", [str, float, " {}".format])
def test_a_number_matches_its_own_text(pbc, in_visits):
    visits, subjects = pbc
    expected = prepare(joint(), *pbc)
    for ids in (subjects["id"], subjects["id"].astype(str)):
        given = visits.assign(id=visits["id"].map(in_visits)), subjects.assign(id=ids)
        assert_same_data(prepare(joint(), *given), expected)


def test_a_declared_order_picks_the_reference_and_unused_levels_are_left_out(pbc):
    visits, subjects = pbc
    order = ["placebo", "unused", "penicillamine"]
    for table in (
        subjects.assign(drug=pd.Categorical(subjects["drug"], order)),
        pl.from_pandas(subjects).with_columns(pl.col("drug").cast(pl.Enum(order))),
    ):
        assert [t for t in joint().bind(visits, table).initial["death"] if "drug" in t] == [
            "drug[T.penicillamine]"
        ]


# One table


@pytest.mark.quick
def test_a_single_table_holds_subjects_with_no_visits(pbc):
    visits, subjects = pbc
    visits = visits[visits["id"] % 10 != 0]
    merged = subjects.merge(visits, how="left")
    assert_same_data(prepare(joint(), merged), prepare(joint(), visits, subjects))
    assert_same_data(prepare(joint(), merged, subjects), prepare(joint(), visits, subjects))


def test_a_single_table_counts_a_dropped_subject_once(pbc):
    merged = edit(pbc[0].merge(pbc[1]), [2], age=np.nan)
    assert counts(joint(missing="drop"), merged).dropped == {"subjects with an empty covariate or outcome": 1}


def test_a_survival_model_takes_its_table_in_any_place(pbc):
    visits, subjects = pbc
    model = joint(None, DEAD + "age + drug", time=None)
    expected = model.fit(subjects).log_likelihood
    assert model.fit(None, subjects).log_likelihood == expected
    assert model.fit(subjects=subjects).log_likelihood == expected
    assert model.fit(visits, subjects).log_likelihood == expected
    assert joint(None, DEAD + "age + drug").fit(visits.merge(subjects)).log_likelihood == expected


def test_the_clock_may_share_its_name_with_the_event_time(pbc):
    visits, subjects = pbc
    visits = visits.assign(year=visits["year"] + (visits["year"] == 0) * visits["id"] * 1e-4)
    right = "age + age:year + first(year) + value(bili)"
    apart = prepare(joint(event=DEAD + right), visits, subjects)
    shared_name = joint(event="Surv(year, status == 'dead') ~ " + right)
    assert_same_data(prepare(shared_name, visits, subjects.rename(columns={"years": "year"})), apart)
    np.testing.assert_allclose(apart.events[0].multipliers[1], subjects["id"] * 1e-4)


# Kept


def test_an_empty_marker_value_alone_is_left_out(pbc):
    visits, subjects = pbc
    markers = {name: jm.Marker(f"{name} ~ year + (1 | id)") for name in ("bili", "chol")}
    model = jm.JointModel(markers, {"death": jm.Event(DEAD + "value(bili) + value(chol)")}, time="year")
    seen = counts(model, visits[visits["id"] > 10], subjects)
    later = visits[visits["id"] > 10]
    assert seen.subjects == 312 and seen.dropped == {}
    assert seen.markers["bili"] == (len(later), 302)
    assert seen.markers["chol"] == (later["chol"].count(), later.dropna(subset="chol")["id"].nunique())


def test_a_subject_with_no_visits_adds_their_survival(pbc, fitted):
    visits, subjects = pbc
    extra = add(subjects, id=999, years=5.0, status="alive", drug="placebo", age=50.0, sex="f")
    effects = fitted.random_effects(visits, extra).set_index("id")
    # Having survived, they are likely to have less bilirubin than others.
    assert effects.loc[999, "bili:Intercept"] < -0.05


def test_a_covariate_is_needed_only_where_it_is_read(pbc):
    visits, subjects = pbc
    visits = visits[visits["id"] != 3]
    model = joint("albumin ~ year + sex + first(bili) + (1 | id)", DEAD + "ranef(bili)")
    assert counts(model, visits, edit(subjects, [3], sex=np.nan)).subjects == 312


def test_each_part_has_the_categories_of_its_own_rows(pbc):
    visits, subjects = pbc
    subjects = subjects.assign(site=np.array(["a", "b", "c"])[subjects["id"] % 3])
    visits = visits[visits["id"] % 3 != 0]
    terms = joint("bili ~ site + (1 | id)", DEAD + "site + ranef(bili)").bind(visits, subjects).initial
    assert [term for term in terms["bili"] if "site" in term] == ["site[T.c]"]
    assert [term for term in terms["death"] if "site" in term] == ["site[T.b]", "site[T.c]"]
    # No estimate gives the trajectories of those at site a.
    assert_refused(joint("bili ~ site + (1 | id)"), visits, subjects, "'site'", "'a'", "id 3, 6, 9")


@pytest.mark.parametrize("past", [0, 1e-6])
def test_a_visit_at_the_event_time_is_kept(pbc, past):
    visits, subjects = pbc
    visits = add(visits, id=1, year=subjects["years"][0] + past, bili=20.0)
    assert counts(joint(), visits, subjects).markers["bili"][0] == 1946


def test_rounded_follow_up_excuses_only_what_rounding_explains(pbc):
    visits, subjects = pbc
    subjects = subjects.assign(years=subjects["years"].round(2))
    end = subjects["years"][0]
    assert counts(joint(), add(visits, id=1, year=end + 0.004, bili=20.0), subjects).dropped == {}
    assert_refused(joint(), add(visits, id=1, year=end + 0.007, bili=20.0), subjects, "after the end")


def test_tied_times_and_censoring_at_time_zero_are_kept(pbc):
    visits, subjects = pbc
    visits = add(visits, id=1, year=0.0, bili=12.0)
    subjects = subjects.assign(years=np.ceil(subjects["years"]))
    subjects = add(subjects, id=999, years=0.0, status="alive", drug="placebo", age=50.0, sex="f")
    fit = joint().fit(visits, subjects)
    assert (fit.counts.subjects, fit.counts.markers["bili"][0]) == (313, 1946)
    without = joint().fit(visits, subjects[:-1])
    assert fit.log_likelihood == pytest.approx(without.log_likelihood, abs=1e-3)


def test_an_event_at_time_zero_needs_a_finite_baseline(pbc):
    visits, subjects = pbc[0][pbc[0]["id"] != 1], edit(pbc[1], [1], years=0)
    assert counts(joint(baseline="pspline"), visits, subjects).events["death"][0] == 140
    assert_refused(joint(), visits, subjects, "subjects", "years", "time 0", "1 subject (id 1)", "pspline")


# Covariates that change


def hazard_column(dataset, subject):
    """One subject's intervals at risk, and the first hazard column on each."""
    risk = dataset.events[0]
    own = np.flatnonzero(dataset.cohort.ids[risk.pieces.subject] == subject)
    return risk.pieces.bounds[:, own].T.tolist(), risk.multiplier_columns(own)[0].tolist()


@pytest.mark.quick
@pytest.mark.parametrize("term", ["dose", "last(dose)"])
def test_a_changing_covariate_has_its_last_value_before_each_time(term):
    visits = pd.DataFrame({"id": [1, 1, 1, 1, 2, 2], "year": [3, 0, 1, 2, 0, 1], "dose": [9, 5, 5, 2, 1, 4]})
    subjects = pd.DataFrame({"id": [1, 2], "years": [3, 4], "status": ["dead", "alive"]})
    dataset = prepare(joint(None, DEAD + term, baseline="exponential"), visits, subjects)
    # The dose given at the moment of death is not its cause.
    assert hazard_column(dataset, 1) == ([[0, 2], [2, 3]], [5, 2])
    assert hazard_column(dataset, 2) == ([[0, 1], [1, 4]], [1, 4])


def test_last_carries_a_covariate_over_empty_cells(pbc):
    visits, subjects = pbc
    visits = visits.assign(chol=visits["chol"].mask(visits["year"] == 0, visits["chol"].fillna(300)))
    assert_refused(joint(event=DEAD + "chol"), visits, subjects, "'chol' is empty", "last(chol)")
    assert counts(joint(event=DEAD + "last(chol)"), visits, subjects).markers["bili"][0] == 1945


def derived(pbc):
    """Covariates made from the PBC visits: some that do change at visits, and some that are only time."""
    both = pbc[0].merge(pbc[1])
    year, age, subject = both["year"], both["age"], both["id"]
    random = np.random.default_rng(0)
    own = random.uniform(size=313)[subject]
    noise = random.normal(size=len(both))
    honest = {
        "edema": both["edema"],
        "stage": both["stage"],
        "a stage that only advances": both.groupby("id")["stage"].cummax(),
        "a switch": year > 6 * own,
        "a switch on one date": year > 2,
        "a switch to an own dose": (year > 6 * own) * age.round(),
        "a dose": (50 + 10 * pd.Series(noise).round().groupby(subject).cumsum()).clip(0),
        "a dose that only rises": pd.Series(noise > 0).groupby(subject).cumsum() * 5,
        "a lab value": both["protime"],
        "a noisy value with a strong trend": year + 0.4 * noise,
    }
    disguised = {
        "age": age + year,
        "age in whole years": np.floor(age + year),
        "age in days": ((age + year) * 365.25).round(),
        "calendar year": np.floor(1974 + 10 * own + year),
        "log age": np.log(age + year),
        "age squared": ((age + year) ** 2).round(2),
        "a square": year**2,
        "a root": np.sqrt(year),
        "a product": year * (both["sex"] == "m"),
        "a countdown": 20 - year,
    }
    return honest, disguised


HONEST, DISGUISED = derived(jm.datasets.pbc())


@pytest.mark.parametrize("years", [3, 20])
@pytest.mark.parametrize("name", HONEST)
def test_a_covariate_that_does_change_at_visits_is_kept(pbc, name, years):
    visits = pbc[0].assign(x=HONEST[name]).query("year < @years")
    assert prepare(joint(event=DEAD + "x + value(bili)"), visits, pbc[1]).events[0].changes.any()


@pytest.mark.parametrize("years", [3.5, 20])
@pytest.mark.parametrize("name", DISGUISED)
def test_time_in_disguise_is_refused_between_visits(pbc, name, years):
    visits, subjects = pbc[0].assign(x=DISGUISED[name]).query("year < @years"), pbc[1]
    words = "visits: 'x' moves in step with 'year'", "subjects (id ", "first(x) + year"
    assert_refused(joint(event=DEAD + "x"), visits, subjects, *words)
    assert_refused(joint("bili ~ x + (1 | id)"), visits, subjects, *words)
    for model in (joint("bili ~ x + (1 | id)", DEAD + "ranef(bili)"), joint(event=DEAD + "last(x)")):
        assert counts(model, visits, subjects).markers["bili"][0] == len(visits)


def test_an_offset_does_not_hide_the_same_column_as_a_term(pbc):
    visits = pbc[0].assign(x=DISGUISED["age"])
    assert_refused(joint("bili ~ x + offset(x) + (1 | id)"), visits, pbc[1], "moves in step")
    assert counts(joint("bili ~ year + offset(x) + (1 | id)"), visits, pbc[1]).subjects == 312


# Delayed entry


def test_entry_is_the_earliest_start_over_all_events(pbc):
    visits, subjects = pbc
    subjects = subjects.assign(a=subjects["years"] / 2 * (subjects["id"] > 12), b=subjects["years"] / 4)
    events = {
        "death": jm.Event("Surv(a, years, status == 'dead') ~ age"),
        "transplant": jm.Event("Surv(b, years, status == 'transplant') ~ age"),
    }
    follow_up = prepare(jm.JointModel(events=events), visits, subjects).follow_up
    assert follow_up.origin == 0
    np.testing.assert_array_equal(follow_up.entry, subjects[["a", "b"]].min(axis=1))

    late = "Surv(b, years, status == 'dead') ~ value(bili)"
    assert counts(joint(event=late), visits, subjects).late_entrants == 311
    assert counts(joint(event=late, origin=0), visits, subjects).late_entrants == 312
    assert_refused(joint(event=late, origin=0.04), visits, subjects, "before the origin", "Lower origin=")


def test_delayed_entry_needs_a_changing_covariate_from_the_origin(pbc):
    visits, subjects = pbc
    shift = subjects.set_index("id")["age"]
    visits = visits.assign(year=visits["year"] + visits["id"].map(shift))
    model = joint(event="Surv(age, age + years, status == 'dead') ~ edema + value(bili)")
    assert_refused(
        model, visits, subjects, "'edema' is needed before", f"from time {shift.min():g}", "Add a row"
    )
    at_origin = visits.groupby("id", as_index=False)["edema"].first().assign(year=shift.min())
    assert counts(model, pd.concat([visits, at_origin]), subjects).late_entrants == 311


# Left out on request


def test_missing_drop_is_the_fit_without_those_rows(pbc):
    visits, subjects = pbc
    model = joint("log(bili) ~ year + platelet + (1 | id)", DEAD + "age + ranef(bili)", missing="drop")
    dataset = prepare(model, visits, edit(subjects, [4, 9], age=np.nan))
    rest = visits[~visits["id"].isin([4, 9])]
    assert_same_data(dataset, prepare(model, rest.dropna(subset="platelet"), subjects.drop([3, 8])))
    assert dataset.cohort.dropped == {
        "subjects with an empty covariate or outcome": 2,
        "visits with an empty covariate": rest["platelet"].isna().sum(),
    }


def test_late_visits_drop_is_the_fit_without_those_rows(pbc):
    visits, subjects = pbc
    dataset = prepare(joint(late_visits="drop"), add(visits, id=1, year=5.0, bili=1.0), subjects)
    assert_same_data(dataset, prepare(joint(), *pbc))
    assert dataset.cohort.dropped == {"visits after the end of follow-up": 1}


def test_a_dropped_visit_no_longer_gives_a_first_value(pbc):
    visits = edit(pbc[0], [1], year=9.0)
    event = DEAD + "first(bili)"
    assert_refused(joint(event=event, late_visits="drop"), visits, pbc[1], "'bili' is empty", "(id 1)")
    assert counts(joint(event=event, late_visits="drop", missing="drop"), visits, pbc[1]).subjects == 311


# Refused


def in_visits(ids, **values):
    return lambda visits, subjects: (edit(visits, ids, **values), subjects)


def in_subjects(ids, **values):
    return lambda visits, subjects: (visits, edit(subjects, ids, **values))


def unchanged(visits, subjects):
    return visits, subjects


# A model's arguments, what is done to the PBC tables, and what the message must say. Subjects 1 and 3 have
# 2 and 4 visits.
REFUSED = {
    "an empty covariate": ({}, in_subjects([3, 5], age=np.nan),
        ["subjects: 'age' is empty", "2 subjects (id 3, 5)", 'missing="drop"']),
    "a blank category": ({}, in_subjects([3], drug=" "), ["subjects: 'drug' is empty", "1 subject (id 3)"]),
    "an empty outcome": ({}, in_subjects([3], status=np.nan), ["subjects: 'status' is empty", "(id 3)"]),
    "an empty visit covariate": ({"marker": "bili ~ platelet + (1 | id)", "event": None}, unchanged,
        ["visits: 'platelet' is empty", "73 rows (id ", ", ...)", 'missing="drop"']),
    "an empty time": ({}, in_visits([1, 3], year=np.nan), ["visits: 'year' is empty", "6 rows (id 1, 3)"]),
    "an infinite time": ({}, in_visits([1], year=np.inf), ["visits: 'year' is infinite", "2 rows (id 1)"]),
    "an infinite covariate": ({}, in_subjects([3], age=np.inf),
        ["subjects: 'age' is not a finite", "(id 3)"]),
    "nobody complete": ({"missing": "drop"}, in_subjects(range(400), age=np.nan), ["none is left"]),
    "a late visit": ({}, in_visits([1], year=1.2),
        ["visits: 'year' is after the end", "2 rows (id 1)", "terminal=False", 'late_visits="drop"']),
    "two time units": ({}, lambda v, s: (v.assign(year=v["year"] * 365.25), s),
        ["visits: 'year'", "1,633 rows (id 1, 2, 3, 4, 5, ...)", "one time unit"]),
    "two time units with no marker": ({"marker": None, "event": DEAD + "edema"},
        lambda v, s: (v.assign(year=v["year"] * 365.25), s), ["visits: 'year'", "one time unit"]),
    "two clocks": ({"terminal": False}, lambda v, s: (v.assign(year=v["year"] + 1974), s),
        ["visits: 'year'", "never overlap", "1,945 rows (id 1, 2", "one clock"]),
    "an id twice": ({}, lambda v, s: (v, pd.concat([s, s[2:4]])),
        ["subjects: 'id' repeats", "2 rows (id 3, 4)", "one row"]),
    "an id twice but for a space": ({}, lambda v, s: (v, edit(s, [4], id="3 ")), ["subjects: 'id' repeats"]),
    "an id only in visits": ({}, lambda v, s: (v, s.drop([0, 2])),
        ["visits: 'id'", "not in subjects", "6 rows (id 1, 3)", "Add those subjects"]),
    "leading zeros in one table": ({}, lambda v, s: (v.assign(id=v["id"].map("{:03d}".format)), s),
        ["not in subjects", "(id 001, 002"]),
    "an empty id": ({}, in_visits([3], id=""), ["visits: 'id' is empty in 4 of the rows", "row 12"]),
    "not 0 or 1": ({"marker": "hepato ~ 1 + (1 | id)", "family": "bernoulli"}, in_visits([3], hepato=2),
        ["visits: 'hepato'", "bernoulli", "4 rows (id 3)", "0 or 1"]),
    "not a count": ({"marker": "stage ~ 1 + (1 | id)", "family": "poisson"}, in_visits([1], stage=-1),
        ["visits: 'stage'", "poisson", "2 rows (id 1)", "whole number"]),
    "the log of 0": ({}, in_visits([1], bili=0), ["visits: 'log(bili)'", "2 rows (id 1)", "log(x + 1)"]),
    "a NaN behind a comparison": ({"event": DEAD + "I(sqrt(age - 30) > 4)"}, unchanged, ["not a finite"]),
    "a NaN as a category": ({"marker": "bili ~ C(sqrt(stage - 2))"}, unchanged, ["not a finite"]),
    "text in a marker": ({}, in_visits([1], bili="<0.3"), ["visits: 'bili'", "'<0.3'", "2 rows (id 1)"]),
    "text in a covariate": ({}, in_subjects([3], age="n/a"),
        ["subjects: 'age'", "'n/a'", "(id 3)", "C(age)"]),
    "decimal commas": ({}, lambda v, s: (v, s.assign(age=s["age"].astype(str).str.replace(".", ","))),
        ["subjects: 'age' must be a number", "'58,765'"]),
    "two spellings": ({}, in_subjects([3], drug="Placebo"), ["subjects: 'drug'", "'Placebo'", "one way"]),
    "one category": ({}, in_subjects(range(400), drug="placebo"), ["subjects: 'drug' has 1 category"]),
    "dates": ({}, lambda v, s: (v.assign(year=pd.to_datetime(v["year"])), s), ["visits: 'year'", "dates"]),
    "dates as objects": ({}, lambda v, s: (v, s.assign(age=pd.to_datetime(s["age"], unit="D").dt.date)),
        ["subjects: 'age'", "dates"]),
    "lists": ({}, lambda v, s: (v, s.assign(age=[[1]] * 312)), ["subjects: 'age'", "each cell"]),
    "an event that never happens": ({"event": "Surv(years, status == 'died') ~ age"}, unchanged,
        ["subjects", "never happens", "312", "'status' holds 'alive', 'dead', 'transplant'", "Correct"]),
    "a misspelt censoring": ({"event": "Surv(years, status != 'alvie') ~ age"}, unchanged,
        ["subjects", "'status'", "312 rows", "Did you mean 'alive'?"]),
    "one misspelt cause": ({"event": "Surv(years, (status == 'dead') | (status == 'Transplant')) ~ 1"},
        unchanged, ["Did you mean 'transplant'?"]),
    "a status as text": ({"event": "Surv(years, status) ~ age"}, unchanged,
        ["subjects: 'status'", "312 rows", "status == 'dead'"]),
    "a status of 1 and 2": ({"event": "Surv(years, code) ~ age"},
        lambda v, s: (v, s.assign(code=1 + (s["status"] == "dead"))),
        ["subjects", "'code' is neither 0 nor 1", "140 subjects (id 1, 3", "status == 2"]),
    "text against numbers": ({"event": "Surv(years, age == '1') ~ 1"}, unchanged, ["mixes quoted text"]),
    "a negative time": ({}, in_subjects([3], years=-1), ["subjects", "negative", "1 subject (id 3)"]),
    "a stop before the start": ({"event": "Surv(age, years, status == 'dead') ~ 1"}, unchanged,
        ["subjects", "'years' is before the start", "312 subjects"]),
    "collinear in a marker": ({"marker": "bili ~ age + months"},
        lambda v, s: (v, s.assign(months=s["age"] * 12)),
        ["'bili'", "months is collinear with age", "Remove"]),
    "collinear in a hazard": ({"event": DEAD + "sex + male"},
        lambda v, s: (v, s.assign(male=s["sex"] == "m")), ["'death'", "male is collinear with sex[T.m]"]),
    "a constant covariate": ({}, in_subjects(range(400), age=50), ["age is collinear with the baseline"]),
    "a constant marker": ({}, in_visits(range(400), bili=2), ["visits: 'log(bili)'", "1,945 rows"]),
    "a marker with no values": ({}, in_visits(range(400), bili=np.nan), ["visits: 'bili' has no values"]),
    "two values of a covariate": ({}, lambda v, s: (edit(v.merge(s[["id", "age"]]), [3], age=1), s),
        ["visits: 'age' differs from subjects", "4 rows (id 3)", "Rename"]),
    "two values of a category": ({}, lambda v, s: (edit(v.merge(s[["id", "sex"]]), [1], sex="m"), s),
        ["visits: 'sex' differs from subjects", "2 rows (id 1)"]),
    "a covariate before its first value": ({"event": DEAD + "edema"}, lambda v, s: (v.drop([0, 11]), s),
        ["visits: 'edema' is needed before its first value", "2 subjects (id 1, 3)", "first(edema)"]),
    "two values at one time": ({"event": DEAD + "edema"},
        lambda v, s: (add(v, id=3, year=0.0, bili=1.0, edema=1.0), s),
        ["visits: 'edema' has different values at one time", "1 subject (id 3)", "Keep one"]),
    "two first values": ({"event": DEAD + "first(bili)"}, lambda v, s: (add(v, id=3, year=0.0, bili=9.0), s),
        ["visits: 'bili' has different values at one time", "1 subject (id 3)"]),
    "a changing covariate with no clock": ({"marker": None, "event": DEAD + "edema", "time": None}, unchanged,
        ["visits: 'edema' changes", "time="]),
    "a changing covariate with a misspelt clock": ({"marker": None, "event": DEAD + "edema", "time": "yr"},
        unchanged, ["visits: 'edema' changes", "time='yr'"]),
    "an outcome that changes": ({}, lambda v, s: (add(v.merge(s), id=3, years=1.0), None),
        ["visits: 'years', which is read once", "1 row (id 3)", "table of subjects"]),
    "swapped tables": ({}, lambda v, s: (s, v), ["(visits, subjects)"]),
    "no id column": ({}, lambda v, s: (v, s.rename(columns={"id": "ID"})),
        ["subjects", "Did you mean 'ID'?"]),
    "a column twice": ({}, lambda v, s: (v, pd.concat([s, s["age"]], axis=1)), ["two columns named 'age'"]),
    "levels of columns": ({}, lambda v, s: (v, pd.concat({"id": s}, axis=1)),
        ["subjects has several levels"]),
    "no rows": ({}, lambda v, s: (v[:0], s[:0]), ["subjects has no rows"]),
    "no visits": ({}, lambda v, s: (None, s), ["needs a table of visits"]),
    "a list": ({}, lambda v, s: ([v], s), ["visits must be a pandas, polars or Arrow table"]),
    "a column for a table": ({}, lambda v, s: (v, pl.Series([1])), ["subjects must be a pandas"]),
}  # fmt: skip


@pytest.mark.parametrize("case", REFUSED)
def test_wrong_tables_are_refused_with_the_place_and_the_remedy(pbc, case):
    arguments, change, words = REFUSED[case]
    assert_refused(joint(**arguments), *change(*pbc), *words)


def test_events_must_agree_on_when_follow_up_ends(pbc):
    def both(formula, **options):
        return jm.JointModel(events={"death": jm.Event(DEAD + "1"), "other": jm.Event(formula, **options)})

    assert_refused(
        both("Surv(years, status != 'alive') ~ 1"), *pbc, "both happen", "140 subjects", "terminal=False"
    )
    after = both("Surv(years + 1, status != 'alive') ~ 1", terminal=False)
    assert_refused(after, *pbc, "'other' happens after a terminal event", "140 subjects (id 1, 3")


# Other tables under a fitted design


def test_new_tables_are_coded_as_the_fitted_ones_were(pbc):
    visits, subjects = pbc
    model = joint(
        "bili ~ ns(year, 3) + scale(age) + sex + (1 | id)", DEAD + "poly(age, 2) + drug + value(bili)"
    )
    whole = prepare(model, visits, subjects)
    one = apply(whole.design, visits[visits["id"] == 2], subjects[1:2])
    np.testing.assert_array_equal(
        one.markers[0].columns[0].fixed, whole.markers[0].columns[0].fixed[:, visits["id"] == 2]
    )
    np.testing.assert_array_equal(one.events[0].multipliers[:, 0], whole.events[0].multipliers[:, 1])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            {"drug": "aspirin"},
            r"subjects: 'drug' has a category unseen.*'aspirin'.*2 rows \(id 1, 3\).*'placebo'",
        ),
        ({"status": "Dead"}, "Did you mean 'Dead'"),
    ],
)
def test_new_tables_must_spell_categories_as_the_fitted_ones_did(pbc, fitted, values, message):
    visits, subjects = pbc[0].query("id <= 3"), edit(pbc[1][:3], [1, 3], **values)
    with pytest.raises(jm.DataError, match=message):
        fitted.random_effects(visits, subjects)


def test_new_subjects_need_no_visits(pbc, fitted):
    visits, subjects = pbc
    for empty in (visits[:0], pd.DataFrame(columns=visits.columns)):
        assert fitted.random_effects(empty, subjects[:3])["id"].tolist() == [1, 2, 3]


# Real cohorts


def test_paquid_has_visits_after_diagnosis_and_age_at_the_visit(cohort):
    visits, subjects = cohort("paquid")
    marker, event = "mmse ~ year + (year | id)", "Surv(years, status) ~ cep + value(bili)"
    assert_refused(joint(marker, event), visits, subjects, "visits: 'year' is after", "terminal=False")
    seen = counts(joint(marker, event, terminal=False), visits, subjects)
    assert (seen.subjects, seen.markers["bili"][0]) == (500, visits["mmse"].count())

    by_age = joint("mmse ~ age + (1 | id)", event, terminal=False)
    assert_refused(by_age, visits, subjects, "'age' moves in step with 'year'", "first(age) + year")
    advised = joint("mmse ~ first(age) + year + (1 | id)", event, terminal=False)
    assert counts(advised, visits, subjects).subjects == 500


def test_paquid_on_the_age_scale(cohort):
    visits, subjects = cohort("paquid")
    on_age, on_years = "Surv(age_entry, age_exit, status) ~ value(bili)", "Surv(years, status) ~ value(bili)"
    dataset = prepare(joint("mmse ~ age + (1 | id)", on_age, terminal=False, time="age"), visits, subjects)
    assert dataset.follow_up.origin == subjects["age_entry"].min()
    assert Counts.of(dataset).events["death"][1] == pytest.approx(subjects["years"].sum(), abs=0.01)
    for clock, event in (("year", on_age), ("age", on_years)):
        mixed = joint(f"mmse ~ {clock} + (1 | id)", event, terminal=False, time=clock)
        assert_refused(mixed, visits, subjects, f"visits: {clock!r}", "never overlap", "one clock")


@pytest.mark.parametrize(
    ("name", "column", "covariate"),
    [("nafld", "hdl", "male"), ("prothro", "prothrombin", "drug"), ("heart_valve", "grad", "valve")],
)
def test_real_cohorts_are_kept_whole(cohort, name, column, covariate):
    visits, subjects = cohort(name)
    model = joint(f"{column} ~ year + (year | id)", f"Surv(years, status) ~ {covariate} + value(bili)")
    seen = counts(model, visits, subjects)
    assert (seen.subjects, seen.dropped) == (len(subjects), {})
    assert seen.markers["bili"] == (visits[column].count(), visits.dropna(subset=column)["id"].nunique())
    assert seen.events["death"][:2] == (subjects["status"].sum(), pytest.approx(subjects["years"].sum()))


@pytest.mark.parametrize(
    ("name", "column"), [("epileptic", "dose"), ("paquid", "hier"), ("paquid", "mmse"), ("heart_valve", "ef")]
)
def test_real_doses_and_scores_are_not_taken_for_time(cohort, name, column):
    visits, subjects = cohort(name)
    visits = visits.dropna(subset=column)
    visits = visits.assign(year=visits["year"] - visits.groupby("id")["year"].transform("min"))
    model = joint(None, f"Surv(years, years > 2) ~ {column}", terminal=False, missing="drop")
    assert prepare(model, visits, subjects).events[0].changes.any()
