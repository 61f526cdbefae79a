"""Any description in a saved file gives a result or one of our own errors."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import jmjax as jm
from jmjax.results.storage.archive import VERSION

SAVED = sorted((Path(__file__).parent / "saved" / f"format-{VERSION}").glob("*.jmjax"))
VALUES = [None, True, 0, -1, 3, 10**30, 0.5, -1e300, "", "x", "nan", [], [0], ["x"], [[]], {}, {"x": 1}]


def places(tree):
    """Each container in a description, with each of its keys."""
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("saved", SAVED, ids=lambda path: path.stem)
def test_a_changed_value_gives_a_result_or_our_own_error(saved, tmp_path):
    with zipfile.ZipFile(saved) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    description, rng = json.loads(members["jmjax.json"]), np.random.default_rng(0)
    every, refused = list(places(description)), 0
    for place, value in rng.integers([len(every), len(VALUES)], size=(150, 2)):
        owner, key = every[place]
        before, owner[key] = owner[key], VALUES[value]
        with zipfile.ZipFile(tmp_path / "changed.jmjax", "w") as archive:
            for name, content in (members | {"jmjax.json": json.dumps(description)}).items():
                archive.writestr(name, content)
        try:
            assert str(jm.load(tmp_path / "changed.jmjax"))
        except jm.DataError:
            refused += 1
        except Exception as error:
            error.add_note(f"{key} = {VALUES[value]!r}, for {before!r}")
            raise
        owner[key] = before
    assert 75 < refused < 150
