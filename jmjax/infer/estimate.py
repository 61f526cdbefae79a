"""What maximum likelihood hands to the results: numbers only."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.centres import CentreEffects
from jmjax.data.layout import Layout, Name
from jmjax.infer.jacobian import Jacobian
from jmjax.integrate.accuracy import Accuracy
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines import Baseline
from jmjax.runtime import collectives

MOST_KEPT_TERMS = 1000


def keeps_covariance(layout: Layout) -> bool:
    return len(layout.names) <= MOST_KEPT_TERMS


class Failure(Exception):
    """Why a search ended without an answer. `blame` ranks the reported terms."""

    def __init__(self, message: str, blame: Float[Array, " reported"] | None = None) -> None:
        super().__init__(message)
        self.blame = blame

    def at_fault(self, names: list[Name]) -> list[Name]:
        if self.blame is None or not self.blame.max() > 0:
            return []
        return [
            names[k] for k in (-self.blame).argsort(kind="stable") if self.blame[k] >= self.blame.max() / 2
        ]


@dataclass(frozen=True)
class Smooth:
    smoothing: float
    degrees_of_freedom: float


def smooth_key(part: str, penalty: str) -> str:
    """A baseline's `Smooth` goes by its event's name, and a term's by `smoothing of ps(age) in death`."""
    return f"{penalty} in {part}" if " of " in penalty else part


@dataclass(frozen=True)
class IntegrationReport:
    """The errors are the changes seen on trying neighbouring rules; None where the user fixed the rules."""

    accuracy: Accuracy
    exact_gradient: bool
    refined: bool
    # Whether the user chose the rule over the random effects.
    fixed_rule: bool
    estimate_error: float | None
    log_likelihood_error: float | None


@dataclass(frozen=True)
class Approximation:
    """The free vector's normal distribution, in the layout with these pivots. Any draw is a valid model."""

    pivots: tuple[int, ...]
    mean: Float[Array, " free"]
    root: Float[Array, "free free"]


@dataclass(frozen=True)
class Errors:
    """Which standard errors a result has, as in `std_errors=`. The rest describes a bootstrap."""

    kind: str = "model"
    replicates: int = 0
    failed: int = 0
    # The commonest reason for failing.
    reason: str | None = None
    seed: tuple[int, ...] = ()


@dataclass(frozen=True)
class Starts:
    """Of a search from many places: how many set out, were taken to the end, and came to the best optimum."""

    tried: int
    finished: int
    reached: int


@dataclass(frozen=True)
class Classified:
    """What subjects' chances of the latent classes add up to."""

    # By the subjects' likeliest class.
    sums: Float[Array, "likeliest class"]
    entropy: float

    @classmethod
    def of(cls, chances: Float[Array, "subject class"]) -> "Classified":
        chances = chances.clip(1e-300, 1)
        sums = collectives.total(np.eye(chances.shape[1])[chances.argmax(1)].T @ chances)
        doubt = -collectives.total((chances * np.log(chances)).sum())
        return cls(sums, float(1 - doubt / sums.sum() / np.log(len(sums))))


@dataclass(frozen=True)
class Estimate:
    free: Float[Array, " free"]
    # None if the search stopped before it had the curvature.
    approximation: Approximation | None
    values: Float[Array, " reported"]
    # NaN on a boundary.
    variances: Float[Array, " reported"]
    # None for a model with many terms: `covariance_of` then works from the approximation.
    covariance: Float[Array, "reported reported"] | None
    boundary: dict[Name, str]
    # Of the random effects' covariance.
    covariance_rank: int
    log_likelihood: float
    # With penalised coefficients integrated out, so that fits with other smoothing can be compared.
    log_evidence: float
    degrees_of_freedom: float
    smooths: dict[str, Smooth]
    # The standard deviation of each hazard column over subjects.
    spreads: dict[Name, float]
    integration: IntegrationReport
    # Why this is not an answer, and the terms at fault.
    problem: str | None
    at_fault: list[Name]
    errors: Errors = Errors()
    # Those that were profiled out, which take the place of the design's.
    baselines: dict[str, Baseline] = field(default_factory=dict)
    precision: str = "float64"
    # In float32, the most that rounding had moved an estimate before the last step, in standard errors.
    rounding_error: float | None = None
    centres: CentreEffects | None = None
    starts: Starts | None = None
    classified: Classified | None = None

    def covariance_of(self, layout: Layout, terms: Int[Array, " term"]) -> Float[Array, "term term"]:
        if self.covariance is not None:
            return self.covariance[np.ix_(terms, terms)]
        if (normal := self.approximation) is None:
            return np.full((len(terms),) * 2, np.nan)
        sizes = np.sqrt(np.einsum("ij,ij->i", normal.root, normal.root))
        jacobian = Jacobian.at(replace(layout, pivots=normal.pivots), normal.mean, sizes)
        changes = jacobian.matrix[terms] @ normal.root
        # A bootstrap's variances are those of its replicates, not of a straight line through them.
        lengths = np.linalg.norm(changes, axis=1)
        changes *= (np.sqrt(self.variances[terms]) / np.where(lengths > 0, lengths, 1.0))[:, None]
        return changes @ changes.T
