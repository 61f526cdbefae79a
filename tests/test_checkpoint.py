"""Long runs: stopping, going on to the same draws, and saying how long is left."""

import io
import os
import re
import signal
import sys

import cohorts
import numpy as np
import pytest

import jmjax as jm
from jmjax.infer.sampling import chains, checkpoint
from jmjax.runtime import checkpoint_file, progress
from jmjax.runtime.progress import OutOfTime, Progress

VISITS, SUBJECTS = cohorts.straight_lines(60, 0)
MODEL = cohorts.straight_line_model()


def sample(path=None, visits=VISITS, subjects=SUBJECTS, priors=None, **options):
    model = jm.JointModel.from_dict(MODEL | {"priors": priors})
    return model.sample(visits, subjects, **{"draws": 100, "chains": 2, "checkpoint": path} | options)


def assert_same(one, other):
    np.testing.assert_equal(one.draws, other.draws)
    np.testing.assert_equal(one.samples.statistics, other.samples.statistics)
    assert str(one) == str(other)


def die_while_saving(path):
    """Run in another process: the worst moment to be killed is with a new file written but not in place."""
    save = checkpoint.Checkpoint.save
    checkpoint_file.SECONDS_BETWEEN_SAVES, checkpoint_file.WRITING_SHARE = 0, np.inf

    def watched(self, run):
        if run.drawn >= 60:
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        save(self, run)

    checkpoint.Checkpoint.save = watched
    sample(path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "new" / "run.checkpoint"
    return path, sample(path, seed=5)


@pytest.fixture
def blocks(monkeypatch):
    """Lists the blocks of iterations that are run, and spends the budget after `blocks.allowed` of them."""

    class Blocks(list):
        allowed = np.inf

    seen, advance = Blocks(), chains.Chains._advance

    def counted(self, *arguments):
        if len(seen) >= seen.allowed:
            self._progress.max_time = 1e-9
        advance(self, *arguments)
        seen.append(self.run.iteration)

    monkeypatch.setattr(chains.Chains, "_advance", counted)
    return seen


@pytest.mark.parametrize("draws", [100, None])
def test_a_run_stopped_by_its_budget_again_and_again_gives_the_same_draws(tmp_path, blocks, draws):
    stops = 0
    while True:
        blocks.allowed = len(blocks) + 2 + 2 * stops
        try:
            resumed = sample(tmp_path / "run", seed=5, draws=draws)
            break
        except jm.FitError as error:
            assert "With checkpoint=" in str(error)
            assert error.partial is None or "NOT CONVERGED" in str(error.partial)
            stops += 1
    blocks.allowed = np.inf
    assert stops >= 2
    assert_same(resumed, sample(seed=5, draws=draws))


def test_a_finished_run_is_not_sampled_again(finished, blocks):
    path, posterior = finished
    assert_same(sample(path), posterior)
    assert not blocks
    assert sys.platform == "win32" or path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 6}, "seed=5"),
        ({"draws": 200}, "other draws="),
        ({"chains": 3}, "or chains="),
        ({"priors": {"death": {"x": "Normal(0, 1)"}}}, "another model"),
        ({"visits": VISITS[:-1]}, "other data"),
        ({"visits": VISITS.eval("y = y + (index == 0) / 100")}, "other data"),
        ({"subjects": SUBJECTS.eval("x = -x")}, "other data"),
        ({"subjects": SUBJECTS.eval("stop = stop + (id == 0) / 100")}, "other data"),
        ({"method": "laplace"}, "is for NUTS"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_left_alone(finished, change, cause):
    before = finished[0].read_bytes()
    with pytest.raises(jm.ModelError, match=cause):
        sample(finished[0], **change)
    assert finished[0].read_bytes() == before


def test_what_is_no_checkpoint_is_refused_and_left_alone(tmp_path, finished):
    whole, arrays, path = finished[0].read_bytes(), io.BytesIO(), tmp_path / "file"
    np.savez(arrays, x=np.ones(3))
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for content in (b"", b"id,y\n1,2\n", whole[: len(whole) // 2], bytes(flipped), arrays.getvalue()):
        path.write_bytes(content)
        with pytest.raises(jm.ModelError, match="not a readable checkpoint"):
            sample(path)
        assert path.read_bytes() == content
    for wrong, cause in ((tmp_path, "not a file"), (path / "run", "Cannot write"), (True, "a file's path")):
        with pytest.raises(jm.ModelError, match=cause):
            sample(wrong)
    assert os.listdir(tmp_path) == ["file"]


def test_a_full_disk_does_not_cost_the_run(tmp_path, finished, monkeypatch):
    def fill_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", fill_disk)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert_same(sample(tmp_path / "run", seed=5), finished[1])
    assert os.listdir(tmp_path) == []


def test_sampling_shows_the_time_left_on_one_line_that_fits(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    update = Progress.update
    monkeypatch.setattr(Progress, "update", lambda self, *a: setattr(self, "_due", 0) or update(self, *a))
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "_columns", lambda: 50)
    sample(seed=5, progress=True)
    shown = sys.stderr.getvalue()
    assert re.search(r"draws a chain, \d+ s, about \d+ s left", shown)
    assert "\n" not in shown and max(map(len, shown.split("\r"))) < 50


@pytest.mark.quick
def test_progress_outlives_its_stream_but_not_its_budget(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    meter = Progress(True)
    sys.stderr.close()
    meter.begin("sampling")
    meter.max_time = -1
    with pytest.raises(OutOfTime):
        meter.update()
