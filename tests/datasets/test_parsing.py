"""Numbers, headers, separators and comments in delimited text."""

import csv
import datetime
import io
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.datasets.helpers import MATRIX, MIDDLE_TARGET, format_matrix, get_values, load_content
from widthwise import WidthwiseError
from widthwise.datasets.parsing import parse_number


@pytest.fixture
def read(tmp_path):
    return partial(load_content, tmp_path, target=["y"])


@pytest.mark.parametrize(
    ("cell", "point", "comma"),
    [
        ("0.123", 0.123, None),
        ("1.234", 1.234, 1234),
        ("1 234,5 €", None, 1234.5),
        ("1'234.5", 1234.5, None),
        ("12,34,567", 1234567, None),
        ("−1,5e3", None, -1500),
        ("-$5", -5, -5),
        ("CHF 5", 5, 5),
        ("ABC123", None, None),
        ("1_000", None, None),
        ("10²", None, None),
        ("1.2.3", None, None),
    ],
)
def test_a_number_is_parsed_with_each_decimal_mark(cell, point, comma):
    results = (parse_number(cell, mark) for mark in ".,")
    assert tuple(result and result[0] for result in results) == (point, comma)


@pytest.mark.parametrize("target", ["b", "2"])
@pytest.mark.parametrize("delimiter", [" ", ",", "\t", ", "])
@pytest.mark.parametrize("comments", ["# ", "#"])
@pytest.mark.parametrize("header", ["a b c", "a,b,c", "b against a\na b c"])
def test_a_savetxt_header_names_the_right_column(read, header, comments, delimiter, target):
    text = format_matrix(header=header, comments=comments, delimiter=delimiter, footer="end")
    split = read(text, text, target=[target])
    assert get_values(split.train) == get_values(split.test) == MIDDLE_TARGET


def test_a_comment_that_mentions_the_target_is_not_the_header(read):
    split = read("# y by hand\n" + format_matrix(header="a y c", comments=""))
    assert get_values(split.train) == MIDDLE_TARGET


@pytest.mark.parametrize("separator", [",", " ", "\t"])
@pytest.mark.parametrize("row", ["1.5 2.5", "1.5", "1.5 2.5 3.5 4.5"])
def test_a_row_of_another_length_is_an_error(read, row, separator):
    text = f"y a b\n0.5 1 2\n{row}\n1.5 2 3\n2.5 3 1\n".replace(" ", separator)
    with pytest.raises(WidthwiseError, match=f"row 3 has {len(row.split())} cells"):
        read(text, missing="fill")


@pytest.mark.parametrize(
    "text",
    [
        format_matrix(delimiter=","),
        format_matrix(delimiter=",", newline=",\n"),
        format_matrix(delimiter=";").replace(".", ","),
        format_matrix(fmt="%26.18e") + "\n\n",
        "Measured in May\n" + format_matrix(delimiter=","),
        format_matrix(newline=" # checked twice\n# a b c\n"),
        format_matrix(delimiter=",", newline=" # checked\n"),
        "#1 2 3\n" + format_matrix(newline="\n#4 5 6\n"),
    ],
    ids=range(8),
)
def test_every_row_of_a_file_without_a_header_is_read(read, text):
    split = read(text, text, name="table.data", target=["2"])
    assert get_values(split.train) == get_values(split.test) == MIDDLE_TARGET


def test_a_short_first_row_is_not_a_title(read):
    with pytest.raises(WidthwiseError, match="row 2 has 1 cells"):
        read("# readings\n1.5\n" + format_matrix(delimiter=","), target=["1"])


def test_test_columns_without_a_header_are_matched_by_position(read):
    read = partial(read, format_matrix(delimiter=","), target=["1"])
    assert read("7,8\n").test.x.tolist() == [[7, 8]]
    assert get_values(read("6,7,8\n").test) == ([[7, 8]], [6])
    with pytest.raises(WidthwiseError, match="column '3': the value is missing"):
        read("6,7,\n")
    with pytest.raises(WidthwiseError, match=r"has 4 columns.*its 3 columns"):
        read("5,6,7,8\n")


def test_a_file_of_only_text_needs_no_header(read):
    split = read("low,2,acc\nhigh,more,unacc\nlow,more,acc\nhigh,more,acc\n", target=["3"])
    assert split.train.y.tolist() == ["acc", "unacc", "acc", "acc"]


def test_an_ambiguous_first_row_needs_an_option(read):
    text = "0,1,2\n5,3,9\n4,8,7\n"
    with pytest.raises(WidthwiseError, match="--header or --no-header"):
        read(text, target=["2"])
    assert read(text, target=["2"], header=True).train.y.tolist() == [9, 7]
    assert read(text, target=["2"], header=False).train.y.tolist() == [1, 3, 8]


