"""What a formula's terms are called, and the numbers that they stand for."""

import random

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.interpolate import BSpline

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.data.events import time_curve
from jmjax.kernels import bases
from jmjax.kernels.associations import ASSOCIATIONS

DEAD = "Surv(years, status == 'dead') ~ "


def model(right, hazard=None, left="bili"):
    events = {"death": jm.Event(DEAD + hazard, "weibull")} if hazard else None
    return jm.JointModel({"bili": jm.Marker(f"{left} ~ {right}")}, events, time="year")


def marker(right, tables, left="bili"):
    return freeze(model(right, left=left).spec, *tables).markers[0]


def curves_of(term, tables):
    """Each of a term's columns, as a function of time."""
    design = freeze(model(f"0 + {term}").spec, *tables).design
    return [time_curve(column.choices, design.evaluator) for column in design.layout.markers[0].fixed]


# R 4.4's columns at the ninth PBC visit, where year is 6.885695. R spells boundary= as Boundary.knots=.
FROM_R = {
    "ns(year, 1)": [0.3913987162],
    "ns(year, 3)": [0.4316363923, 0.4074736713, -0.04009777662],
    "ns(year, 7)": [0, 0, 1.720591946e-08, 0.4904348562, 0.4118848556, 0.148296683, -0.050616412],
    "ns(year, knots=[5, 2], boundary=[1, 10])": [0.4425824147, 0.3486925986, 0.1248213223],
    "ns(year, 3, boundary=[1, 10])": [0.4636894975, 0.3527665706, 0.08824000556],
    "ns(log(year + 1), 2)": [0.5079386875, 0.242945756],
    "bs(year, 5)": [0, 0.200987713, 0.4807766281, 0.294665128, 0.02357053091],
    "bs(year, 3, degree=1)": [0, 0.7132810121, 0.2867189879],
    "bs(year, knots=4, degree=2)": [0.3656792484, 0.5527765219, 0.08154422972],
    "poly(year, 3)": [0.02748174055, -0.01604632415, -0.02476605213],
    "poly(year, 2, raw=True)": [6.885695, 47.41279563],
    "scale(year)": [1.211692349],
}


@pytest.mark.quick
@pytest.mark.parametrize("term", FROM_R)
def test_bases_equal_those_of_r(pbc, term):
    np.testing.assert_allclose(marker(term, pbc).columns[0].fixed[1:, 8], FROM_R[term], rtol=1e-9, atol=1e-14)


def test_natural_splines_extrapolate_as_in_r(pbc):
    from_r = [[0.2097763487, -0.9523541284], [-0.4815720549, 0.4391747488], [0.2717957061, 1.51317938]]
    found = [curve(np.array([-1.0, 20.0])) for curve in curves_of("ns(year, 3)", pbc)]
    np.testing.assert_allclose(found, from_r, rtol=1e-9)


@pytest.mark.parametrize("degree", [1, 2, 3, 5])
@pytest.mark.parametrize("mode", ["edge", "linear_ramp"])
def test_b_splines_equal_scipys_and_are_linear_past_the_boundary(degree, mode):
    ramp = {"end_values": (-4, 12)} if mode == "linear_ramp" else {}
    knots = np.pad([0, 0.3, 2, 2.5, 7], degree, mode, **ramp)
    expected = BSpline(knots, np.eye(len(knots) - degree - 1), degree)
    splines, x = bases.b_splines(knots, degree), np.linspace(0, 7, 71)
    np.testing.assert_allclose(splines(x), expected(x).T, atol=1e-13)
    for end, step in ((0, -2), (7, 3)):
        np.testing.assert_allclose(splines(end + step), expected(end) + step * expected(end, 1), atol=1e-12)


CURVES = [
    "year",
    "ns(year, 3)",
    "bs(year, 5)",
    "bs(year, 3, degree=1)",
    "poly(year, 3)",
    "scale(year)",
    "ns(log(year + 1), 2)",
    "ns(2 * year - 1, 3)",
    "log(year + 0.1)",
    "sqrt(year)",
    "exp(-year / 2)",
    "I(center(year)**2)",
    "I(2**year / (1 + year))",
    "I((year - 2) * (year > 2))",
    "I((year > 1) & (year <= 4))",
    "year:log(year + 1)",
]


