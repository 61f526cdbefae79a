"""What is drawn equals the tables, stays on the page, and leaves matplotlib as it was."""

import io
import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import jmjax as jm
from jmjax.plots import markers
from jmjax.results import diagnostic_plots

pytestmark = [pytest.mark.optimised(1), pytest.mark.filterwarnings("error")]

# Names that matplotlib would take for mathematics, or leave out of a legend.
DEATH, ARM = r"_death $\x^$", r"$\placebo_é$"
WINDOW = {"landmark": 3, "horizon": 8}
OPTIONS = {
    "patient": {"id": 2, "landmark": [3, 6]},
    "trajectories": {"by": "drug"},
    "mean_trajectory": {"by": "drug", "naive": False, "times": [0, 4, 8], "level": None},
    "mean_risk": {"at": {"drug": [ARM, "penicillamine"]}, "times": [8, 0, 4]},
    "calibration": WINDOW,
    "roc": WINDOW,
    "residuals": {},
    "survival": {"by": "drug"},
    "diagnostics": {},
}


@pytest.fixture(scope="module")
def tables():
    visits, subjects = jm.datasets.pbc()
    return visits, subjects.assign(drug=subjects["drug"].astype(str).replace("placebo", ARM))


@pytest.fixture(scope="module")
def fit(tables):
    model = jm.JointModel(
        markers={
            "bili": jm.Marker("log(bili) ~ year + (1 | id)"),
            "hepato": jm.Marker("hepato ~ year + (1 | id)", family="bernoulli"),
        },
        events={
            DEATH: jm.Event("Surv(years, status == 'dead') ~ drug + value(bili)", "exponential"),
            "transplant": jm.Event("Surv(years, status == 'transplant') ~ age", "exponential"),
        },
        time="year",
    )
    return model.fit(*tables)


@pytest.fixture(scope="module")
def posterior(tables):
    model = jm.JointModel(events={DEATH: jm.Event("Surv(years, status == 'dead') ~ age", "exponential")})
    return model.sample(tables[1], draws=100, seed=0)


@pytest.fixture(scope="module")
def figures(fit, tables):
    drawn = {kind: getattr(fit, f"plot_{kind}")(*tables, **options) for kind, options in OPTIONS.items()}
    return drawn | {"forest": fit.plot_forest("sd"), "baseline": fit.plot_baseline()}


def has_line(axes, x, y):
    wanted = np.column_stack([x, y])
    lines = (line.get_xydata() for line in axes.lines)
    return len(wanted) and any(line.shape == wanted.shape and np.allclose(line, wanted) for line in lines)


def has_band(axes, x, lower, upper):
    wanted = np.vstack([np.column_stack([x, lower]), np.column_stack([x, upper])])
    wanted = wanted[np.isfinite(wanted).all(1)]
    outlines = (np.vstack([path.vertices for path in band.get_paths()]) for band in axes.collections)
    return any(np.isclose(wanted[:, None], outline).all(2).any(1).all() for outline in outlines)


def has_curve(axes, rows, y="estimate"):
    rows = rows.sort_values("time")
    return has_line(axes, rows["time"], rows[y]) and has_band(
        axes, rows["time"], rows["lower"], rows["upper"]
    )


def titled(figure, title):
    return [axes for axes in figure.axes if axes.get_title() == title]


def test_a_patient_shows_the_visits_so_far_and_the_predictions(fit, tables, figures):
    visits, subjects = (table.query("id == 2") for table in tables)
    panels = np.reshape(figures["patient"].axes, (2, 3))
    for landmark, (bili, hepato, risk) in zip([3, 6], panels, strict=True):
        seen, asked = visits[visits["year"] <= landmark], {"landmark": landmark, "draws": 4096}
        assert has_line(bili, seen["year"], np.log(seen["bili"]))
        assert has_line(hepato, seen["year"], seen["hepato"])
        before, after = bili.lines[0].get_xdata(), risk.lines[0].get_xdata()
        assert (before[0], before[-1], after[0], after[-1]) == (
            0,
            landmark,
            landmark,
            tables[1]["years"].max(),
        )
        fitted = fit.predict_markers(visits, subjects, times=before, **asked)
        assert has_curve(bili, fitted.query("marker == 'bili'"))
        assert has_curve(hepato, fitted.query("marker == 'hepato'"))
        for _, rows in fit.predict_risk(visits, subjects, times=after, **asked).groupby("event"):
            assert has_curve(risk, rows, "risk")


