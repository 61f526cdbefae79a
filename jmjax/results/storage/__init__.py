"""Saved fits. docs/saving.md describes the format, which every later release must go on reading."""

from __future__ import annotations

import os
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jmjax.errors import ModelError
from jmjax.results.fit import Fit
from jmjax.results.posterior import Posterior
from jmjax.results.storage import archive, centres, cohort, design, fit, posterior
from jmjax.results.storage.forms import conform


def save(result: Any, path: str | os.PathLike[str]) -> None:
    kind, section = ("fit", fit) if isinstance(result, Fit) else ("posterior", posterior)
    own, arrays = section.describe(result)
    of_centres, more = centres.describe(result.design)
    description = {
        "written_by": f"jmjax {version('jmjax')}",
        **design.describe(result.design, result.counts.subjects),
        "cohort": cohort.describe(result.counts),
        **of_centres,
        kind: own,
    }
    archive.write(_as_path(path), description, arrays | more)


def load(path: str | os.PathLike[str]) -> Fit | Posterior:
    """The fit or posterior that `save` wrote. Nothing in it is run. One that did not converge warns.

    Raises:
        DataError: the file is absent, damaged, past the size limit, or in a newer format.
    """
    with archive.opened(_as_path(path)) as (description, arrays):
        kind, section = ("fit", fit) if "fit" in description else ("posterior", posterior)
        form = {"written_by": str, **design.FORM, **centres.FORM, "cohort": cohort.FORM, kind: section.FORM}
        saved = conform(description, form)
        rebuilt = centres.rebuild(saved, arrays, design.rebuild(saved))
        result = section.rebuild(saved[kind], arrays, rebuilt, cohort.rebuild(saved["cohort"], rebuilt.spec))
    if problem := result.estimate.problem if isinstance(result, Fit) else result.problem:
        warnings.warn(f"{path} holds a result that did not converge. {problem}", RuntimeWarning, stacklevel=2)
    return result


def _as_path(path: object) -> Path:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or not name or "\0" in name:
        raise ModelError(f"path must be a file's path, such as 'fit.jmjax'; got {path!r}.")
    return Path(name).expanduser()
