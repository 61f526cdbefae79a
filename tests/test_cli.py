import io
import os
import re
import signal
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from typer.testing import CliRunner

from jmjax import Fit, JointModel, Posterior, datasets, load
from jmjax.cli.commands import app
from jmjax.cli.config import read_config
from jmjax.cli.outputs import FILE_NAMES
from jmjax.cli.spreadsheet import csv_blocks
from jmjax.cli.tables import read_tables
from jmjax.data.design import freeze
from jmjax.errors import FitError
from jmjax.infer.priors.assign import chosen_priors

ROOT = Path(__file__).parents[1]
PBC = ROOT / "configs" / "pbc.toml"
CONFIG = PBC.read_text().replace("../jmjax/datasets/pbc_", "")


def jmjax(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def assert_refused(result, cause):
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1
    assert cause in result.stderr


@pytest.fixture
def config(tmp_path):
    """A config with its own copy of the trial's tables."""
    for name, table in zip(("visits", "subjects"), datasets.pbc(), strict=True):
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    path = tmp_path / "model.toml"
    path.write_text(CONFIG)
    return path


@pytest.fixture
def failing_fit(monkeypatch):
    def fit(self, *tables, **arguments):
        raise FitError(f"Gave up with {arguments.get('integration')} after {arguments.get('max_time')}.")

    monkeypatch.setattr(JointModel, "fit", fit)


@pytest.fixture(scope="module")
def pbc_fit():
    return read_config(PBC).model.fit(*datasets.pbc())


def test_fit_prints_and_writes_what_python_gives(tmp_path, pbc_fit, monkeypatch):
    # A busy machine would show progress.
    monkeypatch.setattr("jmjax.runtime.progress.QUIET_SECONDS", float("inf"))
    out = tmp_path / "new" / "results"
    result = jmjax("fit", PBC, "--out", out)
    assert result.exit_code == 0
    assert "value(bili)" in result.stdout
    assert sorted(os.listdir(out)) == sorted(set(FILE_NAMES) - {"draws.csv"})
    assert (out / "report.txt").read_text(encoding="utf-8") == result.stdout
    assert_frame_equal(pd.read_csv(out / "summary.csv"), pbc_fit.summary())
    assert_frame_equal(pd.read_csv(out / "hazard_ratios.csv"), pbc_fit.hazard_ratios())
    assert_frame_equal(pd.read_csv(out / "random_effects.csv"), pbc_fit.random_effects())
    assert f"{load(out / 'fit.jmjax')}\n" == result.stdout
    assert (out / "diagnostics.png").read_bytes().startswith(b"\x89PNG") and not result.stderr


def test_a_failure_in_plotting_does_not_cost_the_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(Fit, "plot_diagnostics", lambda *_, **__: 1 / 0)
    (tmp_path / "diagnostics.png").write_text("earlier")
    result = jmjax("fit", PBC, "--out", tmp_path)
    assert result.exit_code == 0 and "but for diagnostics.png. division by zero" in result.stderr
    assert set(os.listdir(tmp_path)) == set(FILE_NAMES) - {"draws.csv", "diagnostics.png"}


def test_a_fit_that_cannot_be_saved_still_writes_its_tables(rates):
    rates.write_text(re.sub(r"\[priors.*\n.*", "", rates.read_text()).replace("~ age", "~ id"))
    rates.with_name("fit.jmjax").write_text("earlier")
    result = jmjax("fit", rates, "--out", rates.parent, "--no-plots")
    assert result.exit_code == 0 and "fit.jmjax was not written. A saved fit holds no ids" in result.stderr
    assert rates.with_name("summary.csv").exists() and not rates.with_name("fit.jmjax").exists()
    assert rates.with_name("fit-earlier.jmjax").read_text() == "earlier"


@pytest.fixture
def rates(config):
    """A config that is quick to sample: a constant hazard, and a prior that the data cannot outweigh."""
    text = re.sub(r"(?m)^visits.*|\[markers.*\n.*| \+ drug.*\)", "", CONFIG).replace("weibull", "exponential")
    config.write_text(text + '[priors.death]\nage = "Normal(0.1, 0.001)"\n[sample]\nchains = 2\nseed = 1\n')
    return config


def add(config, line):
    config.write_text(f"{config.read_text()}{line}\n")


def test_sample_prints_and_writes_what_python_gives(rates):
    add(rates, 'draws = 50\ncheckpoint = "unused"')
    out, run = rates.with_name("out"), rates.with_name("out") / "run"
    result = jmjax("sample", rates, "--out", out, "--seed", 7, "--checkpoint", run)
    subjects = datasets.pbc()[1]
    posterior = read_config(rates).model.sample(subjects=subjects, draws=50, chains=2, seed=7)
    assert (result.exit_code, result.stdout) == (0, f"{posterior}\n")
    assert set(os.listdir(out)) == {*FILE_NAMES, "run"} and not rates.with_name("unused").exists()
    assert_frame_equal(pd.read_csv(out / "summary.csv"), posterior.summary())
    draws = pd.read_csv(out / "draws.csv")
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert str(load(out / "fit.jmjax")) == str(posterior)
    assert list(draws) == ["chain", "draw", "death:Intercept", "death:age"]
    by_chain = draws.pivot(index="chain", columns="draw", values="death:age")
    assert by_chain.to_numpy() == pytest.approx(posterior.draws["death"]["age"], rel=1e-12)
    assert draws["death:age"].mean() == pytest.approx(0.1, abs=0.003)
    assert_refused(jmjax("sample", rates, "--checkpoint", run), "seed=7")


def test_an_earlier_commands_files_are_moved_aside(rates):
    out = rates.with_name("out")
    jmjax("sample", rates, "--out", out, "--no-plots")
    draws = (out / "draws.csv").read_text()
    (out / "draws-earlier.csv").write_text("mine")
    assert "is now draws-earlier-2.csv" in jmjax("fit", rates, "--out", out, "--no-plots").stderr
    assert [(out / f"draws-earlier{k}.csv").read_text() for k in ("", "-2")] == ["mine", draws]
    assert not (out / "draws.csv").exists()
    (out / "draws.csv").write_text("mine too")
    assert (
        jmjax("fit", rates, "--out", out, "--no-plots").exit_code == 0
        and (out / "draws.csv").read_text() == "mine too"
    )
    add(rates, "prior_only = true")
    assert "is now random_effects-earlier.csv" in jmjax("sample", rates, "--out", out, "--no-plots").stderr
    assert not (out / "random_effects.csv").exists()


def test_a_failure_after_sampling_does_not_cost_the_draws(rates, monkeypatch):
    def fail(*_):
        raise FitError("No integral.")

    monkeypatch.setattr(Posterior, "random_effects", fail)
    rates.with_name("random_effects.csv").write_text("earlier")
    result = jmjax("sample", rates, "--out", rates.parent)
    assert result.exit_code == 1 and "but for random_effects.csv. No integral." in result.stderr
    assert len(pd.read_csv(rates.with_name("draws.csv"))) >= 400
    assert not rates.with_name("random_effects.csv").exists()


def test_unconverged_draws_are_kept_apart_from_earlier_results(rates, monkeypatch):
    partial = read_config(rates).model.sample(subjects=datasets.pbc()[1], draws=20, chains=2, seed=0)

    def sample(*_, **__):
        raise FitError("Gave up.", partial=partial)

    monkeypatch.setattr(JointModel, "sample", sample)
    rates.with_name("draws.csv").write_text("earlier")
    for kept in map(rates.with_name, ("unconverged", "unconverged-2")):
        assert_refused(jmjax("sample", rates, "--out", rates.parent), f"The draws so far are in {kept}.")
        assert len(pd.read_csv(kept / "draws.csv")) == 40
        assert "NOT CONVERGED" in (kept / "report.txt").read_text(encoding="utf-8")
    assert rates.with_name("draws.csv").read_text() == "earlier"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("draw = 5", "Did you mean 'draws'"),
        ("draws = 1.5", "whole number"),
        ("method = 'nut'", "Did you mean 'nuts'"),
        ("checkpoint = true", "a file's path"),
        ('checkpoint = "a\\u0000"', "a file's path"),
        ("checkpoint = 'subjects.csv'", "not a readable checkpoint"),
        ("checkpoint = 'out'", "both a file and the results' folder"),
        ("checkpoint = 'out/draws.csv'", "would overwrite"),
        ("[priors.deth]\nage = 'Flat'", "Did you mean 'death'"),
        ("[priors.ranef]\ncor = 2", "Normal(0, 1)"),
    ],
)
def test_a_bad_way_of_sampling_gives_one_message(rates, line, cause):
    add(rates, line)
    assert_refused(jmjax("sample", rates, "--out", rates.with_name("out")), cause)