def test_a_new_patient_needs_no_id_outcome_or_visits(fit, tables):
    visits, subjects = (table.query("id == 2") for table in tables)
    subjects = subjects.drop(columns=["years", "status"])
    bili, _, risk = fit.plot_patient(visits, subjects, within=2, back_transform=True).axes
    assert has_line(bili, visits["year"], visits["bili"])
    assert bili.get_ylabel() == "bili"
    assert risk.get_xlim()[1] == pytest.approx(visits["year"].max() + 2)
    bili, _, risk = fit.plot_patient(None, subjects, horizon=5).axes
    assert len(bili.lines[1].get_xdata()) == 0
    assert risk.lines[0].get_xdata()[[0, -1]].tolist() == [0, 5]


def test_trajectories_are_split_by_outcome(fit, tables):
    visits, subjects = tables
    figure = fit.plot_trajectories(visits, subjects, markers="bili")
    assert [axes.get_title() for axes in figure.axes] == [
        "No event (n = 143)",
        f"{DEATH} (n = 140)",
        "transplant (n = 29)",
    ]
    own = visits[visits["id"].isin(subjects["id"][subjects["status"] == "transplant"])]
    drawn = np.vstack(figure.axes[2].collections[0].get_segments())
    np.testing.assert_allclose(drawn, np.column_stack([own["year"], np.log(own["bili"])]))


@pytest.mark.quick
def test_bins_keep_ties_whole():
    x = np.repeat([0.0, 1, 2, 3], [100, 2, 40, 40])
    means = markers.binned(pd.DataFrame({"t": x, "value": 2 * x}), "t", "value")
    np.testing.assert_allclose(means[["x", "y"]], [[0, 0], [82 / 42, 164 / 42], [3, 6]])


def test_the_forest_shows_the_hazard_ratios(fit, figures):
    table, (axes,) = fit.hazard_ratios("sd"), figures["forest"].axes
    intervals, points = axes.collections
    np.testing.assert_allclose(points.get_offsets()[:, 0], table["hazard_ratio"])
    np.testing.assert_allclose(np.array(intervals.get_segments())[..., 0], table[["lower", "upper"]])
    names = dict(zip(axes.get_yticks(), (label.get_text() for label in axes.get_yticklabels()), strict=True))
    assert [names[y].partition(",")[0] for y in points.get_offsets()[:, 1]] == table["term"].tolist()


def test_curves_equal_their_tables(fit, tables, figures):
    for event, rows in fit.baseline_hazard().groupby("event"):
        assert has_curve(*titled(figures["baseline"], event), rows)
    for (event, _), rows in fit.mean_risk(*tables, **OPTIONS["mean_risk"]).groupby(["event", "drug"]):
        assert has_curve(*titled(figures["mean_risk"], event), rows)
    panels = dict(zip(["bili", "hepato"], figures["mean_trajectory"].axes, strict=True))
    for key, rows in fit.mean_trajectory(*tables, **OPTIONS["mean_trajectory"]).groupby(
        ["marker", "curve", "drug"]
    ):
        assert has_line(panels[key[0]], rows["time"], rows["estimate"])
    for (event, _), rows in fit.survival_check(*tables, by="drug").groupby(["event", "drug"]):
        (axes,) = titled(figures["survival"], event)
        assert has_curve(axes, rows, "observed")
        assert has_line(axes, rows["time"], rows["expected"])


def test_scores_equal_their_tables(fit, tables, figures):
    for (event, _), rows in fit.calibration(*tables, **WINDOW).groupby(["event", "model"]):
        (axes,) = titled(figures["calibration"], f"{event}, from 3 to 8")
        assert has_line(axes, rows["predicted"], rows["observed"])
        assert has_band(axes, rows["predicted"], rows["lower"], rows["upper"])
    areas = fit.score(*tables, **WINDOW).query("metric == 'auc'").set_index(["event", "model"])["estimate"]
    for (event, model), rows in fit.roc(*tables, **WINDOW).groupby(["event", "model"]):
        (axes,) = titled(figures["roc"], f"{event}, from 3 to 8")
        assert has_line(axes, 1 - rows["specificity"], rows["sensitivity"])
        assert f"AUC {areas[event, model]:.3f}" in [text.get_text() for text in axes.texts]


