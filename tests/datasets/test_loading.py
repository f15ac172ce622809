"""Tables as users save them give the result of a clean table, or an error that names the cause."""

import gzip
from functools import partial

import numpy as np
import pandas as pd
import pytest

from tests.datasets.helpers import get_values, load_content
from widthwise import WidthwiseError

CLEAN = """town,area,rooms,price
Zürich,1200.5,3,250000.5
Bern,850.25,2,180500
Bern,-640.75,1,99000
Zürich,1500,4,330250
Bern,990.5,2,210000
Bern,1100,3,240000
"""


X = [
    [0, 1, 1200.5, 3],
    [1, 0, 850.25, 2],
    [1, 0, -640.75, 1],
    [0, 1, 1500, 4],
    [1, 0, 990.5, 2],
    [1, 0, 1100, 3],
]


Y = [250000.5, 180500, 99000, 330250, 210000, 240000]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    return partial(load_content, tmp_path, target=["price"])


def prepend_column(name, cells):
    rows = zip([name, *cells], CLEAN.splitlines(), strict=True)
    return "".join(f"{cell},{row}\n" for cell, row in rows)


VARIANTS = {
    "clean": CLEAN,
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "excel's unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "pipes": CLEAN.replace(",", " | "),
    "aligned": CLEAN.replace(",", "    "),
    "decimal commas": GERMAN,
    "grouped with points": GERMAN.replace("250000", "250.000").replace("99000", "99.000"),
    "grouped with commas": CLEAN.replace("250000.5", '"$250,000.50"').replace("1500", '"1,500"'),
    "accounting": CLEAN.replace("-640.75", "(640.75)").replace("99000", "9.9E+04"),
    "separator line": "sep=;\n" + GERMAN,
    "title": "The price of houses, 2024\n\n" + CLEAN,
    "padded title": "price,,,\nSource,city hall,,\n,,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\nBern", "\n\n,,,\nBern") + "\n \n",
    "margins": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "repeated header": CLEAN.replace("Zürich,1500", "town,area,rooms,price\nZürich,1500"),
    "footer": CLEAN + "Total,5000.5,15,1309750.5\n\nSource: city hall\n",
    "comments": "# written manually\n" + CLEAN.replace("Zürich,1500", "# checked\nZürich,1500"),
    "manually typed": CLEAN.replace("price", " Price ").replace("Bern,990", "bern , 990"),
    "other spellings": CLEAN.replace("Bern,990", "Bern.,990").replace("Bern,850", "Ｂｅｒｎ,850"),
    "line break in the header": CLEAN.replace("area", '"floor\narea"'),
    "restarted index": prepend_column("index", [0, 1, 2, 0, 1, 2]),
    "pandas index": prepend_column("", range(6)),
    "named identifier": prepend_column("HouseID", [17, 4, 4, 90, 23, 8]),
    "row counter": prepend_column("house", range(101, 107)),
    "text identifier": prepend_column("code", [f"H-{i}" for i in range(6)]),
}


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_variants_give_the_clean_result(read, content):
    split = read(content)
    assert (split.train.task, *get_values(split.train)) == ("regression", X, Y)


def test_parquet_gzip_and_other_encodings_give_the_clean_result(read):
    frame = pd.DataFrame([line.split(",") for line in CLEAN.splitlines()[1:]], index=list("abcdef"))
    frame = frame.set_axis(["town", "area", "rooms", "price"], axis=1)
    frame = frame.astype({"town": "category", "area": float, "rooms": int, "price": float})
    for split in (
        read(frame.to_parquet(), name="table.parquet"),
        read(gzip.compress(CLEAN.encode()), name="table.csv.gz"),
        read(CLEAN.encode("cp1252"), encoding="windows-1252"),
    ):
        assert (split.train.x.tolist(), split.train.y.tolist()) == (X, Y)


