"""A sampler that is killed while it saves."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from test_checkpoint import assert_same, blocks, finished, sample

__all__ = ["blocks", "finished"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_run_that_is_killed_goes_on_to_the_same_draws(tmp_path, finished, blocks):
    path = tmp_path / "run"
    code = f"import test_checkpoint; test_checkpoint.die_while_saving({str(path)!r})"
    ended = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2] / "tests", timeout=300)
    assert ended.returncode == -signal.SIGKILL
    resumed = sample(path)
    assert len(blocks) <= 3 and os.listdir(tmp_path) == ["run"]
    assert_same(resumed, sample(seed=resumed.seed))