@pytest.mark.parametrize("term", CURVES)
def test_values_slopes_and_areas_follow_from_the_formula(pbc, term):
    times, span = np.array([0.05, 0.7, 3.1, 9.0, 16.0]), 14.0
    at_visits = marker(f"0 + {term}", pbc).columns[0].fixed
    for curve, column in zip(curves_of(term, pbc), at_visits, strict=True):
        np.testing.assert_allclose(curve(pbc[0]["year"].to_numpy()), column, rtol=1e-12, atol=1e-14)
        read = {name: form().transform(curve, 0.0, span)(times) for name, form in ASSOCIATIONS.items()}
        slopes = (curve(times + 1e-6) - curve(times - 1e-6)) / 2e-6
        np.testing.assert_allclose(read["slope"], slopes, rtol=1e-6, atol=1e-8)

        def integrand(t, curve=curve):
            return curve(np.array([t]))[0]

        kinks = [*curve.breaks(), 1, 2, 4]
        areas = np.array([quad(integrand, 0, t, points=[k for k in kinks if 0 < k < t])[0] for t in times])
        np.testing.assert_allclose(read["area"], areas, rtol=1e-7, atol=1e-9)
        np.testing.assert_allclose(read["average"], areas / times, rtol=1e-7, atol=1e-9)


NAMES = {
    "year * drug": "Intercept; year; drug[T.placebo]; year:drug[T.placebo]",
    "drug:year + year": "Intercept; year; drug[T.placebo]:year",
    "year:drug": "Intercept; year:drug[penicillamine]; year:drug[placebo]",
    "0 + sex + drug": "sex[f]; sex[m]; drug[T.placebo]",
    "year - 1": "year",
    "sex / year": "Intercept; sex[T.m]; sex[f]:year; sex[m]:year",
    "year %in% sex": "Intercept; sex[T.m]; sex[f]:year; sex[m]:year",
    "(age + sex + year)^2 - age:sex": "Intercept; age; sex[T.m]; year; age:year; sex[T.m]:year",
    "ns(age,2):sex - 1": "; ".join(f"ns(age, 2)[{k}]:sex[{sex}]" for sex in "fm" for k in (1, 2)),
    "ns(year, 2) + ns(year, df=2)": "Intercept; ns(year, 2)[1]; ns(year, 2)[2]",
    "C(edema)": "Intercept; C(edema)[T.0.5]; C(edema)[T.1]",
    'C(sex, reference="m")': "Intercept; C(sex, reference='m')[T.f]",
    "I(age > 50) + offset(age)": "Intercept; I(age > 50)",
    "(1 | id) + year": "Intercept; year",
    "(year | id)": "Intercept",
}


@pytest.mark.quick
@pytest.mark.parametrize("right", NAMES)
def test_terms_are_named_and_coded_as_in_r(pbc, right):
    assert "; ".join(column.name for column in marker(right, pbc).design.fixed) == NAMES[right]


def test_columns_hold_what_their_names_say(pbc):
    both = pbc[0].merge(pbc[1])
    first_albumin = both.groupby("id")["albumin"].transform("first")
    right = "year:C(sex, reference='m') + center(age) + I((age > 50) & (drug != 'placebo')) + first(albumin)"
    found = marker(f"0 + {right} + year + offset(log(age))", pbc, left="log(bili / albumin)")
    expected = [
        both["age"] - both["age"].mean(),
        (both["age"] > 50) & (both["drug"] != "placebo"),
        first_albumin,
        both["year"],
        both["year"] * (both["sex"] == "f"),
    ]
    np.testing.assert_allclose(found.columns[0].fixed, np.array(expected, float), atol=1e-12)
    np.testing.assert_allclose(found.columns[0].offset, np.log(both["age"]))
    np.testing.assert_allclose(found.response, np.log(both["bili"] / both["albumin"]))


