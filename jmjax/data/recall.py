"""What an association recalls of a covariate that changes in its marker's formula.

The form reads the covariate's value at `t - lag` throughout, and corrects that for the jumps that it spans.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jmjax.data.pieces import Pieces
from jmjax.data.spells import Timed
from jmjax.data.unseen import Cuts
from jmjax.kernels.arrays import Array
from jmjax.kernels.associations import Association
from jmjax.kernels.curves import Curve

# Times that differ by less than this share of their size are one time, rounded in two ways.
ROUNDING = 1e-11


@dataclass(frozen=True)
class Recall:
    """`history` is all follow-up, cut wherever such a covariate changes."""

    history: Pieces
    origin: float

    def echoes(self, changes: Cuts, delay: float) -> Cuts:
        """When these changes reach the hazard."""
        stops, found = Timed(self.history.subject, self.history.bounds[1]), []
        for subject, time in changes:
            subject, time = subject[time > self.origin], time[time > self.origin] + delay
            near = stops.latest(subject, time * (1 + ROUNDING))
            same = (stops.subject[near] == subject) & (abs(stops.start[near] - time) <= ROUNDING * time)
            found.append((subject, np.where(same, stops.start[near], time)))
        return found

    def read(self, level: Float[Array, " past"], form: Association, pieces: Pieces) -> Float[Array, " piece"]:
        return level[self._earlier(pieces, form.delays[0])]

    def carried(
        self, level: Float[Array, " past"], form: Association, stored: Curve, pieces: Pieces
    ) -> Float[Array, " piece"]:
        """Minus the sum over the jumps in `level` that the form spans, each times `stored` then."""
        history, (lag, *reach) = self.history, form.delays
        jump = np.diff(level, prepend=0) * (np.diff(history.subject, prepend=-1) == 0)
        with np.errstate(all="ignore"):
            terms = np.where(jump != 0, jump * stored(history.bounds[0]), 0)
        total = pd.Series(terms).groupby(history.subject).cumsum(skipna=False).to_numpy()
        return total[self._earlier(pieces, min(reach, default=np.inf))] - total[self._earlier(pieces, lag)]

    def _earlier(self, pieces: Pieces, delay: float) -> Int[Array, " piece"]:
        """The part of the history that each piece reads."""
        time = pieces.bounds[0]
        if delay:
            time = np.maximum(pieces.bounds.mean(0) * (1 - ROUNDING) - delay, self.origin)
        return Timed(self.history.subject, self.history.bounds[0]).latest(pieces.subject, time)
