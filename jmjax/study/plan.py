"""What a simulation study is to do, checked, and one replicate of it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from inspect import Parameter, signature
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jmjax.data.layout import Name
from jmjax.data.read import table_files
from jmjax.data.tables import as_frame
from jmjax.errors import DataError, FitError, ModelError
from jmjax.model import JointModel
from jmjax.results.parameters import Nested, without_unused
from jmjax.results.simulating import Options, Simulator, read_values
from jmjax.spec.fitting import METHODS
from jmjax.spec.parts import as_list, check_choice, is_number, refuse_unknown
from jmjax.study.meaning import is_steady

ONLY_SCENARIO = "base"
SIMULATION_OPTIONS = ("subjects", "n", "visit_times", "follow_up", "dropout", "jitter", "missed", "knots")
MEASURED = ("estimate", "std_error", "lower", "upper", "p_value")
# The study sets these itself.
_NOT_OPTIONS = ("self", "devices", "visits", "subjects", "tables", "seed", "progress")


class Row(NamedTuple):
    """One term of one fit, or a fit that failed, which has a reason and nothing else."""

    scenario: str
    replicate: int
    method: str
    part: str | None = None
    term: str | None = None
    estimate: float = np.nan
    std_error: float = np.nan
    lower: float = np.nan
    upper: float = np.nan
    p_value: float = np.nan
    failure: str | None = None


@dataclass(frozen=True)
class Scenario:
    model: JointModel
    parameters: Nested
    options: Mapping[str, Any]
    # Terms taken over from another model, which this one need not have.
    spare: frozenset[Name] = frozenset()

    @classmethod
    def read(cls, model: Any, parameters: Any, options: Mapping[str, Any]) -> "Scenario":
        model = read_model(model)
        return cls(model, read_values(model.spec, parameters), options)

    def changed(self, changes: Mapping[str, Any]) -> "Scenario":
        """Terms that the changes do not name keep their values, if the scenario still has them."""
        valid = ("model", "parameters", *SIMULATION_OPTIONS)
        refuse_unknown("scenario", {key: None for key in changes if key not in valid}, valid)
        options = {**self.options, **changes}
        model = read_model(options.pop("model", self.model))
        terms = read_values(model.spec, options.pop("parameters", {}))
        merged = {
            part: {**self.parameters.get(part, {}), **terms.get(part, {})}
            for part in {**self.parameters, **terms}
        }
        kept = {
            (part, term) for part, own in merged.items() for term in own if term not in terms.get(part, ())
        }
        return Scenario(model, merged, options, frozenset(kept if "model" in changes else ()))

    @cached_property
    def simulator(self) -> Simulator:
        options = dict(self.options)
        subjects = options.pop("subjects")
        return Simulator.at(self.model.spec, self.parameters, subjects, Options.read(options), self.spare)

    @cached_property
    def values(self) -> dict[str, dict[str, float]]:
        used = without_unused(self.simulator.design, self.parameters, self.spare)
        return {part: {term: float(value) for term, value in terms.items()} for part, terms in used.items()}

    @property
    def truths(self) -> dict[str, dict[str, float]]:
        """The parameters that mean the same in every replicate's fit."""
        spec = self.model.spec
        return {
            part: {term: value for term, value in terms.items() if is_steady(spec, part, term)}
            for part, terms in self.values.items()
        }


@dataclass(frozen=True)
class Method:
    # None for the scenario's own.
    model: JointModel | None
    options: Mapping[str, Any]

    @classmethod
    def read(cls, label: str, given: Mapping[str, Any]) -> "Method":
        keywords = signature(JointModel.fit).parameters.values()
        valid = [
            k.name for k in keywords if k.kind is not Parameter.VAR_KEYWORD and k.name not in _NOT_OPTIONS
        ]
        options = {"method": label if label in METHODS else "joint", **given}
        model = options.pop("model", None)
        refuse_unknown("method", {key: None for key in options if key not in valid}, [*valid, "model"])
        check_choice("method", options["method"], METHODS)
        return cls(None if model is None else read_model(model), options)

    def summarise(self, model: JointModel, tables: Any, seed: list[int], level: float) -> pd.DataFrame:
        (visits, subjects, further), fitted = tables, self.model or model
        for name in (name for name in fitted.spec.tables if name not in further):
            raise ModelError(f"It reads the table {name!r}, which the true model does not write.")
        read = {name: further[name] for name in fitted.spec.tables}
        return fitted.fit(visits, subjects, tables=read, progress=False, seed=seed, **self.options).summary(
            level
        )


