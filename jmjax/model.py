"""`JointModel`: the front door."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from inspect import signature
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, cast, overload

from jmjax.data.design import freeze
from jmjax.data.layout import Name
from jmjax.errors import FitError, ModelError
from jmjax.infer.estimate import Failure
from jmjax.infer.maximum_likelihood import maximise
from jmjax.infer.mixture_start import starting
from jmjax.infer.priors.assign import build_prior
from jmjax.infer.resuming import FitCheckpoint
from jmjax.results.counts import Counts
from jmjax.results.fit import Fit
from jmjax.results.simulating import SimulatingModel
from jmjax.runtime import collectives
from jmjax.runtime.checkpoint_file import check_path
from jmjax.runtime.devices import using
from jmjax.runtime.precision import refuse_float32
from jmjax.runtime.progress import Progress
from jmjax.spec import latent
from jmjax.spec.centres import refuse_centres
from jmjax.spec.events import Event
from jmjax.spec.fitting import Fitting
from jmjax.spec.integration import Integration
from jmjax.spec.markers import Marker
from jmjax.spec.model import ModelSpec
from jmjax.spec.parts import is_number, refuse_unknown
from jmjax.spec.predictors import Trait
from jmjax.spec.priors import read_priors
from jmjax.spec.sampling import Sampling
from jmjax.spec.switching import STATE_ARGUMENTS, check_wording, read_latent

# What `fit()` does not need is imported where it is used, since importing is half of a small fit's process.
if TYPE_CHECKING:
    from jmjax.infer.bound import BoundModel
    from jmjax.results.comparator import ComparatorFit
    from jmjax.results.posterior import Posterior

DEFAULT_MAX_TIME = 3600.0
_ARGUMENTS = (
    "markers",
    "events",
    "id",
    "time",
    "covariance",
    "rank",
    "missing",
    "late_visits",
    "origin",
    "priors",
    "traits",
    "residual_correlation",
)


class JointModel(SimulatingModel):
    """Markers and events that share each subject's random effects.

    Args:
        markers, events: the parts, by name. Either may be left out.
        traits: latent trajectories, by name, which markers and events read with `value()`.
        id, time: the columns that identify a subject and time a visit. On a right side, `time` is the
            running time.
        covariance: of the random effects: `"full"`, `"blocks"` (one for each part), a list of groups
            of markers, `"diagonal"`, or `"factor"` with `rank` factors.
        residual_correlation: `True` correlates the noise of all Gaussian markers within a visit. Groups of
            markers, such as `[["sbp", "dbp"]]`, correlate only those.
        neighbours: for `(1 | icar(region))`, a list of each region's, as in `{"a": ["b"], ...}`.
        missing, late_visits: `"drop"` leaves out rows with an empty covariate, or visits after the end
            of follow-up, instead of raising `DataError`.
        origin: the time from which everyone is at risk, by default the cohort's earliest start. Later
            starts are delayed entry.
        classes: the number of latent classes. Markers' intercepts and terms of time, and baselines, differ by
            class, unless a formula names others in `by_class()`.
        membership: covariates of the odds of each class, as in `"~ age + sex"`.
        distribution: of the random effects: `"normal"`, `"student_t"`, `"skew_normal"`, or with `classes`
            components, `"mixture"`, `"mass_points"` or `"dirichlet_process"`.
        covariance_by: `"class"`, or a column whose categories each have a covariance of the random effects.
        latent_states: the number of hidden states between which subjects switch. Markers' intercepts and the
            hazards' levels differ by state, unless a formula names others in `by_state()`. `membership` is
            then of the state at the origin.
        switching: covariates of the log rate of each switch, as in `"~ drug"`.
        priors: `{part: {term: prior}}`, where a prior is a NumPyro distribution in the term's own unit,
            text such as `"Normal(0, 1)"`, or `Ridge`, `Lasso`, `Horseshoe` or `LKJ`. Other terms keep their
            defaults. With priors, even `"default"`, `fit` finds the posterior's mode.
    """

    def __init__(
        self,
        /,
        markers: Mapping[str, Marker] | None = None,
        events: Mapping[str, Event] | None = None,
        *,
        traits: Mapping[str, Trait] | None = None,
        id: str = "id",
        time: str | None = None,
        covariance: str | Sequence[Sequence[str]] = "full",
        rank: int | None = None,
        residual_correlation: bool | Sequence[Sequence[str]] = False,
        classes: int | None = None,
        membership: str | None = None,
        distribution: str = "normal",
        covariance_by: str | None = None,
        latent_states: int | None = None,
        switching: str | None = None,
        neighbours: Mapping[Any, Sequence[Any]] | None = None,
        missing: str = "error",
        late_visits: str = "error",
        origin: float | None = None,
        priors: str | Mapping[str, Mapping[Any, Any]] | None = None,
        **extra: Any,
    ) -> None:
        refuse_unknown("JointModel", extra, [*_ARGUMENTS, *latent.ARGUMENTS, *STATE_ARGUMENTS, "neighbours"])
        markers, events = _by_name("markers", markers), _by_name("events", events)
        arguments = (
            id,
            time,
            covariance,
            rank,
            missing,
            late_visits,
            origin,
            None,
            _by_name("traits", traits),
        )
        mixing = read_latent(latent_states, switching, classes, membership, distribution, covariance_by)
        spec = ModelSpec(
            markers, events, *arguments, residual_correlation, mixing, neighbours=cast(Any, neighbours)
        )
        check_wording(spec.predictors.values(), spec.events.values(), latent_states is not None)
        if (classes or latent_states) is None and latent.uses_by_class(
            spec.predictors.values(), spec.events.values()
        ):
            raise ModelError("by_class() needs latent classes. Give JointModel classes=2 or more.")
        self.spec = spec if priors is None else replace(spec, priors=read_priors(priors, spec.part_names))

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any]) -> "JointModel":
        """The same arguments as plain data: `{"markers": {"bili": {"formula": ...}}, "time": "year"}`."""
        arguments = _by_name("A model", mapping)
        for key, kind in (("markers", Marker), ("events", Event), ("traits", Trait)):
            parts = {
                name: _by_name(f"{key}.{name}", part)
                for name, part in _by_name(key, arguments.get(key)).items()
            }
            arguments[key] = {name: kind(part.pop("formula", None), **part) for name, part in parts.items()}
        return cls(**arguments)

    @overload
    def fit(
        self, visits: Any = None, subjects: Any = None, *, method: Literal["joint"] = "joint", **options: Any
    ) -> Fit: ...

    @overload
    def fit(
        self, visits: Any = None, subjects: Any = None, *, method: str, **options: Any
    ) -> "Fit | ComparatorFit": ...

    @collectives.together()
    def fit(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Mapping[str, Any] | None = None,
        method: str = "joint",
        std_errors: str | None = None,
        bootstrap: int | None = None,
        seed: int | Sequence[int] | None = None,
        starts: int | None = None,
        integration: Any = None,
        devices: Any = None,
        precision: str | None = None,
        checkpoint: str | PathLike[str] | None = None,
        max_time: float | None = None,
        progress: bool | None = None,
        **extra: Any,
    ) -> "Fit | ComparatorFit":
        """Maximum likelihood, or with `priors=` the posterior's mode.

        Args:
            visits: a row for each subject and time, as a pandas, polars or Arrow table, or a file's path.
            subjects: a row for each subject. Left out, its columns are read from `visits`.
            tables: the start-stop rows that events name in `table=`, by those names.
            method: `"joint"`, or a simpler one that gives estimates only: `"two_stage"`,
                `"regression_calibration"`, `"last_value"`, `"conditional_score"`, `"trimmed_score"` or
                `"marker_only"`.
            std_errors: `"model"` (the default, from the curvature), `"sandwich"`, `"bootstrap"` over
                subjects, or `"parametric_bootstrap"`.
            bootstrap: the number of replicates, by default 200. Alone, it asks for `"bootstrap"`.
            seed: repeats a bootstrap. By default one is chosen, and kept as `fit.errors.seed`.
            starts: with latent classes or a skew, how many searches to make. By default, ten a class, and
                more until two agree on the best.
            integration: fixes the rule instead of refining it: `"laplace"`, a number of Gauss-Hermite
                nodes, or `{"method": "gauss_hermite" or "sobol", "nodes": ..., "time_nodes": ...}`.
            devices: `"all"`, a count, `"cpu"`, `"gpu"`, `"tpu"` or a list of JAX devices, over which the
                subjects are spread. By default, JAX's default device.
            precision: `"float64"` (the default), or `"float32"` for a TPU or a GPU that is slow in float64.
            checkpoint: a file that is kept up to date, from which the same call goes on if it was stopped.
            max_time: the budget in seconds, by default an hour.
            progress: whether to report on standard error. By default, only once a fit is slow.

        Raises:
            DataError, ModelError: the tables or the model are wrong.
            FitError: no trustworthy optimum was reached.
        """
        refuse_unknown("fit", extra, list(signature(JointModel.fit).parameters)[1:-1] if extra else [])
        wanted, options = Integration.read(integration), Fitting.read(method, std_errors, bootstrap, seed)
        check_path(checkpoint)
        _check_centres(self.spec, options)
        if checkpoint is not None and options.method != "joint":
            raise ModelError(f"checkpoint= is for the joint fit. Remove it to use method={method!r}.")
        _check_shared(spec := self._with_starts(starts), options, wanted, precision, checkpoint is None)
        with using(devices, precision), _meter(progress, max_time) as meter:
            dataset = freeze(spec, visits, subjects, tables)
            if options.method != "joint":
                from jmjax.results.methods import fit_comparator

                return fit_comparator(dataset, wanted, options, meter)
            estimate, effects = maximise(dataset, wanted, meter, FitCheckpoint(checkpoint, dataset, wanted))
            design = replace(dataset.design.with_baselines(estimate.baselines), centres=estimate.centres)
            fit = Fit(design, Counts.of(dataset), estimate, (dataset.cohort.ids, effects))
            if options.std_errors != "model" and not estimate.problem:
                from jmjax.results.methods import other_errors

                fit = replace(fit, estimate=other_errors(fit, dataset, wanted, options, meter))
        if estimate.problem:
            message = _blaming(estimate.problem, estimate.at_fault)
            if self.spec.origin is not None and collectives.least(dataset.follow_up.entry) > self.spec.origin:
                message += (
                    " Nobody is seen at the origin, so the model extrapolates to it: try a later origin=."
                )
            raise FitError(message, estimate.at_fault, fit)
        return fit

    @collectives.together()
    def sample(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Mapping[str, Any] | None = None,
        draws: int | None = None,
        chains: int = 4,
        seed: int | None = None,
        method: str = "nuts",
        prior_only: bool = False,
        starts: int | None = None,
        checkpoint: str | PathLike[str] | None = None,
        devices: Any = None,
        precision: str | None = None,
        max_time: float | None = None,
        progress: bool | None = None,
        **extra: Any,
    ) -> Posterior:
        """Draws from the exact posterior, until R-hat is at most 1.01 and every effective sample size is 400.

        Args:
            visits, subjects, tables, starts, devices, max_time, progress: as in `fit`.
            precision: only `"float64"`.
            draws: a fixed number for each chain instead, whatever the diagnostics say.
            chains: how many. They run on the cores, or side by side on an accelerator.
            seed: repeats a run. By default one is chosen, and kept as `posterior.seed`.
            method: `"nuts"`, or `"laplace"` for one chain of importance-corrected draws around the mode.
            prior_only: draw from the prior. The tables still give its terms and default scales.
            checkpoint: a file that is kept up to date, from which the same call goes on to the same draws.

        Raises:
            DataError, ModelError: the tables or the model are wrong.
            FitError: the draws cannot be trusted.
        """
        from jmjax.infer.centres.pointwise import MarginalByCentre
        from jmjax.infer.sampling.pointwise import Marginal
        from jmjax.infer.sampling.posterior import sample
        from jmjax.results.posterior import Posterior

        refuse_unknown("sample", extra, list(signature(self.sample).parameters)[:-1])
        for name in (name for name, event in self.spec.events.items() if event.baseline == "cox"):
            raise ModelError(
                f"sample() needs a baseline with terms, and the cox baseline of {name!r} is profiled out. "
                "Use baseline='pspline', which is as flexible, or fit()."
            )
        options = Sampling(method, draws, chains, seed, prior_only)
        _check_shared(spec := self._with_starts(starts), options, checkpoint is None)
        with using(devices, precision), _meter(progress, max_time) as meter:
            refuse_float32("sample()", "rounding in the log density would decide which draws are accepted")
            dataset = freeze(spec, visits, subjects, tables)
            start, names = starting(dataset), dataset.design.whole.layout.names
            prior = build_prior(start)
            try:
                samples = sample(start, prior, options, checkpoint, meter)
            except Failure as failure:
                at_fault = failure.at_fault(names)
                raise FitError(_blaming(str(failure), at_fault), at_fault) from None
        fitted = (MarginalByCentre if self.spec.centre else Marginal)(start, prior, progress)
        posterior = Posterior(
            replace(dataset.design, centres=samples.centres), Counts.of(dataset), samples, fitted
        )
        if samples.problem:
            at_fault = Failure(samples.problem, samples.blame).at_fault(names)
            raise FitError(_blaming(samples.problem, at_fault), at_fault, posterior)
        return posterior

    @collectives.of_whole_tables
    def bind(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Mapping[str, Any] | None = None,
        integration: Any = None,
        **extra: Any,
    ) -> BoundModel:
        """The model on these tables, as pure JAX functions. `integration` is as in `fit`."""
        from jmjax.infer.bound import BoundModel

        refuse_unknown("bind", extra, ["visits", "subjects", "tables", "integration"])
        refuse_centres(
            self.spec.centre, "bind()", "Its likelihood is a sum over subjects. Use fit() or sample()."
        )
        return BoundModel(freeze(self.spec, visits, subjects, tables), Integration.read(integration))

    def __repr__(self) -> str:
        given = {name: getattr(self.spec, name) for name in _ARGUMENTS}
        given |= self.spec.latent.arguments if self.spec.latent else {}
        given |= {"neighbours": self.spec.neighbours} if self.spec.neighbours else {}
        return f"JointModel({', '.join(f'{name}={value!r}' for name, value in given.items())})"

    def _with_starts(self, starts: int | None) -> ModelSpec:
        mixing = self.spec.latent
        if starts is None:
            return self.spec
        if mixing is None or not mixing.has_optima:
            raise ModelError(
                "starts= is for latent classes, mixtures and a skew. This model needs one start."
            )
        return replace(self.spec, latent=mixing.with_starts(starts))


def _check_centres(spec: ModelSpec, options: Fitting) -> None:
    if options.method != "joint":
        refuse_centres(spec.centre, f"method={options.method!r}", "Remove those, or use method='joint'.")
    if spec.neighbours and options.std_errors in ("sandwich", "bootstrap"):
        raise ModelError(
            f"std_errors={options.std_errors!r} needs independent centres, and neighbours are not. Use "
            "'parametric_bootstrap'."
        )


def _check_shared(spec: ModelSpec, options: Fitting | Sampling, *others: Any) -> None:
    """In a job of several processes, all must ask for one thing, and for one that is a sum over subjects."""
    if not collectives.is_shared():
        return
    if spec.centre:
        collectives.refuse_shared(f"A model with random effects by {spec.centre!r}")
    collectives.require_same("model", re.sub(r" at 0x\w+", "", repr(spec)))
    collectives.require_same("options", repr((options, *others)))
    if isinstance(options, Fitting) and options.method != "joint":
        collectives.refuse_shared(f"method={options.method!r}")
    if isinstance(options, Fitting) and options.std_errors == "parametric_bootstrap":
        collectives.refuse_shared("The parametric bootstrap", "Use std_errors='bootstrap' or 'sandwich'. ")


def _meter(progress: bool | None, max_time: float | None) -> Progress:
    if max_time is not None and max_time != float("inf") and not (is_number(max_time) and max_time > 0):
        raise ModelError(f"max_time must be a number of seconds above 0; got {max_time!r}.")
    return Progress(progress, max_time or DEFAULT_MAX_TIME)


def _blaming(problem: str, at_fault: list[Name]) -> str:
    named = ", ".join(f"{term} in {part!r}" for part, term in at_fault[:10])
    return problem + f" At fault: {named}." * bool(named)


def _by_name(what: str, given: Any) -> dict[str, Any]:
    if given is not None and not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
        raise ModelError(f"{what} must be a mapping from names, not {given!r}.")
    return dict(given or {})
