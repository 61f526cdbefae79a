"""The commands that take a saved fit: predict, score and plot."""

import io
import os
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from test_cli import PBC, assert_refused, jmjax

import jmjax as jm
from jmjax.cli import applying
from jmjax.cli.arguments import PLOTS
from jmjax.cli.config import read_config

TABLES = ("--visits", "visits.csv", "--subjects", "subjects.csv")
POSTERIOR = Path(__file__).with_name("saved") / "format-1" / "posterior.jmjax"


@pytest.fixture(scope="module")
def fit():
    return read_config(PBC).model.fit(*jm.datasets.pbc())


@pytest.fixture(autouse=True)
def folder(fit, pbc, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit.save("results/fit.jmjax")
    write(*pbc)
    return tmp_path


def write(visits, subjects):
    visits.to_csv("visits.csv", index=False)
    subjects.to_csv("subjects.csv", index=False)


def printed(*arguments, **options):
    result = jmjax(*arguments)
    assert (result.exit_code, result.stderr) == (0, "")
    return pd.read_csv(io.StringIO(result.stdout), **options)


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ("--landmark 3 --times 5,8", {"landmark": 3, "times": [5, 8]}),
        ("--within 1 --level none", {"within": 1, "level": None}),
        (
            "--landmark 1 --landmark 2.5 --within 2 --level 0.5",
            {"landmark": [1, 2.5], "within": 2, "level": 0.5},
        ),
    ],
)
def test_predict_prints_what_python_gives(fit, pbc, options, arguments):
    assert_frame_equal(
        printed("predict", "results", *TABLES, *options.split()), fit.predict_risk(*pbc, **arguments)
    )


def test_markers_are_predicted_into_parquet(fit, pbc):
    options = ("--markers", "all", "--within", 1, "--measurement", "--back-transform")
    result = jmjax("predict", "results/fit.jmjax", *TABLES, *options, "--out", "new/p.parquet")
    assert (result.exit_code, result.output, os.listdir("new")) == (0, "", ["p.parquet"])
    expected = fit.predict_markers(*pbc, within=1, measurement=True, back_transform=True)
    assert_frame_equal(pd.read_parquet("new/p.parquet"), expected)


def test_new_patients_need_no_outcomes_and_no_visits_and_keep_their_ids(fit):
    subjects = pd.DataFrame({"id": ["007", "7", "=1+1"], "age": 50, "drug": "placebo", "seen at": [1, 2, 3]})
    subjects.to_csv("subjects.csv", index=False)
    options = ("--subjects", "subjects.csv", "--landmark", "seen at", "--times", 5)
    expected = fit.predict_risk(subjects=subjects, landmark="seen at", times=5)
    assert_frame_equal(printed("predict", "results", *options), expected.replace("=1+1", "'=1+1"))
    Path("visits.csv").write_text("id,year,bili\n")
    assert printed("predict", "results", *options, *TABLES[:2])["risk"].tolist() == pytest.approx(
        expected["risk"]
    )


def test_categories_that_a_text_file_cannot_mark_are_read_as_fitted(pbc):
    subjects = pbc[1].assign(
        site=pd.Categorical(np.resize(["01", "2", "x"], 312)), band=pd.cut(pbc[1]["age"], [0, 50, 100])
    )
    model = jm.JointModel(
        events={"death": jm.Event("Surv(years, status == 'dead') ~ site + band", "exponential")}
    )
    fit, new = model.fit(subjects=subjects), subjects[subjects["site"] != "x"]
    fit.save("sites")
    new.to_csv("subjects.csv", index=False)
    found = printed("predict", "sites", "--subjects", "subjects.csv", "--times", 5)
    assert_frame_equal(found, fit.predict_risk(subjects=new, times=5))


def test_score_writes_what_python_gives(fit, pbc):
    assert (
        jmjax("score", "results", *TABLES, "--landmark", 3, "--horizon", 8, "--out", "s.csv").exit_code == 0
    )
    assert_frame_equal(pd.read_csv("s.csv"), fit.score(*pbc, landmark=3, horizon=8))


def test_a_config_gives_the_tables_and_options_that_the_command_line_does_not(fit, pbc):
    jmjax("init")
    config = ("results", "--config", "jmjax.toml")
    assert_frame_equal(printed("predict", *config), fit.predict_risk(*pbc, within=[2, 5]))
    assert_frame_equal(printed("score", *config, "--within", 2), fit.score(*pbc, landmark=3, within=2))
    Path("jmjax.toml").write_text("[predict]\nwithin = 1\nmarkers = 'bili'\nlevel = 'none'")
    expected = fit.predict_markers(*pbc, times=4, level=None)
    assert_frame_equal(printed("predict", *config, *TABLES, "--times", 4), expected)


