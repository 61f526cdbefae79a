"""From one batch's weighted draws to its means and quantiles."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, namespace
from jmjax.predict.points import weighted_quantiles
from jmjax.runtime.compilation import executable
from jmjax.runtime.devices import accelerated

# Each draw's coefficients, and the log weights and output of each round.
Drawn: TypeAlias = tuple[Float[Array, "draw coefficient"], list[tuple[Array, Array]]]
Summarised: TypeAlias = tuple[Float[Array, "lane part time"], Float[Array, "lane part time probability"]]


@dataclass(frozen=True)
class Sample:
    """Weighted draws for one batch."""

    coefficients: Float[Array, "draw coefficient"]
    weights: Float[Array, "lane draw"]
    output: Float[Array, "draw ... lane"]

    @classmethod
    def of(cls, drawn: Drawn) -> "Sample":
        coefficients, rounds = drawn
        log_weights, output = (_join(parts, len(coefficients)) for parts in zip(*rounds, strict=True))
        weights = namespace(output).exp(log_weights - log_weights.max(0))
        return cls(coefficients, (weights / weights.sum(0)).T.copy(), output)

    def mean(self, values: Float[Array, "time lane draw"]) -> Float[Array, "lane time"]:
        return namespace(values).einsum("tld,ld->lt", values, self.weights)

    def quantiles(
        self, values: Float[Array, "time lane draw"], probabilities: Sequence[float], whole: bool = False
    ) -> Float[Array, "lane time probability"]:
        return weighted_quantiles(values, self.weights, probabilities, whole).swapaxes(0, 1)


def _join(rounds: Sequence[Array], count: int) -> Float[Array, "draw ..."]:
    flat = [each.reshape(each.shape[0] * each.shape[1], *each.shape[2:]) for each in rounds]
    return (flat[0] if len(flat) == 1 else namespace(*flat).concatenate(flat))[:count]


class Summary(abc.ABC):
    """What one batch's draws say."""

    @abc.abstractmethod
    def mean(self, sample: Sample) -> Float[Array, "lane part time"]: ...

    @abc.abstractmethod
    def quantiles(
        self, sample: Sample, probabilities: Sequence[float]
    ) -> Float[Array, "lane part time probability"]: ...

    def of(self, drawn: list[Drawn], probabilities: Sequence[float]) -> Summarised:
        """The mean of the first draws, and the quantiles of the last."""
        return _summarise(self, jax.tree.map(np.asarray, drawn), probabilities)


def _summarise(summary: Summary, drawn: list[Drawn], probabilities: Sequence[float]) -> Summarised:
    samples = [Sample.of(each) for each in drawn]
    estimate = summary.mean(samples[0])
    if not len(probabilities):
        return estimate, np.zeros((*estimate.shape, 0))
    return estimate, summary.quantiles(samples[-1], probabilities)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Values(Summary):
    """Of a reader that gives what is asked for, which lies from 0 to `most`. A subclass must be a tree."""

    most: float = field(metadata={"static": True})

    def values(self, sample: Sample) -> Float[Array, "part time lane draw"]:
        return namespace(sample.output).moveaxis(sample.output, 0, -1)

    def mean(self, sample: Sample) -> Float[Array, "lane part time"]:
        found = [sample.mean(values) for values in self.values(sample)]
        return namespace(sample.output).stack(found, 1).clip(0, self.most)

    def quantiles(
        self, sample: Sample, probabilities: Sequence[float]
    ) -> Float[Array, "lane part time probability"]:
        found = [sample.quantiles(values, probabilities) for values in self.values(sample)]
        return namespace(sample.output).stack(found, 1).clip(0, self.most)

    def of(self, drawn: list[Drawn], probabilities: Sequence[float]) -> Summarised:
        """On an accelerator the draws stay there, since the host is slow to fetch and sort them."""
        if not accelerated():
            return super().of(drawn, probabilities)
        arguments = self, drawn, np.array(probabilities, float)
        return jax.tree.map(np.asarray, executable(_summarise, *arguments)(*jax.tree.leaves(arguments)))