ERRORS = {
    "row 3, column 'area': the value is missing": CLEAN.replace("850.25", ""),
    "row 5, column 'price': the value is missing": "Title\n" + CLEAN.replace("99000", "n/a"),
    "row 2, column 'town': the value is missing .*--categories": CLEAN.replace("Zürich", "NA"),
    "row 3, column 'area': '85O.25' is not a number": CLEAN.replace("850.25", "85O.25"),
    "row 3, column 'area': '1e999' is not a number": CLEAN.replace("850.25", "1e999"),
    "row 3 has 5 cells": CLEAN.replace("850.25", "850,25"),
    "row 3 has 6 cells": CLEAN.replace("850.25", "850,25").replace("\n", ",\n"),
    "'1.200' could be 1.2 or 1200": "area;price\n1.200;5\n850;7\n",
    "'1,200' could be 1200 or 1.2": 'area,price\n"1,200",5\n850,7\n',
    "different units": CLEAN.replace("1500", "15%"),
    "looks like a date": prepend_column("sold", [f"0{i}/02/2024" for i in range(1, 7)]),
    "differ only in case": prepend_column("gene", ["Aa", "aa"] * 3),
    "2 columns named 'area'": CLEAN.replace("rooms", "area"),
    "no column 'price'.*'cost'": CLEAN.replace("price", "cost"),
    "no column 'price'.*header": CLEAN.split("\n", 1)[1],
    "quotation mark in row 3": CLEAN.replace("Bern,850", '"Bern,850'),
    "--encoding": CLEAN.encode("cp1252"),
    "has no data": "",
    "no column to predict from": "id,price\n1,2.5\n2,3.5\n",
}


@pytest.mark.parametrize("cause", ERRORS)
def test_an_error_names_the_cause_of_an_invalid_table(read, cause):
    with pytest.raises(WidthwiseError, match=cause):
        read(ERRORS[cause])


def test_options_resolve_ambiguities(read):
    assert read("area;price\n1.200;5\n850;7\n", decimal=",").train.x.tolist() == [[1200], [850]]
    counted = prepend_column("house", range(101, 107))
    assert "excluded 'house'" in read(counted).notes[0]
    kept = read(counted, keep=["house"], drop=["town,area", "rooms"])
    assert kept.train.x.ravel().tolist() == list(range(101, 107))
    assert read(CLEAN, categories=["rooms"]).train.x[0].tolist() == [0, 1, 1200.5, 0, 0, 1, 0]
    assert read(CLEAN, task="classification").train.y[1] == "180500"


def test_years_and_dates_are_features(read):
    assert read(prepend_column("year", range(2001, 2007))).train.x[0, 0] == 2001
    dates = ["1970-01-02", "1970/01/03", "4 Jan 1970", '"January 5, 1970"', "06.01.1970"]
    split = read(prepend_column("sold", [*dates, "1970-01-07T12:00"]))
    assert split.train.x[:, 0].tolist() == [1, 2, 3, 4, 5, 6.5]


def test_missing_values_are_dropped_or_filled_from_training_rows(read):
    train = CLEAN.replace("Bern,850.25,2", "Bern,850.25,").replace("99000", "")
    test = "town,area,rooms\nBern,1,\nBern,2,1000\n"
    dropped, filled = read(train, test, missing="drop"), read(train, test, missing="fill")
    assert dropped.train.rows.tolist() == [2, 5, 6, 7]
    assert filled.train.x[:, 3].tolist() == [3, 3, 4, 2, 3]
    assert dropped.test.x[:, 3].tolist() == filled.test.x[:, 3].tolist() == [3, 1000]


def test_test_columns_are_matched_by_name(read):
    split = read(CLEAN, "Note;ROOMS;price;area;town\nx;3;;10,5;zürich\ny;1;7;20;Genf\n")
    assert split.test.x.tolist() == [[0, 1, 10.5, 3], [0, 0, 20, 1]]
    np.testing.assert_array_equal(split.test.y, [np.nan, 7])
    assert "'Genf'" in split.notes[-1]
    with pytest.raises(WidthwiseError, match="no column 'rooms'"):
        read(CLEAN, "town,area\nBern,1\n")


def test_a_category_named_average_is_no_footer(read):
    train = prepend_column("state", ["good", "average"] * 3)
    test = "state,town,area,rooms\ngood,Bern,1,1\naverage,Bern,1,1\n"
    assert read(train, test).test.x[:, 0].tolist() == [0, 1]


def test_two_integers_are_classes(read):
    split = read(prepend_column("sold", ["1", "0", "1.0", "0", "1", "1"]), target=["sold"])
    assert (split.train.task, split.train.y.tolist()) == ("classification", list("101011"))
