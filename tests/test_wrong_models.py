"""A model with no meaning is refused, and never replaced by another."""

import builtins

import pytest

import jmjax as jm

pytestmark = pytest.mark.optimised

DEAD = "Surv(years, status == 'dead') ~ "


def config(marker=None, event=None, **arguments):
    """The PBC model, with a formula or some arguments of either part replaced."""

    def part(formula, change):
        return {"formula": formula, **({"formula": change} if isinstance(change, str) else change or {})}

    return {
        "markers": {"bili": part("log(bili) ~ year + (year | id)", marker)},
        "events": {"death": part(DEAD + "age + value(bili)", event)},
        "time": "year",
        **arguments,
    }


def in_marker(right):
    return config(marker=f"log(bili) ~ {right}")


def in_hazard(right):
    return config(event=DEAD + right)


def refusal(wrong, tables):
    with pytest.raises(jm.ModelError) as caught:
        jm.JointModel.from_dict(wrong).bind(*tables)
    return str(caught.value)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("wrong", "nearest"),
    [
        (config(covarance="full"), "covariance"),
        (config(covariance="diagonl"), "diagonal"),
        (config(covariance=[["billi"]]), "bili"),
        (config(missing="Drop"), "drop"),
        (config(late_visits="dropp"), "drop"),
        (config(time="yaer"), "year"),
        (config({"famly": "poisson"}), "family"),
        (config({"family": "gausian"}), "gaussian"),
        (config(event={"basline": "weibull"}), "baseline"),
        (config(event={"baseline": "Weibul"}), "weibull"),
        (config("log(billi) ~ year"), "bili"),
        (config(event="Surv(yeers, status == 'dead') ~ 1"), "years"),
        (config(event="surv(years, status == 'dead') ~ 1"), "Surv"),
        (in_marker("Sex"), "sex"),
        (in_marker("polly(year, 2)"), "poly"),
        (in_marker("ns(year, knot=[1])"), "knots"),
        (in_marker("C(drug, reference='placbo')"), "placebo"),
        (in_hazard("valeu(bili)"), "value"),
        (in_hazard("value(billi)"), "bili"),
    ],
)
def test_an_unknown_name_is_answered_with_the_nearest(pbc, wrong, nearest):
    assert f"Did you mean {nearest!r}?" in refusal(wrong, pbc)


WRONG = [
    # Formulas that cannot be read
    (config("log(bili)"), "needs one ~"),
    (config("~ year"), "needs one ~"),
    (config("bili ~ year ~ age"), "needs one ~"),
    (config({"formula": 3}), "A formula is text"),
    (in_marker(""), "Write 1"),
    (in_marker("0"), "no terms"),
    (in_marker("year +"), "Cannot read"),
    (in_marker("year sex"), "between `year` and `sex`"),
    (in_marker("(year + sex"), "Cannot read"),
    (in_marker("."), "name each term"),
    (in_marker("C(class)"), "backticks"),
    (in_marker("factor(stage)"), "C(x)"),
    (in_marker("ns(year, knots=c(1, 2))"), "[list]"),
    (in_marker("year:offset(age)"), "a term of its own"),
    (in_marker("first(last(edema))"), "cannot hold one another"),
    # Arithmetic that formulas would ignore
    (in_marker("year + year^2"), "I(year**2)"),
    (in_marker("year + year**2"), "I(year**2)"),
    (in_marker("year*year"), "I(year**2)"),
    (in_marker("log(age)^2"), "I(log(age)**2)"),
    (in_marker("I(year^2)"), "I(year**2)"),
    (in_marker("(year - 1)^2"), "I((year - 1)**2)"),
    (in_marker("(age - year)^2"), "I(a - b)"),
    (in_marker("age - year"), "I(a - b)"),
    (in_marker("age - 50"), "inside I()"),
    (in_marker("age / 10"), "inside I()"),
    (config(event="Surv(years, stage == 3 | edema) ~ 1"), "(status == 1) | (status == 2)"),
    (config(event="Surv(years, stage == 3 or 4) ~ 1"), "(status == 1) | (status == 2)"),
    (config(event="Surv(years, stage in [3, 4]) ~ 1"), "(status == 1) | (status == 2)"),
    (in_marker("I(40 < age < 60)"), "in brackets"),
    # Bases
    (in_marker("ns(year, 0)"), "df must be a whole number"),
    (in_marker("ns(year, 2.5)"), "df must be a whole number"),
    (in_marker("bs(year, 2)"), "from 3"),
    (in_marker("ns(year, 3, knots=[1])"), "not both"),
    (in_marker("ns(year, 3, df=3)"), "twice"),
    (in_marker("poly(year, 2, raw='no')"), "True or False"),
    (in_marker("I(ns(year, 3))"), "several columns"),
    (in_marker("first(ns(age, 3))"), "several columns"),
    # Random effects
    (in_marker("year | id"), "(year | id)"),
    (in_marker("sex * (1 | id)"), "(year | id)"),
    (in_marker("(1 | sex / id)"), "with the id first"),
    (in_marker("(1 | sex) + (1 | drug)"), "one level above the subject"),
    (in_marker("(0 | id)"), "no terms"),
    (in_marker("(1 | id) + (year | id)"), "Intercept twice"),
    (in_hazard("age + (1 | id)"), "cannot identify"),
    (config("bili ~ year", DEAD + "ranef(bili)"), "needs random effects"),
    (config(covariance="factor"), "needs rank="),
    (config(covariance="factor", rank=2), "too high"),
    (config(rank=1), "only to covariance='factor'"),
    (config(covariance=["bili"]), "list of lists"),
    (config(covariance=[["bili"], ["bili"]]), "more than one group"),
    # Columns in the wrong role
    (in_marker("years + (1 | id)"), "write 'year'"),
    (in_marker("(years | id)"), "write 'year'"),
    (in_hazard("value(bili):log(years)"), "write 'year'"),
    (in_hazard("status"), "the outcome 'status'"),
    (in_hazard("log(bili)"), "Write value(bili)"),
    (in_hazard("offset(bili)"), "first(bili)"),
    (in_marker("last(bili)"), "its own response"),
    (config("year ~ age"), "the id, the time or an event's outcome"),
    (config("years ~ age"), "the id, the time or an event's outcome"),
    (config("first(bili) ~ age"), "at the visit itself"),
    (config(time="id"), "identifies subjects"),
    (config(time=None), "time= must name"),
    (in_hazard("I(age + year)"), "separate factors"),
    (in_hazard("C(year > 2)"), "I(year > 2)"),
    # Events
    (config(event="years ~ age"), "Surv(time, event)"),
    (config(event="Surv(years) ~ age"), "Surv(time, event)"),
    (config(event="Surv(time=years, event=status) ~ age"), "no argument names"),
    (config(event="Surv(last(year), status == 'dead') ~ age"), "inside Surv()"),
    (config(DEAD + "age"), "a measured column"),
    (in_hazard("0 + age"), "holds the intercept"),
    (in_hazard("value(log(bili))"), "Unknown marker"),
    (config(event={"baseline": "weibull", "knots": [1]}), "has no knots"),
    (config(event={"knots": "12"}), "different numbers"),
    (config(event={"terminal": "no"}), "true or false"),
    # Parts
    ({"time": "year"}, "at least one marker or event"),
    (config(events={"bili": {"formula": DEAD + "1"}}), "names both"),
    (config(events={"ranef": {"formula": DEAD + "1"}}), "another name"),
    (config(origin=-1), "origin must be a time"),
    # Sizes that would exhaust the machine
    (in_marker(" * ".join(f"x{k}" for k in range(40))), "expands to more than"),
    (in_marker("(age + sex)^99"), "from 2 to 6"),
    (in_marker(":".join(f"x{k}" for k in range(40))), "more than 6 factors"),
    (in_marker("C(id):ns(year, 5):bs(age, 5)"), "more than 2,000 columns"),
    (in_marker("ns(year, 1000000000)"), "df must be"),
    (in_marker(f"I({'9' * 400} * year)"), "too large"),
    (in_marker("log(" * 100 + "age" + ")" * 100), "nested"),
    (in_marker("age + " * 10_000 + "1"), "the limit is"),
]


