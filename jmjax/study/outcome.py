"""`Study`: a simulation study's estimates, and their summary."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jmjax.errors import ModelError
from jmjax.results import report
from jmjax.spec.parts import as_list, check_choice
from jmjax.study.folder import SCHEMA, Outline
from jmjax.study.performance import performance

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_REASONS = 5
MAX_PLOTTED = 40
_PRINTED = ("truth", "mean", "bias", "empirical_se", "model_se", "mse")
_SHARES = ("coverage", "power")


@dataclass(frozen=True, repr=False, eq=False)
class Study:
    """`print(study)` gives the summary, the failures, and whether any replicates are missing."""

    _outline: Outline
    _rows: pd.DataFrame

    @classmethod
    def of(cls, outline: Outline, tables: Sequence[pa.Table]) -> "Study":
        rows = pa.concat_tables([SCHEMA.empty_table(), *tables]).to_pandas()
        # Shards that overlap give a replicate twice.
        rows = rows[rows["replicate"] < outline.replicates].drop_duplicates(SCHEMA.names[:5])
        return cls(outline, rows.sort_values("replicate", kind="stable", ignore_index=True))

    @property
    def replicates(self) -> int:
        """How many were asked for."""
        return self._outline.replicates

    @cached_property
    def missing(self) -> list[int]:
        """The replicates, counted from 0, that have not been run."""
        return np.setdiff1d(np.arange(self.replicates), self._rows["replicate"]).tolist()

    def estimates(self) -> pd.DataFrame:
        """`scenario, replicate, method`, then each successful fit's `summary()`."""
        return self._rows[self._rows["failure"].isna()].drop(columns="failure").reset_index(drop=True)

    def failures(self) -> pd.DataFrame:
        """A row a failed fit: `scenario, replicate, method, reason`."""
        failed = self._rows.loc[self._rows["failure"].notna(), ["scenario", "replicate", "method", "failure"]]
        return failed.rename(columns={"failure": "reason"}).reset_index(drop=True)

    def summary(self) -> pd.DataFrame:
        """A row a scenario, method and term, over the fits that succeeded.

        `truth, mean, bias, empirical_se, model_se, mse, coverage, power`, their Monte Carlo standard errors
        as `bias_mcse` and so on, and how many `fits` gave the term, gave `intervals` for it, and `failed`.
        """
        return self._summary.copy()

    @cached_property
    def _summary(self) -> pd.DataFrame:
        outline, nothing = self._outline, self._rows[:0]
        groups: dict[Any, pd.DataFrame] = dict(iter(self._rows.groupby(["scenario", "method"])))
        rows = []
        for scenario, parameters in outline.truths.items():
            truths = {(part, term): v for part, terms in parameters.items() for term, v in terms.items()}
            for method in outline.methods:
                own = groups.get((scenario, method), nothing)
                terms: dict[Any, pd.DataFrame] = dict(iter(own.groupby(["part", "term"], sort=False)))
                failed = int(own["failure"].notna().sum())
                # A method that always failed must still be seen.
                for (part, term), fits in (terms or dict.fromkeys(truths, nothing)).items():
                    names = {"scenario": scenario, "method": method, "part": part, "term": term}
                    measures = performance(fits, truths.get((part, term), np.nan), outline.level)
                    rows.append({**names, **measures, "failed": failed})
        return pd.DataFrame(rows)

    def plot(self, terms: str | Sequence[str] | None = None) -> "Figure":
        """Bias, the standard errors' accuracy and coverage, with 95% Monte Carlo intervals."""
        from jmjax.plots import canvas, performance

        table = self._summary
        if terms is not None:
            for term in as_list(terms) or [None]:
                check_choice("term", term, set(table["term"]))
            table = table[table["term"].isin(as_list(terms))]
        if (count := table.groupby(["part", "term"]).ngroups) > MAX_PLOTTED:
            raise ModelError(f"{count} terms are too many for one plot. Name up to {MAX_PLOTTED} in terms=.")
        return canvas.draw(*performance.sections(table, self._outline.level))

    def __repr__(self) -> str:
        outline, done = self._outline, self.replicates - len(self.missing)
        heading = [
            f"Simulation study: {done:,} replicates, seed {outline.seed}, {100 * outline.level:g}% intervals"
        ]
        if self.missing:
            first = ", ".join(map(str, self.missing[:5])) + ", ..." * (len(self.missing) > 5)
            heading += report.wrap(
                f"INCOMPLETE: {len(self.missing):,} of {self.replicates:,} replicates are missing ({first}). "
                "Run the other shards, or run the study again in its folder."
            )
        heading.append("  Monte Carlo standard errors are in brackets; summary() has them all.")
        groups = self._summary.groupby(["scenario", "method"], sort=False)
        return report.join([heading, *(self._section(rows, done) for _, rows in groups)])

    def _section(self, rows: pd.DataFrame, done: int) -> Iterator[str]:
        scenario, method, failed = rows.iloc[0][["scenario", "method", "failed"]]
        named = f"Scenario {scenario}, method" if len(self._outline.truths) > 1 else "Method"
        yield f"{named} {method}: {failed:,} of {done:,} fits failed"
        reasons = self.failures().query("scenario == @scenario and method == @method")["reason"]
        # Reasons that differ only in their numbers, or after their first sentence, are one.
        kinds = reasons.groupby([re.sub(r"\d[\d.,]*", "", reason.split(". ")[0]) for reason in reasons])
        counted = kinds.agg(["size", "first"]).sort_values("size", ascending=False, kind="stable")
        for count, reason in counted.head(MAX_REASONS).to_numpy():
            yield from report.wrap(f"{count:,} like this: {reason}")
        if len(counted) > MAX_REASONS:
            yield "  failures() has the other reasons."
        if failed < done:
            header = ["part", "term", *_PRINTED, *_SHARES]
            yield from report.grid(header, [_cells(row) for _, row in rows.iterrows()], 2, gap="  ")
            for _, row in rows[rows["intervals"] < done - failed].iterrows():
                lacking = done - failed - row["intervals"]
                yield f"  {row['term']} in {row['part']!r} has no interval in {lacking:,} fits."


def _cells(row: pd.Series) -> list[str]:
    def cell(name: str, form: str, error_form: str = "") -> str:
        error = row[f"{name}_mcse"] if error_form else np.nan
        return (
            "" if np.isnan(row[name]) else f"{row[name]:{form}}" + f" ({error:{error_form}})" * (error >= 0)
        )

    numbers = [cell(name, ".3g", ".2g" * (name == "bias")) for name in _PRINTED]
    return [row["part"], row["term"], *numbers, *(cell(name, ".3f", ".3f") for name in _SHARES)]
