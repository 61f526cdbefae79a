"""What is refused of curves with serial processes, and of a marker that reads curves."""

import pytest

import jmjax as jm

MODEL = jm.JointModel(
    {
        "z": jm.Marker("z ~ x + value(y) + x:value(y) + value(w)"),
        "y": jm.Marker(
            "y ~ 5 * exp(-rate * t)", formulas={"rate": "~ (1 | id)"}, links={"rate": "log"}, serial="iou"
        ),
        "w": jm.Marker(
            "w ~ t / (half + t)",
            formulas={"half": "~ 1"},
            links={"half": "log"},
            serial="brownian",
            shared=True,
            grid=[1, 6],
        ),
    },
    {"death": jm.Event("Surv(entry, stop, dead) ~ slope(y) + change(z)", "exponential")},
    time="t",
)


@pytest.mark.parametrize(
    ("reader", "options", "message"),
    [
        ({"formula": "z ~ 1", "formulas": {"sigma": "~ value(y)"}}, {}, "Only the main formula"),
        ({"formula": "z ~ value(y)"}, {"residual_correlation": [["z", "v"]]}, "'z' is not linear"),
        ({"formula": "z ~ 1"}, {"residual_correlation": True}, "'y' is not linear"),
    ],
)
def test_what_a_curve_cannot_join_is_refused(reader, options, message):
    markers = {"y": MODEL.spec.markers["y"], "z": jm.Marker(**reader), "v": jm.Marker("v ~ 1")}
    with pytest.raises(jm.ModelError, match=message):
        jm.JointModel(markers, time="t", **options)