def test_a_spreadsheet_export_and_parquet_parts_give_the_same_fit(config, pbc_fit):
    folder = config.parent
    visits, subjects = (table.assign(id=table["id"].map("{:04}".format)) for table in datasets.pbc())
    visits[:1000].to_parquet(folder / "visits-1.parquet")
    visits[1000:].to_parquet(folder / "visits-2.parquet")
    export = subjects.rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",")
    (folder / "subjects.csv").write_text("Trial export;;;\n\n" + export, encoding="utf-8-sig")
    config.write_text(CONFIG.replace("visits.csv", "visits-*.parquet"), encoding="utf-8-sig")
    assert jmjax("fit", config, "--out", folder, "--no-plots").exit_code == 0
    assert_frame_equal(pd.read_csv(folder / "summary.csv"), pbc_fit.summary(), rtol=1e-4, atol=1e-6)
    assert pd.read_csv(folder / "random_effects.csv", dtype=str)["id"].tolist() == subjects["id"].tolist()


def test_number_ids_in_one_file_join_text_ids_in_the_other(config):
    with config.with_name("subjects.csv").open("a") as file:
        file.write("007,1.5,alive,placebo,50,f\n")
    assert jmjax("fit", config, "--out", config.parent, "--no-plots").exit_code == 0
    ids = pd.read_csv(config.with_name("random_effects.csv"), dtype=str)["id"]
    assert len(ids) == 313 and {"7", "007"} <= set(ids)


