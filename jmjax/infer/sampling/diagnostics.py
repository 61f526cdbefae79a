"""Rank-normalised R-hat and effective sample sizes (Vehtari and others 2021), for all terms at once.

They are computed again as the chains grow. BlackJAX's would compile for each length, which takes longer
than a small model takes to sample.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from jmjax.kernels.arrays import Array

MAX_R_HAT = 1.01
MIN_ESS = 400
NUMBERS_AT_ONCE = 2**21


@dataclass(frozen=True)
class Diagnostics:
    ess_bulk: Float[Array, " term"]
    ess_tail: Float[Array, " term"]
    r_hat: Float[Array, " term"]
    # As in `Layout.incidental`.
    excused: tuple[int, ...] = ()

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, draws: Float[Array, "chain draw term"], excused: tuple[int, ...] = ()) -> "Diagnostics":
        from scipy.special import ndtri

        half = draws.shape[1] // 2
        count = 2 * half * len(draws)
        # For every rank and every midpoint of tied ranks.
        scores = ndtri((np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4))
        found, step = [], max(NUMBERS_AT_ONCE // count, 1)
        for first in range(0, draws.shape[2], step):
            whole = np.moveaxis(draws[..., first : first + step], -1, 0)
            split = np.concatenate([whole[..., :half], whole[..., -half:]], 1)
            low, high = np.quantile(whole, [0.05, 0.95], (1, 2), keepdims=True)
            distance = abs(split - np.median(split, (1, 2), keepdims=True))
            bulk, folded = scores[_twice_ranks(split)], scores[_twice_ranks(distance)]
            # Ties can put every draw on one side of a quantile, which then has no error at all.
            tail = np.nan_to_num([_ess(1.0 * (split <= end)) for end in (low, high)], nan=count).min(0)
            found.append([_ess(bulk), tail, np.maximum(_r_hat(bulk), _r_hat(folded))])
        bulk, tail, r_hat = np.concatenate(found, 1)
        return cls(bulk, tail, r_hat, excused)

    @property
    def columns(self) -> dict[str, Float[Array, " term"]]:
        return {"ess_bulk": self.ess_bulk, "ess_tail": self.ess_tail, "r_hat": self.r_hat}

    @property
    def judged(self) -> Bool[Array, " term"]:
        return ~np.isin(np.arange(len(self.r_hat)), self.excused)

    @property
    def shortfall(self) -> Float[Array, " term"]:
        """How many times the present draws each term seems to need. At most 1 passes."""
        with np.errstate(all="ignore"):
            ess = MIN_ESS / np.minimum(self.ess_bulk, self.ess_tail)
            needed = np.maximum(ess, (self.r_hat - 1) / (MAX_R_HAT - 1))
        return np.nan_to_num(needed, nan=1e9, posinf=1e9) * self.judged


def _twice_ranks(values: Float[Array, "term chain draw"]) -> Array:
    """From zero, with ties at their mean."""
    flat = values.reshape(len(values), -1)
    order = flat.argsort(1)
    steps, place = np.diff(np.take_along_axis(flat, order, 1)) != 0, np.arange(flat.shape[1])
    first = np.maximum.accumulate(np.pad(steps, ((0, 0), (1, 0))) * place, 1)
    last = np.where(np.pad(steps, ((0, 0), (0, 1))), place, place[-1])
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, first + np.minimum.accumulate(last[:, ::-1], 1)[:, ::-1], 1)
    return ranks.reshape(values.shape)


def _variances(values: Float[Array, "term chain draw"]) -> tuple[Array, Array]:
    """Within chains, and overall."""
    return values.var(2, ddof=1).mean(1), values.var(2).mean(1) + values.mean(2).var(1, ddof=1)


def _r_hat(values: Float[Array, "term chain draw"]) -> Float[Array, " term"]:
    within, overall = _variances(values)
    return np.sqrt(overall / within)


def _ess(values: Float[Array, "term chain draw"]) -> Float[Array, " term"]:
    """Geyer's initial monotone sequence."""
    from scipy import fft

    terms, chains, length = values.shape
    size = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(values - values.mean(2, keepdims=True), size)
    covariance = fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(1), size)[:, :length] / length
    within, overall = _variances(values)
    correlation = 1 - (within[:, None] - covariance) / overall[:, None]
    correlation[:, 0] = 1
    pairs = correlation[:, : (length - 1) // 2 * 2].reshape(terms, -1, 2)
    kept = np.logical_and.accumulate(pairs.sum(2) > 0, 1)
    kept[:, -1] = False
    time = 2 * (np.minimum.accumulate(pairs.sum(2), 1) * kept).sum(1) - 1
    last = pairs[np.arange(terms), kept.sum(1)]
    time += np.where(last.sum(1) > 0, last[:, 0], np.maximum(last[:, 0], 0))
    return chains * length / np.maximum(time, 1 / np.log10(chains * length))
