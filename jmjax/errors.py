"""The three errors that jmjax raises."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class JmjaxError(Exception):
    """Base of jmjax's errors. The message alone tells the user what to do."""


class ModelError(JmjaxError, ValueError):
    """The model, as written, has no meaning."""


class DataError(JmjaxError, ValueError):
    """The tables do not suit the model."""


class MissingColumnError(ModelError, DataError):
    """The model names a column that the tables lack. Either may be at fault."""


class FitError(JmjaxError, RuntimeError):
    """No trustworthy answer was reached.

    `parameters` lists the `(part, term)` pairs at fault; `partial` is the fit or posterior where it
    stopped, or None if there were no draws yet.
    """

    def __init__(self, message: str, parameters: Iterable[tuple[str, str]] = (), partial: Any = None) -> None:
        super().__init__(message)
        self.parameters = list(parameters)
        self.partial = partial


def unknown(kind: str, name: object, valid: Iterable[str]) -> str:
    """A message for a name that is not among the valid ones, offering the nearest."""
    choices = sorted(map(str, valid))
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(str(name).casefold()[:200], by_folded, n=1)
    hint = f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(choices[:30]) + (", ..." if len(choices) > 30 else "")
    return f"Unknown {kind} {name!r}.{hint} Choices: {listed or 'none'}."
