"""What a saved file says of the fitted cohort: totals, and the fingerprints that `compare` checks."""

from __future__ import annotations

from typing import Any

from jmjax.results.counts import Counts, EventCount
from jmjax.results.storage.forms import require
from jmjax.spec.model import ModelSpec

# With fewer subjects, their rows could be found by trying values until a fingerprint matches.
LEAST_TO_FINGERPRINT = 50

FORM = {
    "subjects": int,
    "late_entrants": int,
    "markers": {str: {"measurements": int, "subjects": int}},
    "events": {str: {"events": int, "time_at_risk": float, "subjects": int, "in_intervals": int}},
    "dropped": {str: int},
    "fingerprints": ({"outcomes": {str: str}, "pairing": str, "columns": {str: str}}, None),
}


def describe(counts: Counts) -> dict[str, Any]:
    fingerprints = {
        "outcomes": {name: f"{digest:x}" for name, digest in counts.outcomes.items()},
        "pairing": f"{counts.pairing:x}",
        "columns": {name: f"{digest:x}" for name, digest in sorted(counts.columns.items())},
    }
    return {
        "subjects": counts.subjects,
        "late_entrants": counts.late_entrants,
        "markers": {name: {"measurements": n, "subjects": m} for name, (n, m) in counts.markers.items()},
        "events": {name: own._asdict() for name, own in counts.events.items()},
        "dropped": counts.dropped,
        "fingerprints": fingerprints if counts.outcomes and counts.subjects >= LEAST_TO_FINGERPRINT else None,
    }


def rebuild(saved: dict[str, Any], spec: ModelSpec) -> Counts:
    require(saved["subjects"], "it has no subjects")
    same_parts = [*saved["markers"], *saved["events"]] == [*spec.markers, *spec.events]
    require(same_parts, "the cohort's markers and events are not the model's")
    fingerprints = saved["fingerprints"] or {"outcomes": {}, "pairing": "0", "columns": {}}
    return Counts(
        subjects=saved["subjects"],
        late_entrants=saved["late_entrants"],
        markers={name: (own["measurements"], own["subjects"]) for name, own in saved["markers"].items()},
        events={name: EventCount(**own) for name, own in saved["events"].items()},
        dropped=saved["dropped"],
        outcomes={name: int(text, 16) for name, text in fingerprints["outcomes"].items()},
        pairing=int(fingerprints["pairing"], 16),
        columns={name: int(text, 16) for name, text in fingerprints["columns"].items()},
    )
