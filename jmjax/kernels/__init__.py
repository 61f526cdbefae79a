"""One subject's log density, on arrays only. Subjects run along the last axis of every array."""
