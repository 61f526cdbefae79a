"""The whole model for a batch of subjects: what every method of inference starts from."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.ages import AgeTable
from jmjax.kernels.arrays import Array, matvec
from jmjax.kernels.centres import KnownCentres
from jmjax.kernels.hazards import EventData, Hazard, TimeRule
from jmjax.kernels.hidden import HiddenData, HiddenPaths, InSystem
from jmjax.kernels.latent import Component, DenseCovariance, FactorCovariance
from jmjax.kernels.markers import GaussianData, GaussianMarkers, NumericalMarkers, VisitData
from jmjax.kernels.mixture import Mixture
from jmjax.kernels.parameters import Parameters
from jmjax.kernels.recurrences import Recurrences, RecurrentTerm, recurrent_terms
from jmjax.kernels.series import SeriesData, SeriesMarkers
from jmjax.kernels.terms import Alternatives, CoupledTerm, GaussianFactor, Term

# Numbers for each subject: those of two hazards on which the effects act alike at all times.
SLIGHT_TERMS = 20


class UnseenData(eqx.Module):
    """The times at which unseen events may have happened, and the pieces that differ with them."""

    log_weights: Float[Array, "alternative subject"]
    # Each leaf has the alternatives first.
    events: tuple[EventData, ...]


class Batch(eqx.Module):
    gaussian: GaussianData | None
    visits: tuple[VisitData, ...]
    # Several recurrent events come as `Recurrences`.
    events: tuple[Any, ...]
    # Zero. A likelihood's gradient in it, times the covariance, is the posterior mean of `b`.
    # For a mixture it is the `probe` of `Mixture.log_sum`.
    prior_mean: Float[Array, "b subject"]
    unseen: UnseenData | None = None
    series: tuple[SeriesData, ...] = ()
    # The lane's place in the cohort, from which sampling takes its randomness.
    serial: Float[Array, " subject"] | None = None
    centres: KnownCentres | None = None
    # With latent states, the bounds of the pieces in which all visits and events then come.
    timeline: Float[Array, "2 piece subject"] | None = None
    membership: Float[Array, "row subject"] | None = None
    hidden: HiddenData | None = None


class Contributions(eqx.Module):
    """A likelihood given `b`: `constant + factor(b) + sum of terms(projection @ b)`, on the log scale."""

    constant: Float[Array, " subject"]
    factor: GaussianFactor | None
    terms: tuple[Term, ...]
    projection: Float[Array, "u b subject"]

    @property
    def is_slight(self) -> bool:
        """Whether the terms take less time to work out than a turn of a loop does."""
        return sum(np.size(leaf) for leaf in jax.tree.leaves(self.terms)) <= SLIGHT_TERMS * len(self.constant)


class JointKernel(eqx.Module):
    # Whether it has latent states.
    switches: ClassVar[bool] = False
    gaussian: GaussianMarkers | None
    numerical: tuple[NumericalMarkers, ...]
    hazards: tuple[Hazard, ...]
    # The coordinates of `u` that are plain random effects. Each event's own follow.
    selection: Float[Array, "selected b"]
    series: tuple[SeriesMarkers, ...] = ()
    frailties: int = eqx.field(static=True, default=0, kw_only=True)
    # Whether the first coordinate of `u` is the model's one positive stable frailty.
    leads_with_stable: bool = eqx.field(static=True, default=False, kw_only=True)
    # Whether the parameters' covariance is given as the loadings, beside each effect's own variance.
    factored: bool = eqx.field(static=True, default=False)
    # If there is one, `parameters` are the whole model's only where a method goes through `mixed`.
    mixture: Mixture | None = None
    # For a clock that is reset on a hidden path.
    ages: AgeTable | None = None

    @property
    def dimension(self) -> int:
        """How many dimensions are left for numerical integration."""
        return len(self.selection) + sum(len(hazard.projected) for hazard in self.hazards)

    @property
    def marker_dimension(self) -> int:
        """How many of those are non-Gaussian markers' random effects."""
        read = (own.selection.sum((0, 1)) for markers in self.numerical for own in markers.sums)
        return int(np.count_nonzero(sum(read)))

    @property
    def is_nonlinear(self) -> bool:
        """Whether a marker has a curve, which can leave a subject's effects far from normal."""
        return any(markers.located for markers in self.numerical)

    def components(self, parameters: Parameters, batch: Batch) -> tuple[Component, ...]:
        if batch.centres is not None:
            return (batch.centres.component(parameters, batch.prior_mean),)
        given = parameters.covariance
        covariance = (
            FactorCovariance(given[:, :-1], given[:, -1]) if self.factored else DenseCovariance(given)
        )
        return (Component(0.0, batch.prior_mean, covariance),)

    def mixed(
        self,
        log_density: Callable[..., Array],
        parameters: Parameters,
        batch: Batch,
        *stacked: Any,
        at_once: bool = False,
    ) -> Float[Array, " subject"]:
        """`log_density(kernel, parameters, batch, *stacked)` of an ordinary model, over the components."""
        assert self.mixture is not None
        ordinary = replace(self, mixture=None)

        def of_one(own: Parameters, mean: Float[Array, "b subject"], *rest: Any) -> Float[Array, " subject"]:
            return log_density(ordinary, own, replace(batch, prior_mean=mean), *rest)

        return self.mixture.log_sum(
            of_one, parameters, batch.membership, batch.prior_mean, *stacked, at_once=at_once
        )

    def contributions(
        self, parameters: Parameters, batch: Batch, rules: tuple[TimeRule, ...], with_events: bool = True
    ) -> Contributions:
        coefficients, subjects = parameters.with_unit, batch.prior_mean.shape[-1]
        factor = self.factor(parameters, batch)
        each_stack = zip(self.numerical, batch.visits, strict=True)
        numerical = [markers.term(coefficients, data) for markers, data in each_stack]
        terms = [term for term, _ in numerical]

        def of_events(events: tuple[EventData, ...]) -> tuple[Term, ...]:
            return tuple(
                hazard.term(parameters, data, rule) for hazard, data, rule in self.lone(events, rules)
            )

        if with_events:
            terms += (*self.recurrent(parameters, batch, rules), *of_events(batch.events))
        if batch.unseen is not None:
            each = jax.vmap(of_events)(batch.unseen.events)
            terms.append(CoupledTerm(Alternatives(batch.unseen.log_weights, each)))
        if batch.hidden is not None:
            every = list(zip(self.hazards, batch.events, rules, strict=True))
            terms.append(CoupledTerm(HiddenPaths.of(parameters, batch.hidden, every, self.ages)))
        constant = sum((rest for _, rest in numerical), jnp.zeros(subjects))
        projection = self.projection(parameters, batch.events, subjects)
        return Contributions(constant, factor, tuple(terms), projection)

    def factor(self, parameters: Parameters, batch: Batch) -> GaussianFactor | None:
        """Of the markers that are integrated exactly."""
        coefficients, factor = parameters.with_unit, None
        if self.gaussian is not None and batch.gaussian is not None:
            factor = self.gaussian.factor(coefficients, batch.gaussian)
        for form, rows in zip(self.series, batch.series, strict=True):
            whitened = form.factor(coefficients, rows)
            factor = whitened if factor is None else factor.times(whitened)
        return factor

    def common(
        self, parameters: Parameters, batch: Batch, rules: tuple[TimeRule, ...]
    ) -> Contributions | None:
        """Those of every component, if they are the same. A frailty's law reads each one's covariance."""
        if not (self.mixture and self.mixture.alike) or self.frailties:
            return None
        own = Parameters(parameters.coefficients[self.mixture.coefficients[0]], None)
        return replace(self, mixture=None).contributions(own, batch, rules)

    def staying(self, parameters: Parameters, batch: Batch, rules: tuple[TimeRule, ...]) -> Any:
        """With latent states, their `Staying`."""
        return None

    def lone(
        self, events: tuple[Any, ...], rules: tuple[TimeRule, ...]
    ) -> list[tuple[Hazard, EventData, TimeRule]]:
        """The events that have a term each."""
        each = zip(self.hazards, events, rules, strict=True)
        return [event for event in each if not isinstance(event[1], Recurrences | InSystem)]

    def recurrent(
        self, parameters: Parameters, batch: Batch, rules: tuple[TimeRule, ...]
    ) -> tuple[RecurrentTerm, ...]:
        each = zip(self.hazards, batch.events, rules, strict=True)
        return recurrent_terms(parameters, [event for event in each if isinstance(event[1], Recurrences)])

    def projection(
        self, parameters: Parameters, events: tuple[EventData, ...], subjects: int
    ) -> Float[Array, "u b subject"]:
        selected = jnp.broadcast_to(self.selection[..., None], (*self.selection.shape, subjects))
        own = (h.projection(parameters, data) for h, data in zip(self.hazards, events, strict=True))
        return jnp.concatenate([selected, *own])

    def log_joint(
        self, parameters: Parameters, batch: Batch, rules: tuple[TimeRule, ...], b: Float[Array, "b subject"]
    ) -> Float[Array, " subject"]:
        """The log density of each subject's data and random effects."""
        if self.mixture:
            return self.mixed(lambda one, own, moved: one.log_joint(own, moved, rules, b), parameters, batch)
        given = self.contributions(parameters, batch, rules)
        u = matvec(given.projection, b)
        total = given.constant + sum(term.log_density(u) for term in given.terms)
        if given.factor is not None:
            total += given.factor.log_density(b)
        priors = [
            c.log_weight + c.covariance.log_density(b - c.mean) for c in self.components(parameters, batch)
        ]
        return total + functools.reduce(jnp.logaddexp, priors)
