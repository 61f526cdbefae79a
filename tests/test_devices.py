"""The choice of devices, and the path that accelerators take. Without one, a CPU stands in."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cohorts
import jax
import numpy as np
import pytest
from four_devices import assert_same, sums_over_chunks
from typer.testing import CliRunner

import jmjax as jm
from jmjax.cli import doctor
from jmjax.cli.commands import app
from jmjax.data.batches import device_width, make_chunks
from jmjax.data.design import freeze
from jmjax.runtime import chunks, threads
from jmjax.runtime.devices import Placement, placed, placement, using
from jmjax.study.workers import check_workers, run_each

MODEL = jm.JointModel.from_dict(cohorts.straight_line_model())


def as_accelerator():
    return placed(replace(placement(), wide=True))


def test_four_devices_give_the_answers_of_one():
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=4"
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    script = Path(__file__).with_name("four_devices.py")
    run = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.quick
def test_sums_are_the_same_on_any_number_of_cores(monkeypatch):
    found = []
    with using("cpu"):
        for count in (1, 2, 7):
            for module in (chunks, threads):
                monkeypatch.setattr(module, "cores", lambda count=count: count)
            found.append(sums_over_chunks())
    np.testing.assert_array_equal(found, [found[0]] * 3)
    with as_accelerator():
        np.testing.assert_allclose(sums_over_chunks(), found[0], rtol=1e-13)


def test_a_cox_fit_in_several_resident_chunks_is_that_of_the_cores(monkeypatch):
    model = jm.JointModel.from_dict(cohorts.straight_line_model(baseline="cox", marker="y ~ t + (1 | id)"))
    tables = cohorts.straight_lines(150, seed=2)
    expected = model.fit(*tables, devices="cpu")
    monkeypatch.setattr(Placement, "memory", 2**22)
    monkeypatch.setattr("jmjax.infer.likelihood.FEW_MEANS", 0)
    with as_accelerator():
        assert len(make_chunks(freeze(model.spec, *tables))) > 2
        found = model.fit(*tables)
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-8)
    assert_same(found.summary()[["estimate", "std_error"]], expected.summary()[["estimate", "std_error"]])
    assert_same(found.random_effects(), expected.random_effects())


@pytest.mark.parametrize("count", [1, 8])
def test_batches_follow_memory_and_the_model_with_little_padding(count, monkeypatch):
    def width(gib, effects, subjects):
        device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": gib * 2**30})
        monkeypatch.setattr("jmjax.data.batches.placement", lambda: Placement((device,) * count))
        return device_width(effects, subjects, rows=2)

    assert width(60, 20, 10**7) > 4 * width(6, 20, 10**7) > 100 * width(6, 400, 10**7)
    for effects in (2, 20, 400):
        for subjects in (10, 312, 10_000, 100_001, 10**6):
            in_a_round = count * width(60, effects, subjects)
            lanes = -(-subjects // in_a_round) * in_a_round
            assert lanes <= max(subjects * (1.5 if subjects < 10**6 else 1.1), 64 * count)


def test_data_too_large_for_the_devices_are_refused_with_the_figure():
    small = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 8 * 2**30})
    Placement((small,) * 4).require_room(20 * 2**30)
    with pytest.raises(jm.ModelError, match=r"10\.0 GiB on each device, which has room for 6\.0"):
        Placement((small,) * 2).require_room(20 * 2**30)


def test_workers_keep_to_the_cpu_beside_an_accelerator():
    with as_accelerator():
        assert list(run_each(lambda _: placement().accelerated, range(2), workers=2)) == [False, False]
        with pytest.raises(jm.ModelError, match="Leave out workers, or devices"):
            check_workers(2, "all")


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ("al", "Did you mean 'all'"),
        (0, "a count from 1"),
        (True, "a count from 1"),
        ([], "a list of JAX devices"),
        ([0, 1], "a list of JAX devices"),
        (10_000, "Use devices='all'"),
        ("twice", "each listed once"),
    ],
)
def test_bad_devices_are_refused_before_any_work(devices, message):
    devices = jax.local_devices()[:1] * 2 if devices == "twice" else devices
    calls = (MODEL.fit, MODEL.sample, lambda **given: jm.run_study(MODEL, {}, 10, **given))
    for call in calls:
        with pytest.raises(jm.ModelError, match=message):
            call(devices=devices)


def test_a_kind_of_device_that_is_absent_is_refused():
    absent = "gpu" if jax.default_backend() == "tpu" else "tpu"
    with pytest.raises(jm.ModelError, match=f"JAX finds no {absent.upper()}. Install jmjax"):
        MODEL.fit(devices=absent)


def test_the_choice_reaches_other_threads_and_ends_with_the_call(monkeypatch):
    monkeypatch.setattr(threads, "cores", lambda: 3)
    before = placement()
    with using("cpu", "float32"), using():
        seen = set(threads.map_on_cores(lambda _: placement(), range(50)))
    assert seen == {Placement((jax.local_devices(backend="cpu")[0],), "float32")}
    assert placement() == before


def test_doctor_reports_and_fails_on_a_wrong_answer(tmp_path, monkeypatch):
    monkeypatch.setenv("JMJAX_CACHE_DIR", str(tmp_path))
    (tmp_path / "kernel").write_bytes(bytes(3 * 2**20))
    result = CliRunner().invoke(app, ["doctor", "--devices", "1"])
    assert result.exit_code == 0
    for expected in (
        f"jax {jax.__version__}",
        f"{tmp_path}, 3 MiB",
        "float64        yes",
        "passed on 1 device",
    ):
        assert expected in result.stdout
    monkeypatch.setattr(doctor, "TOLERANCE", 0)
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 1 and "self-test failed" in result.stderr and "Devices" in result.stdout
