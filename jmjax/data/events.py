"""An event's frozen design: its baseline, its columns, and their atoms."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from jmjax.data.atoms import CLOCK, CURE, RATE, Atom, Atoms, Link, Slot
from jmjax.data.centre_columns import CentreColumn, freeze_above
from jmjax.data.cohort import Cohort
from jmjax.data.columns import Choice, Column, constant_beside, expand_terms
from jmjax.data.expressions import Evaluator
from jmjax.data.follow_up import FollowUp, Outcome, stand_in_rows
from jmjax.data.innermost import jump_times
from jmjax.data.predictors import Predictor, freeze_random
from jmjax.data.rows import Rows
from jmjax.errors import DataError, ModelError, unknown
from jmjax.kernels import curves
from jmjax.kernels.arrays import Array
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.kernels.baselines import BASELINES, Baseline, accelerated_law
from jmjax.kernels.baselines.accelerated import LateGompertzLaw
from jmjax.kernels.baselines.spline_laws import SplineLaw
from jmjax.kernels.baselines.strata import Stratified
from jmjax.kernels.bends import Bend
from jmjax.kernels.intensity import CERTAIN
from jmjax.runtime import collectives
from jmjax.spec import processes
from jmjax.spec.centres import within_subject
from jmjax.spec.events import Event
from jmjax.spec.expressions import SPLINES, Expression, call, column, constant, operate
from jmjax.spec.formula import Formula
from jmjax.spec.model import ModelSpec
from jmjax.spec.switching import has_states


@dataclass(frozen=True)
class EventDesign:
    name: str
    spec: Event
    baseline: Baseline
    # Those with a coefficient in this part, and in its `cure_part`.
    columns: tuple[Column, ...]
    cure_columns: tuple[Column, ...]
    # The event that has the coefficient of each other column.
    shared: Mapping[str, str]
    # Its frailties, as in `Predictor`.
    random: tuple[Column, ...]
    brackets: tuple[int, ...]
    atoms: tuple[Atom, ...]
    links: tuple[Link, ...]
    bends: tuple[Bend, ...]
    # Factors that are categories, or only ever 0 or 1.
    indicators: frozenset[Expression]
    # Under cure with a flexible baseline, the last time at which the event can happen.
    horizon: float | None
    bars_entry: bool
    # In discrete time: the order in which events take their chance in a period, if there are any others, and
    # those that would end this one's risk.
    turns: tuple[str, ...] | None
    rivals: tuple[str, ...]
    # Whether it may differ between latent classes or states, so that surviving to a late entry tells of them.
    by_latent: bool = field(default=False, kw_only=True)
    # Whether it changes with latent states, whatever its curves.
    switches: bool = field(default=False, kw_only=True)
    # As in `Predictor`.
    above: tuple[CentreColumn, ...] = field(default=(), kw_only=True)

    @property
    def cure_part(self) -> str:
        return f"{self.name}.cure"

    @property
    def factors(self) -> list[Expression]:
        """Its own factors of covariates and time, as frozen."""
        return list(
            dict.fromkeys(e for atom in self.atoms for e, _ in (*atom.own.covariates, *atom.own.times))
        )


@dataclass(frozen=True)
class Source:
    """What one event is frozen from."""

    rows: Rows
    evaluator: Evaluator
    baseline: Baseline
    horizon: float | None = None


def clock_shift(name: str, event: Event) -> Expression | None:
    """What is added to the time to give the baseline's."""
    if event.clock == "reset":
        return operate("-", constant(0), call("since", column(name)))
    return column(event.time_offset) if event.time_offset else None


def own_shift(name: str, event: Event, outcome: Outcome, cohort: Cohort, evaluator: Evaluator) -> Array:
    """Each subject's `clock_shift`, when they are first at risk."""
    rows, shift = Rows(cohort, np.arange(len(cohort.ids)), None, outcome.start), clock_shift(name, event)
    return evaluator.number(shift, rows) if shift else np.zeros(len(cohort.ids))


