"""The models that are timed, as the mappings that `JointModel.from_dict` reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from benchmarks.cohorts import marker_names

Model = dict[str, Any]

PBC_LEFT_SIDES = {
    "bili": "log(bili)",
    "albumin": "albumin",
    "alk_phos": "log(alk_phos)",
    "ast": "log(ast)",
    "platelet": "log(platelet)",
    "protime": "log(protime)",
    "chol": "log(chol)",
}


@dataclass(frozen=True)
class OneMarker:
    """A straight-line marker and a Weibull hazard on its value, in formulas that R and jmjax both read."""

    marker: str
    fixed: str
    survival: str
    time: str = "year"
    lme_optimiser: str = "nlminb"

    @property
    def model(self) -> Model:
        return {
            "time": self.time,
            "markers": {self.marker: {"formula": f"{self.fixed} + ({self.time} | id)"}},
            "events": {
                "event": {"formula": f"{self.survival} + value({self.marker})", "baseline": "weibull"}
            },
        }


PBC = OneMarker("bili", "log(bili) ~ year", "Surv(years, status == 'dead') ~ age + drug")
# On these data lme stops with "false convergence" under its default optimiser.
NAFLD = OneMarker(
    "hdl", "log(hdl) ~ year + age + male", "Surv(years, status) ~ age + male", lme_optimiser="optim"
)
UNTUNED = {
    "aids": OneMarker("cd4", "sqrt_cd4 ~ month + drug", "Surv(months, status) ~ drug + prev_oi", "month"),
    "prothro": OneMarker("prothrombin", "prothrombin ~ year + drug", "Surv(years, status) ~ drug"),
    "heart_valve": OneMarker("lvmi", "log(lvmi) ~ year + sex", "Surv(years, status) ~ age + valve"),
    "epileptic": OneMarker("dose", "dose ~ year + drug", "Surv(years, status != 'censored') ~ drug"),
}


def pbc_lines(markers: int, baseline: str) -> Model:
    return _current_values(_lines(dict(list(PBC_LEFT_SIDES.items())[:markers])), baseline)


def pbc_competing() -> Model:
    model = pbc_lines(1, "pspline")
    model["events"]["transplant"] = {
        "formula": "Surv(years, status == 'transplant') ~ age + drug + value(bili)"
    }
    return model


def pbc_mixed_types() -> Model:
    binary = {"hepato": {"formula": "hepato ~ year + (1 | id)", "family": "bernoulli"}}
    return _current_values(pbc_lines(2, "pspline")["markers"] | binary, "pspline")


def pbc_binary_slopes() -> Model:
    names = ("hepato", "ascites", "spiders")
    lines = _lines({name: name for name in names})
    return _current_values({name: lines[name] | {"family": "bernoulli"} for name in names}, "pspline")


def pbc_five_types(binary_slopes: bool) -> Model:
    """Two Gaussian markers, a count and two binary ones. Death and transplant each read all five."""
    markers = _lines({"bili": "log(bili)", "albumin": "albumin", "platelet": "platelet"})
    markers["platelet"]["family"] = "poisson"
    for name in ("hepato", "ascites"):
        formula = f"{name} ~ year + ({'year' if binary_slopes else 1} | id)"
        markers[name] = {"formula": formula, "family": "bernoulli"}
    model = _current_values(markers, "pspline")
    model["events"]["transplant"] = {
        "formula": model["events"]["death"]["formula"].replace("'dead'", "'transplant'")
    }
    return model


def sparse_binary(markers: int) -> Model:
    flags = (f"flag{k + 1}" for k in range(markers))
    return {
        "time": "year",
        "markers": {name: {"formula": f"{name} ~ year + (1 | id)", "family": "bernoulli"} for name in flags},
        "events": {"death": {"formula": "Surv(years, dead) ~ value(flag1)", "baseline": "weibull"}},
    }


def nafld_spline() -> Model:
    model = NAFLD.model
    model["events"]["event"]["baseline"] = "pspline"
    return model


def simulated_lines(markers: int) -> Model:
    return _current_values(_lines({name: name for name in marker_names(markers)}), "weibull")


def _lines(left_sides: Mapping[str, str]) -> dict[str, Any]:
    return {name: {"formula": f"{left} ~ year + (year | id)"} for name, left in left_sides.items()}


def _current_values(markers: Mapping[str, Any], baseline: str) -> Model:
    formula = PBC.survival + "".join(f" + value({name})" for name in markers)
    return {
        "time": "year",
        "markers": markers,
        "events": {"death": {"formula": formula, "baseline": baseline}},
    }