def test_residuals_equal_their_tables(fit, tables, figures):
    from scipy import stats

    rows = fit.marker_residuals(*tables).query("marker == 'bili'")
    for axes, x in zip(titled(figures["residuals"], "bili"), ["time", "left_out"], strict=False):
        drawn = set(map(tuple, axes.lines[0].get_xydata()))
        assert drawn <= set(zip(rows[x], rows["standardised"], strict=True))
        assert {y for _, y in drawn} >= set(rows["standardised"].agg(["min", "max"]))
    assert len(titled(figures["residuals"], "hepato")) == 2

    rows = fit.event_residuals(*tables).query("event == 'transplant'")
    survival = stats.ecdf(stats.CensoredData.right_censored(rows["cox_snell"], rows["status"] == 0)).sf
    observed, model = (line.get_xydata().T for line in titled(figures["residuals"], "transplant")[0].lines)
    np.testing.assert_allclose(observed[1], survival.evaluate(observed[0]))
    np.testing.assert_allclose(model[1], np.exp(-model[0]))


def test_a_posterior_is_checked_and_shows_its_chains(posterior, tables):
    (axes,) = posterior.plot_traces(terms="age").axes
    np.testing.assert_array_equal([line.get_ydata() for line in axes.lines], posterior.draws[DEATH]["age"])
    page = posterior.plot_diagnostics(tables[1])
    assert len(titled(page, DEATH)) == 3
    assert titled(page, f"{DEATH}: age")
    own, subjects = posterior.parameters[DEATH], tables[1]
    accrued = np.exp(own["Intercept"] + own["age"] * subjects["age"]) * subjects["years"]
    np.testing.assert_allclose(posterior.event_residuals(subjects)["cox_snell"], accrued)
    assert posterior.plot_patient(subjects=subjects, id="2").axes[0].get_xlabel() == "years"


def test_a_large_cohort_is_sampled_for_the_page_and_says_so(fit, tables, monkeypatch):
    monkeypatch.setattr(diagnostic_plots, "PAGE_SUBJECTS", 200)
    pages = [fit.plot_diagnostics(*(t.sample(frac=1, random_state=k) for t in tables)) for k in range(2)]
    assert pages[0].subfigs[1].get_suptitle() == "Events, in 200 of 312 subjects"
    first, second = (titled(page, DEATH)[0].lines[0].get_xydata() for page in pages)
    assert len(first) <= 201
    np.testing.assert_allclose(first, second)


@pytest.mark.parametrize("kind", [*OPTIONS, "forest", "baseline"])
def test_figures_are_labelled_and_nothing_is_cut_off(figures, kind):
    figure = figures[kind]
    assert isinstance(figure, Figure)
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert all(axes.get_xlabel() for axes in figure.axes) or kind == "patient"
    inside, box = figure.bbox_inches.padded(0.01), figure.get_tightbbox()
    assert inside.contains(*box.min) and inside.contains(*box.max)
    named = [text for text in figure.findobj(Text) if "$" in text.get_text()]
    assert named and not any(text.get_parse_math() for text in named)


def test_names_are_written_as_given(figures):
    image = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figures["survival"].savefig(image, format="svg")
    assert f">{DEATH}<" in image.getvalue()
    assert f">drug = {ARM}<" in image.getvalue()


def test_plotting_needs_no_display_and_changes_nothing_global():
    program = """
import io, sys
import jmjax as jm
fit = jm.JointModel(events={"death": jm.Event("Surv(years, status == 'dead') ~ age", "exponential")}).fit(
    jm.datasets.pbc()[1]
)
assert "matplotlib" not in sys.modules
import matplotlib
before = repr(dict.items(matplotlib.rcParams))
fit.plot_forest().savefig(io.BytesIO())
assert repr(dict.items(matplotlib.rcParams)) == before and "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_bad_requests_are_refused(fit, posterior, tables):
    for kind, options in OPTIONS.items():
        with pytest.raises(jm.ModelError, match="argument 'colour'"):
            getattr(fit, f"plot_{kind}")(*tables, **options, colour="red")
    for options, message in (
        ({}, "312 subjects. Choose one"),
        ({"id": 999}, "no subject has the id 999"),
        ({"id": [1, 2]}, "one subject's id"),
        ({"id": 1, "landmark": 5}, "terminal event by the landmark"),
        ({"id": 2, "landmark": 5, "horizon": 4}, "must be after the landmark"),
        ({"id": 2, "horizon": 12, "within": 2}, "Give one number"),
        ({"id": 2, "landmark": range(13)}, "takes up to 12"),
        ({"id": 2, "markers": "bily"}, "Did you mean 'bili'"),
    ):
        with pytest.raises(ValueError, match=message):
            fit.plot_patient(*tables, **options)
    for call, message in (
        (fit.plot_patient, "Pass the tables"),
        (fit.plot_diagnostics, "Pass the tables"),
        (fit.plot_traces, "Only a posterior"),
        (lambda: posterior.plot_traces(terms="aeg"), "Unknown term"),
        (lambda: posterior.plot_trajectories(*tables), "no markers"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