def freeze_baseline(
    name: str, events: processes.Events, follow_up: FollowUp, cohort: Cohort, evaluator: Evaluator
) -> tuple[Baseline, float | None]:
    """With the horizon of a cure model."""
    event, outcome, origin = events[name], follow_up.outcomes[name], follow_up.origin
    spells, shift = stand_in_rows(name, events, outcome), np.zeros(1)
    if expression := clock_shift(name, event):
        shift = evaluator.number(expression, Rows(cohort, spells.subject, None, spells.start))
        origin = collectives.least(shift + origin) if event.time_offset else 0.0
    times, last = spells.stop + shift, (spells.stop if outcome.rows else outcome.last) + shift
    if event.is_panel and event.baseline == "discrete":
        times = last
    elif spells.found is not None:
        times = (spells.start + spells.stop) / 2 + shift
    elif event.baseline == "discrete" and not follow_up.records:
        times = last
    if event.baseline == "discrete" and follow_up.records:
        # The last period must hold every way that things may have gone.
        last = np.max([own.last for own in follow_up.outcomes.values()], 0)[spells.subject] + shift
    has_tail, happens = event.has_zero_tail, collectives.anywhere(spells.status.any())
    end = collectives.greatest(last[spells.status] if has_tail and happens else last)
    # A planned cohort has had no events yet.
    seen = (
        collectives.joined(times[spells.status])
        if happens
        else np.union1d(np.linspace(origin, end, 9)[1:], event.knots or ())
    )
    if event.baseline == "cox" and event.is_interval and happens:
        seen = jump_times(name, events, follow_up, own_shift(name, event, outcome, cohort, evaluator))
        end = seen[-1] if has_tail else end
    if any(not origin < knot < end for knot in event.knots or ()):
        raise DataError(
            f"The knots of {name!r}, {list(event.knots or ())}, must lie inside follow-up, which runs from "
            f"{origin:g} to {end:g}. Give interior knots only, in the data's time unit."
        )
    if event.is_panel and event.clock == "reset" and event.knots:
        # A gap may have had any length.
        seen = np.append(seen, np.convolve([origin, *event.knots, end], [0.5, 0.5], "valid"))
    try:
        baseline = BASELINES[event.baseline].freeze(seen, origin, end, event.knots)
        if event.scale == "aft":
            log_rate = np.log(len(seen) / collectives.total((spells.stop - spells.start).sum()))
            law = accelerated_law(event.baseline, bool(event.time_offset))
            if issubclass(law, SplineLaw):
                # Under cure the law is of those who are not cured, for whom those with the event stand.
                counted = spells.status if has_tail else np.full(len(times), happens)
                at_risk = collectives.joined(np.stack([spells.start + shift, times])[:, counted])
                baseline = law.around(baseline, seen, at_risk, (origin, end), event.knots, log_rate)
            else:
                baseline = (
                    LateGompertzLaw(log_rate, np.median(seen)) if law is LateGompertzLaw else law(log_rate)
                )
    except DataError as error:
        raise DataError(f"In {name!r}, {error}") from None
    return baseline, end if has_tail else None


def freeze_events(
    spec: ModelSpec, predictors: Mapping[str, Predictor], source: Callable[[str], Source]
) -> tuple[EventDesign, ...]:
    sources = {name: source(name) for name in spec.events}
    frailties = {
        n: freeze_random(n, within_subject(spec.events[n].parsed, spec.id), s.rows, s.evaluator)
        for n, s in sources.items()
    }
    effects = {name: m.by_subject for name, m in predictors.items()} | {
        name: f[0] for name, f in frailties.items()
    }
    events = {
        name: _freeze_event(name, own, Atoms(spec, predictors, effects, own.evaluator), frailties[name][1])
        for name, own in sources.items()
    }
    for name, event in events.items():
        for term, owner in event.shared.items():
            if term not in (owned := [own.name for own in events[owner].columns]):
                raise ModelError(
                    f"{name!r} shares a coefficient of {owner!r}. " + unknown("term", term, owned)
                )
    return tuple(events.values())


