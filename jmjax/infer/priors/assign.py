"""Giving each term its prior: the user's where one is named, and otherwise the default."""

from __future__ import annotations

from typing import Any

import numpy as np

from jmjax.data.curved import CurvedTerm, smooth_terms
from jmjax.data.layout import Layout, Name
from jmjax.errors import ModelError
from jmjax.infer.priors import defaults
from jmjax.infer.priors.defaults import Scales
from jmjax.infer.priors.density import Independent, Prior
from jmjax.infer.priors.dirichlet import DirichletOdds
from jmjax.infer.priors.shrinkage import HorseshoeBlock, LaplaceBlock, NormalBlock, Shrunk
from jmjax.infer.start import Start
from jmjax.kernels.arrays import Array
from jmjax.runtime.precision import float64
from jmjax.spec.model import RANDOM_PART
from jmjax.spec.priors import LKJ, Choice, Horseshoe, Lasso, Ridge, Scalar, Shrinkage, match_terms
from jmjax.spec.serial import RESIDUAL_PART

SMOOTHING = "smoothing"
CORRELATIONS = "cor"
POSITIVE = ("scale", "shape", "sd")
ONE_LKJ = "The correlations share one prior. Write {{{!r}: {{'cor': 'LKJ(2)'}}}}."


def chosen_priors(layout: Layout) -> dict[Name, tuple[str, Choice]]:
    """The key and the prior that the user gave each term. An exact name goes before a pattern."""
    named: dict[Name, tuple[str, Choice]] = {}
    by_pattern: dict[Name, list[tuple[str, Choice]]] = {}
    for part, given in (layout.spec.priors or {}).items():
        for key, choice in given.items():
            label = key if isinstance(key, str) else " + ".join(key)
            try:
                for term, outright in _terms_for(layout, part, key, choice).items():
                    if not outright:
                        by_pattern.setdefault((part, term), []).append((label, choice))
                    elif (part, term) in named:
                        raise ModelError(f"{term} already has one, from {named[part, term][0]!r}.")
                    else:
                        named[part, term] = label, choice
            except ModelError as error:
                raise ModelError(f"The prior of {label!r} in {part!r}: {error}") from None
    for (part, term), (first, *others) in by_pattern.items():
        if others and (part, term) not in named:
            raise ModelError(
                f"The prior of {others[0][0]!r} in {part!r}: {term} already has one, from {first[0]!r}."
            )
    return {name: found[0] for name, found in by_pattern.items()} | named


def _terms_for(layout: Layout, part: str, key: str | tuple[str, ...], choice: Choice) -> dict[str, bool]:
    kinds = {
        term: kind for (owner, term), kind in zip(layout.names, layout.kinds, strict=True) if owner == part
    }
    joint = {term for term, kind in kinds.items() if kind in ("cor", "error_cor", "loading")}
    if (part == RANDOM_PART or joint) and (key == CORRELATIONS or isinstance(choice, LKJ)):
        if not joint:
            raise ModelError("This model has no correlations.")
        picked = joint if key == CORRELATIONS else set(match_terms(key, list(kinds)))
        if not (isinstance(choice, LKJ) and {t for t in joint if kinds[t] != "loading"} <= picked <= joint):
            raise ModelError(ONE_LKJ.format(part))
        return {CORRELATIONS: True}
    if isinstance(choice, LKJ):
        raise ModelError("LKJ is for correlations. Write {'ranef': {'cor': 'LKJ(2)'}}.")
    baseline = next((event.baseline for event in layout.events if event.name == part), None)
    fixed = baseline.terms() if baseline else []
    root = baseline.penalty_root() if baseline else None
    penalised = {term: SMOOTHING for k, term in enumerate(fixed) if root is not None and root[:, k].any()}
    for smooth in smooth_terms(layout, part):
        penalised |= {layout.names[k][1]: smoothing_of(smooth) for k in smooth.penalised}
    if isinstance(key, str) and key in penalised.values() and key not in kinds:
        if type(getattr(choice, "distribution", None)).__name__ != "Gamma":
            raise ModelError("A P-spline's penalty takes a Gamma distribution.")
        return {key: True}
    matched = match_terms(key, list(kinds))
    derived = baseline.derived_terms if baseline else ()
    unfit = {*penalised, *joint, *derived}
    if isinstance(choice, Shrinkage):
        unfit |= {term for term, kind in kinds.items() if kind != "real" or term in (*fixed, "Intercept")}
    # A pattern passes over what it cannot apply to.
    kept = {term: outright for term, outright in matched.items() if term not in unfit}
    for term in (term for term in matched if term in unfit and (matched[term] or not kept)):
        if term in joint:
            raise ModelError(ONE_LKJ.format(part))
        if term in derived:
            raise ModelError(
                f"{term} is worked out from the baseline's other terms. Give those priors instead."
            )
        if term in penalised:
            raise ModelError(
                f"{term} belongs to the P-spline. Give {penalised[term]!r} a Gamma prior instead."
            )
        raise ModelError(f"Only covariates and associations can be shrunk, not {term}.")
    return kept


def smoothing_of(term: CurvedTerm) -> str:
    return f"{SMOOTHING} of {term.name}"


def is_smoothing(name: str) -> bool:
    """Of a `Shrunk` block: whether it is a baseline's or a `ps()` term's."""
    return name.partition(" of ")[0] == SMOOTHING


