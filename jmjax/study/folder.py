"""A study's results on disk: a JSON file that says which study it is, and Parquet files of whole replicates.

No file of results is ever changed, and each has a name of its own, so shards share a folder without locks.
"""

from __future__ import annotations

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from jmjax.errors import DataError
from jmjax.runtime.files import replacing
from jmjax.study.plan import MEASURED, Plan, Row

OUTLINE, RESULTS = "study.json", "replicates"
FORMAT = 1
_TYPES = {"replicate": pa.int64(), **dict.fromkeys(MEASURED, pa.float64())}
SCHEMA = pa.schema({name: _TYPES.get(name, pa.string()) for name in Row._fields})


@dataclass(frozen=True)
class Outline:
    """What a summary needs beside the estimates."""

    fingerprint: str
    replicates: int
    seed: int
    level: float
    methods: list[str]
    # Each scenario's parameters.
    truths: Mapping[str, Mapping[str, Mapping[str, float]]]

    @classmethod
    def of(cls, plan: Plan, replicates: int) -> "Outline":
        truths = {name: scenario.truths for name, scenario in plan.scenarios.items()}
        return cls(plan.fingerprint(), replicates, plan.seed, plan.level, list(plan.methods), truths)


def as_table(rows: Sequence[Row]) -> pa.Table:
    return pa.table(list(map(list, zip(*rows, strict=True))), schema=SCHEMA) if rows else SCHEMA.empty_table()


def read_outline(folder: Path) -> Outline:
    path = folder / OUTLINE
    if not path.is_file():
        raise DataError(f"{folder} holds no study: it has no {OUTLINE}.")
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("jmjax_study") == FORMAT:
            return Outline(**fields)
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise DataError(f"{path} is not a study that this version of jmjax wrote.")


class Folder:
    def __init__(self, path: Path, outline: Outline) -> None:
        self.path, self.outline = path, outline
        if path.exists() and not path.is_dir():
            raise DataError(f"{path} is a file. A study's results need a folder.")
        self._held()

    def _held(self) -> Outline | None:
        held = read_outline(self.path) if (self.path / OUTLINE).exists() else None
        if held and held.fingerprint != self.outline.fingerprint:
            raise DataError(
                f"{self.path} holds a different study: its model, parameters, tables, options, methods, seed "
                "or version of jmjax are not the same. Give each study a folder of its own."
            )
        return held

    def claim(self) -> None:
        """More replicates of the same study may be added later."""
        held = self._held()
        if held is None or held.replicates < self.outline.replicates:
            with replacing(self.path / OUTLINE) as staged:
                staged.write_text(
                    json.dumps({"jmjax_study": FORMAT, **asdict(self.outline)}, indent=1) + "\n"
                )

    def add(self, table: pa.Table) -> None:
        self.claim()
        name = f"{self.outline.fingerprint}-{table['replicate'][0].as_py():07}-{secrets.token_hex(4)}.parquet"
        with replacing(self.path / RESULTS / name) as staged:
            pq.write_table(table, staged)

    def read(self, columns: Sequence[str] = Row._fields) -> list[pa.Table]:
        tables = []
        for path in sorted((self.path / RESULTS).glob(f"{self.outline.fingerprint}-*.parquet")):
            try:
                with pq.ParquetFile(path) as file:
                    tables.append(file.read(list(columns), use_threads=False))
            except (pa.ArrowException, OSError) as error:
                raise DataError(
                    f"{path} cannot be read. Delete it, and run the study again. {error}"
                ) from None
        return tables

    def finished(self) -> set[int]:
        return {k for table in self.read(["replicate"]) for k in table["replicate"].unique().to_pylist()}


def open_together(paths: Sequence[Path]) -> list[Folder]:
    """Folders of one study, each with the most replicates that any was asked for."""
    outlines = list(map(read_outline, paths))
    outline = replace(outlines[0], replicates=max(outline.replicates for outline in outlines))
    return [Folder(path, outline) for path in paths]
