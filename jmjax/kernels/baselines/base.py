"""What every baseline hazard supplies: its parameters, its time rule and its share of the hazard."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.kernels.arrays import Array, HostModule, matmul_apart, namespace, repeated
from jmjax.kernels.curves import PiecewisePolynomial
from jmjax.kernels.special import derived, horner

AtNodes: TypeAlias = Float[Array, "piece node subject"]
# Times this close, as a share of the latest, differ by rounding alone.
TIE = 1e-9


class KernelBaseline(HostModule):
    """What the kernel asks of one stratum's baseline."""

    # Not finite at time 0: no event may happen then, and time nodes crowd towards it.
    singular: ClassVar[bool] = False
    # The cumulative hazard rises in jumps.
    stepped: ClassVar[bool] = False

    @abc.abstractmethod
    def log_hazard(
        self, free: Float[Array, " free"], t: Float[Array, "*times"]
    ) -> Float[Array, "*times"]: ...

    def staged_log_hazard(self, free: Float[Array, " free"], t: AtNodes) -> AtNodes:
        """The same, in a form that takes longer to compile but has a quicker gradient."""
        return self.log_hazard(free, t)

    def weights(
        self,
        free: Float[Array, " free"],
        bounds: Float[Array, "2 piece subject"],
        t: AtNodes,
        weights: AtNodes,
    ) -> AtNodes:
        """Quadrature weights for the hazard at the nodes `t`."""
        return weights

    def breaks(self) -> list[float]:
        return []

    @property
    def first_time_nodes(self) -> int | None:
        """In each piece of time, where the usual number does not suit."""
        return None

    def read_at(self, bounds: Float[Array, "2 piece subject"], t: AtNodes) -> AtNodes:
        """The times at which the predictor counts for the nodes `t`."""
        return t

    def last_jump(self, t: Float[Array, "*times"]) -> Float[Array, "*times"]:
        """If it is `stepped`, the exact time of the latest jump that `t` has passed."""
        return t

    def of_stratum(self, index: Int[Array, "*#any"]) -> Self:
        """Where strata differ in more than their terms."""
        return self


class Baseline(KernelBaseline):
    """`free` is the vector that the optimiser moves; `to_reported` gives the terms that users see."""

    takes_knots: ClassVar[bool] = False
    # Shaped by the data rather than by a law, and so silent on the time past the last event.
    flexible: ClassVar[bool] = False
    # A spline's boundary knots come from the data, so its terms mean something else in another cohort.
    spline: ClassVar[bool] = False
    # The likelihood may be highest where a term is infinite, and the hazard is then still well defined.
    has_limit: ClassVar[bool] = False

    @classmethod
    @abc.abstractmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> "Baseline": ...

    @abc.abstractmethod
    def terms(self) -> list[str]: ...

    @property
    def positive_terms(self) -> tuple[str, ...]:
        """Those whose entry in `free` is their logarithm."""
        return ("shape",) if "shape" in self.terms() else ()

    @property
    def mixed_terms(self) -> tuple[str, ...]:
        """Those that are their entry in `free` plus a function of the other entries."""
        return ()

    @property
    def derived_terms(self) -> tuple[str, ...]:
        """Those that are any other function of `free`. They take no prior of their own."""
        return ()

    @abc.abstractmethod
    def start(self, log_rate: float) -> Float[Array, " free"]:
        """The parameters of a hazard near this constant one."""

    @abc.abstractmethod
    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "free time"]:
        """The derivative of the log hazard at `start`, which scales the optimiser's steps."""

    def penalty_root(self) -> Float[Array, "rank free"] | None:
        """`D`, where the penalty is `smoothing * |D free|**2 / 2`."""
        return None

    def prior_precision(self) -> Float[Array, "free free"]:
        """What the default prior adds, about `start`, where the hazard stops moving with a term."""
        return np.zeros((len(self.terms()),) * 2)

    def to_reported(self, free: Float[Array, " free"]) -> Float[Array, " free"]:
        return free

    def from_reported(self, reported: Float[Array, " free"]) -> Float[Array, " free"]:
        return reported

    def moved(
        self, free: Float[Array, " free"], steps: Float[Array, "draw free"]
    ) -> Float[Array, "draw free"]:
        """Draws from normal steps, on a scale where the likelihood is about normal."""
        return free + steps

    def is_consistent(self) -> bool:
        """Whether constants read from a file fit together."""
        return True


