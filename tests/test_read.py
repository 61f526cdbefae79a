import codecs
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

from jmjax import datasets
from jmjax.data import read
from jmjax.data.read import read_table
from jmjax.errors import DataError

pytestmark = pytest.mark.quick

WANTED = {"id", "year", "alk_phos", "sex", "in_the_other_table"}
CLEAN = "id,year,alk_phos,sex,note\n1,0,1718,f,a\n1,0.5,,f,b\n2,1.25,980,m,c\n"
EXPECTED = pd.DataFrame(
    {"id": [1, 1, 2], "year": [0, 0.5, 1.25], "alk_phos": [1718, np.nan, 980], "sex": ["f", "f", "m"]}
)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, wanted=WANTED):
        path = tmp_path / "table.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(path, wanted, "id")

    return write_and_read


def one_column(*cells, separator=","):
    return f"id{separator}year\n" + "".join(f'{i}{separator}"{cell}"\n' for i, cell in enumerate(cells))


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": CLEAN.replace("0.5", '"0,5"').replace("1.25", '"1,25"'),
    "thousands commas": CLEAN.replace("1718", '"1,718"'),
    "thousands points": EUROPEAN.replace("1718", "1.718"),
    "thousands spaces": EUROPEAN.replace("1718", "1\u202f718"),
    "exponents": CLEAN.replace("1718", "1.718E+03"),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "mac line ends": "Export\r\r" + CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "title": "\ufeffStudy export, 2024\n\n" + CLEAN,
    "padded title": "Study export,,,,\n,,,,\n" + CLEAN,
    "title that names the id": "ID,4711\n" + CLEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "blank rows": CLEAN.replace("b\n", "b\n\n   \n,,,,\n,,\n") + "\n\n",
    "loose header": CLEAN.replace("id,year,alk_phos", " ID , Year,Alk Phos"),
    "header cell of two lines": CLEAN.replace("note", '"free\ntext"'),
    "padded cells": CLEAN.replace(",", " ,\u00a0"),
    "space before quotes": CLEAN.replace(",f,", ', "f",'),
    "quoted numbers": CLEAN.replace("1718", '"1718"').replace("2,", '"2",'),
    "ids saved as floats": CLEAN.replace("\n1,", "\n1.0,").replace("\n2,", "\n2.0,"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "cell of two lines": CLEAN.replace(",b", ',"b,\n""b"""'),
    "unused column twice": CLEAN.replace("\n", ",note\n"),
    **{
        f"missing as {word}": CLEAN.replace(",,", f",{word},") for word in ["NA", ".", "NULL", " n/a ", "NaN"]
    },
}


@pytest.mark.parametrize("case", SAME_AS_CLEAN)
def test_a_saved_file_gives_the_clean_result(read_text, case):
    assert_frame_equal(read_text(SAME_AS_CLEAN[case]), EXPECTED)


