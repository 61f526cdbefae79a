"""Take every combination through simulate, fit, save, load, predict and score, and some through sample."""

import argparse
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jmjax as jm
from benchmarks import command
from benchmarks.combinations import Combination, covering
from benchmarks.report import Section
from jmjax.runtime import compilation

LANDMARK, HORIZON, STARTS = 1.5, 3.5, 3


def stages(
    own: Combination, subjects: int, max_time: float, sample: bool = False
) -> Iterator[tuple[str, Any]]:
    """Before each stage runs, yields its name and the result that it will be given."""
    yield "simulate", None
    tables, model = own.simulate(subjects, seed=0), own.model()
    yield "sample" if sample else "fit", None
    options: dict[str, Any] = {"max_time": max_time, "progress": False}
    # The default number of starts would take most of the time, and test nothing more.
    options |= {"starts": STARTS} if model.spec.latent and model.spec.latent.has_optima else {}
    result = (
        model.sample(**tables, **options, draws=40, chains=2, seed=0)
        if sample
        else model.fit(**tables, **options)
    )
    summary = result.summary().set_index(["part", "term"]).drop(list(getattr(result, "boundary", ())))
    assert np.isfinite(summary[["estimate", "std_error"]]).all(axis=None), "the summary is not finite"
    yield "save and load", result
    with tempfile.TemporaryDirectory() as folder:
        result.save(path := Path(folder, "fit.jmjax"))
        loaded = jm.load(path)
    assert str(loaded) == str(result), "the loaded report differs"
    yield "predict", loaded
    risks = loaded.predict_risk(**tables, landmark=LANDMARK, times=HORIZON, level=None)["risk"]
    assert len(risks) and risks.between(0, 1).all(), "a risk is out of range"
    markers = loaded.predict_markers(**tables, landmark=LANDMARK, times=HORIZON, at=own.positions, level=None)
    assert np.isfinite(markers["estimate"]).all(), "a marker's prediction is not finite"
    yield "score", loaded
    assert loaded.score(**tables, landmark=LANDMARK, horizon=HORIZON)["estimate"].notna().any(), "no score"


def run(own: Combination, subjects: int, max_time: float, sample: bool) -> dict[str, str]:
    """One of jmjax's own errors is a refusal. Anything else is a fault."""
    began, stage, outcome, why = time.process_time(), "", "passed", ""
    try:
        for stage, _ in stages(own, subjects, max_time, sample):  # noqa: B007
            pass
    except jm.JmjaxError as error:
        outcome, why = "refused", str(error)
    except Exception:
        outcome, why = "**fault**", traceback.format_exc(-2)
    row = {
        "Model": str(own),
        "Outcome": outcome,
        "Stage": stage,
        "CPU s": f"{time.process_time() - began:.0f}",
    }
    print(*row.values(), why, sep="; ", file=sys.stderr, flush=True)
    # Each model's compiled code is of no use to the next.
    compilation._entry.cache_clear()
    jax.clear_caches()
    return row | {"Why": " ".join(why.split())[:200]}


def second_round(passed: list[Combination], others: list[Combination]) -> list[Combination]:
    """Each pair that no model has taken through every stage, in the plainest model that holds it."""
    left = {pair for own in others for pair in own.pairs} - {pair for own in passed for pair in own.pairs}
    return list(dict.fromkeys(Combination(**dict(pair)) for pair in sorted(left)))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("--every", type=int, default=1, metavar="N", help="take every Nth combination")
    add("--first", type=int, default=0, metavar="K", help="starting from this one")
    add("--only", metavar="CHOICE", help="cover only the pairs that hold this family, event or other choice")
    add("--sample", action="store_true", help="sample instead of fitting")
    add("--subjects", type=int, default=128, metavar="N")
    add("--max-time", type=float, default=120, metavar="SECONDS", help="for each fit")
    add("--seed", type=int, default=0, metavar="N")
    options = parser.parse_args()
    found, refused = covering(options.seed, options.only)
    chosen = [own for own in found if not (options.sample and own.baseline == "cox")][
        options.first :: options.every
    ]
    rows = [run(own, options.subjects, options.max_time, options.sample) for own in chosen]
    passed = [own for own, row in zip(chosen, rows, strict=True) if row["Outcome"] == "passed"]
    rows += [
        run(own, 4 * options.subjects, options.max_time, options.sample)
        for own in second_round(passed, chosen)
    ]
    counts = Counter(row["Outcome"] for row in rows)
    notes = [
        ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        + f", of {len(found)} and a second round."
    ]
    notes += [f"Not a model: {' with '.join(dict(pair).values())}. {why}" for pair, why in refused.items()]
    section = Section(
        rows=[r for r in rows if r["Outcome"] != "passed"], notes=notes, failed="**fault**" in counts
    )
    return command.finish("Combinations", {"Seed": str(options.seed)}, {"Sweep": section}, None)


if __name__ == "__main__":
    sys.exit(main())
