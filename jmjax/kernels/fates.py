"""Cure and interval censoring beside latent states, as signed sums of forward passes.

Each *fate* leaves some of the hazard out. The cured have none. The chance of an event in a window is that
of surviving to its start, less that of surviving it too. So each such event doubles the fates.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.kernels.special import at_least


class Fates(NamedTuple):
    # 1 where an event's hazard counts.
    exposed: Float[Array, "fate event piece subject"]
    log_weights: Float[Array, "fate subject"]
    # 0 for a fate that a subject cannot have had.
    signs: Float[Array, "fate subject"]

    @classmethod
    def one(cls, events: int, pieces: int, subjects: int) -> "Fates":
        ones = jnp.ones((1, subjects))
        return cls(jnp.ones((1, events, pieces, subjects)), 0 * ones, ones)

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
            jnp.concatenate([self.log_weights + own for own in weights]),
            jnp.concatenate([self.signs * (1 - 2 * hidden), self.signs * other]),
        )

    def log_sum(self, logs: Float[Array, "fate subject"]) -> Float[Array, " subject"]:
        if len(logs) == 1:
            return logs[0]
        logs = jnp.where(self.signs == 0, -jnp.inf, logs + self.log_weights)
        most = jax.lax.stop_gradient(logs.max(0))
        return most + jnp.log(at_least((self.signs * jnp.exp(logs - most)).sum(0), 1e-100))
