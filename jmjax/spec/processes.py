"""How a model's events bear on one another: states, counts, frailties and shared coefficients."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence

from jmjax.errors import ModelError, unknown
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.kernels.baselines import BASELINES
from jmjax.kernels.curves import COMPARISONS
from jmjax.spec.centres import within_subject
from jmjax.spec.events import ONE_FRAILTY, Event
from jmjax.spec.expressions import HISTORY, SUMMARIES, Expression
from jmjax.spec.formula import Formula
from jmjax.spec.parts import check_choice

Events = Mapping[str, Event]


def states(events: Events) -> list[str]:
    """In order of appearance, so the one that subjects start in is first."""
    return list(dict.fromkeys(state for event in events.values() for state in event.transition or ()))


def settled(events: Events, switches: bool) -> dict[str, Event]:
    """A transition to a state that can be left is not terminal, and bounds cannot record one that repeats."""
    left = {event.transition[0] for event in events.values() if event.transition}
    checked = [name for name, event in events.items() if event.transition and event.is_interval]
    copies = {name: copy.copy(event) for name, event in events.items()}
    for name, event in copies.items():
        event.terminal &= not (event.transition and event.transition[1] in left)
        event.finds_state = name in checked and any(can_repeat(other, events) for other in checked)
        event.switches = switches
    return copies


def finds_states(events: Events) -> bool:
    return any(event.finds_state for event in events.values())


def unseen_states(events: Events) -> bool:
    """Whether a subject's state can change with nobody knowing."""
    return any(event.transition and event.is_interval for event in events.values())


def alike(name: str, events: Events) -> list[str]:
    """The transitions that its flag stands for, or else itself."""
    own = events[name]
    same = (n for n, e in events.items() if (e.parsed.response, e.table) == (own.parsed.response, own.table))
    return [other for other in same if events[other].transition] if own.transition else [name]


def bars_entry(name: str, events: Events) -> bool:
    """Whether a late entrant is known not to have had it."""
    event = events[name]
    return event.transition[0] == states(events)[0] if event.transition else event.terminal


def past_matters(events: Events) -> bool:
    """Whether the way to a late entrant's state bears on their random effects or clock."""
    moves = {name for name, event in events.items() if event.transition}
    moving = (e for e in events.values() if e.transition or (e.terminal and e.counts_read & moves))
    return any(e.associations or e.parsed.random or e.clock == "reset" or e.accumulates for e in moving)


def can_repeat(name: str, events: Events) -> bool:
    event = events[name]
    return (
        event.transition[0] in reached(events, event.transition[1]) if event.transition else event.recurrent
    )


def reached(events: Events, state: str | None = None) -> set[str]:
    """That state, by default the first, and those that transitions lead to from it."""
    found = {state or states(events)[0]}
    for _ in events:
        found |= {e.transition[1] for e in events.values() if e.transition and e.transition[0] in found}
    return found


def depth(event: Event, events: Events) -> int:
    """How many states lead to the one that it leaves. So it is more for each later transition."""
    before = set(event.transition[:1] if event.transition else ())
    for _ in events:
        before |= {e.transition[0] for e in events.values() if e.transition and e.transition[1] in before}
    return len(before)


def counted(events: Events) -> set[str]:
    return {name for event in events.values() for name in event.counts_read}


def has_unseen_time(name: str, events: Events) -> bool:
    """Whether it is censored in an interval, and another event's risk depends on just when it happened."""
    event = events[name]
    matters = event.terminal or event.transition or name in counted(events)
    return bool(event.has_window and matters and (len(events) > 1 or event.transition))


def timed_between_checks(events: Events) -> list[str]:
    """The recurrent `Interval`s on whose own times, or whose number between checks, some hazard depends.

    A birth process is left out: forward equations sum over its times exactly.
    """

    def matters(name: str, event: Event) -> bool:
        readers = {other for other, own in events.items() if name in own.counts_read}
        births = readers == {name} and event.scale != "aft" and event.is_counted
        return event.clock == "reset" or (bool(readers) and not births)

    return [
        name for name, event in events.items() if event.is_panel and event.recurrent and matters(name, event)
    ]


def integrated_over(events: Events) -> list[str]:
    """Those whose unseen times bear on some hazard."""
    unseen = [name for name, event in events.items() if event.finds_state or has_unseen_time(name, events)]
    return unseen + timed_between_checks(events)


def hides_paths(events: Events) -> bool:
    """Whether checks leave open how many events there were, so that copies of a subject cannot cover them.

    Beside latent states, so it is with any event that their own timeline cannot follow.
    """
    uncounted = not all(events[name].is_counted for name in timed_between_checks(events))
    return finds_states(events) or uncounted or any(map(_leaves_timeline, events.values()))


def _leaves_timeline(event: Event) -> bool:
    plain_cure = event.cure_model == "mixture" and not event.recurrent and event.clock != "reset"
    return event.switches and (event.is_panel or event.scale == "aft" or bool(event.cure and not plain_cure))


def takes_hidden_path(events: Events) -> bool:
    """Whatever the data. Beside latent states, no unseen time has alternatives."""
    return hides_paths(events) or any(events[name].switches for name in integrated_over(events))


