"""The commands on models that read start-stop rows."""

import os
import runpy

import histories
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from test_cli import ROOT, assert_refused, jmjax

import jmjax as jm
from jmjax.cli.config import read_config

CONFIG = f"""
[data.tables]
flares = "flares.csv"

[events.flare]
formula = "{histories.FLARE}swollen"
baseline = "exponential"
table = "flares"
recurrent = true
"""
_, SUBJECTS, TABLES = histories.pbc()


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SUBJECTS.to_csv("subjects.csv", index=False)
    TABLES["flares"].to_csv("flares.csv", index=False)
    (path := tmp_path / "model.toml").write_text(CONFIG)
    return path


def test_a_config_may_have_only_rows(config):
    assert jmjax("fit", config, "--out", "out", "--no-plots").exit_code == 0
    totals = TABLES["flares"].eval("time = stop - start").groupby("swollen")[["flare", "time"]].sum()
    rates = totals["flare"] / totals["time"]
    found = pd.read_csv("out/hazard_ratios.csv")["hazard_ratio"].item()
    assert found == pytest.approx(rates["yes"] / rates["no"], rel=1e-3)
    TABLES["flares"].query("id > 12").to_parquet("fewer.parquet")
    assert "  300 subjects" in jmjax("fit", config, "--table", "flares=fewer.parquet").stdout


def test_counts_are_predicted_from_the_rows_given(config):
    config.write_text(CONFIG.replace("~ swollen", "~ 1") + "[predict]\nstates = true\nwithin = 2\n")
    jmjax("fit", config, "--out", "out", "--no-plots")
    rate = TABLES["flares"]["flare"].sum() / SUBJECTS["years"].sum()
    for tables in (("--config", config), ("--subjects", "subjects.csv", "--table", "flares=flares.csv")):
        options = ("--counts", "--landmark", 0, "--within", 2, "--level", "none", "--out", "counts.csv")
        assert jmjax("predict", "out", *tables, *options).exit_code == 0
        assert pd.read_csv("counts.csv")["estimate"].tolist() == pytest.approx([2 * rate] * 312, rel=0.01)
    assert_refused(jmjax("predict", "out", *tables, "--counts", "--states"), "one thing at a time")
    assert_refused(jmjax("predict", "out", *tables, "--cure", "--within", 2), "takes no --within")
    assert_refused(jmjax("score", "out", *tables[:2], "--landmark", 1, "--within", 2), "--table flares=FILE")


def test_only_the_ratios_that_a_model_has_are_written(config):
    jmjax("fit", config, "--out", "out", "--no-plots")
    config.write_text(CONFIG + 'scale = "aft"\n')
    result = jmjax("fit", config, "--out", "out", "--no-plots")
    assert "hazard_ratios-earlier.csv" in result.stderr and "hazard_ratios.csv" not in os.listdir("out")
    assert_frame_equal(pd.read_csv("out/time_ratios.csv"), jm.load("out/fit.jmjax").time_ratios())


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (("flares = ", "flare = "), (), "Did you mean 'flares'"),
        (("[data.tables]\nflares", "[data]\nsubjects"), (), "--table flares=FILE"),
        (("[data.tables]\nflares", "[data]\ntables"), (), "tables must be a section"),
        (('"flares.csv"', "3"), (), "tables.flares must be a name"),
        (("start, stop", "start, stops"), (), "flares.csv: Unknown column 'stops'. Did you mean 'stop'"),
        (("~ swollen", "~ swolen"), (), "Did you mean 'swollen'"),
        (("", ""), ("--table", "flares.csv"), "as in lesions=rows.csv"),
        (("", ""), ("--table", "flares=a", "--table", "flares=b"), "each name once"),
        (("", ""), ("--table", "flares=summary.csv", "--out", "."), "overwrite the input"),
    ],
)
def test_wrong_tables_are_refused(config, change, options, cause):
    config.write_text(CONFIG.replace(*change))
    assert_refused(jmjax("fit", config, *options), cause)


def test_the_ascites_config_has_the_subjects_that_its_script_derives():
    path = read_config(ROOT / "configs" / "pbc_ascites.toml").tables["subjects"]
    assert_frame_equal(pd.read_csv(path), runpy.run_path(ROOT / "scripts" / "pbc_ascites.py")["subjects"])