@pytest.mark.parametrize(("wrong", "advice"), WRONG, ids=[advice for _, advice in WRONG])
def test_a_wrong_model_is_told_what_to_write(pbc, wrong, advice):
    assert advice in refusal(wrong, pbc)


MARKER_TERMS = ["by_class(year)", "value(bili)"]
HAZARD_TERMS = ["count(death)", "value(bili.sigma)"]
MARKER_ARGUMENTS = ["formulas", "links", "trials", "quantile", "serial", "levels"]
EVENT_ARGUMENTS = ["table", "recurrent", "transition", "clock", "frailty", "cure"]


@pytest.mark.parametrize(
    ("wrong", "name"),
    [
        *((in_marker(term), term.partition("(")[0]) for term in MARKER_TERMS),
        *((in_hazard(term), "") for term in HAZARD_TERMS),
        (config({"family": "binomial"}), "needs trials="),
        *((config({name: "x"}), name) for name in MARKER_ARGUMENTS),
        *((config(event={name: "x"}), name) for name in EVENT_ARGUMENTS),
        *((config(**{name: "x"}), name) for name in ("priors", "traits", "classes", "membership")),
        (config({"family": "poisson", "link": "probit"}), "probit"),
        (config(event={"scale": "aft", "baseline": "cox"}), "aft"),
    ],
)
def test_what_jmjax_does_not_fit_is_refused_before_any_data(wrong, name):
    with pytest.raises(jm.ModelError, match=name or None):
        jm.JointModel.from_dict(wrong)


@pytest.mark.quick
@pytest.mark.parametrize(
    "place",
    [
        *("{} ~ year", "bili ~ {}", "bili ~ I({})", "bili ~ {{{}}}", "bili ~ ns(year, df={})"),
        *("bili ~ ({} | id)", "bili ~ (1 | {})", "bili ~ year - I({})", "bili ~ `{}`"),
    ],
)
def test_a_formula_cannot_run_code(pbc, monkeypatch, place):
    calls = []
    monkeypatch.setattr(builtins, "probe", lambda: calls.append(1) or 1, raising=False)
    for code in [
        "probe()",
        "eval('probe()')",
        "__import__('builtins').probe()",
        "(lambda: probe())()",
        "[probe() for k in [1]][0]",
        "f'{probe()}'",
        "(k := probe())",
        "log(*[probe()])",
        "year.__class__",
        "year.max()",
    ]:
        with pytest.raises(jm.ModelError):
            jm.JointModel.from_dict(config(place.format(code))).bind(*pbc)
    assert calls == []


def test_both_errors_are_value_errors():
    assert issubclass(jm.ModelError, ValueError) and issubclass(jm.DataError, ValueError)
