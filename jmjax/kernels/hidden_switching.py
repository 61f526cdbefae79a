"""Latent states beside a hidden path, whose forward algorithm takes each fate and state for another subject.

Every event is then on that path, and each visit ends a pair of its cells. The chain moves for half of a cell
before the events do, and again after.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.kernels.chain import in_lanes, switched, transitions
from jmjax.kernels.fates import Fates
from jmjax.kernels.hidden import HiddenPaths, Pass, combined
from jmjax.kernels.hidden_steps import Chances, Sightings
from jmjax.kernels.intensity import Cure, Effects
from jmjax.kernels.over_states import Now, OverStates, Seen
from jmjax.kernels.special import slight
from jmjax.kernels.systems import Mass


class HiddenSwitching(OverStates):
    # Of the uncured. Each leaf has the states first.
    paths: HiddenPaths
    cures: tuple[Cure | None, ...]
    rates: Float[Array, "state state subject"]
    lengths: Float[Array, "pair subject"]

    def roughly(self) -> "HiddenSwitching":
        return replace(self, paths=self.paths.roughly())

    def given_seen(self, u: Effects, log_seen: Seen) -> Float[Array, " subject"]:
        most = jax.lax.stop_gradient(log_seen.max(0))
        return combined(self._passes(u, self._fates(u), log_seen - most)) + most.sum(0)

    def now(self, u: Effects) -> Now:
        fates, log_seen = self._fates(u), self.seen(u)
        mass = self._one.at_end(self._passes(u, fates, log_seen - log_seen.max(0)))
        return Now(mass.reshape(*mass.shape[:-1], -1, *self.first.shape), fates.ahead)

    @property
    def _one(self) -> HiddenPaths:
        """For what is the same in every state."""
        return jax.tree.map(lambda leaf: leaf[0], self.paths)

    def _fates(self, u: Effects) -> Fates:
        return Fates.of_cures(self.cures, u, self.first.shape[-1])

    def _passes(self, u: Effects, fates: Fates, log_seen: Seen) -> list[Pass]:
        one, (states, _) = self._one, self.first.shape
        data, every = one.data, jnp.ones((len(fates.ahead), 1))

        def of_event(own: Chances, causes: Float[Array, "fate subject"]) -> Chances:
            hazards = jax.tree.map(partial(in_lanes, by_fate=causes), own[:2])
            return Chances(*hazards, *jax.tree.map(partial(in_lanes, by_fate=every), own[2:]))

        def advance(mass: Mass, events: Any, found: Sightings, half: Array, seen: Array, cell: Array) -> Mass:
            return data.filter.step(mass, events, found, cell, partial(switched, moves=half)) * seen

        first = in_lanes(self.first[:, None] * data.first, jnp.exp(fates.log_weights))
        found = jax.tree.map(lambda leaf: jnp.tile(leaf, len(every) * states), data.sightings)
        seen, passes = in_lanes(jnp.exp(log_seen) + slight(1e-50, log_seen), every), []
        for parts, each in zip(one.parts, jax.vmap(lambda own: own.chances(u))(self.paths), strict=True):
            events = [*map(of_event, each, fates.ahead.swapaxes(0, 1))]
            halves = jnp.moveaxis(transitions(self.rates, self.lengths / (2 * parts)), 2, 0)
            passes.append(one.forward(parts, first, advance, events, found, halves, seen))
        return passes
