"""Cure and interval censoring beside latent states, as signed sums of forward passes.

Each *fate* leaves some of the hazard out. The cured have none. The chance of an event in a window is that
of surviving to its start, less that of surviving it too. So each such event doubles the fates. Under
promotion-time cure, a fate is a Poisson number of causes, each of which has all of the hazard.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaincc, gammaln
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.kernels.intensity import Cure, Effects
from jmjax.kernels.special import at_least

# Beside none. However many are expected, they give a subject's chance of any outcome to 0.00003.
CAUSES = 12
# Past these, the log of the number expected changes nothing but the rounding.
FEWEST_EXPECTED, MOST_EXPECTED = -25.0, 20.0


class Fates(NamedTuple):
    # How many times over an event's hazard counts: so far, and from now on.
    exposed: Float[Array, "fate event piece subject"]
    ahead: Float[Array, "fate event subject"]
    log_weights: Float[Array, "fate subject"]
    # 0 for a fate that a subject cannot have had.
    signs: Float[Array, "fate subject"]

    @classmethod
    def one(cls, events: int, pieces: int, subjects: int) -> "Fates":
        ones = jnp.ones((1, subjects))
        return cls(jnp.ones((1, events, pieces, subjects)), jnp.ones((1, events, subjects)), 0 * ones, ones)

    @classmethod
    def of_cures(cls, cures: Sequence[Cure | None], u: Effects, subjects: int) -> "Fates":
        """Before anything has happened."""
        fates = cls.one(len(cures), 1, subjects)
        for k, cure in ((k, cure) for k, cure in enumerate(cures) if cure):
            if cure.promotion:
                fates = fates._with_causes(k, *_rule_over_causes(-cure.odds(u)))
            else:
                fates = fates.doubled(k, jnp.zeros((1, subjects)), None, cure.odds(u))
        return fates

    def _with_causes(
        self, event: int, causes: Float[Array, "node subject"], log_weights: Float[Array, "node subject"]
    ) -> "Fates":
        each = (
            Fates(
                self.exposed.at[:, event].set(n),
                self.ahead.at[:, event].set(n),
                self.log_weights + w,
                self.signs,
            )
            for n, w in zip(causes, log_weights, strict=True)
        )
        return Fates(*map(jnp.concatenate, zip(*each, strict=True)))

    def doubled(
        self,
        event: int,
        happened: Float[Array, "piece subject"],
        window: Float[Array, "piece subject"] | None,
        odds_of_cure: Float[Array, " subject"] | None,
    ) -> "Fates":
        """First with all of the event's hazard. Then without the window's, or else cured."""
        window = jnp.zeros_like(happened) if window is None else window
        hidden = window.max(0)
        weights: tuple[Array, Array] = (0 * hidden, 0 * hidden)
        other = hidden
        if odds_of_cure is not None:
            uncured = jax.nn.log_sigmoid(-odds_of_cure)
            weights, other = (uncured, uncured + (1 - hidden) * odds_of_cure), 1 - happened.max(0)
        return Fates(
            jnp.concatenate([self.exposed, self.exposed.at[:, event].set(hidden * (1 - window))]),
            jnp.concatenate([self.ahead, self.ahead.at[:, event].set(0.0)]),
            jnp.concatenate([self.log_weights + own for own in weights]),
            jnp.concatenate([self.signs * (1 - 2 * hidden), self.signs * other]),
        )

    def log_sum(self, logs: Float[Array, "fate subject"]) -> Float[Array, " subject"]:
        if len(logs) == 1:
            return logs[0]
        logs = jnp.where(self.signs == 0, -jnp.inf, logs + self.log_weights)
        most = jax.lax.stop_gradient(logs.max(0))
        return most + jnp.log(at_least((self.signs * jnp.exp(logs - most)).sum(0), 1e-100))


def _rule_over_causes(
    log_mean: Float[Array, " subject"],
) -> tuple[Float[Array, "node subject"], Float[Array, "node subject"]]:
    """Gauss-Radau nodes for a Poisson count, of which the first is 0, and their log weights."""
    log_mean, k = jnp.clip(log_mean, FEWEST_EXPECTED, MOST_EXPECTED), np.arange(CAUSES + 1)
    # One less than a count that is drawn in proportion to its size is Poisson again (Golub and Welsch 1969).
    beside = np.diag(np.sqrt(k[1:-1]), 1)
    beyond, vectors = jnp.linalg.eigh(
        np.diag(k[:-1]) + jnp.exp(log_mean / 2)[:, None, None] * (beside + beside.T)
    )
    causes = 1 + jnp.exp(log_mean) + beyond.T
    log_weights = log_mean + jnp.log(at_least(vectors[:, 0].T ** 2, 1e-100) / causes)
    log_none = -jax.nn.logsumexp(k[:, None] * log_mean - gammaln(k + 1.0)[:, None], 0)
    return jnp.vstack([0 * log_mean, causes]), jnp.vstack([log_none, log_weights])


def drawn_causes(cure: Cure, u: Effects, threshold: Float[Array, " subject"]) -> Float[Array, " subject"]:
    """From a standard logistic number."""
    if not cure.promotion:
        return 1.0 * (cure.odds(u) <= threshold)
    mean = jnp.exp(jnp.clip(-cure.odds(u), FEWEST_EXPECTED, MOST_EXPECTED))

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.ceil((bracket[0] + bracket[1]) / 2)
        too_few = gammaincc(middle + 1, mean) < jax.nn.sigmoid(threshold)
        return jnp.where(too_few, middle, bracket[0]), jnp.where(too_few, bracket[1], middle)

    return jax.lax.fori_loop(0, 32, halve, (0 * mean - 1, jnp.ceil(2 * mean + 40)))[1]
