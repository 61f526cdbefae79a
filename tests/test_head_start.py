"""A search that starts on a subsample ends where one on all the data does."""

from collections import Counter

import jax
import numpy as np
import pandas as pd
import pytest

import jmjax as jm
from benchmarks import biobank
from jmjax.data import pilot
from jmjax.data.design import freeze
from jmjax.infer import head_start, likelihood
from jmjax.infer.likelihood import Likelihood
from jmjax.infer.start import Start
from jmjax.runtime import chunks
from jmjax.runtime.devices import Placement, placed

pytestmark = pytest.mark.optimised

SUBJECTS = 4000
MODEL = jm.JointModel(
    {"y1": jm.Marker("y1 ~ year + (1 | id)")},
    {"death": jm.Event("Surv(years, status == 'dead') ~ age + rare + value(y1)")},
    time="year",
)


@pytest.fixture
def fit(monkeypatch):
    """Also counts the passes over all the data."""
    monkeypatch.setattr(pilot, "PILOT_SUBJECTS", 800)
    passes, gather = Counter(), Likelihood._gather
    monkeypatch.setattr(
        Likelihood,
        "_gather",
        lambda self, *a: passes.update([len(self._sign) >= SUBJECTS]) or gather(self, *a),
    )

    def run(visits, subjects, least_weight=likelihood.LEAST_WEIGHT):
        passes.clear()
        monkeypatch.setattr(likelihood, "LEAST_WEIGHT", least_weight)
        return MODEL.fit(visits, subjects), passes[True]

    return run


def cohort(rare_deaths):
    """250 subjects are `rare`, and so many of them die."""
    visits, subjects = (
        t.to_pandas() for t in biobank.simulate(np.arange(SUBJECTS), 1, np.random.default_rng(3))
    )
    dead = subjects["status"] == "dead"
    rare = np.where(dead, dead.cumsum() <= rare_deaths, (~dead).cumsum() <= 250 - rare_deaths)
    return visits, subjects.assign(rare=np.where(rare, "yes", "no"))


def assert_same(one, other):
    ours, theirs = one.summary(), other.summary()
    assert (abs(ours["estimate"] - theirs["estimate"]) / theirs["std_error"]).max() < 0.02
    np.testing.assert_allclose(ours["std_error"], theirs["std_error"], rtol=0.01)
    assert one.log_likelihood == pytest.approx(other.log_likelihood, abs=0.02)


def test_it_gives_the_same_fit_in_fewer_passes_for_any_ids_and_order(fit):
    tables = cohort(80)
    (quick, few), (plain, many) = fit(*tables), fit(*tables, np.inf)
    assert_same(quick, plain)
    assert few < 0.7 * many
    shuffled = [t.sample(frac=1, random_state=0).assign(id=lambda t: t["id"].str[::-1]) for t in tables]
    pd.testing.assert_frame_equal(fit(*shuffled)[0].summary(), quick.summary(), rtol=1e-5, atol=1e-9)


def test_beside_an_accelerator_the_pilot_runs_on_the_host(fit, monkeypatch):
    class Accelerator(Placement):
        on_cpu = False

    tables, passes, at = cohort(80), [], chunks._Resident._at
    monkeypatch.setattr(chunks._Resident, "_at", lambda *a: passes.extend(a[2]) or at(*a))
    with placed(Accelerator((jax.devices()[0],))):
        plain, many = fit(*tables)
        monkeypatch.setattr(head_start, "LEAST_DEVICE_WORK", 0)
        monkeypatch.setattr(head_start, "PASS_SHARE", np.inf)
        passes.clear()
        quick, few = fit(*tables)
    assert_same(quick, plain)
    assert len(passes) == few < 0.7 * many


def test_a_pilot_with_no_events_in_a_category_does_no_harm(fit):
    tables = cohort(1)
    start = Start.of(freeze(MODEL.spec, *tables))
    chosen = tables[1].iloc[start.chosen]
    assert not ((chosen["rare"] == "yes") & (chosen["status"] == "dead")).any()
    assert_same(fit(*tables)[0], fit(*tables, np.inf)[0])
