"""Forward equations with latent states, which take each fate and state of a case for another subject."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.chain import in_lanes, switched, transitions
from jmjax.kernels.joint import JointKernel, Parameters
from jmjax.kernels.over_states import Now
from jmjax.kernels.special import at_least
from jmjax.kernels.switching import SwitchingKernel
from jmjax.kernels.systems import Mass
from jmjax.predict.conditional import Alternatives
from jmjax.predict.paths import PathForecaster, Resolution, Start
from jmjax.predict.switching import membership
from jmjax.spec.switching import count_copies


class _SwitchingStart(Start):
    rows: Float[Array, "row subject"]
    lengths: Float[Array, "cell subject"]

    def reader(self, kernel: JointKernel, parameters: Parameters, alternatives: Alternatives) -> Callable:
        kernel = cast(SwitchingKernel, kernel)
        halves = transitions(kernel.chain.switching(parameters.coefficients, self.rows), self.lengths / 2)
        states = (kernel.in_state(parameters, k) for k in range(kernel.chain.states))
        accruing = [
            self._accruing(own, [h.with_causes(jnp.ones(1)) for h in hazards]) for own, hazards in states
        ]

        def read(u: Float[Array, "u subject"], _: Array) -> Float[Array, "cell event+state subject"]:
            (each, accumulated), now = zip(*(given(u) for given in accruing), strict=True), alternatives(u)

            def accrue(before: tuple, cell: Array) -> tuple[tuple, list[Mass]]:
                after, hazards = zip(
                    *(f(own, cell) for f, own in zip(each, before, strict=True)), strict=True
                )
                events = zip(self.forward.system.events, zip(*hazards, strict=True), strict=True)
                return after, [in_lanes(jnp.stack(own), now.ahead[:, move.index]) for move, own in events]

            found = self.forward.solve(
                self._mass(now), accrue, accumulated, lambda mass, cell: switched(mass, halves[:, :, cell])
            )
            return found.reshape(*found.shape[:2], -1, self.lengths.shape[-1]).sum(2)

        return read

    def _mass(self, now: Now) -> Mass:
        mass, copies = now.shares.reshape(*now.shares.shape[:-3], -1), math.prod(now.shares.shape[-3:-1])
        shares = mass.reshape(-1, mass.shape[-1]).sum(0)
        opening = replace(self.opening, state=jnp.tile(self.opening.state, copies))
        return opening.mass(lambda _: mass / at_least(shares, 1e-100), shares) * shares


class SwitchingPaths(PathForecaster):
    knows_states: ClassVar[bool] = True

    @cached_property
    def _rows(self) -> Float[Array, "row case"]:
        return membership(self.history)

    def _size(self, resolution: Resolution) -> int:
        spec = self.belief.design.spec
        return super()._size(resolution) * count_copies(spec.latent, spec.events)

    def _start(self, index: int, who: Int[Array, " lane"], edges: Float[Array, "edge lane"]) -> Start:
        if not isinstance(start := super()._start(index, who, edges), Start):
            raise ModelError(
                "With latent_states=, a prediction can follow one clock that is reset, in continuous time, "
                "and two counts or clocks in all. Use clock='forward', or simulate() the future."
            )
        lengths = np.diff(edges, axis=0)
        return _SwitchingStart(
            start.forward, start.opening, start.events, start.ages, self._rows[:, who], lengths
        )
