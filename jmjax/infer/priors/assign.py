"""Giving each term its prior: the user's where one is named, and otherwise the default."""

from typing import Any

import numpy as np

from jmjax.data.layout import Layout, Name
from jmjax.errors import ModelError
from jmjax.infer.priors import defaults
from jmjax.infer.priors.defaults import Scales
from jmjax.infer.priors.density import Independent, Prior
from jmjax.infer.priors.shrinkage import HorseshoeBlock, LaplaceBlock, NormalBlock, Shrunk
from jmjax.infer.start import Start
from jmjax.runtime.precision import float64
from jmjax.spec.model import RANDOM_PART
from jmjax.spec.priors import LKJ, Choice, Horseshoe, Lasso, Ridge, Scalar, Shrinkage, match_terms, scalar

SMOOTHING = "smoothing"
CORRELATIONS = "cor"
POSITIVE = ("scale", "shape", "sd")


def chosen_priors(layout: Layout) -> dict[Name, tuple[str, Choice]]:
    """The key and the prior that the user gave each term. An exact name goes before a pattern."""
    chosen: dict[Name, tuple[str, Choice]] = {}
    exact: set[Name] = set()
    for part, given in (layout.spec.priors or {}).items():
        for key, choice in sorted(given.items(), key=lambda item: "*" in "".join(item[0])):
            label = key if isinstance(key, str) else " + ".join(key)
            try:
                for term in _terms_for(layout, part, key, choice):
                    if (part, term) in exact and "*" in label:
                        continue
                    if (part, term) in chosen:
                        raise ModelError(f"{term} already has one, from {chosen[part, term][0]!r}.")
                    chosen[part, term] = label, choice
                    exact |= {(part, term)} if "*" not in label else set()
            except ModelError as error:
                raise ModelError(f"The prior of {label!r} in {part!r}: {error}") from None
    return chosen


def _terms_for(layout: Layout, part: str, key: str | tuple[str, ...], choice: Choice) -> list[str]:
    kinds = {
        term: kind for (owner, term), kind in zip(layout.names, layout.kinds, strict=True) if owner == part
    }
    if part == RANDOM_PART:
        joint = [term for term, kind in kinds.items() if kind != "sd"]
        if isinstance(choice, LKJ) and (key == CORRELATIONS or match_terms(key, list(kinds)) == joint):
            return [CORRELATIONS]
        if key == CORRELATIONS or set(match_terms(key, list(kinds))) & set(joint):
            raise ModelError("The correlations share one prior. Write {'ranef': {'cor': 'LKJ(2)'}}.")
    if isinstance(choice, LKJ):
        raise ModelError("LKJ is for correlations. Write {'ranef': {'cor': 'LKJ(2)'}}.")
    baseline = next((event.baseline for event in layout.events if event.name == part), None)
    fixed = baseline.terms() if baseline else []
    penalised = fixed if baseline and baseline.penalty_root() is not None else []
    if penalised and key == SMOOTHING and key not in kinds:
        if type(getattr(choice, "distribution", None)).__name__ != "Gamma":
            raise ModelError("A P-spline's penalty takes a Gamma distribution.")
        return [SMOOTHING]
    matched = match_terms(key, list(kinds))
    unfit = set(penalised)
    if isinstance(choice, Shrinkage):
        unfit |= {term for term, kind in kinds.items() if kind != "real" or term in (*fixed, "Intercept")}
    # A pattern passes over what it cannot apply to.
    kept = [term for term in matched if term not in unfit]
    if not kept or ("*" not in "".join(key) and kept != matched):
        term = next(term for term in matched if term in unfit)
        if term in penalised:
            raise ModelError(f"{term} belongs to the P-spline. Give {SMOOTHING!r} a Gamma prior instead.")
        raise ModelError(f"Only covariates and associations can be shrunk, not {term}.")
    return kept


