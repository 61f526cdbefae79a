"""Clusters below the subject, `(1 | id:lesion)`, and what a hazard may read of them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jmjax.errors import ModelError
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.kernels.mixing import DISTRIBUTIONS
from jmjax.spec.expressions import SIGNAL, SPLINES, SUMMARIES, Expression
from jmjax.spec.formula import Formula, RandomTerms
from jmjax.spec.latent import CLASS_PART, Latent
from jmjax.spec.predictors import reads

if TYPE_CHECKING:
    from jmjax.spec.model import ModelSpec


def cluster_bars(formula: Formula) -> list[RandomTerms]:
    return [bar for bar in formula.random if bar.cluster]


def cluster_column(spec: "ModelSpec") -> str | None:
    found = (bar.cluster for formula in spec.predictors.values() for bar in cluster_bars(formula))
    first, *others = dict.fromkeys(found) or [None]
    if others:
        raise ModelError(
            f"Random effects are grouped by both {spec.id}:{first} and {spec.id}:{others[0]}, and a model "
            "has one level below the subject. Put both kinds of cluster in one column."
        )
    return first


def check_clusters(spec: "ModelSpec") -> None:
    for name, formula in (*spec.predictors.items(), *((n, e.parsed) for n, e in spec.events.items())):
        for bar in cluster_bars(formula):
            _check_bar(spec, name, bar)
        for call in formula.calls(*SUMMARIES):
            if name not in spec.events:
                raise ModelError(f"{call.text} belongs in an event's formula, not in that of {name!r}.")
            _check_summary(spec, call)
        for call in formula.calls("ranef", "coef"):
            own = spec.predictors.get(target := call.arguments[0].name)
            if own and own.random and all(bar.cluster or bar.group != spec.id for bar in own.random):
                raise ModelError(f"{call.text} needs random effects, and {target!r} has none by {spec.id!r}.")
        for call in reads(formula) if name not in spec.events else ():
            if _is_clustered(spec, call):
                raise ModelError(f"{name!r} cannot read {call.text}, which has clusters. Only a hazard can.")
    if spec.cluster and spec.latent:
        _check_latent(spec, spec.latent)


def _check_latent(spec: "ModelSpec", latent: Latent) -> None:
    if latent.part != CLASS_PART:
        raise ModelError(f"Latent states are not available with clusters by {spec.cluster!r}. Remove one.")
    if DISTRIBUTIONS[latent.distribution].is_discrete:
        raise ModelError(
            f"Mass points leave no variance for clusters by {spec.cluster!r}. Use distribution='mixture'."
        )
    bars = (bar for formula in spec.formulas.values() for bar in formula.random)
    if latent.distribution not in ("normal", "student_t") and all(bar.cluster for bar in bars):
        raise ModelError(
            f"distribution={latent.distribution!r} is of a subject's own effects. Add (1 | {spec.id})."
        )


def _is_clustered(spec: "ModelSpec", call: Expression) -> bool:
    """Whether what an association reads differs between a subject's clusters by their own effects."""
    target = call.arguments[0].name
    if target in spec.markers:
        return spec.markers[target].cluster is not None
    return target in spec.predictors and bool(cluster_bars(spec.predictors[target]))


def _check_bar(spec: "ModelSpec", name: str, bar: RandomTerms) -> None:
    group = f"{bar.group}:{bar.cluster}"
    if bar.group != spec.id or bar.cluster == spec.id:
        raise ModelError(
            f"{name!r} groups random effects by {group}. Clusters within a subject are written with the id "
            f"first, as in (1 | {spec.id}:lesion); centres by themselves, as in (1 | centre)."
        )
    if name in spec.events or name in spec.traits:
        raise ModelError(f"Only a marker can have random effects by {group}, and {name!r} is not one.")
    if bar.cluster in spec.measured:
        raise ModelError(f"Random effects cannot be grouped by {group}, since {bar.cluster!r} is a marker.")
    for call in (call for term in bar.terms for factor in term for call in factor.calls("ps", "fpca")):
        raise ModelError(f"{call.text} cannot differ by {group}. Write ns() instead.")


def _check_summary(spec: "ModelSpec", call: Expression) -> None:
    (inner,) = call.arguments
    if not any(_is_clustered(spec, each) for each in inner.calls(*ASSOCIATIONS)):
        raise ModelError(
            f"{call.text} goes over a subject's clusters, so it must read a marker that has them, as in "
            f"{call.name}(value(size)) beside size ~ year + (1 | {spec.id}:lesion)."
        )
    if spec.cluster == spec.time:
        raise ModelError(
            f"Each visit is a cluster of its own, so {call.text} has no meaning. Write {inner.text} alone."
        )
    for below in inner.calls(*SUMMARIES, *SPLINES, SIGNAL, "center", "scale", "ranef", "coef"):
        raise ModelError(f"{call.text} cannot hold {below.text}.")
