"""Each case's chance of never having an event, however long they lived."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from jmjax.data.history import History, moment_after
from jmjax.kernels.arrays import Array
from jmjax.kernels.intensity import CERTAIN
from jmjax.kernels.joint import JointKernel, Parameters
from jmjax.predict.accumulated import Accumulation, Accumulations
from jmjax.predict.belief import Belief
from jmjax.predict.conditional import Alternatives
from jmjax.predict.forecast import Forecaster, Summary, Values


class Cured(eqx.Module):
    """The events with no cure have None."""

    pasts: tuple[Accumulation | None, ...]

    def reader(
        self, kernel: JointKernel, parameters: Parameters, alternatives: Alternatives
    ) -> Callable[[Float[Array, "draw u subject"]], Float[Array, "draw event 1 subject"]]:
        each = [p.intensity(h, parameters) for p, h in zip(self.pasts, kernel.hazards, strict=True) if p]

        def read(u: Float[Array, "u subject"]) -> Float[Array, "event 1 subject"]:
            found = []
            for intensity in each:
                *laws, cure = intensity.warps
                now, t = intensity.accumulated(u)[-1:, None], intensity.times[-1:, -1:]
                for law in laws:
                    now = law(u, now, t)[0]
                found.append(jnp.exp(cure(u, now, t)[0] - cure(u, now + 2 * CERTAIN, t)[0])[-1])
            return jnp.stack(found)

        return jax.vmap(read)


class CureForecaster(Forecaster):
    reads_effects = False

    def __init__(self, belief: Belief, history: History) -> None:
        super().__init__(belief, history)
        now = moment_after(belief.design, history.past.cohort, history.landmark)
        each = zip(now.events, self.kernel.hazards, strict=True)
        self.pasts = [hazard.cure and Accumulations(risk, hazard, history.landmark) for risk, hazard in each]

    def values_per_draw(self) -> int:
        return len(self.pasts)

    def prepare(self, who: Int[Array, " lane"]) -> tuple[Cured, Summary]:
        return Cured(tuple(own.of(who) if own else None for own in self.pasts)), Values(1)
