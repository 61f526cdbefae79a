"""Finding a table's header, and the model's columns in it."""

from __future__ import annotations

from collections.abc import Sequence

from jmjax.data.cells import name_key
from jmjax.errors import DataError

MAX_HEADER_ROW = 100


def likeness(cells: Sequence[str], wanted: set[str]) -> int:
    """How many of the wanted columns a row names."""
    return len({*map(name_key, wanted)}.intersection(map(name_key, cells)))


def match_columns(header: Sequence[str], wanted: set[str]) -> dict[str, int]:
    """The position of each wanted name, in the file's order. An exact spelling wins over a loose one."""
    exact = [name.strip() for name in header]
    loose = [None if name in wanted else name_key(name) for name in exact]
    positions = {}
    for name in sorted(wanted):
        key = name_key(name)
        found = [i for i, cell in enumerate(exact) if cell == name]
        found = found or [i for i, cell in enumerate(loose) if cell == key]
        if len(found) > 1:
            raise DataError(
                f"Columns {found[0] + 1} and {found[1] + 1} are both named {name!r}. Rename or remove one."
            )
        if found:
            positions[name] = found[0]
    return dict(sorted(positions.items(), key=lambda item: item[1]))
