"""Cohorts that are prepared in blocks, and read from files."""

import jax
import numpy as np
import pandas as pd
import pytest

import jmjax as jm
from benchmarks import biobank
from jmjax.data import blocks, fingerprints
from jmjax.data.batches import gather_batch, make_chunks
from jmjax.data.design import freeze
from jmjax.results import counts

SUBJECTS = 30_000
MODEL = jm.JointModel(
    {name: jm.Marker(f"{name} ~ year + age + dose + (year | id)") for name in ("y1", "y2", "y3")},
    {"death": jm.Event("Surv(years, status == 'dead') ~ drug + value(y1)", baseline="weibull")},
    time="year",
)


@pytest.fixture(scope="module")
def tables():
    """Two markers share their visits. The dose changes only in the last subjects, so blocks differ."""
    random = np.random.default_rng(0)
    visits, subjects = (table.to_pandas() for table in biobank.simulate(np.arange(SUBJECTS), 3, random))
    visits["dose"] = np.where(visits.index > len(visits) - 2000, random.random(len(visits)), 0.0)
    visits.loc[random.random(len(visits)) < 0.2, "y3"] = np.nan
    visits.loc[visits["id"].isin(subjects["id"][[0, 9000, SUBJECTS - 1]]), ["y1", "y2", "y3"]] = np.nan
    assert len(visits) > blocks.BLOCK
    return visits, subjects


@pytest.fixture(scope="module")
def dataset(tables):
    return freeze(MODEL.spec, *tables)


def test_compressed_rows_have_each_subjects_cross_products(tables, dataset):
    rows = tables[0].merge(tables[1]).assign(one=1.0)
    for marker in dataset.markers:
        name, compressed = marker.design.name, marker.regression.compressed
        assert compressed.varying == [3, 4]
        for k in (0, 1, 9001, 17_000, *range(SUBJECTS - 4, SUBJECTS)):
            own = rows[rows["id"] == dataset.cohort.ids[k]].dropna(subset=name)
            whole = own[["one", "year", "one", "year", "age", "dose", name]].to_numpy()
            few = np.zeros((4, 7))
            few[:2] = np.hstack([compressed.root[..., k], compressed.between[..., k]])
            few[2:, 5:] = compressed.within[..., k]
            np.testing.assert_allclose(few.T @ few, whole.T @ whole, rtol=1e-10, atol=1e-10)


def test_shuffled_files_give_the_same_chunks_and_counts(tables, dataset, tmp_path, monkeypatch):
    visits, subjects = (table.sample(frac=1, random_state=1) for table in tables)
    for k in range(3):
        visits[k::3].assign(unused=pd.Timestamp(0)).to_parquet(tmp_path / f"visits-{k}.parquet")
    subjects.assign(id=" " + subjects["id"]).to_parquet(tmp_path / "subjects.parquet")
    read = freeze(MODEL.spec, str(tmp_path / "visits-*.parquet"), tmp_path / "subjects.parquet")
    for ours, theirs in zip(make_chunks(read), make_chunks(dataset), strict=True):
        assert (read.cohort.ids[ours.subject] == dataset.cohort.ids[theirs.subject]).all()
        for pair in zip(*(jax.tree.leaves(chunk.batch) for chunk in (ours, theirs)), strict=True):
            assert np.allclose(*pair, rtol=1e-9, atol=1e-9)
    in_blocks = counts.Counts.of(read)
    monkeypatch.setattr(fingerprints, "BLOCK", 2**40)
    whole = counts.Counts.of(dataset)
    assert (in_blocks.outcomes, in_blocks.columns) == (whole.outcomes, whole.columns)


def test_chunks_that_are_gathered_together_are_as_if_gathered_alone(dataset):
    chunks = make_chunks(dataset)
    assert sorted(np.concatenate([c.subject[c.sign > 0] for c in chunks])) == list(range(SUBJECTS))
    for chunk in chunks[::60] + chunks[-1:]:
        room = [chunk.batch.events[0].bounds.shape[1]]
        alone = gather_batch(dataset, chunk.subject, np.ones(len(chunk.subject), bool), room)
        jax.tree.map(
            np.testing.assert_array_equal,
            (alone.gaussian, alone.events),
            (chunk.batch.gaussian, chunk.batch.events),
        )


def test_the_order_is_numpys():
    random = np.random.default_rng(2)
    keys = [random.integers(0, size, 5000) * 1.0 for size in (3, 1, 40, 1, 50)]
    keys[2][::7] = keys[4][::9] = np.nan
    np.testing.assert_array_equal(blocks.lexsort(keys), np.lexsort(keys))


def test_a_later_change_to_the_table_does_not_reach_the_dataset(pbc):
    visits, subjects = pbc
    model = jm.JointModel({"albumin": jm.Marker("albumin ~ year + (1 | id)")}, time="year")
    marker = freeze(model.spec, visits, subjects).markers[0]
    assert not any(
        np.shares_memory(own, visits[name].to_numpy())
        for own, name in ((marker.response, "albumin"), (marker.time, "year"))
    )


def test_a_misspelt_column_is_offered_the_files_own(pbc, tmp_path):
    pbc[0].to_parquet(path := tmp_path / "visits.parquet")
    for formula, nearest in (("albumen ~ year", "albumin"), ("albumin ~ platelets", "platelet")):
        with pytest.raises(jm.DataError, match=f"Did you mean '{nearest}'"):
            jm.JointModel({"y": jm.Marker(formula)}, time="year").fit(path)


def test_a_few_long_histories_leave_the_others_shapes_alone(tables):
    visits, subjects = tables
    model = jm.JointModel(
        {"high": jm.Marker("y1 > 1 ~ year + (1 | id)", family="bernoulli")},
        {"death": jm.Event("Surv(years, status == 'dead') ~ dose + value(high)", baseline="weibull")},
        time="year",
    )
    long = subjects[["id", "years"]][1:4].merge(
        pd.DataFrame({"share": np.linspace(1e-4, 1, 10_000)}), how="cross"
    )
    noise = np.random.default_rng(0).normal(size=len(long))
    long = long.assign(year=long["years"] * long["share"], y1=noise, dose=noise)

    def cells(visits):
        """Rows of both kinds, with their padding, in the chunks that hold any other subject."""
        dataset = freeze(model.spec, visits, subjects)
        chunks = [c for c in make_chunks(dataset) if not np.isin(c.subject, [1, 2, 3]).all()]
        return sum(c.batch.visits[0].response.size + c.batch.events[0].bounds[0].size for c in chunks)

    plain, beside = cells(visits), cells(pd.concat([visits, long]))
    # In one shape, everyone would have room for 24 visits and 24 pieces.
    assert plain < 0.7 * SUBJECTS * 48
    assert beside < 1.05 * plain
