"""The file formats of tables: text encodings, spreadsheets, LIBSVM and Parquet."""

import bz2
import datetime
import io
import subprocess
import sys
from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from sklearn.datasets import dump_svmlight_file

from tests.datasets.helpers import format_matrix, get_values, load_content
from tests.helpers import draw_normal
from widthwise import WidthwiseError
from widthwise.datasets.loading import load_dataset
from widthwise.datasets.splitting import SplitOptions
from widthwise.datasets.tables import TableOptions


@pytest.fixture
def read(tmp_path):
    return partial(load_content, tmp_path, target=["y"])


def test_a_wide_table_is_read(read):
    matrix = draw_normal(3, 20_000)
    names = ",".join(["y", *(f"feature_{index}" for index in range(19_999))])
    split = read(format_matrix(matrix, header=names, delimiter=",", comments=""))
    np.testing.assert_array_equal(np.column_stack([split.train.y, split.train.x]), matrix)


@pytest.mark.parametrize(
    ("written", "given"),
    [("latin-1", "latin-1"), ("utf-8-sig", "utf-8-sig"), ("cp850", "cp850"), ("utf-16", "cp1252")],
)
def test_every_python_codec_is_an_encoding(read, written, given):
    split = read("größe,y\n1.5,é\n2.5,ü\n".encode(written), encoding=given)
    assert (split.schema.features[0].name, split.train.y.tolist()) == ("größe", ["é", "ü"])


def write_workbook(**sheets):
    with pd.ExcelWriter(output := io.BytesIO(), engine="openpyxl") as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False, startrow=2, startcol=1)
    return output.getvalue()


def test_a_spreadsheet_keeps_its_types(read):
    frame = pd.DataFrame(
        {
            "size": [8.125, 1.375],
            "text": ["1,5", "2,5"],
            "day": [datetime.date(1970, 1, 2), datetime.datetime(1970, 1, 3, 12)],
            "y": [3, 4.5],
        }
    )
    content = write_workbook(notes=pd.DataFrame({"Read me": ["first"]}), data=frame)
    split = read(content, name="table.xlsx")
    assert get_values(split.train) == ([[8.125, 1.5, 1], [1.375, 2.5, 2.5]], [3, 4.5])
    assert split.train.rows.tolist() == [4, 5]
    german = read("size;y\n1,5;1\n8.500;2,5\n", content, test_name="test.xlsx")
    assert german.test.x.tolist() == [[8.125], [1.375]]


def test_several_matching_sheets_need_an_option(read):
    first, second = (pd.DataFrame({"a": [0.5, 1.5], "y": y}) for y in ([1, 2], [3, 4]))
    read = partial(read, write_workbook(first=first, second=second), name="table.xlsx")
    for sheet in (None, "third"):
        with pytest.raises(WidthwiseError, match=r"'first', 'second'.*--sheet"):
            read(sheet=sheet)
    assert read(sheet="second").train.y.tolist() == [3, 4]


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_test_files_keep_the_training_indices(read, zero_based):
    def dump(x, y):
        dump_svmlight_file(x, y, output := io.BytesIO(), zero_based=zero_based, comment="rows")
        return output.getvalue()

    x, y = [[0, 0, 0], [1.5, 0, 2], [0, 3, 0], [4, 0, 0]], [1, -1, 1, -1]
    split = read(bz2.compress(dump(x, y)), dump([[0, 7, 0]], [1]), name="a1a.bz2", target=[])
    assert get_values(split.train) == (x, ["1", "-1", "1", "-1"])
    assert get_values(split.test) == ([[0, 7, 0]], ["1"])


def test_libsvm_errors_name_their_cause(read):
    text = "1.5 1:2 2:0.5\n2.5 2:4\n"
    for options, cause in (
        ({"target": ["1"]}, "Omit --target"),
        ({"target": [], "test": "1 0:5\n"}, "counts its features from 0"),
        ({"target": [], "test": "a,b\n1,2\n"}, "not valid LIBSVM"),
    ):
        with pytest.raises(WidthwiseError, match=cause):
            read(text, **options)