def smoothing_blocks(start: Start, chosen: dict[Name, tuple[str, Choice]]) -> list[Shrunk]:
    layout = start.layout
    each, roots = np.eye(len(layout.coefficients)), {}
    for event in layout.events:
        if (root := event.baseline.penalty_root()) is not None:
            roots[event.name, SMOOTHING] = root @ each[layout.baseline_of(event)]
    if terms := smooth_terms(layout):
        scales = Scales.of(start)
        for term in terms:
            size = term.size(np.diag(scales.products), scales.spreads)
            roots[term.part, smoothing_of(term)] = size * each[term.penalised]
    blocks: list[Shrunk] = []
    for name, root in roots.items():
        gamma: Any = defaults.SMOOTHING
        if name in chosen.keys() - layout.position.keys():
            stated: Any = chosen[name][1]
            gamma = stated.distribution.concentration, stated.distribution.rate
        blocks.append(NormalBlock(*name, root, None, np.array(gamma, float)))
    return blocks


def build_prior(start: Start, for_mode: bool = False) -> Prior:
    """`for_mode` makes a Laplace distribution a lasso, because a mode may sit on its kink."""
    from numpyro import distributions

    layout = start.layout
    chosen, scales, count = chosen_priors(layout), Scales.of(start), len(layout.coefficients)
    kinds = layout.kinds[: len(scales.sizes)]
    groups: dict[tuple[str, str], list[int]] = {}
    for k, name in enumerate(layout.names[: len(kinds)]):
        if name in chosen:
            groups.setdefault((name[0], chosen[name][0]), []).append(k)

    bounds = np.array([np.where(np.isin(kinds, POSITIVE), 0.0, -np.inf), np.full(len(kinds), np.inf)])
    independent, shrunk = [], smoothing_blocks(start, chosen)
    for (part, label), terms in groups.items():
        choice = chosen[layout.names[terms[0]]][1]
        if for_mode and isinstance(choice, Scalar) and _has_pole(choice, kinds[terms]):
            raise ModelError(
                f"The prior of {label!r} in {part!r} is infinite at the edge of its range, so there is no "
                "mode. Use sample(), or a concentration of 1 or more."
            )
        if for_mode and isinstance(choice, Scalar) and _has_kink(choice, bounds[0, terms].min()):
            shrunk.append(_as_lasso(layout, label, choice, terms, scales))
        elif isinstance(choice, Scalar):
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
            independent.append(Independent(shapes, distributions.LogNormal(*scales.shapes[:, shapes])))
    if layout.mixture and layout.spec.latent and layout.spec.latent.is_process:
        odds = layout.mixture.membership.ravel()
        if stated[odds].any():
            raise ModelError("A Dirichlet process is itself the prior of 'class'. Remove that part's priors.")
        independent.append(Independent(odds, DirichletOdds(len(odds) + 1)))
    alone = [k for each in independent for k in each.terms if k < count]
    alone += np.flatnonzero(kinds == "error_cor").tolist()
    whitening = scales.whitening(np.vstack([np.eye(count)[alone], *(block.root for block in shrunk)]))
    usual = ("", LKJ(defaults.LKJ_CONCENTRATION))
    lkjs: Any = [chosen.get((part, CORRELATIONS), usual)[1] for part in (RANDOM_PART, RESIDUAL_PART)]
    of_effects, of_errors = (np.float64(lkj.concentration) for lkj in lkjs)
    return Prior(
        layout.reporting, (*independent,), (*shrunk,), whitening, scales.centre, of_effects, bounds, of_errors
    )


def mixed_terms(layout: Layout) -> list[int]:
    """Terms that are reported as a mix of coefficients, such as a Weibull intercept."""
    return layout.rising + [
        layout.position[event.name, term]
        for event in layout.events
        for term in (*event.baseline.mixed_terms, *event.baseline.derived_terms)
    ]


def _has_pole(choice: Scalar, kinds: Array) -> bool:
    def below_one(*names: str) -> bool:
        return any(getattr(choice.distribution, name) < 1 for name in names)

    name = type(choice.distribution).__name__
    # The likelihood vanishes at a `sigma` or a `shape` of zero, and outweighs a pole there.
    at_zero = bool({"real", "sd"} & set(kinds))
    if name == "Beta":
        return below_one("concentration0") or (at_zero and below_one("concentration1"))
    return name in ("Gamma", "Chi2", "Weibull") and at_zero and below_one("concentration")


def _has_kink(choice: Scalar, lower: float) -> bool:
    kinked = ("Laplace", "AsymmetricLaplace", "AsymmetricLaplaceQuantile")
    return type(choice.distribution).__name__ in kinked and choice.distribution.loc > lower


def _as_lasso(layout: Layout, label: str, choice: Scalar, terms: list[int], scales: Scales) -> Shrunk:
    part = layout.names[terms[0]][0]
    for k in terms:
        if (
            layout.kinds[k] != "real"
            or k in mixed_terms(layout)
            or type(choice.distribution).__name__ != "Laplace"
        ):
            raise ModelError(
                f"The prior of {label!r} in {part!r}: fit() cannot follow a Laplace distribution's kink on "
                f"{layout.names[k][1]}. Use sample(), or a smooth distribution such as StudentT."
            )
    # Any common unit gives the same density. This one makes the rows about as large as a lasso's.
    unit = np.exp(np.log(np.diag(scales.products)[terms]).mean() / 2)
    root, laplace = unit * np.eye(len(scales.centre))[terms], choice.distribution
    return LaplaceBlock(part, label, root, 1 / (unit * laplace.scale), np.zeros(2), float(laplace.loc))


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
