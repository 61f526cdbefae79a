"""Each case's chance of never having an event, however long they lived."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from jmjax.data.history import History, moment_after
from jmjax.kernels.arrays import Array
from jmjax.kernels.intensity import CERTAIN
from jmjax.kernels.joint import JointKernel, Parameters
from jmjax.predict.accumulated import Accumulation, Starts, shares_of
from jmjax.predict.belief import Belief
from jmjax.predict.conditional import Alternatives, Read
from jmjax.predict.forecast import Forecaster
from jmjax.predict.summaries import Summary, Values


class Cured(eqx.Module):
    """The events with no cure have None. The others have the past of each start."""

    pasts: tuple[Accumulation | None, ...]

    def reader(self, kernel: JointKernel, parameters: Parameters, alternatives: Alternatives) -> Read:
        each = [p.intensity(h, parameters) for p, h in zip(self.pasts, kernel.hazards, strict=True) if p]

        def read(u: Float[Array, "u subject"], _: Array) -> Float[Array, "event 1 subject"]:
            starts, found = each[0].times.shape[-1] // u.shape[-1], []
            shares, u = shares_of(alternatives, u, starts), jnp.tile(u, starts)
            for intensity in each:
                *laws, cure = intensity.warps
                now, t = intensity.accumulated(u)[-1:, None], intensity.times[-1:, -1:]
                for law in laws:
                    now = law(u, now, t)[0]
                found.append(jnp.exp(cure(u, now, t)[0] - cure(u, now + 2 * CERTAIN, t)[0])[-1])
            return (jnp.stack(found).reshape(len(each), *shares.shape) * shares).sum(1, keepdims=True)

        return jax.vmap(read)


class CureForecaster(Forecaster):
    def __init__(self, belief: Belief, history: History) -> None:
        super().__init__(belief, history)
        self.starts = Starts(
            history, self.kernel, moment_after(belief.design, history.past.cohort, history.landmark)
        )

    def values_per_draw(self) -> int:
        return len(self.starts.pasts)

    def prepare(self, who: Int[Array, " lane"]) -> tuple[Cured, Summary]:
        rows = self.starts.of(who).ravel()
        return Cured(tuple(own.of(rows) if own.hazard.cure else None for own in self.starts.pasts)), Values(1)