def test_one_table_is_enough(config, pbc_fit):
    pd.merge(*datasets.pbc()).to_csv(config.with_name("visits.csv"), index=False)
    config.write_text(CONFIG.replace('subjects = "subjects.csv"', ""))
    assert jmjax("fit", config, "--out", config.parent, "--no-plots").exit_code == 0
    assert_frame_equal(pd.read_csv(config.with_name("summary.csv")), pbc_fit.summary(), rtol=1e-4, atol=1e-6)


def test_a_model_without_markers_needs_no_visits(config):
    config.write_text(re.sub(r"(?m)^visits.*|\[markers.*\n.*| \+ value\(bili\)", "", CONFIG))
    assert jmjax("fit", config, "--out", config.parent, "--no-plots").exit_code == 0
    assert set(pd.read_csv(config.with_name("hazard_ratios.csv"))["term"]) == {"age", "drug[T.placebo]"}


def test_names_reach_the_terminal_and_the_spreadsheet_as_text(config):
    config.write_text(CONFIG.replace("events.death", r'events."=[red]\u001b[2J"'))
    result = jmjax("fit", config, "--out", config.parent, "--no-plots")
    assert r"=[red]\x1b[2J" in result.stdout and "\x1b" not in result.output
    assert r"'=[red]\x1b[2J" in set(pd.read_csv(config.with_name("summary.csv"))["part"])