def turns(events: Events) -> tuple[str, ...] | None:
    """The events in discrete time as listed, but with those that end no risk first."""
    discrete = [name for name, event in events.items() if event.baseline == "discrete"]
    order = sorted(discrete, key=lambda name: bool(events[name].terminal or events[name].transition))
    return tuple(order) if len(events) > 1 else None


def rivals(name: str, events: Events) -> tuple[str, ...]:
    """The other events in discrete time that end this one's risk."""
    own = events[name].transition
    return tuple(
        other
        for other, event in events.items()
        if other != name
        and event.baseline == "discrete"
        and (event.terminal or (own and event.transition and own[0] == event.transition[0]))
    )


def _check_stepped(name: str, events: Events) -> None:
    event = events[name]
    unseen = [other for other in events if has_unseen_time(other, events)]
    if event.baseline == "cox":
        if name in timed_between_checks(events) or (event.is_panel and name in event.counts_read):
            raise ModelError(
                f"A hazard depends on when {name!r} happened between checks, and a cox baseline would put "
                "several of those events at one jump, in no order. Use baseline='pspline'."
            )
        for other in unseen if event.clock == "reset" else ():
            if event.transition and (move := events[other].transition) and move[1] == event.transition[0]:
                raise ModelError(
                    f"The clock of {name!r} starts at {other!r}, whose time is unseen, so the data do not "
                    "say where on it a cox baseline would jump. Use baseline='pspline', or clock='forward'."
                )
    elif (hidden := integrated_over(events)) and not event.knots:
        raise ModelError(
            f"The periods of {name!r} cannot be learned from its events while the time of {hidden[0]!r} is "
            "unseen. Give their ends in knots=."
        )
    for other in (other for other in unseen if events[other].parsed.response == event.parsed.response):
        if (
            len(
                {
                    (e.baseline, e.knots, e.time_offset, e.clock == "reset" and e.transition)
                    for e in (event, events[other])
                }
            )
            > 1
        ):
            raise ModelError(
                f"{name!r} and {other!r} read one Interval(), so their baselines must jump together. "
                "Give them the same baseline, knots and forward clock."
            )
    for other in rivals(name, events) if event.baseline == "discrete" else ():
        pair = (event, events[other])
        # A clock that starts in another state has periods of its own.
        apart = len({e.transition[0] for e in pair if e.transition}) > 1 and "reset" in (
            e.clock for e in pair
        )
        if events[other].knots != event.knots and not apart:
            raise ModelError(
                f"{name!r} and {other!r} compete in discrete time, so give them the same knots=."
            )


def check_event(name: str, predictors: Mapping[str, Formula], events: Events, id: str) -> None:
    event = events[name]
    if BASELINES[event.baseline].stepped:
        _check_stepped(name, events)
    for call in event.associations:
        _check_target(name, call, predictors, events, id)
    for factor in event.parsed.factors():
        for call in factor.calls(*HISTORY):
            for inner in call.calls("count", *ASSOCIATIONS):
                raise ModelError(f"{inner.text} is not measured at visits, so {call.text} has no meaning.")
    for call in event.parsed.calls("count"):
        target = call.arguments[0]
        if target.kind != "column" or target.name not in events:
            raise ModelError(f"In {call.text}: " + unknown("event", target.text, events))
        if events[target.name].terminal or (target.name == name and not can_repeat(name, events)):
            raise ModelError(f"{call.text} is always 0 while anyone is at risk of {name!r}. Remove it.")
    read = {call.arguments[0].name for other in events.values() for call in other.associations}
    own = within_subject(event.parsed, id).random
    if event.frailty != "normal" and [term for bar in own for term in bar.terms] != [()]:
        raise ModelError(ONE_FRAILTY.format(event.frailty))
    if own and not can_repeat(name, events) and name not in read:
        raise ModelError(
            f"{event.formula!r} has a frailty, which one event time per subject cannot identify. "
            "Remove it, or share a marker's random effects with ranef(marker)."
        )
    for owner in event.shared.values():
        check_choice(f"event in shared= of {name!r}:", owner, events.keys() - {name})
        if events[owner].scale != event.scale:
            raise ModelError(f"{name!r} and {owner!r} differ in scale=, so they cannot share a coefficient.")
    if event.transition:
        _check_transition(name, events)


def check_frailty(name: str, events: Events, covariance: str | Sequence[Sequence[str]], id: str) -> None:
    """A frailty that may correlate with a marker's effects can take up any multiple of them."""
    event = events[name]
    if (
        not any(() in bar.terms for bar in within_subject(event.parsed, id).random)
        or event.frailty != "normal"
    ):
        return
    readers = [e for e in events.values() if any(call.arguments[0].name == name for call in e.associations)]
    grouped = not isinstance(covariance, str)
    for read in _effects_read(event):
        part = read.arguments[0].name
        correlated = (
            any({name, part} <= set(group) for group in covariance) if grouped else covariance == "full"
        )
        # An event that reads the frailty alone tells the two apart, and so does a shared coefficient.
        alike = all(part in [call.arguments[0].name for call in _effects_read(e)] for e in readers)
        shared = any(term.startswith(read.text) for e in events.values() for term in e.shared)
        if correlated and alike and not shared:
            raise ModelError(
                f"In {name!r}, {read.text} and the frailty's correlation with {part!r} say the same thing, "
                f"so they cannot both be estimated. Remove {read.text}, or write covariance='blocks'."
            )


