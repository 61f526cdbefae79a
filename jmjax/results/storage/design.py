"""The model as it was written, and what fitting froze: knots, categories and baselines."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from jmjax.data.design import Design
from jmjax.data.events import Source, freeze_events
from jmjax.data.expressions import MAX_LEVELS, Evaluator
from jmjax.data.layout import Layout
from jmjax.data.markers import freeze_markers
from jmjax.data.membership import Membership
from jmjax.data.places import in_order
from jmjax.data.rows import Rows
from jmjax.data.tables import Categories, Values
from jmjax.data.transforms import BASES
from jmjax.errors import ModelError
from jmjax.kernels.baselines.strata import unstratified
from jmjax.results.storage import constants
from jmjax.results.storage.forms import require
from jmjax.spec.events import Event
from jmjax.spec.expressions import Expression
from jmjax.spec.latent import CLASS_PART, Latent
from jmjax.spec.markers import Marker
from jmjax.spec.model import ModelSpec
from jmjax.spec.predictors import Trait
from jmjax.spec.priors import Scalar
from jmjax.spec.switching import Switching, has_states

# Their covariance is built before its size can be checked against the file's.
MAX_EFFECTS = 2_000

MARKER = {
    "formula": str,
    "family": str,
    "link?": str,
    "formulas?": {str: str},
    "links?": {str: str},
    "start?": {str: float},
    "trials?": (int, str),
    "quantile?": float,
    "levels?": [(float, str)],
    "nonproportional?": str,
    "lower_limit?": (float, str),
    "upper_limit?": (float, str),
    "knots?": [float],
    "serial?": str,
    "shared?": bool,
    "grid?": (int, [float]),
    "max_clusters?": int,
}
EVENT = {
    "formula": str,
    "baseline": str,
    "knots": ([float], None),
    "terminal": bool,
    "recurrent?": bool,
    "transition?": [str],
    "shared?": {str: str},
    **{
        f"{name}?": str
        for name in ("scale", "table", "clock", "time_offset", "frailty", "cure", "cure_model", "link")
    },
}
FORM = {
    "model": {
        "markers": {str: MARKER},
        "traits": {str: {"formula": str}},
        "events": {str: EVENT},
        "id": str,
        "time": (str, None),
        "covariance": (str, [[str]]),
        "rank": (int, None),
        "residual_correlation?": [[str]],
        "neighbours?": {str: [str]},
        "latent?": {"classes?": int, "membership?": str, "distribution?": str, "covariance_by?": str},
        "switching?": {"latent_states": int, "membership?": str, "switching?": str},
        "missing": str,
        "late_visits": str,
        "origin": (float, None),
    },
    "priors": ({str: {str: str}}, None),
    "frozen": {
        "origin": float,
        "span": float,
        "rounding": float,
        "changing": [str],
        "compared": {str: [str]},
        "bases": {str: constants.BASIS},
        "levels": {str: {str: [constants.LEVEL]}},
        "indicators": {str: [str]},
        "baselines": {str: dict},
        "horizons": {str: float},
    },
    "terms": [[str]],
}


def describe(design: Design, subjects: int) -> dict[str, Any]:
    spec, layout, evaluator = design.spec, design.single.layout, design.evaluator
    factors: dict[str, list[Expression]] = {name: [] for name in (*spec.traits, *spec.markers)}
    for part in layout.predictors:
        factors[spec.owner(part.name)] += [
            f for column in (*part.fixed, *part.random, *part.above) for f, _ in column.choices
        ]
    factors |= {event.name: event.factors for event in layout.events}
    factors |= {CLASS_PART: design.membership.factors} if design.membership else {}
    levels = {
        part: {
            factor.text: list(map(constants.describe_level, evaluator.levels[factor]))
            for factor in own
            if factor in evaluator.levels
        }
        for part, own in factors.items()
    }
    _refuse_ids(design, subjects)
    if len(layout.effects) > MAX_EFFECTS:
        raise ModelError(f"A saved fit may have up to {MAX_EFFECTS:,} random effects.")
    frozen = {
        "origin": design.origin,
        "span": design.span,
        "rounding": design.slack,
        "changing": sorted(design.changing),
        "compared": design.compared,
        "bases": {call.label: constants.describe_basis(evaluator.bases[call]) for call in spec.calls(*BASES)},
        "levels": levels,
        "indicators": {e.name: sorted(factor.text for factor in e.indicators) for e in layout.events},
        "baselines": {e.name: constants.describe_baseline(unstratified(e.baseline)) for e in layout.events},
        "horizons": {e.name: e.horizon for e in layout.events if e.horizon is not None},
    }
    priors: Any = spec.priors and {
        part: {key if isinstance(key, str) else " + ".join(key): repr(prior) for key, prior in own.items()}
        for part, own in spec.priors.items()
    }
    return {"model": _describe_model(spec), "priors": priors, "frozen": frozen, "terms": design.layout.names}


def _describe_model(spec: ModelSpec) -> dict[str, Any]:
    return {
        "markers": {name: marker.arguments for name, marker in spec.markers.items()},
        "traits": {name: {"formula": trait.formula} for name, trait in spec.traits.items()},
        "events": {name: event.arguments for name, event in spec.events.items()},
        "id": spec.id,
        "time": spec.time,
        "covariance": spec.covariance if isinstance(spec.covariance, str) else list(spec.covariance),
        "rank": None if spec.rank is None else int(spec.rank),
        "residual_correlation": list(map(list, spec.correlated)),
        **(
            {"switching" if has_states(spec.latent) else "latent": spec.latent.arguments}
            if spec.latent
            else {}
        ),
        **({"neighbours": spec.neighbours} if spec.neighbours else {}),
        "missing": spec.missing,
        "late_visits": spec.late_visits,
        "origin": None if spec.origin is None else float(spec.origin),
    }


def _refuse_ids(design: Design, subjects: int) -> None:
    spec, naming = design.spec, sorted(design.spec.covariates & {design.spec.id})
    for factor, levels in design.evaluator.levels.items():
        if len(levels) >= subjects and not factor.columns() & {spec.time, *design.changing, *spec.measured}:
            naming.append(factor.text)
    if naming:
        raise ModelError(
            f"A saved fit holds no ids, and a formula of this one reads {naming[0]!r}, which identifies each "
            "subject. Fit it without that term."
        )


def rebuild(saved: dict[str, Any]) -> Design:
    """The formulas are parsed and expanded again, as at fitting, and must give the same terms."""
    spec, frozen = _rebuild_model(saved["model"], saved["priors"]), saved["frozen"]
    calls = spec.calls(*BASES)
    require(frozen["bases"].keys() == {call.label for call in calls}, "its bases are not its formulas'")
    same_parts = frozen["baselines"].keys() == frozen["indicators"].keys() == spec.events.keys()
    require(same_parts and frozen["levels"].keys() == spec.formulas.keys(), "its parts are not its model's")
    with_tail = {name for name, event in spec.events.items() if event.has_zero_tail}
    require(frozen["horizons"].keys() == with_tail, "its horizons are not its cure models'")
    require(frozen["span"] > 0 and frozen["rounding"] >= 0, "its span of time is not positive")
    require(
        set(frozen["changing"]) <= spec.columns | spec.measured, "its changing columns are not its model's"
    )
    read = spec.covariates | spec.measured
    require(frozen["compared"].keys() <= read - {spec.time}, "its compared columns are not its model's")
    evaluator = Evaluator({call: constants.rebuild_basis(frozen["bases"][call.label]) for call in calls})
    rows = Rows(cast(Any, None), np.zeros(1, int), spec.time)
    markers, traits = freeze_markers(spec, lambda name: (rows, _Recalled.of(name, frozen, evaluator)))

    def source(name: str) -> Source:
        baseline = constants.rebuild_baseline(spec.events[name], frozen["baselines"][name])
        return Source(rows, _Recalled.of(name, frozen, evaluator), baseline, frozen["horizons"].get(name))

    events = freeze_events(spec, {each.name: each for each in in_order(markers, traits)}, source)
    layout = Layout(spec, markers, events, traits)
    membership = None
    if spec.latent:
        membership = Membership.freeze(spec.latent, rows, _Recalled.of(CLASS_PART, frozen, evaluator))
    origin, span, changing = float(frozen["origin"]), float(frozen["span"]), frozenset(frozen["changing"])
    compared = {name: tuple(levels) for name, levels in frozen["compared"].items()}
    design = Design(layout, evaluator, origin, span, frozen["rounding"], changing, compared, membership).whole
    require(len(design.layout.effects) <= MAX_EFFECTS, f"it has more than {MAX_EFFECTS:,} random effects")
    require(
        list(map(list, design.layout.names)) == saved["terms"], "its terms are not those that its model gives"
    )
    return design


def _rebuild_model(model: dict[str, Any], priors: dict[str, Any] | None) -> ModelSpec:
    parts: dict[str, Any] = {
        "markers": {name: Marker(**marker) for name, marker in model["markers"].items()},
        "traits": {name: Trait(**trait) for name, trait in model["traits"].items()},
        "events": {name: Event(**event) for name, event in model["events"].items()},
    }
    if "latent" in model:
        usual = {"classes": None, "membership": None, "distribution": "normal", "covariance_by": None}
        parts["latent"] = Latent.read(**usual | model["latent"])
    if "switching" in model:
        parts["latent"] = Switching.of(**(model := dict(model)).pop("switching"))
    # Priors are only reported from here on, so their text is enough.
    stated = priors and {
        part: {key: Scalar(None, -np.inf, np.inf, text) for key, text in own.items()}
        for part, own in priors.items()
    }
    return ModelSpec(**(model | parts), priors=stated)


@dataclass
class _Recalled(Evaluator):
    """Stands in for one part's data: each factor has the categories that it had, or is a plain number."""

    categories: Mapping[str, list[Any]] = field(default_factory=dict)
    indicators: tuple[str, ...] = ()

    @classmethod
    def of(cls, part: str, frozen: dict[str, Any], shared: Evaluator) -> "_Recalled":
        return cls(
            shared.bases, shared.levels, frozen["levels"][part], (*frozen["indicators"].get(part, ()),)
        )

    def _evaluate(self, expression: Expression, rows: Rows, history: str | None) -> Values:
        if expression.text not in self.categories:
            return np.array([1.0 if expression.text in self.indicators else 0.5])
        levels = tuple(map(constants.rebuild_level, self.categories[expression.text]))
        require(2 <= len(set(levels)) == len(levels) <= MAX_LEVELS, "a factor has wrong categories")
        return Categories(np.arange(len(levels)), levels, declared=True)
