"""Running NUTS: chains on the cores or side by side on an accelerator, a block of iterations at a time."""

import contextlib
import time
from dataclasses import fields, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jmjax.infer.sampling import schedule
from jmjax.infer.sampling.checkpoint import Checkpoint
from jmjax.infer.sampling.diagnostics import MAX_R_HAT, MIN_ESS, Diagnostics
from jmjax.infer.sampling.metric import Metric, Moments
from jmjax.infer.sampling.nuts import State, Statistics, transition
from jmjax.infer.sampling.samples import Samples
from jmjax.infer.sampling.schedule import BLOCK, DRAWING, FINISHED, Run
from jmjax.infer.sampling.target import Target
from jmjax.infer.sampling.transport import Draw
from jmjax.kernels.arrays import Array
from jmjax.runtime.compilation import executable, on_device
from jmjax.runtime.devices import accelerated
from jmjax.runtime.progress import OutOfTime, Progress
from jmjax.runtime.threads import map_on_cores
from jmjax.spec.sampling import Sampling

STATISTICS = [field.name for field in fields(Statistics)]
ADVICE = "Give the terms at fault stronger priors, or simplify the model."


def side_by_side() -> bool:
    return accelerated()


def stepping(target: Target, chains: int) -> tuple[Any, ...]:
    """The transition, and arguments in its shapes."""
    # Before any other thread does: two that import one package can each find it half made.
    import blackjax  # noqa: F401

    count = chains if side_by_side() else 1
    state = State(np.zeros((count, target.size)), np.zeros(count), np.zeros((count, target.size)))
    metric = Metric.unit(target.transport.size, target.size)
    return transition, state, np.zeros((count, 2), np.uint32), np.ones(count), metric, target


