"""A fit that was stopped goes on from its checkpoint."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jmjax as jm
from jmjax.cli.commands import app
from jmjax.infer.likelihood import Likelihood
from jmjax.infer.resuming import Stage
from jmjax.runtime import checkpoint_file
from jmjax.runtime.progress import OutOfTime

pytestmark = pytest.mark.optimised

VISITS, SUBJECTS = jm.datasets.pbc()
MARKERS = {"bili": jm.Marker("log(bili) ~ year + (year | id)")}
DEATH = "Surv(years, status == 'dead') ~ age + drug + value(bili)"
MODEL = jm.JointModel(MARKERS, {"death": jm.Event(DEATH)}, time="year")
LASSO = jm.JointModel(
    MARKERS, {"death": jm.Event(DEATH)}, time="year", priors={"death": {"age + drug*": "Lasso"}}
)


class Passes:
    """Counts the passes over the data, and calls `at_limit` before the one past `limit`."""

    def __init__(self, monkeypatch):
        self.count, self.limit, self.at_limit = 0, np.inf, self.run_out
        gather = Likelihood._gather

        def counted(*arguments):
            if self.count == self.limit:
                self.at_limit()
            self.count += 1
            return gather(*arguments)

        monkeypatch.setattr(Likelihood, "_gather", counted)

    def run_out(self):
        raise OutOfTime

    def fit(self, model, limit=np.inf, tables=(VISITS, SUBJECTS), **options):
        self.count, self.limit = 0, limit
        return model.fit(*tables, **options)


def assert_same(one, other):
    pd.testing.assert_frame_equal(one.summary(), other.summary(), rtol=1e-6, atol=1e-9)
    assert one.log_likelihood == pytest.approx(other.log_likelihood, abs=1e-7)


@pytest.mark.parametrize("model", [MODEL, LASSO], ids=["likelihood", "lasso"])
def test_a_fit_goes_on_from_any_stage(model, tmp_path, monkeypatch):
    passes = Passes(monkeypatch)
    whole, total = passes.fit(model), passes.count
    size = whole.design.layout.size
    for limit in (1, 10, total // 2, total - size, total - size // 2):
        path = tmp_path / str(limit)
        with pytest.raises(jm.FitError, match="goes on from here"):
            passes.fit(model, limit, checkpoint=path)
        resumed = passes.fit(model, checkpoint=path)
        gaps = (resumed.summary()["estimate"] - whole.summary()["estimate"]) / whole.summary()["std_error"]
        assert gaps.abs().max() < 0.02
    # The last stop was in the middle of differencing, and only the gradient at the centre is taken again.
    assert_same(resumed, whole)
    assert passes.count <= total - limit + 4
    assert_same(passes.fit(model, checkpoint=path), whole)
    assert passes.count < size // 2
    assert path.stat().st_mode & 0o077 == 0


def test_a_killed_fit_leaves_a_file_that_serves_any_order_of_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_file, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(checkpoint_file, "WRITING_SHARE", np.inf)
    passes = Passes(monkeypatch)
    whole, total = passes.fit(MODEL), passes.count
    passes.at_limit = lambda: shutil.copy(tmp_path / "run", tmp_path / "as left")
    assert_same(passes.fit(MODEL, total - 12, checkpoint=tmp_path / "run"), whole)
    shuffled = [
        table.sample(frac=1, random_state=0).assign(id=lambda t: t["id"] + 7) for table in (VISITS, SUBJECTS)
    ]
    assert_same(passes.fit(MODEL, tables=shuffled, checkpoint=tmp_path / "as left"), whole)
    assert passes.count <= 16
    assert sorted(os.listdir(tmp_path)) == ["as left", "run"]


def test_another_file_is_refused_and_left_alone(tmp_path):
    path, notes = tmp_path / "run", tmp_path / "notes.txt"
    notes.write_text("mine")
    with pytest.raises(jm.FitError, match="budget"):
        MODEL.fit(VISITS, SUBJECTS, checkpoint=path, max_time=1e-9)
    before = path.read_bytes()
    older = SUBJECTS.assign(age=SUBJECTS["age"] + (SUBJECTS.index == 5))
    for call in (
        lambda: MODEL.fit(VISITS, older, checkpoint=path),
        lambda: LASSO.fit(VISITS, SUBJECTS, checkpoint=path),
        lambda: MODEL.fit(VISITS, SUBJECTS, checkpoint=path, integration=7),
        lambda: MODEL.sample(VISITS, SUBJECTS, checkpoint=path),
    ):
        with pytest.raises(jm.ModelError, match="is a checkpoint of another model"):
            call()
    for options, cause in (
        ({"checkpoint": notes}, "not a readable checkpoint"),
        ({"checkpoint": tmp_path}, "is not a file"),
        ({"checkpoint": 3}, "must be a file's path"),
        ({"checkpoint": path, "method": "two_stage"}, "is for the joint fit"),
    ):
        with pytest.raises(jm.ModelError, match=cause):
            MODEL.fit(VISITS, SUBJECTS, **options)
    assert (path.read_bytes(), notes.read_text()) == (before, "mine")


def test_a_config_names_the_checkpoint_beside_itself(tmp_path):
    (tmp_path / "model.toml").write_text(
        f"""time = "year"
        [data]
        example = "pbc"
        [markers.bili]
        formula = "{MARKERS["bili"].formula}"
        [events.death]
        formula = "{DEATH}"
        [fit]
        checkpoint = "run"
        """
    )
    for more, name in (([], "run"), (["--checkpoint", str(tmp_path / "other")], "other")):
        assert CliRunner().invoke(app, ["fit", str(tmp_path / "model.toml"), *more]).exit_code == 0
        assert np.load(tmp_path / name)["stage"] == Stage.FINISHING
