"""Measurements as Markdown."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

from benchmarks.bench import Result

ABSENT = "absent"


class Target(NamedTuple):
    work: str
    jmjax: str
    beside: str
    measured: str
    target: str
    verdict: str


@dataclass
class Section:
    """`rows` map headings to cells. `runs` keeps every process's answer, for the JSON file."""

    targets: list[Target] = field(default_factory=list)
    rows: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    runs: dict[str, Any] = field(default_factory=dict)
    failed: bool = False


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def seconds(value: float) -> str:
    return f"{figure(value)} s"


def last_call(runs: Iterable[Result | None]) -> float | None:
    """The median time of the runs' last calls, or `None` for an absent package."""
    times = [run["call_seconds"][-1] for run in runs if run]
    return median(times) if times else None


def against_jm(work: str, ours: float, theirs: float | None, target: float, peer: str = "JM") -> Target:
    wanted = f"at least {target:g}x"
    if theirs is None:
        return Target(work, seconds(ours), f"{peer} {ABSENT}", "", wanted, "not measured")
    ratio = theirs / ours
    return Target(
        work,
        seconds(ours),
        f"{peer} {seconds(theirs)}",
        f"{figure(ratio)}x",
        wanted,
        verdict(ratio >= target),
    )


def largest_gap(ours: Result, theirs: Result) -> str:
    """How far a peer's estimates are from jmjax's, in jmjax's standard errors, and on which term."""
    gaps = {}
    for part, term, estimate, std_error in ours["summary"]:
        # Peers' drivers write a category as R does: drugplacebo for drug[T.placebo].
        name = f"{part}/{term.replace('[T.', '').removesuffix(']')}"
        # An estimate on the boundary has no standard error.
        if std_error > 0:
            gaps[f"{part}: {term}"] = abs(theirs["estimates"][name] - estimate) / std_error
    worst = max(gaps, key=gaps.__getitem__)
    return f"{gaps[worst]:.2f} ({worst})"


def table(rows: Sequence[dict[str, str]]) -> str:
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, ["---"] * len(headings), *([row.get(name, "") for name in headings] for row in rows)]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def markdown(title: str, machine: dict[str, str], sections: dict[str, Section]) -> str:
    blocks = [f"# {title}", "\n".join(f"- {name}: {value}" for name, value in machine.items())]
    headings = ("Work", "jmjax", "Beside", "Measured", "Target", "Result")
    targets = [dict(zip(headings, row, strict=True)) for part in sections.values() for row in part.targets]
    if targets:
        blocks += ["## Targets", table(targets)]
    for name, section in sections.items():
        blocks.append(f"## {name}")
        if section.rows:
            blocks.append(table(section.rows))
        blocks += section.notes
    return "\n\n".join(blocks)