@pytest.mark.parametrize("name", ["alk.phos", "serum (g/dl)", "class", "1", "a | b", "~", "âge", "x0", "in"])
def test_backticks_admit_any_column_name(pbc, name):
    visits = pbc[0].rename(columns={"albumin": name})
    found = marker(f"`{name}` + log(`{name}`) + (`{name}` | id)", (visits, pbc[1]))
    np.testing.assert_array_equal(found.columns[0].fixed[1:], [visits[name], np.log(visits[name])])
    assert [column.name for column in found.design.random] == ["Intercept", name]


def test_a_dotted_name_needs_no_backticks(pbc):
    visits = pbc[0].rename(columns={"albumin": "serum.albumin", "bili": "serum.bili"})
    found = marker("serum.albumin + log(serum.albumin)", (visits, pbc[1]), left="serum.bili")
    assert [column.name for column in found.design.fixed][1:] == ["serum.albumin", "log(serum.albumin)"]


def test_hazard_terms_are_named_after_their_associations(pbc):
    hazard = "value(bili) * sex + slope(bili):drug + ranef(bili) + area(bili) + last(bili)"
    terms = model("ns(year, 2) + (1 | id)", hazard).bind(*pbc).initial["death"]
    assert list(terms) == [
        *(
            "Intercept",
            "shape",
            "value(bili)",
            "sex[T.m]",
            "ranef(bili)[Intercept]",
            "area(bili)",
            "last(bili)",
        ),
        *("value(bili):sex[T.m]", "slope(bili):drug[penicillamine]", "slope(bili):drug[placebo]"),
    ]


def test_a_trajectory_leaves_out_its_offset(pbc):
    plain, with_offset = (
        freeze(model(f"year + (1 | id){offset}", "value(bili)").spec, *pbc).events[0]
        for offset in ("", " + offset(age)")
    )
    np.testing.assert_array_equal(with_offset.multipliers, plain.multipliers)


@pytest.mark.parametrize(
    "spellings",
    [("ns(year, 3)", "ns(year,df=3)"), ("bs(year, 5)", "bs(year, degree=3, df=5)"), ("center(year)",) * 2],
)
def test_equal_calls_share_knots_whichever_marker_comes_first(pbc, spellings):
    markers = {"chol": jm.Marker(f"chol ~ {spellings[0]}"), "bili": jm.Marker(f"bili ~ {spellings[1]}")}
    alone = marker(spellings[0], pbc).columns[0].fixed
    for order in (["chol", "bili"], ["bili", "chol"]):
        dataset = freeze(jm.JointModel({name: markers[name] for name in order}, time="year").spec, *pbc)
        assert len(dataset.design.evaluator.bases) == 1
        np.testing.assert_array_equal(
            dataset.markers[order.index("chol")].columns[0].fixed, alone[:, pbc[0]["chol"].notna()]
        )


@pytest.mark.parametrize(
    ("first", "covariance", "pairs"),
    [
        ("(year | id)", "full", ["a:Intercept,a:year", "a:Intercept,b:Intercept", "a:year,b:Intercept"]),
        ("(year | id)", "blocks", ["a:Intercept,a:year"]),
        ("(year | id)", [["a"], ["b"]], ["a:Intercept,a:year"]),
        ("(year | id)", "diagonal", []),
        ("(year || id)", "full", []),
        ("(1 | id) + (0 + year | id)", "full", ["a:Intercept,b:Intercept"]),
        ("(1 | id) + (0 + year + edema | id)", "blocks", ["a:year,a:edema"]),
    ],
)
def test_brackets_and_covariance_decide_what_is_correlated(pbc, first, covariance, pairs):
    markers = {"a": jm.Marker(f"bili ~ year + {first}"), "b": jm.Marker("albumin ~ year + (1 | id)")}
    terms = jm.JointModel(markers, time="year", covariance=covariance).bind(*pbc).initial["ranef"]
    assert [term for term in terms if term.startswith("cor")] == [f"cor({pair})" for pair in pairs]