REFUSED = {
    "empty": ("\n", "is empty"),
    "header only": ("id,year", "no rows"),
    "header and blank rows": ("id,year\n,\n\n", "no rows"),
    "latin-1": (CLEAN.replace(",m,", ",é,").encode("latin-1"), "not UTF-8"),
    "utf-16": (codecs.BOM_UTF16_LE + CLEAN.encode("utf-16-le"), "not UTF-8"),
    "no id column": (CLEAN.replace("id,", "pid,"), "Did you mean 'pid'"),
    "spaces as separators": (CLEAN.replace(",", " "), "separated by commas"),
    "column twice": (CLEAN.replace("note", "year"), "Columns 2 and 5 are both named 'year'"),
    "column twice, loosely": (CLEAN.replace("note", "SEX").replace("sex", "Sex"), "both named 'sex'"),
    "short row": ("Title\n\n" + CLEAN.replace(",f,b", ""), "5 cells but row 5 has 3"),
    "bare decimal comma": (CLEAN.replace("0.5", "0,5"), "row 3 has 6.*decimal comma"),
    "open quote in the last column": (CLEAN.replace(",a\n", ',"a\n'), "Line 2 has a quote"),
    "open quote elsewhere": (CLEAN.replace("0.5", '"0.5'), "Line 3 has a quote"),
    "stray text": (CLEAN.replace("b\n", "b\n\n  \n").replace("1.25", "late"), "'year' has 'late' in row 6"),
    "detection limit": (CLEAN.replace("980", "<10"), "'alk_phos' has '<10' in row 4"),
    "stray text among decimal commas": (EUROPEAN.replace("1,25", "#DIV/0!"), "'#DIV/0!' in row 4"),
    "two decimal marks": (one_column("1.5", "2,5", "3.5"), "'2,5' in row 3"),
    "comma either way": (one_column("12", "1,234"), "'1,234' in row 3, which may mean 1234 or 1.234"),
    "point either way": (one_column("1.234", "12", separator=";"), "may mean 1.234 or 1234"),
    "units in every cell": (one_column(*(f"{n} mg" for n in range(30))), "'0 mg' in row 2.*without units"),
    "dates": (one_column(*(f"2020-01-{n:02}" for n in range(1, 30))), "dates as the time since entry"),
    "category in two cases": (CLEAN.replace(",m,", ",F,"), "'F' in row 4, and 'f' elsewhere"),
    "colour codes": (CLEAN.replace(",m,", ",\x1b[32mf,"), "in row 4, with hidden codes"),
    "no id": (CLEAN.replace("\n2,", "\n,"), "'id' is empty in row 4"),
    "totals": (CLEAN + "Total,1.75,2698,,\n", "Row 5 has the id 'Total'"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_an_unclear_file_is_refused_with_its_name_and_the_cause(read_text, case):
    text, cause = REFUSED[case]
    with pytest.raises(DataError, match=rf"table\.csv: .*{cause}"):
        read_text(text)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1.234", "12"], [1.234, 12]),
        (["0,125", "1,234"], [0.125, 1.234]),
        (["1,234,567", "1,234"], [1234567, 1234]),
        (["1.234,5", "-,5", "+2"], [1234.5, -0.5, 2]),
        (["1'234.5", "2"], [1234.5, 2]),
        (["1 234", "2"], [1234, 2]),
    ],
)
def test_a_column_settles_its_own_decimal_mark(read_text, cells, numbers):
    assert read_text(one_column(*cells))["year"].tolist() == numbers


@pytest.mark.parametrize("ids", [["007", "7"], ["1.1", "1.10"], ["1e3", "1000"], ["1" * 20, "1" * 19 + "2"]])
def test_ids_that_are_equal_only_as_numbers_stay_apart(read_text, ids):
    assert read_text("\n".join(["id", *ids]))["id"].tolist() == ids


def test_an_integer_id_has_the_text_it_had_in_the_file(read_text):
    numbers = read_text("id\n9007199254740993\n12\n")["id"]
    text = read_text("id\n9007199254740993\n12\n007\n")["id"]
    assert numbers.astype(str).tolist() == text.tolist()[:2]


def test_names_that_differ_only_in_case_are_not_confused(read_text):
    frame = read_text("id,T,Age,age\n1,2,3,4\n", {"t", "T", "age"})
    assert frame.to_dict("list") == {"id": [1], "T": [2], "age": [4]}


def test_categories_keep_their_names(read_text):
    cells = ["None", "-", "10 mg", "Genève", "Gene\u0300ve", "NA"]
    column = read_text(one_column(*cells))["year"]
    assert column[:5].tolist() == ["None", "-", "10 mg", "Genève", "Genève"]
    assert pd.isna(column[5])


def test_true_and_false_are_booleans(read_text):
    assert read_text(one_column("TRUE", "false"))["year"].dtype == bool
    np.testing.assert_array_equal(read_text(one_column("TRUE", "", "False"))["year"], [1, np.nan, 0])


def test_a_column_without_values_is_missing_numbers(read_text):
    np.testing.assert_array_equal(read_text(one_column("", "NA"))["year"], [np.nan, np.nan])


def test_a_fault_far_down_a_long_file_is_found(read_text):
    with pytest.raises(DataError, match="'high' in row 200002"):
        read_text(one_column(*["1.5"] * 200_000, "high"))


@pytest.mark.parametrize("options", [{}, {"sep": "\t", "na_rep": "NA"}, {"sep": ";", "decimal": ","}])
def test_the_trial_data_survives_saving(read_text, options):
    for table in datasets.pbc():
        assert_frame_equal(read_text(table.to_csv(index=False, **options), set(table.columns)), table)


def test_parquet_parts_are_read_in_order(tmp_path):
    folder = tmp_path / "export [2]"
    folder.mkdir()
    table = EXPECTED.assign(note="unused").rename(columns={"year": "Year"})
    table[2:].astype({"alk_phos": int}).to_parquet(folder / "b.parquet")
    table[:2].to_parquet(folder / "a.parquet")
    assert_frame_equal(read_table(folder / "*.parquet", WANTED, "id"), EXPECTED)

    table.drop(columns="sex").to_parquet(folder / "c.parquet")
    with pytest.raises(DataError, match=r"c\.parquet has the column 'sex'"):
        read_table(folder / "*.parquet", WANTED, "id")


