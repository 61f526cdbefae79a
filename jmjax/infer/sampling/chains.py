"""Running NUTS: chains on the cores or side by side on an accelerator, a block of iterations at a time."""

from __future__ import annotations

import contextlib
import functools
import time
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jmjax.infer.sampling import schedule
from jmjax.infer.sampling.block import STATISTICS, Block, Orders, advance, statistic
from jmjax.infer.sampling.checkpoint import Checkpoint
from jmjax.infer.sampling.diagnostics import MAX_R_HAT, MIN_ESS, Diagnostics
from jmjax.infer.sampling.labels import Labels
from jmjax.infer.sampling.metric import MOST_DENSE, Metric, Moments
from jmjax.infer.sampling.nuts import State
from jmjax.infer.sampling.samples import Samples
from jmjax.infer.sampling.schedule import BLOCK, DRAWING, FINISHED, Run
from jmjax.infer.sampling.spread import Spread
from jmjax.infer.sampling.target import Target
from jmjax.infer.sampling.transport import Draw
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives
from jmjax.runtime.compilation import executable
from jmjax.runtime.devices import accelerated
from jmjax.runtime.progress import OutOfTime, Progress
from jmjax.runtime.threads import map_on_cores
from jmjax.spec.sampling import Sampling

ADVICE = "Give the terms at fault stronger priors, or simplify the model."
# On the cores, a call goes on for about this long, so that an interrupt or the budget is soon noticed.
SECONDS_IN_CALL = 0.3
# Sampled effects, of all subjects.
LARGE = 5000


def side_by_side() -> bool:
    """Across processes, sums must come in one order, so chains take turns."""
    return accelerated() and not collectives.is_shared()


def is_large(target: Target) -> bool:
    """Whether to try quarter turns first. If they fail, NUTS must be compiled too."""
    subjects = collectives.total(sum(int(lanes.weight.sum()) for lanes in target.subjects))
    return target.dimension * subjects >= LARGE or target.transport.size > MOST_DENSE


def stepping(target: Target, chains: int, quarter: bool) -> tuple[Any, ...]:
    """The function that makes a block's transitions, and arguments in its shapes."""
    # Before any other thread does: two that import one package can each find it half made.
    import blackjax  # noqa: F401

    count = chains if side_by_side() else 1
    state = State(np.zeros((count, target.size)), np.zeros(count), np.zeros((count, target.size)))
    metric, spread = Metric.unit(target.transport.size, target.size), Spread.of(target)
    block = Block.begin(state, 1.0, metric, target.widths)
    orders = Orders(np.zeros((BLOCK, count, 2), np.uint32), np.zeros(2, np.int32), np.array(DRAWING), quarter)
    return spread.mapped(advance), *spread.shapes(block, orders, metric, target)


class Chains:
    def __init__(
        self, target: Target, options: Sampling, seed: int, progress: Progress, labels: Labels | None = None
    ) -> None:
        self._options, self._seed, self._progress, self._labels = options, seed, progress, labels
        self._axes = target.transport.on_rest
        self._widths = target.widths
        metric = Metric.unit(target.transport.size, target.size)
        record = sum(self._widths) + len(STATISTICS)
        self.run = Run.begin(metric, options.chains, record, np.random.default_rng(seed))
        self.run.quarter = is_large(target)
        shared = self.run.state.position[:, : target.transport.size]
        shared[:] = collectives.first(shared)
        self.run.state.gradient[:, : target.transport.size] = -shared

        everyone = np.arange(options.chains)
        self._groups = [everyone] if side_by_side() else list(everyone[:, None])
        self._spread = Spread.of(target)
        self._compiled = functools.cache(
            lambda quarter: executable(*stepping(target, options.chains, quarter))
        )
        self._target = self._spread.send(target)
        self._in_call = BLOCK if side_by_side() else 1

    def complete(self, checkpoint: Checkpoint) -> Samples:
        run = self.run = checkpoint.resume(self.run, self._axes)
        with contextlib.suppress(OutOfTime):
            self._progress.begin("compiling the sampler")
            self._compiled(run.quarter)
            began, first = time.monotonic(), run.iteration
            while run.stage != FINISHED:
                self._report(
                    (time.monotonic() - began) / (run.iteration - first) if run.iteration > first else None
                )
                self._advance(min(BLOCK, run.until - run.iteration))
                self._decide()
                checkpoint.save_if_due(run)
                self._progress.check_together()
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
        run, spread, transitions = self.run, self._spread, self._compiled(self.run.quarter)
        shared = [*spread.send(run.metric), *self._target]
        # Keys depend on the seed and the iteration alone, so that a resumed run draws the same.
        rng = np.random.default_rng([self._seed, 1, run.iteration])
        keys = rng.integers(0, 2**32, (BLOCK, self._options.chains, 2), np.uint32)

        def of_group(chains: Array) -> tuple[State, Array, Array, Moments]:
            block = Block.begin(self._state_of(chains), run.step, run.metric, self._widths)
            leaves, done = spread.send(block), 0
            while done < count:
                self._progress.update()
                began, first, done = time.monotonic(), done, min(done + self._in_call, count)
                limits = np.array([first, done], np.int32)
                orders = spread.send(Orders(keys[:, chains], limits, np.array(run.stage), run.quarter))
                leaves = jax.block_until_ready(jax.tree.leaves(transitions(*leaves, *orders, *shared)))
                if not side_by_side():
                    pace = (time.monotonic() - began) / (done - first)
                    self._in_call = int(np.clip(SECONDS_IN_CALL / (pace + 1e-9), 1, BLOCK))
            block = spread.receive(jax.tree.unflatten(jax.tree.structure(block), leaves))
            return block.state, block.records[:, :count], block.steps, block.moments

        each = map if collectives.is_shared() else map_on_cores
        states, records, steps, moments = zip(*each(of_group, self._groups), strict=True)
        # Each process has its own copy, which its own program may have rounded otherwise.
        records, steps = collectives.first((records, steps))
        run.state = jax.tree.map(lambda *leaves: np.concatenate(leaves), *states)
        run.moments, run.iteration = sum(moments, run.moments), run.iteration + count
        if run.stage == DRAWING:
            run.records = np.concatenate([run.records, np.concatenate(records)], 1)
        else:
            run.step = float(np.exp(np.log(np.concatenate(steps)).mean()))

    def _decide(self) -> None:
        run, draws = self.run, self._options.draws
        if statistic(run.records, "diverging").any():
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
                run.check(self._diagnose(self._draws()))

    def _draws(self) -> Draw:
        draws = Draw.unpack(self.run.records, self._widths[:-1])
        return self._labels(draws) if self._labels else draws

    @property
    def centre_effects(self) -> Float[Array, "chain draw centre*effect"]:
        return self.run.records[..., sum(self._widths[:-1]) : sum(self._widths)]

    def _diagnose(self, draws: Draw) -> Diagnostics:
        return Diagnostics.of(draws.values, self._labels.layout.incidental if self._labels else ())

    def _samples(self) -> Samples:
        run, draws = self.run, self._draws()
        diagnostics = self._diagnose(draws)
        statistics: dict[str, Any] = {name: statistic(run.records, name) for name in STATISTICS}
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


def _unusual(values: Float[Array, "chain draw term"], chosen: Array) -> Float[Array, " term"]:
    """How far out in each term's distribution the chosen draws lie."""
    flat = values.reshape(-1, values.shape[-1])
    share = np.mean([(flat < draw).mean(0) for draw in values[chosen]], 0)
    return (2 * share - 1) ** 8
