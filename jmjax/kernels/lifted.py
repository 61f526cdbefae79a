"""A hazard that is log-linear in the effects but for a factor that is the same at all times.

That factor is of frailties that are not log-normal. Kept out of the sum over time, it is worked out once.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jmjax.kernels.arrays import Array, sum_rows
from jmjax.kernels.bends import AtNodes, Bend
from jmjax.kernels.intensity import Effects, Reading, bent
from jmjax.kernels.terms import CoupledTerm, Density, Expansion, NumericalTerm, RowDensity, Term


class _Itself(RowDensity):
    def __call__(self, predictor: Float[Array, "*node row subject"]) -> Float[Array, "*node row subject"]:
        return predictor


class FrailtyFactor(Density):
    """The factor's logarithm, which is capped."""

    readings: tuple[Reading, ...]
    bends: tuple[tuple[AtNodes, Bend], ...]

    def log_density(self, u: Effects) -> Float[Array, " subject"]:
        return bent(0.0, self.readings, self.bends, u)[0, 0]


class LiftedHazard(Term):
    count: Float[Array, " subject"]
    # Without the factor: the sum of the events' log hazards, and the log of the chance of having none.
    at_events: Term
    surviving: Term
    lift: Term

    @classmethod
    def of(
        cls, surviving: NumericalTerm, events: Float[Array, "row subject"], lift: FrailtyFactor
    ) -> "LiftedHazard":
        offset, loading = surviving.offset, surviving.loading
        at_events = NumericalTerm(
            sum_rows(events * offset)[None], sum_rows(events * loading)[:, None], _Itself()
        )
        return cls(sum_rows(events), at_events, surviving, CoupledTerm(lift))

    @property
    def _parts(self) -> tuple[Term, Term, Term]:
        return self.at_events, self.surviving, self.lift

    @property
    def zero(self) -> Float[Array, "u subject"]:
        return self.surviving.zero

    def log_density(self, u: Float[Array, "*node u subject"]) -> Float[Array, "*node subject"]:
        at_events, surviving, lift = (part.log_density(u) for part in self._parts)
        return at_events + self.count * lift + jnp.exp(lift) * surviving

    def substitute(self, centre: Float[Array, "u subject"], root: Float[Array, "u z subject"]) -> Term:
        return LiftedHazard(self.count, *(part.substitute(centre, root) for part in self._parts))

    def expand(self, u: Float[Array, "u subject"]) -> Expansion:
        at_events, (value, rising, bending), lift = (part.expand(u) for part in self._parts)
        factor, slope = jnp.exp(lift[0]), lift[1]
        crossed = (rising + value * slope / 2) * slope[:, None]
        lifted = value, rising + value * slope, bending + crossed + crossed.swapaxes(0, 1) + value * lift[2]
        return jax.tree.map(lambda a, b, c: a + self.count * b + factor * c, at_events, lift, lifted)
