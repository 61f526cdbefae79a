"""`Event`: one process of events, and which of its arguments go together."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from jmjax.errors import ModelError
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.kernels.baselines import BASELINES
from jmjax.kernels.baselines.discrete import PERIOD_LINKS
from jmjax.kernels.curves import COMPARISONS
from jmjax.kernels.frailties import FRAILTIES
from jmjax.spec.expressions import HISTORY, RESPONSES, Expression, column
from jmjax.spec.formula import Formula, parse_formula
from jmjax.spec.parts import check_choice, check_knots, check_text, is_count, refuse_unknown

NOT_ACCELERATED = {
    "cox": "the coefficients move the events on the clock, so with a jump at each event the likelihood has "
    "no useful maximum. Use baseline='pspline'.",
    "discrete": "its terms belong to periods of time, which a clock at another speed does not keep. Write "
    "each event's period as Interval(lower, upper), with baseline='pspline' or a law.",
}

ONE_FRAILTY = (
    "frailty={!r} is the law of (1 | id), which must be the formula's only random effect by subject."
)


@dataclass(init=False)
class Event:
    """A time to an event: `Event("Surv(years, status == 'dead') ~ age + value(bili)")`.

    Args:
        formula: its left side is `Surv(time, event)`, `Surv(start, stop, event)` or `Interval(lower, upper)`.
            With a table, `Interval(start, stop, found)` says what a check at each row's end found.
        baseline, knots: the form of the baseline hazard, and its interior knots.
        terminal: whether it ends visits and all other risk. By default it does, unless it is recurrent or
            leads to a state that can be left.
        scale: `"aft"` makes the terms stretch time instead of multiplying the hazard.
        table: the name, in `tables=`, of the start-stop rows that the left side is read from.
        recurrent: whether it can happen again.
        transition: the states that it leads from and to.
        clock: `"reset"` counts the baseline's time from the last such event, or from entering the state.
        time_offset: a column that is added to the baseline's time, such as the age at entry.
        frailty: the law of `(1 | id)`: `"normal"`, `"gamma"` or `"positive_stable"`.
        cure, cure_model: a formula for the chance of never having the event, in a `"mixture"` or a
            `"promotion"` time model.
        link: of a discrete baseline's probabilities, `"logit"` or `"cloglog"`.
        shared: `{term: event}` gives a term the coefficient that it has in another event.
    """

    formula: str
    baseline: str
    knots: tuple[float, ...] | None
    terminal: bool
    scale: str
    table: str | None
    recurrent: bool
    transition: tuple[str, str] | None
    clock: str
    time_offset: str | None
    frailty: str
    cure: str | None
    cure_model: str
    link: str
    shared: dict[str, str]
    # Whether its checks find which state a subject is in. Its model decides, in `processes.settled`.
    finds_state = False
    # Whether it is beside latent states, which its model also says.
    switches = False

    def __init__(
        self,
        /,
        formula: str,
        baseline: str = "pspline",
        *,
        knots: Sequence[float] | None = None,
        terminal: bool | None = None,
        scale: str = "hazard",
        table: str | None = None,
        recurrent: bool = False,
        transition: Sequence[str | int] | None = None,
        clock: str = "forward",
        time_offset: str | None = None,
        frailty: str = "normal",
        cure: str | None = None,
        cure_model: str = "mixture",
        link: str = "logit",
        shared: Mapping[str, str] | None = None,
        **extra: Any,
    ) -> None:
        refuse_unknown("Event", extra, [field.name for field in fields(self)])
        check_text(formula, "Surv(years, status) ~ age")
        check_choice("baseline", baseline, BASELINES)
        check_choice("scale", scale, ["hazard", "aft"])
        check_choice("clock", clock, ["forward", "reset"])
        check_choice("frailty", frailty, FRAILTIES)
        check_choice("cure_model", cure_model, ["mixture", "promotion"])
        check_choice("link", link, PERIOD_LINKS)
        terminal = not recurrent if terminal is None else terminal
        for name, flag in (("recurrent", recurrent), ("terminal", terminal)):
            if not isinstance(flag, bool):
                raise ModelError(f"{name} must be true or false; got {flag!r}.")
        for name, text in (("table", table), ("time_offset", time_offset), ("cure", cure)):
            if text is not None and not (isinstance(text, str) and text):
                raise ModelError(f"{name} must be text; got {text!r}.")
        if knots is not None and not BASELINES[baseline].takes_knots:
            raise ModelError(f"A {baseline} baseline has no knots. Remove them, or use pspline or piecewise.")
        self.formula, self.baseline, self.terminal, self.scale = formula, baseline, terminal, scale
        self.knots = None if knots is None else check_knots(knots, "a baseline")
        self.table, self.recurrent, self.transition = table, recurrent, _read_transition(transition)
        self.clock, self.time_offset, self.frailty = clock, time_offset, frailty
        self.cure, self.cure_model, self.shared = cure, cure_model, _read_shared(shared)
        self.link = link
        self._check_formula()
        self._check_together()

    def __repr__(self) -> str:
        return f"Event({', '.join(f'{name}={value!r}' for name, value in self.arguments.items())})"

    @property
    def arguments(self) -> dict[str, Any]:
        """The first four, and any other that is not at its default."""
        defaults = Event.__init__.__kwdefaults__ or {}
        given = [(field.name, getattr(self, field.name)) for field in fields(self)]
        return dict(given[:4]) | {name: v for name, v in given[4:] if v and v != defaults[name]}

    @property
    def parsed(self) -> Formula:
        """Its factors include those of the cure formula and the clock."""
        return _parse(self.formula, self.cure, self.time_offset)

    @property
    def cure_formula(self) -> Formula | None:
        return None if self.cure is None else _parse_cure(self.cure)

    @property
    def associations(self) -> list[Expression]:
        return self.parsed.calls(*ASSOCIATIONS)

    @property
    def counts_read(self) -> set[str]:
        """The events in its `count()` terms."""
        return {call.arguments[0].name for call in self.parsed.calls("count")}

    @property
    def is_interval(self) -> bool:
        return self.parsed.response.is_call("Interval")

    @property
    def is_panel(self) -> bool:
        """Whether it may happen any number of times between checks."""
        return self.is_interval and (self.recurrent or self.finds_state)

    @property
    def is_counted(self) -> bool:
        """Whether those checks say how many there have been since the last, and not just whether any."""
        found = self.parsed.response.arguments[-1]
        return self.is_panel and not any(n.kind == "operator" and n.name in COMPARISONS for n in found.walk())

    @property
    def has_window(self) -> bool:
        """Whether it happens once, between two bounds."""
        return self.is_interval and not self.is_panel

    @property
    def has_rows(self) -> bool:
        """Whether its time at risk is any number of rows. Checks for a single event give only bounds."""
        return bool(self.table) and not self.has_window

    @property
    def start(self) -> Expression | None:
        arguments = self.parsed.response.arguments
        return arguments[0] if len(arguments) == 3 else None

    @property
    def baseline_columns(self) -> set[str]:
        """Those that choose its baseline, or shift its clock."""
        offset = [self.time_offset] if self.time_offset else []
        return {*offset, *(name for by in self.parsed.strata for name in by.columns())}

    @property
    def accumulates(self) -> bool:
        """Whether its hazard now depends on all the hazard before."""
        return self.scale == "aft" or self.cure is not None

    @property
    def is_singular(self) -> bool:
        """Whether its hazard may have no finite value when its clock is 0."""
        baseline = BASELINES[self.baseline]
        return baseline.singular or (self.scale == "aft" and not baseline.flexible)

    @property
    def has_zero_tail(self) -> bool:
        """Whether whoever outlasts the last event is taken to be cured."""
        return bool(self.cure and BASELINES[self.baseline].flexible and not self.recurrent)

    def _check_formula(self) -> None:
        parsed = self.parsed
        if not parsed.response.is_call(*RESPONSES) or len(parsed.response.arguments) not in (2, 3):
            raise ModelError(
                f"The left side of {self.formula!r} must be Surv(time, event), Surv(start, stop, event) or "
                "Interval(lower, upper)."
            )
        for call in parsed.response.calls(*HISTORY, "count"):
            raise ModelError(f"{call.text} cannot be inside Surv(). Give each subject's value in a column.")
        if () not in parsed.terms:
            raise ModelError(f"The baseline holds the intercept, so {self.formula!r} cannot remove it.")
        random = [factor for bar in parsed.random for term in bar.terms for factor in term]
        for factor in (parsed.response, *parsed.offsets, *parsed.strata, *random):
            for call in factor.calls(*ASSOCIATIONS):
                raise ModelError(f"{factor.text}: an association such as {call.text} must be in a term.")
        for call in (call for factor in random for call in factor.calls("ps")):
            raise ModelError(
                f"In an event, {call.text} is a fixed term. For a frailty, write ns(x, 3) instead."
            )
        if len(parsed.strata) > 1:
            raise ModelError(f"{self.formula!r} has several strata(). Combine their columns in one.")

    def _check_together(self) -> None:
        bars, reset = self.parsed.random, self.clock == "reset"
        by_group = {b.group: [t for own in bars if own.group == b.group for t in own.terms] for b in bars}
        for wrong, message in (
            (self.recurrent and self.terminal, "A recurrent event cannot be terminal. Remove terminal=."),
            (
                self.recurrent and self.transition,
                "A transition cannot be recurrent=True. It recurs whenever its state is entered again.",
            ),
            (
                self.is_counted and self.baseline == "discrete" and not self.knots,
                "A discrete baseline allows one event a period, and counts between checks do not say how "
                "short those are. Give their ends in knots=.",
            ),
            (
                self.recurrent and not self.table,
                "A recurrent event is read from start-stop rows. Name their table with table=.",
            ),
            (
                self.table and not self.start,
                "With table=, write the left side as Surv(start, stop, event), or as "
                "Interval(start, stop, found) for what a check at each row's end found.",
            ),
            (
                reset and not (self.recurrent or self.transition),
                "clock='reset' needs something to reset it: recurrent=True or transition=.",
            ),
            (reset and self.time_offset, "A clock that is reset starts at 0, so it takes no time_offset=."),
            (self.frailty != "normal" and [()] not in by_group.values(), ONE_FRAILTY.format(self.frailty)),
            (self.link != "logit" and self.baseline != "discrete", "link= is for baseline='discrete'."),
            (self.cure_model != "mixture" and not self.cure, "cure_model= needs a formula in cure=."),
            (
                self.cure_model == "promotion" and self.recurrent,
                "A promotion-time cure model is of a first event. With recurrent=True, use the mixture.",
            ),
        ):
            if wrong:
                raise ModelError(message)
        if self.scale == "aft" and self.baseline in NOT_ACCELERATED:
            raise ModelError(
                f"scale='aft' takes no {self.baseline} baseline: {NOT_ACCELERATED[self.baseline]}"
            )


def _read_transition(given: Any) -> tuple[str, str] | None:
    if given is None:
        return None
    pair = isinstance(given, list | tuple) and len(given) == 2
    if not (pair and all((isinstance(state, str) and state) or is_count(state, 0) for state in given)):
        raise ModelError(f"transition must be two states, as in ('healthy', 'ill'); got {given!r}.")
    if str(given[0]) == str(given[1]):
        raise ModelError(f"A transition from {given[0]!r} to itself is a recurrent event: recurrent=True.")
    return str(given[0]), str(given[1])


def _read_shared(given: Any) -> dict[str, str]:
    if given is not None and not (
        isinstance(given, Mapping) and all(isinstance(text, str) for text in (*given, *given.values()))
    ):
        raise ModelError(f"shared must map terms to events, as in {{'value(bili)': 'death'}}; got {given!r}.")
    return dict(given or {})


@functools.lru_cache(maxsize=512)
def _parse(formula: str, cure: str | None, time_offset: str | None) -> Formula:
    beside = (*(_parse_cure(cure).factors() if cure else ()), *([column(time_offset)] if time_offset else ()))
    return replace(parse_formula(formula), beside=beside)


def _parse_cure(text: str) -> Formula:
    if not text.lstrip().startswith("~"):
        raise ModelError(f"cure must be a formula with no left side, such as '~ 1' or '~ age'; got {text!r}.")
    parsed = parse_formula("cured" + text)
    if parsed.random or parsed.strata or parsed.calls("count") or not parsed.terms:
        raise ModelError(f"cure={text!r} may hold covariates, ranef() and coef() only.")
    for factor in parsed.factors():
        for call in factor.calls(*ASSOCIATIONS):
            if call is not factor or not call.form.per_effect:
                raise ModelError(
                    f"Being cured does not change with time, so cure= cannot read {factor.text}. Write "
                    f"ranef({call.arguments[0].text}) or coef({call.arguments[0].text})."
                )
    if any(sum(factor.is_call(*ASSOCIATIONS) for factor in term) > 1 for term in parsed.terms):
        raise ModelError(f"In cure={text!r}, a term may hold only one association.")
    return parsed
