"""Turning a description in each format into one in the next. It has not been checked yet."""

from __future__ import annotations

from typing import Any

from jmjax.results.storage.forms import conform


def _within(description: dict[str, Any], *keys: str) -> dict[str, Any]:
    for depth, key in enumerate(keys, 1):
        description = conform(description.get(key), dict, "/" + "/".join(keys[:depth]))
    return description


def _from_first(description: dict[str, Any]) -> None:
    """Every event happened at most once, at a known time, and had no cure."""
    _within(description, "frozen")["horizons"] = {}
    for name in _within(description, "cohort", "events"):
        own = _within(description, "cohort", "events", name)
        own |= {"subjects": own.get("events"), "in_intervals": 0}


def _from_second(description: dict[str, Any]) -> None:
    """A marker was a formula and a family, and read no trait."""
    _within(description, "model")["traits"] = {}


def _from_third(description: dict[str, Any]) -> None:
    """A fit held the covariance of all its terms, however many."""
    if "fit" in description:
        _within(description, "fit")["whole_covariance"] = True


def _from_fourth(description: dict[str, Any]) -> None:
    """Random effects were normal and by subject, which is what the newer keys' absence means."""


UPGRADES = (_from_first, _from_second, _from_third, _from_fourth)
