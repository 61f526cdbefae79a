import io
import json
import os
import pickle
import subprocess
import sys
import zipfile
from dataclasses import fields
from pathlib import Path

import histories
import numpy as np
import pandas as pd
import pytest
from cohorts import awkward, straight_line_model, straight_lines
from pandas.testing import assert_frame_equal

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.results.counts import Counts
from jmjax.results.storage import archive, design
from jmjax.results.storage.forms import conform

pytestmark = pytest.mark.optimised

SAVED = Path(__file__).with_name("saved")


@pytest.fixture(scope="module")
def tables():
    return [table.assign(id=table["id"].map("patient-{}".format)) for table in straight_lines(120, 0)]


@pytest.fixture(scope="module")
def fit(tables):
    return jm.JointModel.from_dict(straight_line_model()).fit(*tables)


@pytest.fixture(scope="module")
def posterior(tables):
    from numpyro import distributions

    priors = {"death": {("x",): jm.Ridge(), "shape": distributions.LogNormal(0.0, 0.5)}}
    model = jm.JointModel.from_dict(straight_line_model() | {"priors": priors})
    return model.sample(*tables, chains=2, seed=0)


@pytest.fixture(params=["fit", "posterior"])
def result(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a fit.v2"


def reloaded(result, path):
    result.save(path)
    return jm.load(path)


def members(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def rewrite(path, changes, method=zipfile.ZIP_DEFLATED):
    """None removes a member."""
    contents = members(path) | changes
    with zipfile.ZipFile(path, "w", method) as file:
        for name, content in contents.items():
            if content is not None:
                file.writestr(name, content)


def edit(path, where, value):
    description = inner = json.loads(members(path)["jmjax.json"])
    *outer, last = where
    for key in outer:
        inner = inner[key]
    inner[last] = value
    rewrite(path, {"jmjax.json": json.dumps(description)})


def as_npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def survival(subjects, hazard="x", **options):
    model = jm.JointModel(
        events={"death": jm.Event(f"Surv(stop, dead) ~ {hazard}", "exponential")}, **options
    )
    return model.fit(subjects=subjects)


ANSWERS = """
def answers(result, visits, subjects):
    tables = [result.summary(), result.hazard_ratios("sd"), result.covariance()]
    tables += [result.random_effects_covariance()]
    tables += [result.predict_risk(visits, subjects, landmark=2, times=[3, 5])]
    tables += [result.predict_markers(visits, subjects, landmark=2, times=[1, 3])]
    return str(result) + "".join(table.to_csv() for table in tables)
"""


def test_a_new_process_gives_the_same_answers_to_the_last_bit(fit, posterior, tables, tmp_path):
    exec(ANSWERS, names := {})
    for name, result in (("fit", fit), ("posterior", posterior)):
        result.save(tmp_path / name)
    for name, table in zip(("visits", "subjects"), tables, strict=True):
        table.to_parquet(tmp_path / name)
    program = f"""{ANSWERS}
import sys, jmjax as jm, pandas as pd
for name in ("fit", "posterior"):
    print(answers(jm.load(name), pd.read_parquet("visits"), pd.read_parquet("subjects")))
assert not {{"numpyro", "blackjax"}} & set(sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout == "".join(names["answers"](result, *tables) + "\n" for result in (fit, posterior))


def test_a_loaded_result_is_saved_again_as_the_same_bytes(result, path):
    loaded = reloaded(result, path)
    loaded.save(again := path.with_name("new") / ("long" * 63))
    assert type(loaded) is type(result) and again.read_bytes() == path.read_bytes()
    assert sorted(os.listdir(path.parent)) == [path.name, "new"]


def test_a_loaded_fit_has_its_criteria_and_reads_other_tables(fit, tables, path):
    loaded = reloaded(fit, path)
    assert (loaded.aic, loaded.bic, loaded.parameters) == (fit.aic, fit.bic, fit.parameters)
    assert_frame_equal(loaded.random_effects(*tables), fit.random_effects(*tables), check_exact=True)
    with pytest.raises(jm.DataError, match="Pass the tables"):
        loaded.random_effects()
    model = json.loads(members(path)["jmjax.json"])["model"]
    assert jm.JointModel.from_dict(model).spec == fit.design.spec


def test_a_posterior_keeps_the_criteria_that_it_had_and_computes_none(posterior, tables, path):
    fresh = jm.Posterior(posterior.design, posterior.counts, posterior.samples, posterior._fitted)
    loaded = reloaded(fresh, path)
    assert not {"_pointwise", "_at_mean"} & vars(fresh).keys()
    np.testing.assert_equal(loaded.draws, posterior.draws)
    np.testing.assert_equal(loaded.hyperparameters, posterior.hyperparameters)
    assert loaded.to_datatree().identical(posterior.to_datatree(log_likelihood=False))
    needing_subjects = [loaded.loo, loaded.waic, loaded.dic, loaded.influence, loaded.prior_sensitivity]
    needing_subjects += [loaded.random_effects, lambda: loaded.aic, lambda: loaded.to_datatree(True)]
    for call in needing_subjects:
        with pytest.raises(jm.DataError, match="saved posterior"):
            call()
    effects = posterior.random_effects()
    assert_frame_equal(loaded.random_effects(*tables), effects, atol=0.005)
    aic, loaded = fresh.aic, reloaded(fresh, path)
    assert (loaded.aic, loaded.log_likelihood) == (aic, fresh.log_likelihood)
    assert_frame_equal(loaded.random_effects(*tables), effects, check_exact=True)


def test_loaded_fits_are_compared_as_before(tables, path):
    subjects = tables[1]
    small, large = survival(subjects, "1"), survival(subjects)
    assert_frame_equal(jm.compare(reloaded(small, path), large), jm.compare(small, large), check_exact=True)
    with pytest.raises(jm.ModelError, match="outcomes differ"):
        jm.compare(jm.load(path), survival(subjects.assign(stop=subjects["stop"] + 1)))


def test_the_file_holds_nothing_of_any_subject(result, tables, path):
    result.save(path)
    content = path.read_bytes()
    assert b"patient" not in content
    for value in tables[1]["x"]:
        assert np.float64(value).tobytes() not in content and repr(value).encode() not in content
    shapes = [np.load(io.BytesIO(data)).shape for name, data in members(path).items() if ".npy" in name]
    assert shapes and not any(len(tables[1]) in shape for shape in shapes)


def test_a_small_cohort_leaves_no_fingerprint(tables, path):
    fit = survival(tables[1][:30])
    loaded = reloaded(fit, path)
    assert json.loads(members(path)["jmjax.json"])["cohort"]["fingerprints"] is None
    with pytest.raises(jm.ModelError, match="too few subjects"):
        jm.compare(loaded, fit)


@pytest.mark.parametrize("term", ["id", "name", "I(id == 'patient-3')"])
def test_terms_that_name_subjects_are_not_saved(tables, term):
    visits, subjects = tables
    spec = jm.JointModel({"y": jm.Marker(f"y ~ {term}")}, time="t").spec
    frozen = freeze(spec, visits, subjects.assign(name="Mx " + subjects["id"])).design
    with pytest.raises(jm.ModelError, match="holds no ids"):
        design.describe(frozen, len(subjects))


@pytest.mark.parametrize("covariance", ["full", [["y", "flag"], ["count"]], "factor"])
def test_a_design_comes_back_as_it_was_frozen(covariance):
    visits, subjects = awkward(200)
    subjects = subjects.assign(
        band=pd.cut(subjects["x"], [-np.inf, 0, np.inf]),
        third=pd.cut(subjects["id"] % 3, [-1, 0, 2]),
        grade=np.arange(200) % 4 / 2,
        **{"on drug": subjects["id"] % 5 == 0},
    )
    markers = {
        "y": jm.Marker("scale(y) ~ ns(t, 2) + C(sex, 'm') + band + (t + C(sex, reference='m') | id)"),
        "flag": jm.Marker("flag ~ poly(t, 2) + C(grade) + dose + third + (1 | id)", "bernoulli"),
        "count": jm.Marker("count ~ ns(t, df=2) + offset(log(weeks)) + (1 | id) + (0 + t || id)", "poisson"),
    }
    events = {
        "a": jm.Event("Surv(stop, cause == 1) ~ `on drug` + bs(x, 4) + value(y):sex + area(flag)"),
        "b": jm.Event("Surv(stop, cause == 2) ~ ranef(y) + offset(center(x)) + dose", "piecewise", knots=[2]),
    }
    rank = 1 if covariance == "factor" else None
    model = jm.JointModel(markers, events, time="t", covariance=covariance, rank=rank)
    assert_comes_back(freeze(model.spec, visits, subjects).design)


def every_other_event():
    stay, death = "Surv(start, stop, to == '{}') ~ ".format, histories.DEATH
    events = {
        "ill": jm.Event(
            stay("ill") + "I(value(bili) * scale(age))", "mspline", table="stays", transition=("well", "ill")
        ),
        "a": jm.Event(stay("dead") + "sex + strata(drug)", table="stays", transition=("well", "dead")),
        "b": jm.Event(
            stay("dead") + "sex + coef(bili) + average(bili, decay=0.5)",
            "royston_parmar",
            table="stays",
            transition=("ill", "dead"),
            clock="reset",
            shared={"sex[T.m]": "a"},
        ),
        "flare": jm.Event(
            histories.FLARE + "value(bili):slope(bili) + (swollen | id)",
            "bspline",
            table="flares",
            recurrent=True,
            cure="~ drug",
        ),
        "c": jm.Event(
            death + "strata(age > 50)", terminal=False, cure="~ sex + ranef(bili)", cure_model="promotion"
        ),
    }
    laws = ("exponential", "weibull", "gompertz", "lognormal", "mspline", "royston_parmar")
    events |= {law: jm.Event(death + "strata(sex)", law, scale="aft", terminal=False) for law in laws}
    return jm.JointModel(histories.BILI, events, time="year", late_visits="drop")


@pytest.mark.parametrize(
    "make", [histories.recurrent, histories.multistate, histories.cured, histories.stepped, every_other_event]
)
def test_every_kind_of_event_comes_back_as_it_was_frozen(make):
    assert_comes_back(freeze(make().spec, **histories.arguments(make(), *histories.pbc())).design)


def test_every_argument_of_an_event_has_a_place():
    assert {key.rstrip("?") for key in design.EVENT} >= {field.name for field in fields(jm.Event)}


def assert_comes_back(frozen):
    rebuilt = design.rebuild(conform(json.loads(json.dumps(design.describe(frozen, 200))), design.FORM))
    assert rebuilt.layout.markers == frozen.layout.markers
    assert rebuilt.layout.events == frozen.layout.events and rebuilt.spec == frozen.spec
    assert (rebuilt.evaluator, rebuilt.changing) == (frozen.evaluator, frozen.changing)
    assert (rebuilt.origin, rebuilt.span, rebuilt.slack) == (frozen.origin, frozen.span, frozen.slack)


def test_a_fit_on_the_boundary_with_reordered_effects_comes_back(path):
    visits = straight_lines(200, 1, sds=(1e-9, 0.3))[0]
    fit = jm.JointModel({"y": jm.Marker("y ~ t + (t | id)")}, time="t").fit(visits)
    assert fit.boundary and fit.estimate.approximation.pivots == (1, 0)
    loaded = reloaded(fit, path)
    assert str(loaded) == str(fit)
    np.testing.assert_array_equal(loaded._belief.draws(64).factor, fit._belief.draws(64).factor)


def test_a_failed_fit_comes_back_failed(fit, tables, path):
    with pytest.raises(jm.FitError) as caught:
        jm.JointModel.from_dict(straight_line_model()).fit(*tables, max_time=1e-9)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        loaded = reloaded(caught.value.partial, path)
    assert str(loaded) == str(caught.value.partial) and "NOT CONVERGED" in str(loaded)
    with pytest.raises(jm.ModelError, match="did not converge"):
        jm.compare(loaded, fit)
    edit(path, ["fit", "problem"], None)
    with pytest.raises(jm.DataError, match="is damaged"):
        jm.load(path)


def test_a_failed_save_leaves_the_old_file_whole(fit, path, monkeypatch):
    def fill_disk(*_, **__):
        raise OSError(28, "No space left on device")

    path.write_text("earlier")
    monkeypatch.setattr(archive.npy, "write_array", fill_disk)
    with pytest.raises(OSError, match=f"No space left.*{path.name}"):
        fit.save(path)
    monkeypatch.setattr(archive, "MAX_BYTES", 2**20)
    with pytest.raises(jm.ModelError, match="the limit is 1 MiB"):
        fit.save(path)
    assert path.read_text() == "earlier" and os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(sys.platform == "win32", reason="needs permissions and links")
def test_saving_keeps_permissions_and_links(fit, path):
    (plain := path.with_name("plain")).touch()
    fit.save(path)
    assert path.stat().st_mode == plain.stat().st_mode
    plain.chmod(0o640)
    (link := path.with_name("link")).symlink_to(plain)
    fit.save(link)
    assert link.is_symlink() and plain.read_bytes() == path.read_bytes()
    assert plain.stat().st_mode & 0o777 == 0o640


def test_a_path_that_is_no_file_is_refused(fit, path):
    for given, cause in ((path, "does not exist"), (path.parent, "is a folder")):
        with pytest.raises(jm.DataError, match=cause):
            jm.load(given)
    with pytest.raises(OSError, match="a folder"):
        fit.save(path.parent)
    for given in (None, "", 3, io.BytesIO()):
        with pytest.raises(jm.ModelError, match="a file's path"):
            fit.save(given)


def test_another_kind_of_file_is_refused(path):
    np.savez(other := io.BytesIO(), x=[1.0])
    for content in (b"", b"id,y\n1,2\n", pickle.dumps({"format": 1}), other.getvalue()):
        path.write_bytes(content)
        with pytest.raises(jm.DataError, match="is not a saved fit"):
            jm.load(path)


def test_a_cut_or_corrupted_file_is_refused_or_unharmed(fit, path):
    fit.save(path)
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for end in range(2, len(whole), 211):
        path.write_bytes(whole[:end])
        with pytest.raises(jm.DataError, match="is damaged"):
            jm.load(path)
    for place in rng.integers(len(whole), size=300):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ rng.integers(1, 256)]) + whole[place + 1 :])
        try:
            jm.load(path).save(path)
        except jm.DataError:
            continue
        assert path.read_bytes() == whole


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("estimates", lambda a: as_npy(a[1:]), "has the shape"),
        ("estimates", lambda a: as_npy(a.astype(object)), "holds object"),
        ("estimates", lambda a: as_npy(a.astype("f4")), "holds float32"),
        ("estimates", lambda a: as_npy(a * np.nan), "not finite"),
        ("estimates", lambda a: as_npy(a)[:-8], "wrong length"),
        ("estimates", lambda a: None, "is missing"),
        ("working", lambda a: as_npy(a + 0.01), "not its estimates"),
        ("normal_mean", lambda a: as_npy(a + 0.01), "not its estimates"),
        ("covariance", lambda a: as_npy(a * np.inf), "not finite"),
    ],
)
def test_a_wrong_array_is_refused(fit, path, name, change, cause):
    fit.save(path)
    rewrite(path, {f"{name}.npy": change(np.load(path)[name])})
    with pytest.raises(jm.DataError, match=cause):
        jm.load(path)


@pytest.mark.parametrize(
    ("where", "value", "cause"),
    [
        (["format"], archive.VERSION + 1, "Upgrade jmjax"),
        (["format"], "1", "format is not of the right kind"),
        (["frozen", "span"], float("nan"), "span is not of the right kind"),
        (["frozen", "horizons"], {"death": 1.0}, "horizons are not"),
        (["model", "events", "death", "scale"], "aft", "baselines/log_rate is missing"),
        (["model", "events", "death", "scale?"], "aft", "is unknown"),
        (["frozen", "extra"], 1, "extra is unknown"),
        (["model", "markers", "y", "formula"], "y ~ t + (1 | id)", "terms are not those"),
        (["model", "markers", "y", "formula"], "y ~ print(t)", "Unknown function"),
        (["frozen", "levels", "death"], {"x": []}, "wrong categories"),
        (["fit", "integration", "rules", "nodes"], [10**9], "integration rules"),
    ],
)
def test_a_wrong_description_is_refused(fit, path, where, value, cause):
    fit.save(path)
    edit(path, where, value)
    with pytest.raises(jm.DataError, match=cause):
        jm.load(path)


def test_a_file_that_is_or_expands_past_the_limit_is_refused(fit, path, monkeypatch):
    fit.save(path)
    monkeypatch.setattr(archive, "MAX_BYTES", 2**20)
    rewrite(path, {"estimates.npy": bytes(2**21)})
    assert path.stat().st_size < 2**15
    with pytest.raises(jm.DataError, match=r"once expanded.*the limit is 1 MiB"):
        jm.load(path)
    rewrite(path, {}, zipfile.ZIP_STORED)
    with pytest.raises(jm.DataError, match="too large for a saved fit: "):
        jm.load(path)


FILES = {f"{path.parent.name}-{path.stem}": path for path in sorted(SAVED.glob("format-*/*.jmjax"))}
# These take longest to compile, so `benchmarks/checks` applies them to subjects.
SLOW = ("format-2-fit", "format-2-posterior", "format-2-stepped", "format-3-curve", "format-3-fit")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.optimised(False)
def test_files_of_every_format_still_open_whole(name):
    check_saved(FILES[name], on_subjects=name not in SLOW)


def check_saved(saved, on_subjects):
    def read(name):
        return pd.read_csv(saved.with_name(f"{name}.csv"))

    result, subjects = jm.load(saved), read("subjects")
    subjects["band"] = pd.cut(subjects["age"], [0, 50, np.inf])
    given = {"visits": read("visits"), "subjects": subjects}
    if names := result.design.spec.tables:
        given["tables"] = {name: read(name) for name in names}
    expected = {
        file.stem.removeprefix(f"{saved.stem}_"): read(file.stem)
        for file in saved.parent.glob(f"{saved.stem}_*.csv")
    }
    assert_frame_equal(result.summary(), expected.pop("summary"), rtol=1e-9)
    assert "312 subjects" in str(result) and expected
    if "hazard_ratios" in expected:
        assert_frame_equal(result.hazard_ratios("sd"), expected.pop("hazard_ratios"), rtol=1e-9)
    if not on_subjects:
        return
    if "effects" in expected:
        assert_frame_equal(result.random_effects(**given), expected.pop("effects"), atol=0.002, rtol=0)
    for name, wanted in expected.items():
        predict = {"risks": result.predict_risk, "markers": result.predict_markers}[name]
        found = predict(**given, landmark=wanted["landmark"][0], times=wanted["time"].unique(), draws=4096)
        estimates = found.columns[:-2]
        assert_frame_equal(found[estimates], wanted[estimates], atol=0.002, rtol=0)
        # An interval's ends are quantiles of draws, which another release may draw otherwise.
        width = (wanted["upper"] - wanted["lower"]).to_numpy()[:, None]
        assert (abs(found[["lower", "upper"]] - wanted[["lower", "upper"]]) <= 0.002 + 0.1 * width).all(
            axis=None
        )


@pytest.mark.quick
def test_a_file_in_the_first_format_is_upgraded_and_still_knows_its_data(pbc, path):
    old = jm.load(SAVED / "format-1" / "posterior.jmjax")
    assert old.counts == Counts.of(freeze(old.design.spec, *pbc))
    assert str(reloaded(old, path)) == str(old)
    assert json.loads(members(path)["jmjax.json"])["format"] == archive.VERSION
    edit(path, ["format"], 1)
    edit(path, ["cohort", "events", "death"], [])
    with pytest.raises(jm.DataError, match="/cohort/events/death is not of the right kind"):
        jm.load(path)


def test_every_format_has_its_files():
    for version in range(1, archive.VERSION + 1):
        for kind in ("fit", "posterior"):
            assert (
                json.loads(members(SAVED / f"format-{version}" / f"{kind}.jmjax")["jmjax.json"])["format"]
                == version
            )
