"""Statistical checks that take too long for the tests, whose cases they share: `pytest benchmarks/checks`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))

from tests.conftest import kept_traces, pbc, shared

__all__ = ["kept_traces", "pbc", "shared"]
