"""Starts, step sizes and the scales of default priors for serial processes and structured effects."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
from jaxtyping import Float

from jmjax.data.markers import MarkerVisits
from jmjax.data.predictors import Block
from jmjax.kernels.arrays import Array
from jmjax.kernels.families import Parameter

# Each term's role in these data, and its start.
Starts = dict[str, tuple[Parameter, float]]


def usual_range(marker: MarkerVisits) -> float:
    """Between the usual gap and the usual length of a subject's visits: what the data can tell apart."""
    if not (gaps := marker.gaps).any():
        return float(np.ptp(marker.time) or 1.0)
    lengths = marker.groups.sum(gaps)
    return float(np.sqrt(np.median(gaps[gaps > 0]) * np.median(lengths[lengths > 0])))


def folded_start(role: Parameter, variance: float, reach: float = 1.0) -> tuple[Parameter, float]:
    """`reach` is the variance that a standard deviation of 1 gives a measurement."""
    sd = np.sqrt(variance / reach)
    return role._replace(spread=reach**-0.5, information=role.information / sd**2), sd


def _starts(
    terms: Mapping[str, Parameter], marker: MarkerVisits, variance: float, reach: Callable[..., float]
) -> Starts:
    """A standard deviation, then any range."""
    (name, role), *ranges = terms.items()
    logs = [np.log(usual_range(marker)) for _ in ranges]
    others = {term: (own._replace(usual=log), log) for (term, own), log in zip(ranges, logs, strict=True)}
    return {name: folded_start(role, variance, reach(*logs)), **others}


def process_starts(marker: MarkerVisits, variance: float) -> Starts:
    if (process := marker.design.process) is None:
        return {}
    time = usual_range(marker)
    return _starts(process.parameters, marker, variance, lambda *logs: process.covariance(time, time, *logs))


def block_starts(
    block: Block, marker: MarkerVisits, columns: Float[Array, "effect visit"], variance: float
) -> Starts:
    products = columns @ columns.T / columns.shape[1]
    return _starts(
        block.terms, marker, variance, lambda *logs: (block.structure.shape(*logs) * products).sum()
    )
