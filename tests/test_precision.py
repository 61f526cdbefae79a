"""`precision="float32"`, against the same work in float64."""

from dataclasses import replace

import cohorts
import jax
import numpy as np
import pytest
from cases import case_named

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.infer.likelihood import Likelihood
from jmjax.infer.start import Start
from jmjax.integrate.accuracy import Accuracy
from jmjax.kernels.curves import Time, apply, integrate
from jmjax.kernels.families import FAMILIES
from jmjax.runtime import chunks
from jmjax.runtime.devices import placed, placement, using
from jmjax.runtime.precision import rounded, tracing
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration

MODEL = jm.JointModel.from_dict(cohorts.straight_line_model())
VISITS, SUBJECTS = cohorts.straight_lines(200, 1)


def in_both(visits=VISITS, subjects=SUBJECTS, model=MODEL, **options):
    double, single = (model.fit(visits, subjects, precision=p, **options) for p in ("float64", "float32"))
    wanted, found = double.summary(), single.summary()
    assert single.boundary == double.boundary
    assert np.nanmax(abs(found["estimate"] - wanted["estimate"]) / wanted["std_error"]) < 0.005
    np.testing.assert_allclose(found["std_error"], wanted["std_error"], rtol=0.01)
    assert single.log_likelihood == pytest.approx(double.log_likelihood, abs=1e-3)
    return double, single


def test_a_fit_agrees_and_keeps_its_precision(tmp_path):
    double, single = in_both()
    np.testing.assert_allclose(*(fit.random_effects().iloc[:, 1:] for fit in (single, double)), atol=1e-3)
    single.save(tmp_path / "fit.jmjax")
    loaded = jm.load(tmp_path / "fit.jmjax")
    assert (double.precision, single.precision, loaded.precision) == ("float64", "float32", "float32")
    assert 0 < loaded.estimate.rounding_error == single.estimate.rounding_error < 1e-3
    assert "float32" in str(loaded) and "float32" not in str(double)


@pytest.mark.parametrize(("time", "marker"), [(3e7, 1), (365, 1e-9), (1e-3, 1e12)])
def test_units_do_not_matter(time, marker):
    visits = VISITS.assign(t=time * VISITS["t"], y=marker * VISITS["y"])
    in_both(visits, SUBJECTS.assign(stop=time * SUBJECTS["stop"]))


def test_an_area_keeps_its_digits_in_seconds():
    year, times = 3e7, np.array([1e-6, 1e-3, 0.3, 4.9])
    area = integrate(apply("sqrt", Time()), 0.0, 5 * year)
    with np.errstate(over="ignore"), using(precision="float32"), tracing([np.dtype(np.float32)]):
        found = jax.jit(lambda curve, t: curve(t))(*rounded((area, year * times)))
    np.testing.assert_allclose(found, (year * times) ** 1.5 / 1.5, rtol=1e-5, atol=1e-9 * year**1.5)


def test_a_blood_pressure_and_a_calendar_year_need_no_centring():
    in_both(VISITS.assign(y=120 + 10 * VISITS["y"]), SUBJECTS.assign(x=2000 + 5 * SUBJECTS["x"]))


@pytest.mark.parametrize(("seed", "on_boundary"), [(0, True), (3, False)])
def test_a_covariance_at_or_near_its_boundary(seed, on_boundary):
    tables = cohorts.straight_lines(200, seed, sds=(0.8, 1e-6))
    assert bool(in_both(*tables)[1].boundary) == on_boundary


def test_a_marker_with_too_few_digits_left_is_refused():
    with pytest.raises(jm.FitError, match=r"float32 has too few digits.*precision='float64'.*centre"):
        MODEL.fit(VISITS.assign(y=1e5 + VISITS["y"]), SUBJECTS, precision="float32")


def test_a_bias_with_no_noise_is_refused():
    """The hazard passes the cap that float32 puts on an exponential, which is a smooth change."""
    unit = 3e-14
    with pytest.raises(jm.FitError, match="precision='float64'"):
        MODEL.fit(
            VISITS.assign(t=unit * VISITS["t"]),
            SUBJECTS.assign(stop=unit * SUBJECTS["stop"]),
            precision="float32",
        )


def test_what_float32_cannot_do_is_refused_by_name():
    with pytest.raises(jm.ModelError, match=r"sample\(\) does not take precision='float32'"):
        MODEL.sample(VISITS, SUBJECTS, precision="float32")
    with pytest.raises(jm.ModelError, match="method='two_stage' does not take"):
        MODEL.fit(VISITS, SUBJECTS, method="two_stage", precision="float32")
    rivals = {f"cause{k}": jm.Event(f"Surv(year, cause == {k}) ~ x", "discrete") for k in (1, 2)}
    subjects = cohorts.awkward()[1].assign(year=lambda table: np.ceil(table["stop"] / 2))
    with pytest.raises(jm.ModelError, match="discrete baseline of 'cause1', beside another event"):
        jm.JointModel(events=rivals).fit(subjects=subjects, precision="float32")


def test_an_accelerators_kernel_has_no_float64_and_lowers_for_tpu_and_cuda(monkeypatch):
    case, seen, compile_it = case_named("families"), [], chunks.executable
    dataset = freeze(case.model.spec, case.visits, case.subjects)
    monkeypatch.setattr(chunks, "executable", lambda *given: seen.append(given) or compile_it(*given))
    free, found = Start.of(dataset).point + 0.1, []
    for precision in ("float64", "float32"):
        with placed(where := replace(placement(), precision=precision, wide=True)):
            likelihood = Likelihood(dataset, Progress(False))
            found.append(likelihood.at(free, Accuracy.first(likelihood.kernel, Integration("sobol", 64))))
    assert found[1].value == pytest.approx(found[0].value, rel=1e-6)
    np.testing.assert_allclose(found[1].gradient, found[0].gradient, rtol=1e-4, atol=1e-3)

    function, *arguments = seen[-1]
    with placed(where), tracing([np.dtype(np.float32)]):
        leaves = jax.jit(lambda *given: jax.tree.leaves(function(*given)))
        text = jax.export.export(leaves, platforms=["tpu", "cuda"])(*arguments).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert "f64" not in text and "f64" not in compile_it(*seen[-1]).as_text()
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("name", ["student_t", "beta", "hurdle_negative_binomial", "zero_one_inflated_beta"])
def test_a_density_is_finite_at_a_distant_node(name):
    family, y = FAMILIES[name], np.float32([1 if "binomial" in name else 0.3])
    others = [np.float32([role.usual]) for role in list(family.roles.values())[1:]]

    def density(location):
        return family.log_kernel(y, location * np.ones(1), *map(jax.numpy.asarray, others))[0]

    with tracing([y.dtype]):
        third = jax.jit(jax.vmap(jax.grad(jax.grad(jax.grad(density)))))(np.float32([-200, -25, 25, 200]))
    assert third.dtype == np.float32 and np.isfinite(third).all()
