"""A digest of the code that this process runs, for what it leaves to later ones."""

from __future__ import annotations

import hashlib
import os
import sys
from dataclasses import dataclass
from glob import escape, glob
from importlib.util import find_spec
from pathlib import Path

# Those whose code is traced.
LIBRARIES = ("jax", "jaxlib", "equinox", "numpy", "numpyro", "blackjax", "diffrax")


@dataclass(frozen=True)
class Installation:
    # Each installed package's record, whose name has its version.
    records: frozenset[Path]
    digest: bytes

    @classmethod
    def of(cls, package: Path) -> "Installation":
        """The package's own files count by their size and date, as in Python's cache of bytecode."""
        records = sorted(own.absolute() for folder in sys.path for own in Path(folder).glob("*.dist-info"))
        places = [spec.origin for spec in map(find_spec, LIBRARIES) if spec]
        sources = {path: os.stat(path) for path in glob(f"{escape(str(package))}/**/*.py", recursive=True)}
        stamps = sorted((path, own.st_size, own.st_mtime_ns) for path, own in sources.items())
        text = repr((sys.version, records, places, stamps))
        return cls(frozenset(records), hashlib.sha256(text.encode()).digest())

    def is_loaded(self) -> bool:
        """Not if a library in use is a checkout, which may be edited, or was upgraded after its import."""
        loaded = (vars(sys.modules[name]) for name in LIBRARIES if name in sys.modules)
        return all(
            Path(own["__file__"]).parents[1] / f"{own['__name__']}-{own.get('__version__')}.dist-info"
            in self.records
            for own in loaded
        )


# Read with jmjax's code, since an upgrade may replace the files while it runs.
INSTALLED = Installation.of(Path(__file__).parents[1])
