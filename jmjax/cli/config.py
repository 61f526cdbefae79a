"""A TOML config: the mapping of `JointModel.from_dict`, plus `[data]` and a section for each command."""

from __future__ import annotations

import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from inspect import Parameter, signature
from pathlib import Path
from typing import Any

from jmjax import datasets
from jmjax.cli.arguments import further
from jmjax.errors import ModelError, unknown
from jmjax.model import JointModel

MAX_CONFIG_BYTES = 2**20
EXAMPLES = ("pbc",)
TABLES = ("visits", "subjects")
SECTIONS = {
    "data": (*TABLES, "tables", "example"),
    "cluster": ("coordinator", "listen", "timeout", "wait"),
    "fit": (
        *("method", "std_errors", "bootstrap", "seed", "integration", "checkpoint", "max_time"),
        *("starts", "devices", "precision"),
    ),
    "sample": (
        *("draws", "chains", "seed", "method", "prior_only", "checkpoint", "max_time"),
        *("starts", "devices", "precision"),
    ),
    "predict": (
        *("landmark", "times", "within", "markers", "states", "counts", "cure", "categories", "classes"),
        *("latent_states", "at", "measurement", "back_transform", "level", "draws", "devices"),
    ),
    "score": ("landmark", "horizon", "within", "level", "devices"),
    "study": (
        *("parameters", "subjects", "n", "visit_times", "follow_up", "dropout", "jitter", "missed"),
        *("knots", "replicates", "methods", "scenarios", "seed", "level", "workers", "batched", "devices"),
    ),
    "power": (
        *("parameters", "subjects", "n", "visit_times", "follow_up", "dropout", "jitter", "missed", "knots"),
        *("test", "target", "alpha", "method", "replicates", "values", "horizon", "seed"),
        *("workers", "devices"),
    ),
}


@dataclass(frozen=True)
class Config:
    # None if it was not asked for.
    model: Any
    # Those of start-stop rows are named as in `further`.
    tables: Mapping[str, Path]
    # Each command's arguments, under its name.
    options: Mapping[str, Mapping[str, Any]]


def read_config(path: Path, with_model: bool = True, with_tables: bool = True) -> Config:
    """The commands that take a saved fit read no model, and may be given their tables otherwise."""
    try:
        settings = _parse(path)
        parameters = signature(JointModel).parameters.values()
        model_keys = [key.name for key in parameters if key.kind is not Parameter.VAR_KEYWORD]
        _refuse_unknown("key", settings, [*model_keys, *SECTIONS])
        sections = {name: _take_section(settings, name, model_keys) for name in SECTIONS}
        data = sections.pop("data")
        for name in (name for name, section in sections.items() if "checkpoint" in section):
            if not _is_name(checkpoint := sections[name]["checkpoint"]):
                raise ModelError(f"[{name}] checkpoint must be a file's path in quotes; got {checkpoint!r}.")
            sections[name]["checkpoint"] = path.parent / checkpoint
        tables = _table_paths(data, path.parent) if data or (with_model and with_tables) else {}
        return Config(JointModel.from_dict(settings) if with_model else None, tables, sections)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def _parse(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise ModelError("There is no such file. 'jmjax init' writes a config to start from.")
    with path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise ModelError("The file is over 1 MiB, the limit for a config. Is it a table of data?")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ModelError("The file is not UTF-8 text. Save it again as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        hint = " Write Windows paths with / or in single quotes." if b"\\" in content else ""
        raise ModelError(f"The file is not valid TOML: {error}.{hint}") from None


def _refuse_unknown(kind: str, given: Mapping[str, Any], valid: Collection[str]) -> None:
    for key in given:
        if key not in valid:
            raise ModelError(unknown(kind, key, valid))


def _take_section(settings: dict[str, Any], name: str, model_keys: Collection[str]) -> dict[str, Any]:
    section = settings.pop(name, {})
    if not isinstance(section, dict):
        raise ModelError(f"{name} must be a section: a line [{name}] with its keys below it.")
    for key in section:
        if key in model_keys and key not in SECTIONS[name]:
            raise ModelError(f"{key!r} is under [{name}]. Move it to the top, above the first [section].")
    _refuse_unknown(f"[{name}] key", section, SECTIONS[name])
    return section


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and "\0" not in value


def _table_paths(data: dict[str, Any], folder: Path) -> dict[str, Path]:
    if not isinstance(named := data.pop("tables", {}), dict):
        raise ModelError('tables must be a section: a line [data.tables] with NAME = "FILE" below it.')
    rows = further(named)
    for key, value in (data | rows).items():
        if not _is_name(value):
            raise ModelError(f"[data] {key} must be a name in quotes; got {value!r}.")
    if "example" in data:
        if len(data) > 1:
            raise ModelError(
                "[data] has both an example and files. Remove the example line to use the files."
            )
        if data["example"] not in EXAMPLES:
            raise ModelError(unknown("example", data["example"], EXAMPLES))
        data = {
            table: Path(datasets.__file__).with_name(f"{data['example']}_{table}.csv") for table in TABLES
        }
    if not (data or rows):
        raise ModelError('A section [data] is needed, with visits = "FILE" and subjects = "FILE".')
    return {table: folder / name for table, name in (data | rows).items()}