def test_only_text_is_guarded_against_spreadsheets():
    frame = pd.DataFrame({"=a": ["=1", "+1", "-1", "@a", "a-b"], "b": -1.5, "c": pd.Categorical(["-"] * 5)})
    lines = "".join(csv_blocks(frame)).splitlines()
    assert lines == ["'=a,b,c", *(f"{cell},-1.5,'-" for cell in ["'=1", "'+1", "'-1", "'@a", "a-b"])]


def test_awkward_cells_are_read_back_from_csv_as_they_were(monkeypatch):
    monkeypatch.setattr("jmjax.cli.spreadsheet.CELLS_AT_ONCE", 8)
    frame = pd.DataFrame(
        {
            "a,b": ["007", 'say "a", b', "two\nlines", None, "Zoë"],
            "x": [1 / 3, float("nan"), float("-inf"), 1e-300, 3.0],
            "whole": [1.0, -2.0, 1e22, float("nan"), 0.0],
            "count": [2**62, -1, 0, 1, 2],
        }
    )
    back = pd.read_csv(io.StringIO("".join(csv_blocks(frame))), dtype={"a,b": str})
    assert_frame_equal(back.fillna({"a,b": ""}), frame.fillna({"a,b": ""}), check_exact=True)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_the_shipped_configs_find_their_data(path):
    job = read_config(path)
    tables = read_tables(job.tables, job.model.spec)
    assert {column for table in tables.values() for column in table} >= job.model.spec.columns - {
        job.model.spec.time
    }


def test_the_documented_config_is_the_first_example():
    page = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    assert tomllib.loads(re.search("```toml\n(.*?)```", page, re.DOTALL)[1]) == tomllib.loads(CONFIG)


def test_the_starter_config_runs_and_is_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert jmjax("init").exit_code == 0
    assert "value(bili)" in jmjax("fit", "jmjax.toml").stdout
    Path("jmjax.toml").write_text("mine")
    assert_refused(jmjax("init"), "already exists")
    assert_refused(jmjax("init", "."), "already exists")
    assert Path("jmjax.toml").read_text() == "mine"


def test_the_options_commented_out_in_the_starter_are_valid(tmp_path):
    path = tmp_path / "study" / "model.toml"
    jmjax("init", path)
    path.write_text(re.sub(r'(?m)^# (?=\w+ = |\[|")|^example.*', "", path.read_text()))
    job = read_config(path)
    assert list(job.model.spec.parts) == ["bili", "hepato", "death", "transplant"]
    assert job.tables["visits"] == path.with_name("visits.csv")
    assert job.options["sample"]["checkpoint"] == path.with_name("run.checkpoint")
    assert len(chosen_priors(freeze(job.model.spec, *datasets.pbc()).design.layout)) == 4


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[data]", "[dta]", "Did you mean 'data'"),
        ("[events.", "[event.", "Did you mean 'events'"),
        ("subjects =", "subject =", "Did you mean 'subjects'"),
        ("baseline =", "basline =", "Did you mean 'baseline'"),
        ("[data]", "[fit]\nmaxtime = 1\n[data]", "Did you mean 'max_time'"),
        ("[data]", "[fit]\nintegration = 'laplce'\n[data]", "Did you mean 'laplace'"),
        ("[data]", "[fit]\nmax_time = 'long'\n[data]", "max_time"),
        ("[data]", "fit = 3\n[data]", "must be a section"),
        ("[data]", "[data]\nmissing = 'drop'", "Move it to the top"),
        ("[data]", "[data]\nexample = 'pbc'", "both an example and files"),
        ('visits = "visits.csv"\nsubjects = "subjects.csv"', "example = 'pcb'", "Did you mean 'pbc'"),
        ('visits = "visits.csv"\nsubjects = "subjects.csv"', "", "[data] is needed"),
        ('"visits.csv"', "3", "in quotes"),
        ('"visits.csv"', r'"C:\data\visits.csv"', "Windows paths"),
        ('"weibull"', "weibull", "not valid TOML: Invalid value (at line"),
        ("visits.csv", r"\u001b[2J.csv", r"\x1b[2J.csv: There is no such file"),
        ("log(bili)", "log(billi)", "Did you mean 'bili'"),
    ],
)
def test_a_bad_config_gives_one_message(config, old, new, cause):
    config.write_text(CONFIG.replace(old, new))
    assert_refused(jmjax("fit", config), cause)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(CONFIG.encode("utf-16"), "UTF-8"), (b"#" * 2**21, "1 MiB"), (b"a = " + b"[" * 5000, "not valid TOML")],
    ids=["utf-16", "huge", "nested"],
)
def test_a_file_that_is_no_config_gives_one_message(config, content, cause):
    config.write_bytes(content)
    assert_refused(jmjax("fit", config), cause)


