"""How well risks rank subjects: the ROC curve, the area under it, and concordance."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from jmjax.kernels.arrays import Array
from jmjax.predict.censoring import CENSORED, EVENT, Window
from jmjax.predict.metric import UNDEFINED, Metric

# Risks closer than this share of their size differ by rounding alone.
TIED = 1e-11


def rank(risk: Float[Array, " subject"]) -> Int[Array, " subject"]:
    """From 0 up without gaps, and equal for tied risks."""
    distinct, position = np.unique(risk, return_inverse=True)
    return np.cumsum(np.diff(distinct, prepend=distinct[:1]) > TIED * distinct)[position]


def roc(window: Window, risk: Float[Array, " subject"]) -> Float[Array, "3 threshold"]:
    """Thresholds from infinity down, with the sensitivity and specificity of `risk >= threshold`."""
    if not window.rarer_outcome:
        return np.full((3, 1), np.nan)
    ranks = rank(risk)
    thresholds = np.full(ranks.max() + 2, np.inf)
    np.minimum.at(thresholds, ranks, risk)
    cases, controls = (
        np.bincount(ranks, window.weights * group, len(thresholds))[::-1].cumsum()
        for group in (window.case, ~window.case)
    )
    return np.stack([thresholds[::-1], cases / cases[-1], 1 - controls / controls[-1]])


def auc(window: Window, risk: Float[Array, " subject"]) -> Metric:
    """Cumulative and dynamic, with competing events among the controls (Blanche et al. 2013)."""
    if not window.rarer_outcome:
        return UNDEFINED
    ranks = rank(risk)
    cases, controls = (
        window.weights * group / window.weights[group].sum() for group in (window.case, ~window.case)
    )
    beaten, beaten_by = _below(ranks, controls, ranks), 1 - _below(ranks, cases, ranks)
    area = float(np.clip(cases @ beaten, 0, 1))
    return Metric(area, window.influence(cases * (beaten - area) + controls * (beaten_by - area)), 0, 1)


def concordance(window: Window, risk: Float[Array, " subject"]) -> Metric:
    """Uno's, up to the horizon, as Wolbers et al. (2014) extend it to competing events.

    A case is paired with each subject who outlasts it, and with each who has had a competing event by then.
    """
    ranks, cases = rank(risk), window.weights * window.case
    rivals = window.weights * (window.cause > EVENT)
    times = np.unique(window.time[window.case])
    # Odd places are the cases' times. At a tie a competing event comes before them, and a censoring after.
    earlier = np.searchsorted(times, window.time)
    outlasted = np.where(window.cause == CENSORED, np.searchsorted(times, window.time, "right"), earlier)
    place, everyone = 2 * outlasted + window.case, np.ones(len(window))
    backwards, downwards = 2 * len(times) - place, ranks.max() - ranks

    # Each is a subject's weight of concordant pairs, and of all pairs, in one of the four roles.
    over_later = cases**2 * _earlier_and_below(backwards, ranks, everyone)
    as_later = _earlier_and_below(place, downwards, cases**2)
    over_rival = cases * _earlier_and_below(place, ranks, rivals)
    as_rival = rivals * _earlier_and_below(backwards, downwards, cases)
    concordant, pairs = (over_later + over_rival).sum(1)
    if not pairs:
        return UNDEFINED
    share = float(np.clip(concordant / pairs, 0, 1))
    excess = np.array([1, -share]) / pairs
    direct = excess @ (over_later + as_later + over_rival + as_rival)
    by_weight = excess @ (2 * over_later + over_rival + as_rival)
    return Metric(share, direct + window.through_weights(by_weight), 0, 1)


def _below(keys: Array, weights: Float[Array, " key"], limits: Array) -> Float[Array, "*limit"]:
    """The weight of the keys below each limit, and half that of those at it."""
    order = np.argsort(keys)
    keys, running = keys[order], np.append(0.0, weights[order].cumsum())
    return (running[keys.searchsorted(limits)] + running[keys.searchsorted(limits, "right")]) / 2


def _earlier_and_below(
    place: Int[Array, " subject"], ranks: Int[Array, " subject"], weights: Float[Array, " subject"]
) -> Float[Array, "2 subject"]:
    """The weight of the subjects at earlier places: those of lower rank with half of the tied, and all.

    Each pair is counted at the highest bit in which their places differ, as in a merge sort.
    """
    lower, width = np.zeros(len(place)), ranks.max() + 1
    for bit in range(int(place.max()).bit_length() if weights.any() else 0):
        start, late = (place >> bit + 1) * width, (place >> bit) % 2 == 1
        keys, early = start + ranks, ~late & (weights > 0)
        up_to, before = _below(keys[early], weights[early], np.stack([keys[late], start[late] - 0.5]))
        lower[late] += up_to - before
    return np.stack([lower, _below(place, weights, place - 0.5)])
