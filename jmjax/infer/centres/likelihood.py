"""A cohort's likelihood with the centres' effects integrated out, from passes of the subjects' own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float

from jmjax.data.assemble import build_kernel
from jmjax.data.batches import Chunk
from jmjax.data.design import Dataset
from jmjax.errors import FitError
from jmjax.infer.centres.gaussian import Dependence, Effects, Prior
from jmjax.infer.centres.laplace import LOOSE, TIGHT, Integral, Laplace, Mode, Pass, Sites, Unsettled
from jmjax.infer.centres.quadrature import Quadrature
from jmjax.infer.estimate import Failure
from jmjax.infer.likelihood import BatchGradient, Likelihood, Model, Subjects
from jmjax.infer.profile import Profile
from jmjax.infer.risk_sets import cox_events
from jmjax.infer.start import Start
from jmjax.infer.turnbull import likelihood_to_maximise
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.rules import Nodes
from jmjax.kernels.arrays import Array
from jmjax.kernels.given_centres import GivenCentres
from jmjax.kernels.joint import JointKernel, Parameters
from jmjax.runtime.chunks import Gathered
from jmjax.runtime.memory import require
from jmjax.runtime.packing import Packed
from jmjax.runtime.precision import refuse_float32
from jmjax.runtime.progress import Progress
from jmjax.spec.centres import refuse_centres

# Times the variance with which a centre's effect is seen, this keeps their covariance invertible.
RIDGE = 1e-6
# Once this many subjects' values have been taken, a function that gives nothing else is worth compiling.
VALUES_APART = 300_000
# How many matrices over all of the regions' effects are held at once.
SQUARE_MATRICES = 16
NEGLIGIBLE_WEIGHT = 1e-13
UNSETTLED = "The centres' effects have no mode at some of the parameters' values. Simplify those effects."


def marginal_likelihood(dataset: Dataset, progress: Progress, exact_gradient: bool = False) -> Likelihood:
    """The model's own: with any Cox baselines profiled out, and any centres integrated out."""
    if not (centre := dataset.design.spec.centre):
        return likelihood_to_maximise(dataset, progress, exact_gradient)
    profiled = [dataset.events[k].design.spec for k in cox_events(dataset)]
    if any(event.is_interval for event in profiled):
        refuse_centres(centre, "A cox baseline for an Interval()", "Use baseline='pspline'.")
    return (ProfileOverCentres if profiled else OverCentres)(dataset, progress, exact_gradient=exact_gradient)


@dataclass(frozen=True)
class _AtCentres:
    """A function of a chunk, given each lane's prior mean and a weight for it."""

    function: Callable[..., Any]
    values_only: bool

    def __call__(self, rule: Nodes, point: Parameters, model: Model, subjects: Subjects, beside: Any) -> Any:
        (batch, sign), (mean, weight, *others) = subjects, beside
        found = self.function(rule, point, model, (replace(batch, prior_mean=mean), sign * weight), *others)
        return (None, found[1][:1]) if self.values_only else found


class _Sum:
    """Of passes, in the form of one."""

    def __init__(self, passes: Iterable[tuple[float, Gathered]], keep: int) -> None:
        self.numbers: Array = 0.0
        self.lanes: list[list[Array]] = []
        for weight, found in passes:
            self.form, self.numbers = found.summed.form, self.numbers + weight * found.summed.numbers
            # Only a Cox baseline reads what it keeps chunk by chunk.
            lanes = [found.by_chunk(k) if k > 1 else [found[k]] for k in range(keep)]
            for k, own in enumerate(lanes):
                before = self.lanes[k] if k < len(self.lanes) else [0.0] * len(own)
                self.lanes[k : k + 1] = [[old + weight * new for old, new in zip(before, own, strict=True)]]

    def gathered(self) -> Gathered:
        return Gathered(Packed(self.form, self.numbers), len(self.lanes), [self.lanes.__getitem__])