def test_times_after_a_number_are_not_libsvm(read):
    split = read("0.5 1:30\n1.5 2:15\n", "2.5 1:10\n", target=["1"])
    assert (split.train.x.tolist(), split.test.x.tolist()) == ([[90], [135]], [[70]])


def write_parquet(**columns):
    parquet.write_table(pa.table(columns | {"y": [0.5, 1.5]}), output := io.BytesIO())
    return output.getvalue()


DAY = 86_400 * 10**9


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([DAY + 1, 3 * DAY // 2], pa.timestamp("ns")), [[1], [1.5]]),
        (pa.array([DAY, 2 * DAY], pa.timestamp("ns", "Asia/Tokyo")), [[1], [2]]),
        (pa.array([1, 2], pa.date32()), [[1], [2]]),
        (pa.array([60 * 10**9, 1_500_000_001], pa.time64("ns")), [[60], [1.500000001]]),
        (pa.array([1500, 2500], pa.duration("ms")), [[1.5], [2.5]]),
        (pa.array([Decimal("8.500"), Decimal("1.250")]), [[8.5], [1.25]]),
        (pa.array([[1.5, 2], [3, 4]]), [[1.5, 2], [3, 4]]),
        (pa.array([{"u": 1.5}, {"u": 2.5}]), [[1.5], [2.5]]),
        (pa.array([True, False]), [[0, 1], [1, 0]]),
        (pa.array(["NA", "EU"]), [[0, 1], [1, 0]]),
        (pa.array(["None", "null"], pa.large_string()), [[1, 0], [0, 1]]),
        (pa.array(["02134", "2134"]).dictionary_encode(), [[1, 0], [0, 1]]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_parquet_types_determine_the_column_kinds(read, column, expected):
    content = write_parquet(a=column)
    split = read(content, content, name="table.parquet", test_name="test.parquet")
    np.testing.assert_allclose([split.train.x, split.test.x], [expected] * 2, rtol=1e-12)


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (["NA", None], "row 2, column 'a': the value is missing"),
        ([None, "NA"], "row 1, column 'a': the value is missing"),
        ([1, None], "row 2, column 'a': the value is missing"),
        ([[1], [1, 2]], "column 'a', has the type list.*--drop"),
        ([b"\xff", b"\xfe"], "column 'a', has the type binary"),
    ],
)
def test_unusable_parquet_columns_are_named(read, column, cause):
    read = partial(read, write_parquet(a=column, b=[[1.5], [2.5]]), name="table.parquet")
    with pytest.raises(WidthwiseError, match=cause):
        read()
    assert read(drop=["a"]).train.x.tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize("name", ["parts", "parts.parquet"])
def test_a_directory_of_parquet_parts_is_one_table(tmp_path, name):
    frame = pd.DataFrame({"a": [0.5, 1.5, 2.5], "site": ["p", "p", "q"], "y": [3.5, 4.5, 5.5]})
    frame.to_parquet(tmp_path / name, partition_cols=["site"])
    (tmp_path / name / "_SUCCESS").touch()
    split = load_dataset(
        str(tmp_path / name), split=SplitOptions(holdout=0), table=TableOptions(["y"])
    )
    assert get_values(split.train) == ([[0.5, 1, 0], [1.5, 1, 0], [2.5, 0, 1]], [3.5, 4.5, 5.5])


def test_only_a_table_imports_arrow_and_none_imports_pandas(tmp_path):
    (tmp_path / "a.csv").write_text("id,town,day,y\n1,Bern,2024-01-31,1.5\n\n2,Biel,2024-02-01,2\n")
    code = (
        "import sys; from widthwise.datasets import loading as m;"
        "show = lambda: print({'pandas', 'pyarrow', 'sklearn'} & set(sys.modules)); show();"
        "m.load_dataset('a.csv', test='a.csv', table=m.TableOptions(['y'])); show()"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    before, after = process.stdout.splitlines()
    # Lazy imports need Python 3.15.
    assert after == "{'pyarrow'}" and before == ("set()" if sys.version_info >= (3, 15) else after)
