from pathlib import Path

import pytest

import jmjax as jm


@pytest.fixture
def pbc():
    return jm.datasets.pbc()


@pytest.fixture(scope="session")
def shared():
    """The folder of real cohorts and other software's results, which is not part of the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "reference").is_dir():
        pytest.skip("the reference results are absent")
    return folder