def _freeze_event(name: str, source: Source, atoms: Atoms, brackets: tuple[int, ...]) -> EventDesign:
    event, rows, evaluator, baseline = atoms.spec.events[name], source.rows, source.evaluator, source.baseline

    def expand(formula: Formula, slot: Slot = RATE) -> tuple[Column, ...]:
        for offset in formula.offsets:
            evaluator.number(offset, rows)
            atoms.add([(offset, 0)], slot=slot)
        labels = {f: atoms.labels(f) for term in formula.terms for f in term if f.calls(*ASSOCIATIONS)}
        return expand_terms(formula.terms, evaluator, rows, labels, in_hazard=True)

    written = [each for each in expand(event.parsed) if each.choices]
    shared = _shared_columns(name, event, written)
    columns = tuple(each for each in written if each.name not in shared)
    for index, each in enumerate(columns):
        atoms.add(each.choices, index)
    if event.baseline == "cox" and not clock_shift(name, event):
        for each in (each for each in columns if all(f.columns() == {rows.clock} for f, _ in each.choices)):
            raise ModelError(f"The cox baseline of {name!r} holds any effect of time, so remove {each.name}.")
    for each in (each for each in written if each.name in shared):
        atoms.add(each.choices, borrowed=(shared[each.name], each.name))
    for k, each in enumerate(atoms.effects[name]):
        atoms.add([*each.choices, (call("ranef", column(name)), k)])
    above = freeze_above(name, event.parsed, atoms.spec.id, rows, evaluator)
    for each in above:
        atoms.add_effect(each.choices, (name, each.name))
    cure_columns = expand(event.cure_formula, CURE) if event.cure_formula else ()
    for each in cure_columns:
        atoms.add(each.choices, borrowed=(f"{name}.cure", each.name), slot=CURE)
    if event.cure and event.recurrent:
        # Whoever has had it is not cured.
        had = operate(">", call("count", column(name)), constant(0))
        atoms.add([(operate("*", had, constant(-CERTAIN)), 0)], slot=CURE)
    if shift := clock_shift(name, event):
        atoms.add([(shift, 0)], slot=CLOCK)
    for written_as in event.parsed.strata:
        factor = evaluator.freeze(replace(call("C", written_as), text=f"strata({written_as.text})"), rows)
        baseline = Stratified(baseline, tuple(map(str, evaluator.levels[factor])))
        for k in range(len(baseline.levels)):
            atoms.add([(factor, k)], slot=Slot("stratum", k))
    plain = {f for each in (*columns, *cure_columns) for f, _ in each.choices if not f.calls(*ASSOCIATIONS)}
    indicators = frozenset(
        factor
        for factor in plain
        if factor in evaluator.levels or np.isin(np.asarray(evaluator.factor(factor, rows)), (0, 1)).all()
    )
    if collectives.is_shared():
        texts = set.intersection(*collectives.gather({factor.text for factor in indicators}))
        indicators = frozenset(factor for factor in indicators if factor.text in texts)
    return EventDesign(
        name,
        event,
        baseline,
        columns,
        cure_columns,
        shared,
        tuple(atoms.effects[name]),
        brackets,
        tuple(atoms.found),
        tuple(atoms.links),
        tuple(atoms.bends),
        indicators,
        source.horizon,
        processes.bars_entry(name, atoms.spec.events),
        processes.turns(atoms.spec.events),
        processes.rivals(name, atoms.spec.events),
        by_latent=bool(atoms.spec.latent and atoms.spec.latent.has_terms),
        switches=has_states(atoms.spec.latent),
        above=above,
    )


def _shared_columns(name: str, event: Event, written: Sequence[Column]) -> dict[str, str]:
    """A curve's name stands for all its columns. That of a `ps()` brings the constant, as formulas do."""
    named, in_smooth = {each.name: {each.name} for each in written}, {}
    for each in written:
        for basis, k in (choice for choice in each.choices if choice[0].is_call(*SPLINES)):
            curve = each.name.replace(f"{basis.text}[{k + 1}]", basis.text)
            named.setdefault(curve, set()).add(each.name)
            if basis.is_call("ps"):
                others, in_smooth[each.name] = constant_beside(each.choices, basis), curve
                named[curve] |= {own.name for own in written if set(own.choices) == others}
    shared: dict[str, str] = {}
    for term, owner in event.shared.items():
        if term in in_smooth:
            raise ModelError(f"{name!r} cannot share a part of a penalised curve. Share {in_smooth[term]!r}.")
        if term not in named:
            raise ModelError(f"In shared= of {name!r}: " + unknown("term", term, named.keys() - in_smooth))
        for own in sorted(named[term]):
            if shared.setdefault(own, owner) != owner:
                raise ModelError(f"{name!r} shares {own} with both {shared[own]!r} and {owner!r}. Keep one.")
    return shared


def time_curve(times: Sequence[Choice], evaluator: Evaluator) -> curves.Curve:
    product: curves.Curve = curves.ONE
    for expression, k in times:
        product = curves.apply("*", product, evaluator.curve(expression, k))
    return product


def is_rough(curve: curves.Curve) -> bool:
    """Whether it holds a logarithm or a root, which are steep near time 0."""
    nodes = jax.tree.leaves(curve, is_leaf=lambda node: isinstance(node, curves.Apply))
    return any(
        node.operation in ("log", "sqrt")
        or (node.operation == "**" and np.any(node.arguments[1](np.ones(1)) % 1))
        or any(map(is_rough, node.arguments))
        for node in nodes
        if isinstance(node, curves.Apply)
    )
