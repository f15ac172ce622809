"""What a training table determines, and how test files are read by it."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.cli.helpers import read_csv, run_for_error, run_for_summary, write_csv
from tests.datasets.helpers import load_content
from widthwise import WidthwiseError

FORMAT_1 = Path(__file__).parents[1] / "reference" / "tables-format-1"


@pytest.fixture
def read(tmp_path):
    return partial(load_content, tmp_path, target=["y"])


def format_column(cells, name="a"):
    """Return a table of the cells, with a second feature and a target."""
    rows = (f"{cell}\t{index % 2}\t{index}e-1\n" for index, cell in enumerate(cells))
    return f"{name}\tb\ty\n" + "".join(rows)


@pytest.mark.parametrize(
    ("training", "test", "expected"),
    [
        (["8.500", "1,5"], "8.500", 8500),
        (["8.500", "1,5"], "8,500", 8.5),
        (["8,500", "1.5"], "8,500", 8500),
        (["8.500", "1,5"], "8.25", 8.25),
        (["$1.5", "$2"], "3", 3),
        (["5%", "6%"], "10 %", 10),
        (["13/01/1970", "14/01/1970"], "01/02/1970", 31),
        (["01/13/1970", "01/14/1970"], "01/02/1970", 1),
        (["13/01/1970", "14/01/1970"], "1970-01-03", 2),
    ],
)
def test_a_test_file_is_read_with_the_training_formats(read, training, test, expected):
    assert read(format_column(training), format_column([test])).test.x[0, 0] == expected


def test_integers_take_the_decimal_mark_of_their_table(read):
    assert read("a;y\n850;1,5\n70;2,5\n", "a\n8.500\n").test.x.tolist() == [[8500]]


@pytest.mark.parametrize(
    ("training", "test", "cause"),
    [
        (["0.1", "0.2"], "10%", "different units"),
        (["10%", "20%"], "0.1", "different units"),
        (["$5", "$6"], "¥5", r"'¥5' and the training data \(\$\) have different units"),
        (["R$ 5", "R$ 6"], "$5", "different units"),
        (["14:35", "15:10"], "14.5", "different units"),
        (["13/01/1970", "14/01/1970"], "01/13/1970", "is not a date"),
    ],
)
def test_another_unit_in_a_test_file_is_an_error(read, training, test, cause):
    with pytest.raises(WidthwiseError, match=f"test.csv, row 2, column 'a': .*{cause}"):
        read(format_column(training), format_column([test]))


@pytest.mark.parametrize("test", ["a\tb\n8,500\t1,5\n", "a;b\n8,500;1\n"])
def test_a_test_file_that_contradicts_the_training_format_is_an_error(read, test):
    with pytest.raises(WidthwiseError, match=r"'8,500' could be 8500 or 8\.5.*--decimal"):
        read(format_column(["1.5", "2.5"]), test)


def test_a_saved_model_keeps_the_formats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (f"{size}.000;{size}0,5 €\n" for size in range(5, 13))
    Path("train.csv").write_text("size;y\n" + "".join(rows), encoding="utf-8")
    run_for_summary("fit", "train.csv", "--target", "y", "--save", "model.npz")
    run_for_summary(
        "predict", write_csv("a.csv", size=["8.500"]), "--model", "model.npz", "--out", "b.csv"
    )
    assert float(read_csv("b.csv")["mean"][0]) == pytest.approx(85.5, abs=1)
    percent = write_csv("a.csv", size=["8%"])
    assert "different units" in run_for_error("predict", percent, "--model", "model.npz")


@pytest.mark.parametrize("name", ["regression", "classification"])
def test_a_model_of_format_1_predicts_the_same(name, tmp_path):
    model, out = FORMAT_1 / f"{name}.npz", tmp_path / "out.csv"
    assert json.loads(np.load(model)["header"].item())["version"] == 1
    options = "predict", FORMAT_1 / "new.csv", "--missing", "fill", "--out", out
    run_for_summary(*options, "--model", model, "--save", tmp_path / "model.npz")
    actual, expected = read_csv(out), read_csv(FORMAT_1 / f"{name}.csv")
    assert json.loads(np.load(tmp_path / "model.npz")["header"].item())["version"] == 3
    run_for_summary(*options, "--model", tmp_path / "model.npz")
    assert read_csv(out) == actual and list(actual) == list(expected)
    assert actual.pop("label", None) == expected.pop("label", None)
    for key, cells in expected.items():
        np.testing.assert_allclose(np.array(actual[key], float), np.array(cells, float), rtol=1e-9)


def test_a_store_of_format_1_repeats_its_data_options(tmp_path):
    options = "--kernel", FORMAT_1 / "kernel.zarr", "--noise", 100, "--out", tmp_path / "out.csv"
    notes = run_for_summary("predict", FORMAT_1 / "train.csv", *options)["notes"]
    assert not any("not in the store" in note for note in notes)
    actual, expected = read_csv(tmp_path / "out.csv"), read_csv(FORMAT_1 / "stored.csv")
    for key, cells in expected.items():
        np.testing.assert_allclose(np.array(actual[key], float), np.array(cells, float), rtol=1e-6)


TOWNS = "town,area,y\nBern,1,1.5\nNew York,2,2.5\nTotal,4,2.5\nBern,5,3.5\n"


@pytest.mark.parametrize(
    ("training", "test", "expected"),
    [
        (TOWNS, "town,area\nBern,1\n,\nBern,2\n", [1, 3, 2]),
        (TOWNS, "town,area\nBern,1\n,\n", [1, 3]),
        (TOWNS, "town,area\nBern,1\nNew York,\n", [1, 3]),
        (TOWNS, "town,area\nBern,1\nRio de Janeiro,\n", [1, 3]),
        (TOWNS, "town,area\n#5,\nBern,1\n", [3, 1]),
        ("a,y\n2,0.5\n4,1.5\n", "a\n1\n\n2\n", [1, 3, 2]),
        ("a,y\n2,0.5\n4,1.5\n", 'a\n1\n""\n', [1, 3]),
        ("a,y\n2,0.5\n4,1.5\n", "a\n#N/A\n1\n", [3, 1]),
    ],
)
def test_no_test_row_is_skipped(read, training, test, expected):
    assert read(training, test, missing="fill").test.x[:, -1].tolist() == expected
    with pytest.raises(WidthwiseError, match=r"test\.csv, row \d.*the value is missing"):
        read(training, test)


def test_a_category_is_neither_a_total_nor_a_repeated_header(read):
    assert read(TOWNS, "town,area\nBern,1\nTotal,2\n").test.x[:, -1].tolist() == [1, 2]
    assert read("a,y\na,0.5\nb,1.5\n", "a\nb\na\n").test.x.tolist() == [[0, 1], [1, 0]]


def test_blank_lines_and_comments_in_a_test_file_are_skipped(read):
    split = read(TOWNS, "town,area\nBern,1\n\n# checked\nBern,2\nSum,3\nSource: city hall\n\n")
    assert split.test.rows.tolist() == [2, 5]


NUMBERS = [7, 3, 12, 5, 9, 2]


@pytest.mark.parametrize(
    ("pattern", "convert"),
    [
        ("1970-{:02}", lambda n: np.datetime64(f"1970-{n:02}-01").astype(int)),
        ("{:02}/1970", lambda n: np.datetime64(f"1970-{n:02}-01").astype(int)),
        ("{}-Jan-1970", lambda n: n - 1),
        ("{}.1.1970 12:00", lambda n: n - 0.5),
        ("1/13/1970 {}:00:00 AM", lambda n: 12 + n % 12 / 24),
        ("{}:35", lambda n: 60 * n + 35),
        ("{}:35 PM", lambda n: 60 * (n % 12 + 12) + 35),
        ("0 days 00:{:02}:01.5", lambda n: 60 * n + 1.5),
        ("R$ {}.25", lambda n: n + 0.25),
        ("{},25 zł", lambda n: n + 0.25),
        ("₩{},000.5", lambda n: 1000 * n + 0.5),
    ],
)
def test_times_months_and_amounts_are_features(read, pattern, convert):
    split = read(format_column(map(pattern.format, NUMBERS)))
    np.testing.assert_allclose(split.train.x[:, 0], list(map(convert, NUMBERS)))


@pytest.mark.parametrize(
    "pattern", ["199{}Q1", "Q1 200{}", "{}0-99", "{}h 30m", "{}/16", "{}.5 kg", "<{}", "PT{}M"]
)
def test_other_quantities_are_not_identifiers(read, pattern):
    text = format_column(map(pattern.format, range(1, 8)))
    with pytest.raises(WidthwiseError, match=r"column 'a'.*--drop"):
        read(text)
    assert read(text, drop=["a"]).train.x.shape == (7, 1)


@pytest.mark.parametrize("pattern", ["H-{}", "user{}@example.org", "{}f3a9c1e-77b2", "Item {}"])
def test_codes_are_identifiers(read, pattern):
    assert "excluded 'a'" in read(format_column(map(pattern.format, range(7)))).notes[0]


@pytest.mark.parametrize(("name", "cells"), [("NO", NUMBERS), ("Index", [*NUMBERS, 7])])
def test_measurements_with_an_identifiers_name_need_an_option(read, name, cells):
    with pytest.raises(WidthwiseError, match=f"column '{name}'.*--keep or --drop"):
        read(format_column(cells, name))
    assert read(format_column(cells, name), keep=[name]).train.x[:, 0].tolist() == cells
    assert f"excluded '{name}'" in read(format_column([1, 2, 5, 9], name)).notes[0]


def test_the_order_of_a_date_can_be_given(read):
    text = format_column(["01/02/70", "02/02/70"])
    with pytest.raises(WidthwiseError, match="--date-order dmy or --date-order mdy"):
        read(text)
    assert read(text, date_order="dmy").train.x[:, 0].tolist() == [31, 32]
    assert read(text, date_order="mdy").train.x[:, 0].tolist() == [1, 32]


@pytest.mark.parametrize(
    ("options", "has_rows"),
    [
        ((), True),
        (("--test", "sorted.csv", "--test-size", 5), True),
        (("--test", "sorted.csv"), False),
    ],
)
def test_predictions_can_be_matched_to_rows(options, has_rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    y = np.arange(40) + 0.5
    write_csv("sorted.csv", a=y, y=y)
    run_for_summary("predict", "sorted.csv", "--target", "y", "--out", "out.csv", *options)
    table = read_csv("out.csv")
    assert ("row" in table) == has_rows
    expected = y[np.array(table["row"], int) - 2] if has_rows else y
    np.testing.assert_allclose(np.array(table["mean"], float), expected, atol=0.3)