class OnLogTime(Baseline):
    """A function of `log(t)` that is close to a power of `t` near 0. `free[0]` is a typical log hazard."""

    singular: ClassVar[bool] = True
    log_typical_time: Float[Array, ""]

    @abc.abstractmethod
    def power(self, free: Float[Array, " free"], t: Float[Array, "*times"]) -> Float[Array, "*#times"]:
        """The power of time that the cumulative hazard follows, at a time near 0."""

    @property
    def mixed_terms(self) -> tuple[str, ...]:
        return ("Intercept",)

    def log_time(self, t: Float[Array, "*times"]) -> Float[Array, "*times"]:
        xp = namespace(t)
        return xp.where(t > 0, xp.log(xp.where(t > 0, t, 1.0)) - self.log_typical_time, 0.0)

    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "free time"]:
        free, at = self.start(0.0), t[:, None, None]
        steps = 1e-5 * np.eye(len(free))
        changes = [self.log_hazard(free + step, at) - self.log_hazard(free - step, at) for step in steps]
        return np.array(changes)[..., 0, 0] / 2e-5

    def weights(
        self,
        free: Float[Array, " free"],
        bounds: Float[Array, "2 piece subject"],
        t: AtNodes,
        weights: AtNodes,
    ) -> AtNodes:
        """Below power 2 the rule misplaces mass next to time 0. The first node of each piece takes it."""
        power = jnp.minimum(self.power(free, t[:, :1]), 2.0)
        start, stop = jnp.where(
            bounds[:, :, None] > 0, jnp.exp(power * self.log_time(bounds[:, :, None])), 0.0
        )
        hazard = jnp.exp((power - 1) * self.log_time(t))
        exact = (stop - start) * jnp.exp(self.log_typical_time) / power
        missed = exact - (weights * hazard).sum(1, keepdims=True)
        # A piece of no length misses nothing, but the two halves of its gradient would not cancel exactly.
        first = (np.arange(t.shape[1])[:, None] == 0) & (weights > 0)
        return weights + jnp.where(first & (power < 2), missed / hazard, 0.0)


def on_pieces(basis: PiecewisePolynomial, weights: Float[Array, " column"], x: AtNodes) -> AtNodes:
    """A weighted sum of the basis. Time is cut at the knots, so one polynomial serves all of a piece."""
    xp = namespace(weights, x)
    within = _intervals(basis, x)
    table = xp.concatenate([basis.anchors[None], xp.tensordot(weights, basis.coefficients, 1)])
    anchor, *coefficients = xp.tensordot(table, within, 1)[:, :, None]
    return horner(coefficients, x - (anchor if xp is np else jax.lax.stop_gradient(anchor)))


def staged_on_pieces(basis: PiecewisePolynomial, weights: Float[Array, " column"], x: AtNodes) -> AtNodes:
    """As `on_pieces`. Its gradient sums over nodes, pieces and subjects in turn, each of which vectorises."""
    within = _intervals(basis, x)
    table = repeated(jnp.tensordot(weights, basis.coefficients, 1)[..., None], -1, x.shape[-1])
    step = x - (basis.anchors[:, None, None] * within).sum(0)[:, None]
    return _polynomial(matmul_apart(table, within)[:, :, None], step)


def _intervals(basis: PiecewisePolynomial, x: AtNodes) -> Float[Array, "interval piece subject"]:
    """1 for the one that holds each piece."""
    interval = (basis.edges[:, None, None] < (x[:, 0] + x[:, -1]) / 2).sum(0)
    return 1.0 * (np.arange(len(basis.anchors))[:, None, None] == interval)


_polynomial = jax.custom_jvp(lambda coefficients, x: horner(list(coefficients), x))
_polynomial.defjvps(
    lambda change, _, own, x: (change * jnp.stack([x**power for power in range(len(own))])).sum(0),
    lambda change, _, own, x: change * horner(derived(own), x),
)


def distinct(times: Float[Array, " event"]) -> Float[Array, " time"]:
    times = np.unique(times)
    return times[np.diff(times, prepend=-np.inf) > TIE * times[-1]]


def linear_steps(steps: Float[Array, "*any"]) -> Float[Array, "*any"]:
    """Steps in a logarithm, taken in the number itself: one near 0 has a vast error in its logarithm."""
    return np.log(np.maximum(1 + steps, 1e-3))