class OverCentres(Likelihood):
    """A centre's whole log-likelihood counts as that of one of its subjects."""

    plain = False
    # How near the modes are found, unless gradients are being differenced.
    _tolerance = LOOSE
    # Whether to stop at the modes, and whether any gradient is wanted.
    _modes_only = _values_only = False
    values_taken = 0
    # Of the latest point.
    mode: Mode
    integral: Integral

    def __init__(self, dataset: Dataset, progress: Progress, **options: Any) -> None:
        what = f"A model with random effects by {dataset.design.spec.centre!r}"
        refuse_float32(what, "the curvature in them is a difference of gradients")
        # Whatever an earlier fit found is not data.
        super().__init__(replace(dataset, design=replace(dataset.design, centres=None)), progress, **options)

    def _kernel_of(self, dataset: Dataset) -> JointKernel:
        return GivenCentres.of(build_kernel(dataset), self.layout.centre_effects)

    def _lay_out(self, dataset: Dataset, chunks: list[Chunk]) -> None:
        super()._lay_out(dataset, chunks)
        centres, spatial = dataset.centres, np.array([c.spatial for _, c in self.layout.centre_columns])
        if self.layout.spec.neighbours:
            need = 8 * SQUARE_MATRICES * (len(centres.labels) * len(spatial)) ** 2
            require(
                need,
                f"Integrating over {len(centres.labels):,} regions",
                "Give them fewer effects, or merge some.",
            )
        self.centres, self.units, between = centres, Start.of(dataset).centre_sizes, centres.correlation
        self.dependence = Dependence(spatial, np.ones((1, 1)) if between is None else between)
        self._of_lane = centres.of_subject[np.concatenate([chunk.subject for chunk in chunks])]
        # A region with no subjects borrows a lane.
        own = np.flatnonzero(self._sign > 0)
        self._lane_of = np.full(len(centres.labels), own[0])
        self._lane_of[self._of_lane[own]] = own
        ends = np.cumsum([len(chunk.sign) for chunk in chunks])
        self._spans = [slice(end - len(chunk.sign), end) for end, chunk in zip(ends, chunks, strict=True)]
        shape = (len(centres.labels), len(spatial))
        self._sites = Sites(np.zeros(shape), np.zeros((*shape, len(spatial))))

    @contextlib.contextmanager
    def _with(self, **settings: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        try:
            yield
        finally:
            vars(self).update(before)

    def gradients(
        self, points: Sequence[Float[Array, " free"]], accuracy: Accuracy, near: Array = None
    ) -> Float[Array, "point free"]:
        if near is None:
            return super().gradients(points, accuracy)
        here = self.at(near, accuracy).gradient
        with self._with(_tolerance=TIGHT):
            base, *found = super().gradients([near, *points], accuracy)
        return here + np.array(found) - base

    def by_subject(
        self, points: Sequence[Parameters], accuracy: Accuracy
    ) -> Iterator[Float[Array, " subject"]]:
        for done, point in enumerate(points):
            self.progress.update(done, len(points))
            with self._with(_values_only=True, _tolerance=LOOSE / 100):
                (found,) = self.over_chunks(BatchGradient(self.hold_nodes), [point], accuracy, keep=1)
            yield np.bincount(self._subject, found[0])

    def integrals(self, points: Sequence[Parameters], accuracy: Accuracy) -> Iterator[Integral]:
        for values in self.by_subject(points, accuracy):
            if not np.isfinite(values).all():
                raise FitError(UNSETTLED)
            yield self.integral

    def integral_at(self, free: Float[Array, " free"], accuracy: Accuracy) -> Integral:
        """As a part of `at`, which then has its answer ready."""
        self._recent.pop((free.tobytes(), accuracy), None)
        if not np.isfinite(self.at(free, accuracy).value):
            raise Failure(UNSETTLED)
        return self.integral

    def modes(self, points: Iterable[Float[Array, " free"]], accuracy: Accuracy) -> Iterator[Mode]:
        for point in points:
            # A checkpoint must neither answer for these gradients nor keep them.
            with self._with(_modes_only=True, recall=None, _tolerance=LOOSE / 100):
                if not np.isfinite(self.gradients([point], accuracy)).all():
                    raise Failure(UNSETTLED)
            yield self.mode

    def over_chunks(
        self,
        function: Callable[..., tuple[Any, Any]],
        points: Iterable[Any],
        accuracy: Accuracy,
        count: int = 1,
        factored: bool = False,
        **options: Any,
    ) -> Iterator[Gathered]:
        """For a function that gives `Shares`."""
        keep, beside = options.get("keep", 0), options.get("beside", ())
        for done, point in enumerate(points):
            if count > 1:
                self.progress.update(done, count)
            passes = _Passes(self, function, point, accuracy, max(keep, 2), beside)
            with np.errstate(all="ignore"):
                try:
                    total = self._integrate(passes, keep)
                except (Unsettled, np.linalg.LinAlgError):
                    total = _Sum([(np.nan, passes.at(0 * self._sites.slope))], keep)
            yield total.gathered()

    def _integrate(self, passes: "_Passes", keep: int) -> _Sum:
        own, level = self.layout.centre_effects, passes.accuracy.centre_level
        ridge = RIDGE / self.centres.sizes.mean() * np.eye(len(self.units))
        scale = np.outer(self.units, self.units)
        prior = Prior(self.dependence, passes.whole.covariance[own, own] / scale + ridge)
        mode = self.mode = Mode.find(prior, passes, self._sites, self._tolerance)
        if self._modes_only:
            self._sites = mode.sites
            return _Sum([(1.0, mode.at.rest)], keep)
        laplace = self.integral = Laplace.at(mode, passes)
        self._sites = laplace.mode.sites
        if level:
            self.integral = Quadrature.around(laplace, passes.values, level)
        if isinstance(self.integral, Quadrature) and not self._values_only:
            total = _Sum(((1.0, found) for found in passes.weighed(self.integral)), keep)
        else:
            total = _Sum(((weight, each.rest) for weight, each in laplace.passes), keep)

        value, gradient = total.form.views(total.numbers)
        value[...], gradient.covariance[own], gradient.covariance[:, own] = self.integral.values.sum(), 0, 0
        gradient.covariance[own, own] = self.integral.in_covariance / scale
        if keep:
            total.lanes[0] = [np.bincount(self._lane_of, self.integral.values, len(self._sign))]
        return total


class ProfileOverCentres(OverCentres, Profile):
    # The jumps are found from differences of gradients.
    _tolerance = TIGHT
    gradients = Profile.gradients


@dataclass
class _Passes:
    """Over the data at one point, for any effects of the centres."""

    of: OverCentres
    function: Callable[..., Any]
    whole: Parameters
    accuracy: Accuracy
    keep: int
    beside: Sequence[Any]

    @functools.cached_property
    def _point(self) -> Parameters:
        own, covariance = self.of.layout.centre_effects, self.whole.covariance.copy()
        covariance[own] = covariance[:, own] = 0
        return self.whole._replace(covariance=covariance)

    def at(self, effects: Effects, weights: Array = None, values_only: bool = False) -> Gathered:
        of = self.of
        mean = np.zeros((len(of.layout.effects), len(of._of_lane)))
        mean[of.layout.centre_effects] = (effects * of.units).T[:, of._of_lane]
        weight = np.ones(len(of._of_lane)) if weights is None else weights[of._of_lane]
        beside = [(mean[:, own], weight[own], *self.beside[k : k + 1]) for k, own in enumerate(of._spans)]
        function, keep = _AtCentres(self.function, values_only), 1 if values_only else self.keep
        (found,) = Likelihood.over_chunks(
            of, function, [self._point], self.accuracy, keep=keep, beside=beside
        )
        return found

    def _by_centre(self, values: Float[Array, " lane"]) -> Float[Array, " centre"]:
        return np.bincount(self.of._of_lane, values, len(self.of.centres.labels))

    def __call__(self, effects: Effects) -> Pass:
        found = self.at(effects)
        gradient = np.column_stack([*map(self._by_centre, found[1][self.of.layout.centre_effects])])
        return Pass(self._by_centre(found[0]), gradient * self.of.units, found)

    def values(self, effects: Effects) -> Float[Array, " centre"]:
        of = self.of
        of.values_taken += len(of._of_lane)
        return self._by_centre(self.at(effects, values_only=of.values_taken > VALUES_APART)[0])

    def weighed(self, rule: Quadrature) -> Iterator[Gathered]:
        for effects, weights in zip(rule.nodes, rule.weights, strict=True):
            if (counts := weights > NEGLIGIBLE_WEIGHT).any():
                # So far out, a gradient may not be finite.
                yield self.at(np.where(counts[:, None], effects, rule.mean), weights)