def smoothing_blocks(layout: Layout, chosen: dict[Name, tuple[str, Choice]]) -> list[Shrunk]:
    blocks: list[Shrunk] = []
    for event in layout.events:
        if (root := event.baseline.penalty_root()) is not None:
            gamma: Any = defaults.SMOOTHING
            if (event.name, SMOOTHING) in chosen.keys() - layout.position.keys():
                stated: Any = chosen[event.name, SMOOTHING][1]
                gamma = stated.distribution.concentration, stated.distribution.rate
            placed = root @ np.eye(len(layout.coefficients))[layout.baseline_of(event)]
            blocks.append(NormalBlock(event.name, SMOOTHING, placed, None, np.array(gamma, float)))
    return blocks


def build_prior(start: Start) -> Prior:
    from numpyro import distributions

    layout = start.dataset.design.layout
    chosen, scales, count = chosen_priors(layout), Scales.of(start), len(layout.coefficients)
    kinds = layout.kinds[: len(scales.sizes)]
    groups: dict[tuple[str, str], list[int]] = {}
    for k, name in enumerate(layout.names[: len(kinds)]):
        if name in chosen:
            groups.setdefault((name[0], chosen[name][0]), []).append(k)

    bounds = np.array([np.where(np.isin(kinds, POSITIVE), 0.0, -np.inf), np.full(len(kinds), np.inf)])
    independent, shrunk = [], smoothing_blocks(layout, chosen)
    for (part, label), terms in groups.items():
        choice = chosen[layout.names[terms[0]]][1]
        if isinstance(choice, Scalar):
            independent.append(Independent(np.array(terms), choice.distribution))
            bounds[:, terms] = np.maximum(bounds[0, terms], choice.lower), np.full(len(terms), choice.upper)
            if (bounds[0] >= bounds[1]).any():
                raise ModelError(f"The prior of {label!r} in {part!r} must allow values above 0.")
        else:
            shrunk.append(_shrunk(part, label, choice, terms, scales))

    stated = np.isin(np.arange(len(kinds)), [k for terms in groups.values() for k in terms])
    with float64():
        if len(spreads := np.flatnonzero(np.isin(kinds, ["scale", "sd"]) & ~stated)):
            normal = distributions.Normal(np.zeros(len(spreads)), defaults.WIDTH * scales.sizes[spreads])
            independent.append(Independent(spreads, normal))
        if len(shapes := np.flatnonzero((kinds == "shape") & ~stated)):
            independent.append(Independent(shapes, scalar(distributions.LogNormal(0.0, 1.0)).distribution))
    alone = [k for each in independent for k in each.terms if k < count]
    whitening = scales.whitening(np.vstack([np.eye(count)[alone], *(block.root for block in shrunk)]))
    lkj: Any = chosen.get((RANDOM_PART, CORRELATIONS), ("", LKJ(defaults.LKJ_CONCENTRATION)))[1]
    concentration = np.float64(lkj.concentration)
    return Prior(
        layout.reporting, (*independent,), (*shrunk,), whitening, scales.centre, concentration, bounds
    )


def _shrunk(part: str, label: str, choice: Choice, terms: list[int], scales: Scales) -> Shrunk:
    root = np.diag(scales.spreads)[terms]
    if isinstance(choice, Ridge):
        fixed = None if choice.scale is None else np.float64(choice.scale) ** -2
        return NormalBlock(part, f"precision of {label}", root, fixed, np.array(defaults.RIDGE))
    if isinstance(choice, Lasso):
        fixed = None if choice.scale is None else 1 / np.float64(choice.scale)
        return LaplaceBlock(part, f"rate of {label}", root, fixed, np.array(defaults.LASSO))
    assert isinstance(choice, Horseshoe)
    expected = choice.expected or len(terms) / 5
    if expected >= len(terms):
        raise ModelError(
            f"The prior of {label!r} in {part!r}: expected must be below its {len(terms)} terms."
        )
    scale = expected / (len(terms) - expected) / np.sqrt(scales.counts[part])
    return HorseshoeBlock(part, f"scale of {label}", root, scale, np.float64(choice.slab))