def read_parts(folder, *parts):
    for k, part in enumerate(parts):
        part.to_parquet(folder / f"{k}.parquet")
    return read_table(folder / "*.parquet", WANTED, "id")


def test_parquet_parts_with_no_values_have_no_say_in_a_type(tmp_path):
    empty, blank = pd.DataFrame({name: [] for name in EXPECTED}), EXPECTED[2:].assign(sex=np.nan)
    found = read_parts(tmp_path, pd.DataFrame(), empty, EXPECTED[:2], blank)
    assert_frame_equal(found, EXPECTED.assign(sex=["f", "f", None]))
    with pytest.raises(DataError, match=r"'id' has the type int64 in .*2\.parquet, but .* in .*3\.parquet"):
        read_parts(tmp_path, empty, empty, EXPECTED[:2], blank.astype({"id": str}))


def test_parquet_ids_may_be_an_index_that_counts_up(tmp_path):
    parts = (EXPECTED[["year"]].set_axis(pd.RangeIndex(k, 7, 2, name="id")) for k in (1, 2))
    assert list(read_parts(tmp_path, *parts)["id"]) == [1, 3, 5, 2, 4, 6]


@pytest.mark.parametrize(
    ("parts", "levels"),
    [
        ([pd.Categorical([3, 1]), pd.Categorical([2, None])], [1, 2, 3]),
        ([pd.Categorical(["m"]), pd.Categorical(["f"])], ["f", "m"]),
        ([["f"], pd.Categorical(["f"], ["m", "f"])], ["m", "f"]),
        ([pd.Categorical(["f"], ordered=True), pd.Categorical(["f"], ["m", "f"], ordered=True)], ["m", "f"]),
        ([pd.Categorical(["m"], ordered=True), pd.Categorical(["f"], ordered=True)], None),
    ],
)
def test_parquet_categories_do_not_follow_the_order_of_the_files(parts, levels, tmp_path):
    tables = [pd.DataFrame({"id": 1, "sex": part}) for part in parts]
    if levels is None:
        with pytest.raises(DataError, match="different ordered categories of 'sex'"):
            read_parts(tmp_path, *tables)
        return
    found = read_parts(tmp_path, *tables)["sex"]
    assert list(found.cat.categories) == levels
    assert list(found.dropna()) == [cell for table in tables for cell in table["sex"].dropna()]


def test_parquet_numbers_stored_as_text_or_decimals_are_numbers(tmp_path):
    columns = {"id": [1.0, 1.0, 2.0], "year": [Decimal(0), Decimal("0.5"), Decimal("1.25")]}
    columns |= {"alk_phos": ["1718", "NA", " 980"], "sex": ["f", "f", "m"]}
    pq.write_table(pa.table(columns), tmp_path / "table.parquet")
    assert_frame_equal(read_table(tmp_path / "table.parquet", WANTED, "id"), EXPECTED)


def test_a_parquet_categorical_is_taken_as_it_is(tmp_path):
    table = pd.DataFrame({"id": ["01", "02"], "sex": pd.Categorical(["Aa", "aa"])})
    table.set_index("id").to_parquet(tmp_path / "table.parquet")
    assert_frame_equal(read_table(tmp_path / "table.parquet", WANTED, "id"), table, check_like=True)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.XLSX", "Excel"),
        ("a.dta", "Stata"),
        ("a.sav", "SPSS"),
        ("a.sas7bdat", "SAS"),
        ("a.parquet", "Parquet"),
    ],
)
def test_other_formats_are_named(tmp_path, name, cause):
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(DataError, match=cause):
        read_table(tmp_path / name, WANTED, "id")


@pytest.mark.parametrize(
    ("name", "cause"), [("absent.csv", "no such file"), ("a/*.parquet", "no such file"), ("", "a folder")]
)
def test_a_path_that_is_no_file_is_refused(tmp_path, name, cause):
    with pytest.raises(DataError, match=cause):
        read_table(tmp_path / name, WANTED, "id")


def test_the_limits_are_enforced(tmp_path, read_text, monkeypatch):
    EXPECTED.to_parquet(tmp_path / "table.parquet")
    monkeypatch.setattr(read, "MAX_PARQUET_ROWS", 2)
    with pytest.raises(DataError, match="more rows than the limit of 2"):
        read_table(tmp_path / "table.parquet", WANTED, "id")
    monkeypatch.setattr(read, "MAX_BYTES", 10)
    with pytest.raises(DataError, match="the limit is"):
        read_text(CLEAN)