# Fuzzing

COLUMNS = ["year", "year", "age", "sex", "drug", "edema", "stage", "albumin", "chol", "bili", "id", "years"]
CONSTANTS = ["0", "1", "2", "-1", "0.5", "1e308", "'f'", "True"]
CALLS = [
    *(f"{name}({{}})" for name in ("log", "exp", "sqrt", "I", "C", "center", "scale", "first", "last")),
    *("ns({}, 2)", "bs({}, 4)", "poly({}, 2)", "ns({}, knots=[1])", "C({}, reference=1)", "offset({})"),
]
SCRAPS = [
    *"()[]{}|~+-*/:^`'\",.=%\\ \n\0\ud800²",
    "||",
    "**",
    "%in%",
    "id",
    "Surv(",
    "9" * 400,
    "None",
    "lambda",
]
VALUES = [
    *(None, True, 0, 1, -1, 2.5, 10**400, float("nan"), "", "id", "year", "age", "drop", "factor", b"x"),
    *(
        "piecewise",
        "poisson",
        [],
        [1, 2],
        [[]],
        [["bili"]],
        [[[]]],
        ["bili"],
        {},
        {"a": 1},
        {1: 2},
        np.ones(2),
    ),
]


def expression(rng, depth):
    match rng.randrange(4) if depth else 0:
        case 0 | 1:
            return rng.choice(COLUMNS)
        case 2:
            return rng.choice(CALLS).format(expression(rng, depth - 1))
    operator = rng.choice(["+", "-", "*", "/", "**", ">", "==", "&"])
    return (
        f"I({expression(rng, depth - 1)} {operator} {rng.choice([*CONSTANTS, expression(rng, depth - 1)])})"
    )


def right_side(rng, extras):
    text = rng.choice(extras)
    for _ in range(rng.randrange(3)):
        text = f"{expression(rng, 2)} {rng.choice('+++:*')} {text}"
    return text


def damage(rng, text):
    at = rng.randrange(len(text))
    return text[:at] + rng.choice(SCRAPS) + text[at + rng.randrange(3) :]


def random_config(rng):
    bracket = rng.choice(["", " + (1 | id)", " + (year || id)", f" + ({expression(rng, 1)} | id)"])
    left = rng.choice(["log(bili)"] * 5 + [expression(rng, 2)])
    surv = rng.choice(
        ["years, status == 'dead'"] * 5 + [f"{expression(rng, 1)}, years, {expression(rng, 2)}"]
    )
    marker = {"formula": f"{left} ~ {right_side(rng, ['year', '1', '0'])}{bracket}"}
    event = {"formula": f"Surv({surv}) ~ {right_side(rng, ['1', *(f'{a}(bili)' for a in ASSOCIATIONS)])}"}
    config = {"markers": {"bili": marker}, "events": {"death": event}, "time": "year", "missing": "drop"}
    match rng.randrange(6):
        case 0 | 1:
            part = rng.choice([marker, event])
            part["formula"] = damage(rng, part["formula"])
        case 2:
            owner, keys = rng.choice(
                [
                    (config, [*config, "id", "covariance", "rank", "late_visits", "origin"]),
                    (marker, ["formula", "family", "link", "self"]),
                    (event, ["formula", "baseline", "knots", "terminal", "scale", "self"]),
                ]
            )
            owner[rng.choice(keys)] = rng.choice(VALUES)
        case 3:
            del config[rng.choice(["markers", "events"])]
    return config


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
def test_random_models_give_numbers_or_our_own_errors(pbc):
    rng, tables, accepted = random.Random(0), [table[table["id"] <= 60] for table in pbc], 0
    for _ in range(1500):
        config = random_config(rng)
        try:
            initial = jm.JointModel.from_dict(config).bind(*tables).initial
        except (jm.ModelError, jm.DataError):
            continue
        except Exception as error:
            error.add_note(ascii(config))
            raise
        accepted += 1
        assert all(np.isfinite(list(terms.values())).all() for terms in initial.values()), config
    assert accepted > 100
