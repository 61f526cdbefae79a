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
from jmjax.kernels.special import finite_exp
from jmjax.kernels.terms import CoupledTerm, Density, Expansion, NumericalTerm, RowDensity, Term


class _Accrued(RowDensity):
    exposure: Float[Array, "row subject"]

    def __call__(self, predictor: Float[Array, "*node row subject"]) -> Float[Array, "*node row subject"]:
        return self.exposure * finite_exp(predictor)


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
    # Without the factor: the sum of the events' log hazards, and the cumulative hazard.
    at_events: Term
    accrued: Term
    lift: Term

    @classmethod
    def of(
        cls, offset: Array, loading: Array, exposure: Array, events: Array, lift: FrailtyFactor
    ) -> "LiftedHazard":
        at_events = NumericalTerm(
            sum_rows(events * offset)[None], sum_rows(events * loading)[:, None], _Itself()
        )
        accrued = NumericalTerm(offset, loading, _Accrued(exposure))
        return cls(sum_rows(events), at_events, accrued, CoupledTerm(lift))

    @property
    def _parts(self) -> tuple[Term, Term, Term]:
        return self.at_events, self.accrued, self.lift

    @property
    def zero(self) -> Float[Array, "u subject"]:
        return self.accrued.zero

    def log_density(self, u: Float[Array, "*node u subject"]) -> Float[Array, "*node subject"]:
        at_events, accrued, lift = (part.log_density(u) for part in self._parts)
        return at_events + self.count * lift - jnp.exp(lift) * accrued

    def substitute(self, centre: Float[Array, "u subject"], root: Float[Array, "u z subject"]) -> Term:
        return LiftedHazard(self.count, *(part.substitute(centre, root) for part in self._parts))

    def expand(self, u: Float[Array, "u subject"]) -> Expansion:
        at_events, (accrued, rising, bending), lift = (part.expand(u) for part in self._parts)
        factor, slope = jnp.exp(lift[0]), lift[1]
        crossed = (rising + accrued * slope / 2) * slope[:, None]
        lost = (
            accrued,
            rising + accrued * slope,
            bending + crossed + crossed.swapaxes(0, 1) + accrued * lift[2],
        )
        return jax.tree.map(lambda a, b, c: a + self.count * b - factor * c, at_events, lift, lost)
