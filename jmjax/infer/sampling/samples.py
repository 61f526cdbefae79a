"""What a sampler hands to the results: numbers only."""

from __future__ import annotations

from dataclasses import dataclass, field

from jaxtyping import Float

from jmjax.data.centres import CentreEffects
from jmjax.infer.sampling.diagnostics import Diagnostics
from jmjax.infer.sampling.transport import Draw
from jmjax.kernels.arrays import Array


@dataclass(frozen=True)
class Samples:
    # "nuts", "laplace" or "prior".
    method: str
    seed: int
    # Each field has chains and draws for its leading axes.
    draws: Draw
    diagnostics: Diagnostics
    # NUTS's figures for each draw, under ArviZ's names.
    statistics: dict[str, Float[Array, "chain draw"]] = field(default_factory=dict)
    # Iterations of each chain that were not kept, and how often divergences restarted the draws.
    warm_up: int = 0
    restarts: int = 0
    pareto_k: float | None = None
    # Why this is not an answer, with a weight on each reported term at fault.
    problem: str | None = None
    blame: Float[Array, " reported"] | None = None
    centres: CentreEffects | None = None