@dataclass(frozen=True)
class Plan:
    scenarios: Mapping[str, Scenario]
    methods: Mapping[str, Method]
    seed: int
    level: float

    def __post_init__(self) -> None:
        for name, scenario in self.scenarios.items():
            with _simulating(name):
                _ = scenario.simulator

    def __call__(self, replicate: int) -> list[Row]:
        """Every scenario starts from the same random numbers, which sharpens comparisons between them."""
        return [row for name in self.scenarios for row in self._rows(name, replicate)]

    def _rows(self, name: str, replicate: int) -> list[Row]:
        scenario, rows = self.scenarios[name], list[Row]()
        with _simulating(name):
            tables = scenario.simulator((self.seed, replicate))
        for label, method in self.methods.items():
            try:
                table = method.summarise(scenario.model, tables, [self.seed, replicate, 1], self.level)
                if method.model is None:
                    _check_categories(scenario, table)
            # A wrong model or option would be wrong in every replicate.
            except ModelError as error:
                raise type(error)(f"Method {label!r}: {error}") from None
            except (FitError, DataError, np.linalg.LinAlgError) as error:
                rows.append(Row(name, replicate, label, failure=str(error) or type(error).__name__))
            else:
                columns = (table[column].tolist() for column in ("part", "term", *MEASURED))
                rows += [Row(name, replicate, label, *cells) for cells in zip(*columns, strict=True)]
        return rows

    def fingerprint(self) -> str:
        """Of everything that decides a replicate's result."""
        scenarios = {
            name: [
                repr(scenario.model),
                scenario.values,
                {key: _plain(key, value, scenario.model) for key, value in scenario.options.items()},
            ]
            for name, scenario in self.scenarios.items()
        }
        methods = {label: [repr(method.model), method.options] for label, method in self.methods.items()}
        whole = [version("jmjax"), scenarios, methods, self.seed, self.level]
        return hashlib.sha256(json.dumps(whole, sort_keys=True, default=repr).encode()).hexdigest()[:16]


@contextmanager
def _simulating(name: str) -> Iterator[None]:
    try:
        yield
    except (ModelError, DataError) as error:
        raise type(error)(f"Simulating scenario {name!r}: {error}") from None


def _check_categories(scenario: Scenario, table: pd.DataFrame) -> None:
    """A cohort that lacks a category may have measured the others from another reference."""
    parts, terms = table["part"].tolist(), table["term"].tolist()
    for part in set(parts) & scenario.model.spec.parts.keys():
        contrasts = [term for term in scenario.values.get(part, ()) if "[T." in term]
        fitted = {term for owner, term in zip(parts, terms, strict=True) if owner == part}
        expected = contrasts * any("[T." in term for term in fitted)
        expected += [term for term in scenario.values.get(part, ()) if term.startswith("threshold[")]
        if lost := [term for term in expected if term not in fitted]:
            raise DataError(f"A category is missing from this cohort, so {part!r} has no {lost[0]}.")


def read_scenarios(base: Scenario, given: Any) -> dict[str, Scenario]:
    if given is None:
        return {ONLY_SCENARIO: base}
    if not (given and _is_nested(given)):
        raise ModelError(
            f"scenarios must map names to changes, as in {{'small': {{'n': 50}}}}; got {given!r}."
        )
    return {name: base.changed(changes) for name, changes in given.items()}


def read_methods(given: Any) -> dict[str, Method]:
    methods: dict[str, Method] = {}
    for entry in as_list(given) or [None]:
        if isinstance(entry, str):
            check_choice("method", entry, METHODS)
            entry = {entry: {}}
        if not (entry and _is_nested(entry)):
            raise ModelError(
                "methods must be names, or map labels to options of fit(), as in "
                f"{{'robust': {{'std_errors': 'sandwich'}}}}; got {given!r}."
            )
        for label, options in entry.items():
            if label in methods:
                raise ModelError(f"{label!r} is in methods twice. Give one of them another label.")
            methods[label] = Method.read(label, options)
    return methods


def _is_nested(given: Any) -> bool:
    return isinstance(given, Mapping) and all(
        isinstance(name, str) and isinstance(inner, Mapping) for name, inner in given.items()
    )


def read_model(given: Any) -> JointModel:
    if not isinstance(given, JointModel | Mapping):
        raise ModelError(f"A study's model must be a JointModel, not {type(given).__name__}.")
    return given if isinstance(given, JointModel) else JointModel.from_dict(given)


def _plain(name: str, value: Any, model: JointModel) -> Any:
    """An option as JSON, in which 5 and 5.0 agree. A table becomes a digest."""
    if name == "subjects" and isinstance(value, str | Path):
        return [
            hashlib.sha256(file.read_bytes()).hexdigest()
            for file in table_files(Path(value))
            if file.is_file()
        ]
    if not hasattr(value, "columns"):
        return [float(item) if is_number(item) else item for item in as_list(value)]
    frame = as_frame(name, value, model.spec.columns, model.spec.id)
    levels = {
        str(column): list(cells.cat.categories) for column, cells in frame.select_dtypes("category").items()
    }
    return [hashlib.sha256(frame.to_csv(index=False, lineterminator="\n").encode()).hexdigest(), levels]
