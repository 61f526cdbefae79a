"""Longer checks on the cases of `tests/test_checks.py`."""

import pandas as pd
import pytest
from test_checks import by_event, by_marker, largest_z, tables, truth, z_score

from jmjax.predict import checking

__all__ = ["by_event", "by_marker", "tables", "truth"]


def test_wrong_models_show(truth, tables):
    tables = [table.query("id < 1500") for table in tables]
    unlinked = truth.but("death", **{"value(y)": 0.0, "Intercept": -2.2})
    rows = unlinked.event_residuals(*tables).query("event == 'death'")
    first = tables[0].query("t == 0").set_index("id")["y"]
    assert z_score(rows[first[rows["id"]].to_numpy() > 0.5], "martingale") > 5
    steep = truth.but("death", **{"value(y)": 1.6, "Intercept": -3.2})
    assert largest_z(steep.event_residuals(*tables).query("event == 'death'")) > 4

    curves = truth.but("death", x=0.0).survival_check(*tables, times=4, by="high").query("event == 'death'")
    assert not curves["expected"].between(curves["lower"], curves["upper"]).any()
    rows = truth.but("y", t=0.0).marker_residuals(*tables).query("marker == 'y' and time > 2")
    assert z_score(rows, "standardised") > 10


def test_numbers_do_not_depend_on_row_order_ids_or_blocks(truth, tables, by_event, by_marker, monkeypatch):
    monkeypatch.setattr(checking, "CELLS_AT_ONCE", 2**16)
    visits, subjects = (
        table.query("id < 1000")
        .sample(frac=1, random_state=0)
        .assign(id=lambda t: t["id"].map("{:05}".format))
        for table in tables
    )
    for found, whole, keys in (
        (truth.event_residuals(visits, subjects), by_event, ["id", "event"]),
        (truth.marker_residuals(visits, subjects), by_marker, ["id", "marker", "time"]),
    ):
        found = found.astype({"id": int}).set_index(keys).sort_index()
        pd.testing.assert_frame_equal(found, whole.query("id < 1000").set_index(keys).sort_index(), atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"by": "high"}, {"landmark": 1.0}])
def test_the_true_model_follows_aalen_johansen(truth, tables, options):
    curves = truth.survival_check(*tables, times=[2, 3, 4.5], level=0.997, **options)
    assert len(curves) == 9 * (1 + ("by" in options))
    assert curves["expected"].between(curves["lower"], curves["upper"]).all()