class Chains:
    def __init__(self, target: Target, options: Sampling, seed: int, progress: Progress) -> None:
        self._options, self._seed, self._progress = options, seed, progress
        self._axes = target.transport.on_rest
        self._widths = target.transport.widths
        metric = Metric.unit(target.transport.size, target.size)
        record = sum(self._widths) + len(STATISTICS)
        self.run = Run.begin(metric, options.chains, record, np.random.default_rng(seed))

        everyone = np.arange(options.chains)
        self._groups = [everyone] if side_by_side() else list(everyone[:, None])
        progress.begin("compiling the sampler")
        self._transition, self._target = executable(*stepping(target, options.chains)), on_device(target)

    def complete(self, checkpoint: Checkpoint) -> Samples:
        run = self.run = checkpoint.resume(self.run, self._axes)
        with contextlib.suppress(OutOfTime):
            began, first = time.monotonic(), run.iteration
            while run.stage != FINISHED:
                self._report(
                    (time.monotonic() - began) / (run.iteration - first) if run.iteration > first else None
                )
                self._advance(min(BLOCK, run.until - run.iteration))
                self._decide()
                checkpoint.save_if_due(run)
        self._progress.expect(None)
        checkpoint.save(run)
        if run.stage != FINISHED and run.drawn < BLOCK:
            raise OutOfTime
        return self._samples()

    def _report(self, pace: float | None) -> None:
        run, drawing = self.run, self.run.stage == DRAWING
        left = run.until - run.iteration + (0 if drawing else BLOCK + (self._options.draws or 0))
        if not self._options.draws:
            left = max(left, 2 * schedule.FIRST_CHECK - run.drawn) + (0 if drawing else left)
        self._progress.expect(None if pace is None else pace * left)
        self._progress.begin(f"sampling, {run.drawn:,} draws a chain" if drawing else "warming up")

    def _state_of(self, chains: Array) -> State:
        return jax.tree.map(lambda leaf: leaf[chains], self.run.state)

    def _advance(self, count: int) -> None:
        run, shared = self.run, [*on_device(self.run.metric), *self._target]
        # Keys depend on the seed and the iteration alone, so that a resumed run draws the same.
        rng = np.random.default_rng([self._seed, 1, run.iteration])
        keys = rng.integers(0, 2**32, (count, self._options.chains, 2), np.uint32)

        def of_group(chains: Array) -> tuple[State, Array, Array, Moments]:
            state, steps = self._state_of(chains), np.full(len(chains), run.step)
            records, moments = [], Moments.none(run.metric)
            for k in range(count):
                self._progress.update()
                state, record = self._transition(*jax.tree.leaves(state), keys[k, chains], steps, *shared)
                records.append(np.asarray(record))
                if run.stage != DRAWING:
                    steps = schedule.tune(steps, _statistic(records[-1], "acceptance_rate"), k)
                if run.stage == schedule.LEARNING or (run.stage == DRAWING and k % 4 == 0):
                    moments += Moments.of(run.metric, np.asarray(state.position), np.asarray(state.gradient))
            return state, np.stack(records, 1), steps, moments

        states, records, steps, moments = zip(*map_on_cores(of_group, self._groups), strict=True)
        run.state = jax.tree.map(lambda *leaves: np.concatenate(leaves), *states)
        run.moments, run.iteration = sum(moments, run.moments), run.iteration + count
        if run.stage == DRAWING:
            run.records = np.concatenate([run.records, np.concatenate(records)], 1)
        else:
            run.step = float(np.exp(np.log(np.concatenate(steps)).mean()))

    def _decide(self) -> None:
        run, draws = self.run, self._options.draws
        if _statistic(run.records, "diverging").any():
            if run.restarts < schedule.MAX_RESTARTS:
                run.restart(draws)
            else:
                run.stage = FINISHED
        elif run.iteration == run.until:
            if run.stage != DRAWING:
                run.end_warm_up_stage(draws)
            elif draws:
                run.stage = FINISHED
            else:
                run.check(Diagnostics.of(self._draws().values))

    def _draws(self) -> Draw:
        return Draw.unpack(self.run.records, self._widths)

    def _samples(self) -> Samples:
        run, draws = self.run, self._draws()
        diagnostics = Diagnostics.of(draws.values)
        statistics: dict[str, Any] = {name: _statistic(run.records, name) for name in STATISTICS}
        statistics |= {name: statistics[name].astype(int) for name in ("n_steps", "tree_depth")}
        diverging = statistics["diverging"] = statistics["diverging"] > 0
        samples = Samples(
            "nuts", self._seed, draws, diagnostics, statistics, run.iteration - run.drawn, run.restarts
        )
        failing = np.where(diagnostics.shortfall > 1, diagnostics.shortfall, 0)
        if diverging.any():
            problem = f"Trajectories still diverge after the step was halved {run.restarts} times. {ADVICE}"
            return replace(samples, problem=problem, blame=_unusual(draws.values, diverging))
        if run.stage != FINISHED:
            return replace(samples, problem=out_of_time(self._progress), blame=failing)
        if failing.any() and not self._options.draws:
            problem = (
                f"After {run.drawn:,} draws a chain, R-hat is above {MAX_R_HAT} or an effective sample "
                f"size is below {MIN_ESS}. {ADVICE}"
            )
            return replace(samples, problem=problem, blame=failing)
        return samples


def out_of_time(progress: Progress, resumable: bool = True) -> str:
    budget = f"Sampling passed its budget of {progress.max_time:g} s. Raise max_time=, or simplify the model."
    return budget + " With checkpoint=, the next call goes on from where this one stopped." * resumable


def _statistic(records: Float[Array, "*any record"], name: str) -> Float[Array, "*any"]:
    return records[..., STATISTICS.index(name) - len(STATISTICS)]


def _unusual(values: Float[Array, "chain draw term"], chosen: Array) -> Float[Array, " term"]:
    """How far out in each term's distribution the chosen draws lie."""
    flat = values.reshape(-1, values.shape[-1])
    share = np.mean([(flat < draw).mean(0) for draw in values[chosen]], 0)
    return (2 * share - 1) ** 8