def test_a_columns_name_takes_precedence_over_its_number(read):
    text = pd.DataFrame(MATRIX).to_csv()
    split = read(text, text, target=["1"])
    assert get_values(split.train) == get_values(split.test) == MIDDLE_TARGET
    named = format_matrix(header="a b c", comments="")
    assert get_values(read(named, target=["2"]).train) == MIDDLE_TARGET


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
@pytest.mark.parametrize(("quote", "names"), [('"', "714"), ("", "123"), ('"', "uvw")])
def test_r_row_names_are_not_parsed_as_a_column(read, separator, quote, names):
    text = "'a' 'y'\n'{}' 0.5 1.5\n'{}' 2.5 3.5\n'{}' 4.5 5.5\n".format(*names)
    split = read(text.replace("'", quote).replace(" ", separator))
    assert get_values(split.train) == ([[0.5], [2.5], [4.5]], [1.5, 3.5, 5.5])


def test_unquoted_decimal_commas_are_not_row_names(read):
    with pytest.raises(WidthwiseError, match="row 2 has 3 cells"):
        read("a,y\n7,5,1\n3,25,2\n9,5,3\n")


@pytest.mark.parametrize(("header", "target"), [("", "1"), ("y cylinders weight\tname\n", "y")])
def test_spaces_and_tabs_both_separate(read, header, target):
    rows = (
        '18.5   8   3504.\t"ford torino"\n# checked\n15.5   4   2130.\t"vw"\n9.5  6  850.\t"vw"\n'
    )
    split = read(header + rows, target=[target])
    expected = [[8, 3504, 1, 0], [4, 2130, 0, 1], [6, 850, 0, 1]], [18.5, 15.5, 9.5]
    assert get_values(split.train) == expected


FLOATS = st.floats(-1e12, 1e12)
CELLS = {
    "float": FLOATS,
    "integer": st.integers(-(10**9), 10**9),
    "date": st.dates(datetime.date(1900, 1, 1), datetime.date(2100, 1, 1)),
    "text": st.sampled_from(["Bern", "New York", 'a "b"', "x,y", "p;q", "u|v", "Zürich", "#1"]),
}


@st.composite
def draw_tables(draw, kinds):
    """Draw columns by name. A final 0.5 shows the decimal mark of each float column."""
    row_count = draw(st.integers(2, 8))
    columns = {}
    for index, kind in enumerate([*draw(st.lists(st.sampled_from(kinds), min_size=1)), "float"]):
        cells = draw(st.lists(CELLS[kind], min_size=row_count, max_size=row_count))
        columns[f"{kind} {index}"] = [*cells, 0.5 if kind == "float" else cells[0]]
    return columns


def assert_round_trip(directory, columns, text, has_header=True):
    names = list(columns) if has_header else [str(index + 1) for index in range(len(columns))]
    blocks = []
    for name, cells in columns.items():
        if name.startswith("text"):
            blocks.append(np.array(cells)[:, None] == sorted(set(cells)))
        else:
            blocks.append(np.array(cells, "M8[D]" if name.startswith("date") else float))
    expected = np.column_stack([block.astype(float) for block in blocks])
    options = {"target": names[-1:], "keep": names[:-1], "task": "regression"}
    split = load_content(directory, text, text, **options)
    for samples in (split.train, split.test):
        np.testing.assert_array_equal(np.column_stack([samples.x, samples.y]), expected)


deterministic = settings(derandomize=True, max_examples=100, deadline=None, database=None)


DIALECTS = st.tuples(
    st.sampled_from(",;\t| "),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
)


@deterministic
@given(
    draw_tables(list(CELLS)),
    st.booleans(),
    st.sampled_from(".,"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    DIALECTS,
)
def test_pandas_round_trip(tmp_path_factory, columns, index, decimal, encoding, dialect):
    separator, quoting, newline = dialect
    text = pd.DataFrame(columns).to_csv(
        sep=separator, index=index, decimal=decimal, quoting=quoting, lineterminator=newline
    )
    assert_round_trip(tmp_path_factory.getbasetemp(), columns, text.encode(encoding))


@deterministic
@given(draw_tables(list(CELLS)), DIALECTS)
def test_csv_round_trip(tmp_path_factory, columns, dialect):
    separator, quoting, newline = dialect
    output = io.StringIO()
    writer = csv.writer(output, delimiter=separator, quoting=quoting, lineterminator=newline)
    writer.writerows([columns, *zip(*columns.values(), strict=True)])
    assert_round_trip(tmp_path_factory.getbasetemp(), columns, output.getvalue())


@deterministic
@given(
    draw_tables(["float", "integer"]),
    st.sampled_from([" ", ",", "\t", ";", ", "]),
    st.sampled_from(["%.18e", "%.17g", "%30.17g"]),
    st.sampled_from(["# ", "", None]),
)
def test_savetxt_round_trip(tmp_path_factory, columns, delimiter, number_format, comments):
    columns = {name.replace(" ", "_"): cells for name, cells in columns.items()}
    header = "" if comments is None else delimiter.join(columns)
    matrix = np.column_stack(list(columns.values()))
    text = format_matrix(
        matrix, fmt=number_format, delimiter=delimiter, header=header, comments=comments
    )
    assert_round_trip(tmp_path_factory.getbasetemp(), columns, text, bool(header))