def _effects_read(event: Event) -> list[Expression]:
    return [term[0] for term in event.parsed.terms if len(term) == 1 and term[0].is_call("ranef", "coef")]


def _check_target(
    name: str, call: Expression, predictors: Mapping[str, Formula], events: Events, id: str
) -> None:
    target = call.arguments[0]
    frail = {other: event.parsed for other, event in events.items() if call.name == "ranef" and other != name}
    parts = {**predictors, **frail}
    if target.kind != "column" or target.name not in parts:
        hint = f" An event's frailty is read by others as ranef({target.name})." * (target.name in events)
        raise ModelError(f"In {call.text}: " + unknown("marker", target.text, predictors) + hint)
    if call.form.per_effect and not within_subject(parts[target.name], id).random:
        raise ModelError(f"{call.text} needs random effects, and {target.name!r} has none by {id!r}.")


def _check_transition(name: str, events: Events) -> None:
    event, first = events[name], states(events)[0]
    assert event.transition
    for other in (other for other in events if other < name and events[other].transition == event.transition):
        raise ModelError(f"{other!r} and {name!r} are the same transition. Give each a state of its own.")
    if finds_states(events):
        _check_found_state(name, events)
    later = event.transition[0] != first or can_repeat(name, events)
    if event.cure and later and event.clock != "reset":
        raise ModelError(
            f"Cure in {name!r} counts from entering {event.transition[0]!r}: write clock='reset'."
        )


def state_column(event: Event) -> str | None:
    """The one that its last argument compares with its second state."""
    flag, target = event.parsed.response.arguments[-1], (event.transition or ("", ""))[1]
    sides = {side.kind: side.name for side in flag.arguments} if flag.name == "==" else {}
    written = sides.get("constant", "")
    return (
        sides.get("column") if target == (written if isinstance(written, str) else f"{written:g}") else None
    )


def _check_found_state(name: str, events: Events) -> None:
    event, (_, target) = events[name], events[name].transition or ("", "")
    if event.finds_state and not (event.table and state_column(event)):
        written = target if target.isdigit() else repr(target)
        raise ModelError(
            f"A state can be entered again between checks, so {name!r} needs the state that each one found. "
            f"Write Interval(start, stop, state == {written}), with table=."
        )
    columns = {(own.table, state_column(own)) for own in events.values() if own.finds_state}
    read = {(event.table, column) for column in event.parsed.response.arguments[-1].columns()} & columns
    if read and not (event.finds_state or event.terminal):
        raise ModelError(
            f"A check can find {target!r} long after {name!r}, so {min(read)[1]!r} does not say when that "
            "happened. Give it a 0/1 column of its own, or write it as an Interval()."
        )


def check_smooth(factor: Expression, link_of: Callable[[str], str]) -> None:
    """A trajectory is normal, so a function of it must exist, and be smooth, on the whole line."""

    def reads(node: Expression) -> bool:
        return bool(node.calls(*ASSOCIATIONS))

    def positive(node: Expression) -> bool:
        if node.is_call("expected"):
            return link_of(node.arguments[0].name) != "identity"
        if node.kind == "constant":
            return not node.is_text and node.name > 0
        if node.name == "+" and node.kind == "operator":
            sides = [positive(side) + (positive(side) or _is_square(side)) for side in node.arguments]
            return sum(sides) >= 3
        if node.is_call("I", "sqrt", *SUMMARIES) or (node.kind == "operator" and node.name in ("*", "/")):
            return all(map(positive, node.arguments))
        return node.is_call("exp")

    for node in (node for node in factor.walk(tuple(ASSOCIATIONS)) if reads(node)):
        if node.is_call("C") or (node.kind == "operator" and node.name in (*COMPARISONS, "&", "|")):
            raise ModelError(
                f"{node.text} jumps as the trajectory moves, so it cannot be integrated accurately. Write a "
                "smooth curve, such as ns(value(m), 3)."
            )
        needed = node.arguments[0] if node.is_call("log", "sqrt") else None
        if node.kind == "operator" and node.name == "/":
            needed = node.arguments[1]
        elif node.kind == "operator" and node.name == "**" and not _is_whole(node.arguments[1]):
            needed = node.arguments[0]
        if needed is not None and reads(needed) and not positive(needed):
            raise ModelError(
                f"In {node.text}, {needed.text} can be zero or negative. Model the marker on the log scale, "
                "and write exp(value(m)) where its own scale is wanted."
            )


def _is_whole(node: Expression) -> bool:
    return node.kind == "constant" and not node.is_text and node.name % 1 == 0


def _is_square(node: Expression) -> bool:
    power = node.kind == "operator" and node.name == "**" and _is_whole(node.arguments[1])
    return power and node.arguments[1].name % 2 == 0