def test_a_path_that_is_no_file_gives_one_message(tmp_path):
    assert_refused(jmjax("fit", tmp_path / "absent.toml"), "jmjax init")
    assert_refused(jmjax("fit", tmp_path), str(tmp_path))


def test_a_failed_fit_leaves_no_folder(config, failing_fit):
    config.write_text(CONFIG + "[fit]\nmax_time = 5\nintegration = { nodes = 9 }\n")
    before = set(config.parent.iterdir())
    assert_refused(jmjax("fit", config, "--out", config.parent / "out"), "Gave up with {'nodes': 9} after 5")
    assert set(config.parent.iterdir()) == before


def test_an_unusable_folder_is_refused_before_fitting(config, failing_fit):
    folder = config.parent
    assert_refused(jmjax("fit", config, "--out", config / "out"), "Cannot write in")
    (folder / "out" / "report.txt").mkdir(parents=True)
    assert_refused(jmjax("fit", config, "--out", folder / "out"), "is a folder")
    (folder / "subjects.csv").rename(folder / "summary.csv")
    config.write_text(CONFIG.replace("subjects.csv", "summary.csv"))
    assert_refused(jmjax("fit", config, "--out", folder / "new" / ".."), "would overwrite the input")


def test_a_full_disk_leaves_the_earlier_results_whole(tmp_path, monkeypatch):
    (tmp_path / "summary.csv").write_text("earlier")
    write_text = Path.write_text

    def fill_disk(path, data, **options):
        if "report.txt" in path.name:
            raise OSError(28, "No space left on device")
        return write_text(path, data, **options)

    monkeypatch.setattr(Path, "write_text", fill_disk)
    result = jmjax("fit", PBC, "--out", tmp_path)
    assert result.exit_code == 1 and "No space left" in result.stderr and "value(bili)" in result.stdout
    assert os.listdir(tmp_path) == ["summary.csv"]
    assert (tmp_path / "summary.csv").read_text() == "earlier"


@pytest.mark.quick
@pytest.mark.parametrize(("option", "text"), [("--help", "init"), ("--version", f"jmjax {version('jmjax')}")])
def test_help_and_version_import_nothing_heavy(option, text):
    result = python("-X", "importtime", "-m", "jmjax", option)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and text in result.stdout
    assert "typer" in imported and not imported & {"jax", "numpy", "pandas", "rich"}


@pytest.mark.quick
def test_a_fit_without_priors_imports_nothing_for_sampling(rates):
    rates.write_text(re.sub(r"\[priors.*\n.*", "", rates.read_text()))
    result = python("-X", "importtime", "-m", "jmjax", "fit", rates, "--out", rates.parent)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "jax" in imported
    assert not imported & {"numpyro", "blackjax", "xarray"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_ctrl_c_ends_with_one_word(tmp_path):
    config = tmp_path / "model.toml"
    os.mkfifo(config)
    command = [sys.executable, "-m", "jmjax", "fit", config]
    # Opening the pipe waits until the command has started reading it.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        # Python handles a signal that comes just before a read only once that returns.
        with config.open("w"):
            process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[1].strip() == "Interrupted."
    assert process.returncode == 130
