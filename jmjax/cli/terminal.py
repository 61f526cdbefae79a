"""What reaches the terminal: plain text, and one message in place of a traceback."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from jmjax.errors import JmjaxError

# Every control character but tab and line feed, and those that reorder text on screen.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> str:
    """`text` with control characters spelt out: names come from other people's configs and tables."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def show(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(plain(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def note(text: str) -> None:
    show(text, sys.stderr)


@contextmanager
def errors_as_messages() -> Iterator[None]:
    """End with one message and status 1 on anything that the user can mend. Warnings are one line each."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
            yield
    except JmjaxError as error:
        message = str(error)
    except BrokenPipeError:
        raise  # Typer ends quietly, as `jmjax fit ... | head` should
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    except MemoryError:
        message = "There is not enough memory for this model and data."
    else:
        return
    note(f"Error: {message}")
    raise SystemExit(1)
