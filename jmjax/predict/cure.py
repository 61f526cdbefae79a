"""Each case's chance of never having an event, however long they lived."""

from __future__ import annotations

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.data.design import Dataset
from jmjax.data.history import History, moment_after
from jmjax.kernels.arrays import Array
from jmjax.kernels.intensity import CERTAIN
from jmjax.kernels.joint import JointKernel, Parameters
from jmjax.kernels.special import at_least
from jmjax.kernels.systems import System
from jmjax.predict.accumulated import Accumulation, Opening, Starts, as_seen
from jmjax.predict.belief import Belief
from jmjax.predict.conditional import Alternatives, Read
from jmjax.predict.forecast import Forecaster
from jmjax.predict.summaries import Summary, Values

# Each event with cure, by its place, and the state in which it can happen, if that is hidden.
Sources = tuple[tuple[int, int | None], ...]


def sources_of_cure(past: Dataset) -> Sources:
    states, events = past.hidden.filter.system.states if past.hidden else (), past.design.spec.events.values()
    return tuple(
        (k, states.index(e.transition[0]) if states and e.transition else None)
        for k, e in enumerate(events)
        if e.cure
    )


class Cured(eqx.Module):
    """The events with no cure have None. The others have the past of each start."""

    pasts: tuple[Accumulation | None, ...]
    opening: Opening
    sources: Sources = eqx.field(static=True)

    def reader(self, kernel: JointKernel, parameters: Parameters, alternatives: Alternatives) -> Read:
        each = [p.intensity(h, parameters) for p, h in zip(self.pasts, kernel.hazards, strict=True) if p]

        def read(u: Float[Array, "u subject"], _: Array) -> Float[Array, "event 1 subject"]:
            mass, u, found = self.opening.mass(alternatives, u), jnp.tile(u, self.opening.starts), []
            shares = jnp.stack([mass.sum(1) if k is None else mass[:, k] for _, k in self.sources])
            for intensity in each:
                *laws, cure = intensity.warps
                now, t = intensity.accumulated(u)[-1:, None], intensity.times[-1:, -1:]
                for law in laws:
                    now = law(u, now, t)[0]
                found.append(jnp.exp(cure(u, now, t)[0] - cure(u, now + 2 * CERTAIN, t)[0])[-1])
            shares /= at_least(shares.sum(1, keepdims=True), 1e-100)
            return (jnp.stack(found).reshape(shares.shape) * shares).sum(1, keepdims=True)

        return jax.vmap(read)


class CureForecaster(Forecaster):
    def __init__(self, belief: Belief, history: History) -> None:
        super().__init__(belief, history)
        self.starts = Starts(
            history, self.kernel, moment_after(belief.design, as_seen(history.past), history.landmark)
        )

    def values_per_draw(self) -> int:
        return len(self.starts.pasts)

    def prepare(self, who: Int[Array, " lane"]) -> tuple[Cured, Summary]:
        rows = self.starts.of(who).ravel()
        pasts = tuple(own.of(rows) if own.hazard.cure else None for own in self.starts.pasts)
        states = hidden.filter.system.states if (hidden := self.history.past.hidden) else ()
        opening = self.starts.opening(System((), states, False), (), np.ones((1, len(who))))
        return Cured(pasts, opening, sources_of_cure(self.history.past)), Values(1)