def test_a_terminal_gets_the_first_rows_aligned(fit, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    applying.Job(fit, {}, {}, None).emit(pd.DataFrame({"id": ["\x1b[2J"] * 1000, "risk": 1 / 3}))
    out, error = capsys.readouterr()
    assert out.splitlines() == ["     id    risk", *[r"\x1b[2J 0.33333"] * 200]
    assert "200 of 1,000 rows" in error


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ("--id 2 --landmark 2,5 --back-transform", {"id": "2", "landmark": [2, 5], "back_transform": True}),
        ("--kind mean-risk --at age=50,70 --at drug=placebo", {"at": {"age": [50, 70], "drug": ["placebo"]}}),
        ("--kind survival --by sex --times 1,2", {"by": "sex", "times": [1, 2]}),
        ("--kind calibration --landmark 3 --within 5 --groups 4", {"landmark": 3, "within": 5, "groups": 4}),
    ],
)
def test_plot_passes_its_options_and_columns_on(fit, pbc, monkeypatch, options, call):
    from matplotlib.figure import Figure

    def record(self, visits, subjects, **arguments):
        assert arguments == call and (len(visits), len(subjects)) == tuple(map(len, pbc))
        assert ("sex" in subjects) == ("by" in call)
        return Figure()

    kind = re.match(r"--kind (\S+)|", options)[1] or "patient"
    monkeypatch.setattr(jm.Fit, f"plot_{kind.replace('-', '_')}", record)
    assert jmjax("plot", "results", *TABLES, *options.split(), "--out", "figure.png").exit_code == 0


def test_every_figure_is_a_kind_of_plot():
    assert {f"plot_{kind.replace('-', '_')}" for kind in PLOTS} == {
        n for n in dir(jm.Fit) if n.startswith("plot_")
    }


@pytest.mark.parametrize(
    ("arguments", "name", "start"),
    [
        (("results", *TABLES, "--id", 2), "patient.PNG", b"\x89PNG"),
        (("results", "--kind", "forest", "--per", "sd"), "forest.svg", b"<?xml"),
        ((POSTERIOR, "--kind", "traces", "--terms", "shape"), "traces.pdf", b"%PDF"),
    ],
)
def test_plot_writes_the_format_that_the_name_says(arguments, name, start):
    assert jmjax("plot", *arguments, "--out", name).exit_code == 0
    assert Path(name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("predict results T", "Say when to predict for"),
        ("predict results --times 5", "Give the tables"),
        ("predict results T --times 5y", "--times takes numbers"),
        ("predict results T --times 5 --within 1", "Give either"),
        ("predict results T --times nan", "must be a number"),
        ("predict results T --times 5 --level 95", "between 0 and 1"),
        ("predict results T --times 5 --landmark yeer", "Did you mean 'year'"),
        ("predict results T --times 5 --markers billi", "Did you mean 'bili'"),
        ("predict results T --times 5 --measurement", "is for markers"),
        ("predict results --visits visits.csv --times 5", "Unknown column 'age'"),
        ("predict visits.csv T --times 5", "is not a saved fit"),
        ("predict . T --times 5", "fit.jmjax does not exist"),
        ("predict results T --times 5 --out results/../visits.csv", "would overwrite the input"),
        ("predict results T --times 5 --out risks.xlsx", "ends in .csv or .parquet"),
        ("predict results T --times 5 --out visits.csv/risks.csv", "Cannot write in"),
        ("score results T --horizon 5", "Say which window"),
        ("plot results T --kind forrest --out a.png", "Did you mean 'forest'"),
        ("plot results --kind forest --by sex --out a.png", "has no --by. It takes --per"),
        ("plot results T --kind mean-risk --at age --out a.png", "a column and its values"),
        ("plot results T --id 999 --out a.png", "no subject has the id"),
    ],
)
def test_a_bad_command_gives_one_message_and_writes_nothing(command, cause):
    assert_refused(jmjax(*command.replace("T", " ".join(TABLES)).split()), cause)
    assert sorted(os.listdir()) == ["results", "subjects.csv", "visits.csv"]


def test_a_full_disk_leaves_the_earlier_predictions_whole(monkeypatch):
    def fill_disk(frame):
        yield "id\n"
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("jmjax.cli.files.csv_blocks", fill_disk)
    Path("results/risks.csv").write_text("earlier")
    result = jmjax("predict", "results", *TABLES, "--within", 1, "--out", "results/risks.csv")
    assert_refused(result, "risks.csv: No space left")
    assert sorted(os.listdir("results")) == ["fit.jmjax", "risks.csv"]
    assert Path("results/risks.csv").read_text() == "earlier"
