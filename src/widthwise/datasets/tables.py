"""Reading delimited text, spreadsheets, Parquet and LIBSVM files into Arrow columns."""

# Python 3.15 defers these imports, so that commands that read no table start faster.
__lazy_modules__ = ["pyarrow", "pyarrow.compute", "pyarrow.csv"]

import bz2
import csv
import gzip
import io
import json
import lzma
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.resources import require_memory
from widthwise.datasets import parsing
from widthwise.datasets.arrays import translate_read_errors
from widthwise.datasets.parsing import SYNTAX, Names, TextLayout, clean_cell, normalize_name

FileType = Literal["text", "spreadsheet", "parquet", "libsvm"]

_PARQUET_SUFFIXES = (".parquet", ".pq")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_UNSUPPORTED_SUFFIXES = (".zip", ".pkl", ".pickle", ".pt", ".pth", ".joblib", ".h5")
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_LIBSVM_LINE = re.compile(r"\s*[-+\d.,e]+\s+(qid|\d+):[-+\d.]")
_CLOCK_TIME = re.compile(r"\d+(:\d\d(\.\d+)?){1,2}")


@dataclass(frozen=True)
class TableOptions:
    """The command-line options of the same names."""

    target: Sequence[str] = ()
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()
    categories: Sequence[str] = ()
    missing: str = "error"
    decimal: str | None = None
    encoding: str = "utf-8"
    date_order: str | None = None
    header: bool | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        validation.validate_choice("--missing", self.missing, ("error", "drop", "fill"))
        if self.decimal not in (None, *SYNTAX["number"].formats):
            raise WidthwiseError(f"--decimal must be '.' or ','; got {self.decimal!r}.")
        validation.validate_choice("--date-order", self.date_order or "dmy", SYNTAX["date"].formats)


@dataclass(frozen=True, eq=False)
class DataTable:
    """A file's columns, before their cells are interpreted.

    Attributes:
        path: The file, for messages.
        columns: Strings, or the types that a Parquet or LIBSVM file declares.
        rows: Each row's number, as in a spreadsheet.
        file_type: The format of the file.
        has_header: If False, the columns are named "1", "2" and so on.
        separator: The separator of delimited text, or else "".
        notes: What was inferred about the layout, for the user to check.
    """

    path: Path
    columns: "dict[str, pa.ChunkedArray]"
    rows: Int[np.ndarray, " n"]
    file_type: FileType
    has_header: bool = True
    separator: str = ""
    notes: list[str] = field(default_factory=list)

    def find_column(self, name: str) -> str | None:
        """Return the column of this name, ignoring case and spacing if that is unambiguous."""
        return name if name in self.columns else self._normalized_names.get(normalize_name(name))

    @cached_property
    def _normalized_names(self) -> dict[str, str]:
        keys = {name: normalize_name(name) for name in self.columns}
        counts = Counter(keys.values())
        return {key: name for name, key in keys.items() if counts[key] == 1}

    def require_column(self, name: str, role: str) -> str:
        """Return the result of `find_column`, or raise an error that states the column's `role`."""
        if (found := self.find_column(name)) is None:
            raise WidthwiseError(f"{self.path} has no column {name!r}, {role}. {self.list_names()}")
        return found

    def list_names(self) -> str:
        """Return a sentence that lists the columns."""
        if not self.has_header:
            return f"It has no header row, so its columns are numbered 1 to {len(self.columns)}."
        names = ", ".join(repr(name[:40]) for name in islice(self.columns, 20))
        return f"Its header row names {names}{' and more' * (len(self.columns) > 20)}."

    def get_strings(self, name: str) -> "pa.ChunkedArray":
        """Return a column as strings, with "" for nulls."""
        column = self.columns[name]
        try:
            strings = column if column.type == pa.string() else column.cast(pa.string())
        except pa.ArrowException:
            raise WidthwiseError(
                f"{self.path}, column {name!r}, has the type {column.type}, which is not a number, "
                "a date, text, or lists of one length. Pass the column to --drop."
            ) from None
        return strings.fill_null("") if strings.null_count else strings

    def factorize_column(self, name: str) -> tuple[list[str], Int[np.ndarray, " n"]]:
        """Return a column's distinct cells, and for each row the index of its cell."""
        encoded = self.get_strings(name).dictionary_encode().combine_chunks()
        # Arrow takes a quotation mark after a space literally.
        cells = (re.sub(r'^ +"(.*)" *$', r"\1", cell) for cell in encoded.dictionary.to_pylist())
        return list(map(clean_cell, cells)), np.from_dlpack(encoded.indices)

    def create_error(self, name: str, cell: str, message: str) -> WidthwiseError:
        """Return an error that locates the first row in which the column `name` has `cell`."""
        cells, indices = self.factorize_column(name)
        row = self.rows[np.argmax(indices == cells.index(cell))]
        return WidthwiseError(f"{self.path}, row {row}, column {name!r}: {message}")


def read_table(
    path: Path,
    options: TableOptions,
    expected: Names,
    categories: Names | None = None,
    is_libsvm: bool | None = None,
) -> DataTable:
    """Read a file, or a directory of Parquet files.

    Args:
        path: The file or directory.
        options: `encoding`, `header` and `sheet` apply.
        expected: Names of columns, which identify the header row below a title.
        categories: For a test file, the training categories, which are never taken for comments.
        is_libsvm: Whether text is in LIBSVM's format. Default: inferred.
    """
    if (suffix := path.suffix.lower()) in _UNSUPPORTED_SUFFIXES:
        raise WidthwiseError(f"Cannot read {path.suffix} files. Save {path} as CSV or .npz.")
    if is_parquet(path):
        table = _read_parquet(path)
    elif suffix in _SPREADSHEET_SUFFIXES:
        text = _read_sheet(path, options.sheet, expected)
        table = _parse_text(path, text, options.header, expected, categories)
    elif "\0" in (text := read_text(path, options.encoding)):
        raise WidthwiseError(f"{path} is not a text table. Save it as CSV, in UTF-8.")
    elif is_libsvm or (is_libsvm is None and _detect_libsvm(text, bool(options.target))):
        table = _parse_libsvm(path, text, expected if is_libsvm else ())
    else:
        text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
        table = _parse_text(path, text, options.header, expected, categories)
    if not len(table.rows):
        raise WidthwiseError(f"{path} has no data. Expected at least one row.")
    return table


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """Return the text of a file, which its suffix may mark as compressed.

    Args:
        path: The file.
        encoding: The name of a Python codec. A byte-order mark takes precedence.
    """
    with translate_read_errors(path), _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
        content = file.read()
    try:
        return content.decode(json.detect_encoding(content).removesuffix("utf-8") or encoding)
    except LookupError:
        raise WidthwiseError(f"Unknown encoding {encoding!r}. Try windows-1252.") from None
    except UnicodeError:
        raise WidthwiseError(
            f"{path} is not {encoding} text. Save it as UTF-8, or name a table's encoding, as in "
            "--encoding windows-1252."
        ) from None


def _parse_text(
    path: Path, text: str, has_header: bool | None, expected: Names, categories: Names | None
) -> DataTable:
    """Parse delimited text, or the CSV text of a spreadsheet, with `read_table`'s arguments."""
    is_sheet = path.suffix.lower() in _SPREADSHEET_SUFFIXES
    separators = "," if is_sheet else parsing.SEPARATORS
    # DOS programs end a file with Ctrl-Z.
    text = text.rstrip("\x1a")
    text = text.rstrip("\n") if text.endswith("\n\n") else text
    try:
        layout = parsing.find_layout(text, separators, expected, has_header)
        notes = []
        if not layout.has_header:
            notes.append(f"{path.name}: no header row")
        elif layout.first_row > 1:
            notes.append(f"{path.name}: the header is row {layout.first_row}")
        if columns := _parse_regular_text(text, layout):
            rows = np.arange(len(columns[0])) + layout.first_row + layout.has_header
        elif records := parsing.select_records(text, layout, categories, notes):
            rows = np.array([number for number, _ in records])
            text = parsing.format_csv(row for _, row in records)
            columns = _parse_csv(text, ",", 0, len(layout.names))
        else:
            raise csv.Error("it has no data. Expected rows below the header")
    except csv.Error as error:
        raise WidthwiseError(f"{path}: {error}.") from None
    if layout.has_header:
        names = [re.sub(r"^#+ ?(?=.)", "", layout.names[0]), *layout.names[1:]]
        required = {index for index, name in enumerate(names) if name}
        names = [name or f"Unnamed: {index}" for index, name in enumerate(names)]
    else:
        names = [str(index + 1) for index in range(len(columns))]
        required = set(range(max(len(names) - 1, 0 if categories is None else len(expected))))
    # Margins and trailing separators give empty columns.
    named_columns = [
        (name, column)
        for index, (name, column) in enumerate(zip(names, columns, strict=True))
        if index in required or pc.max(pc.binary_length(column)).as_py()
    ]
    by_name = _index_by_name(path, named_columns)
    file_type: FileType = "spreadsheet" if is_sheet else "text"
    return DataTable(path, by_name, rows, file_type, layout.has_header, layout.separator, notes)


def _parse_csv(text: str, separator: str, skip_rows: int, width: int) -> "list[pa.ChunkedArray]":
    names = list(map(str, range(width)))
    block_size = min(2**22 + 2**11 * width, 2**30)
    # The text is copied into Arrow's memory. Its threads would need the GIL to release Python's,
    # which can deadlock at exit.
    stream = pa.BufferOutputStream()
    for offset in range(0, len(text), 2**20):
        stream.write(text[offset : offset + 2**20].encode())
    return read_csv(
        stream.getvalue(),
        ReadOptions(column_names=names, skip_rows=skip_rows, block_size=block_size),
        ParseOptions(delimiter=separator, ignore_empty_lines=False),
        ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    ).columns


def _parse_regular_text(text: str, layout: TextLayout) -> "list[pa.ChunkedArray]":
    """Return the columns if every line below the header is a data row, or else [].

    This is the fast path, which avoids the per-row Python loop of `parsing.select_records`.
    """
    separator, first_row, names, has_header = layout
    skip_rows = first_row - 1 + has_header
    skipped = [match[0] for match in islice(re.finditer(".*\n", text), skip_rows)]
    if (
        any(line.count('"') % 2 or not (has_header or line[0] == "#") for line in skipped)
        or text.rfind("#") >= sum(map(len, skipped))
        or (separator == " " and "\t" in text)
        or (has_header and not names[-1])
    ):
        return []
    try:
        first, *_ = columns = _parse_csv(text, separator, skip_rows, len(names))
    except pa.ArrowException:
        return []
    # A total or a repeated header. The pattern "$." matches nothing.
    header = re.escape(names[0]) if has_header and names[0] else "$."
    label = rf'(?i)^\s*"?({parsing.SUMMARY_LABEL}|{header})"?\s*$'
    is_blank = [pc.match_substring_regex(cells, r"^\s*$") for cells in (first, columns[-1])]
    is_regular = (
        len(first) == text.count("\n") + (text[-1] != "\n") - skip_rows > 0
        and not pc.any(pc.or_(pc.and_(*is_blank), pc.match_substring_regex(first, label))).as_py()
        and not any(mask[-1].as_py() for mask in is_blank)
        and not first[-1].as_py().endswith(":")
        and (separator != " " or all(pc.min(pc.binary_length(c)).as_py() for c in columns))
    )
    return columns if is_regular else []


def _index_by_name[T](path: Path, named_columns: list[tuple[str, T]]) -> dict[str, T]:
    for name, count in Counter(name for name, _ in named_columns).items():
        if count > 1:
            raise WidthwiseError(
                f"{path} has {count} columns named {name!r}. Give each column its own name, or "
                "pass --no-header if the first row is data."
            )
    return dict(named_columns)


def _read_sheet(path: Path, name: str | None, expected: Names) -> str:
    """Return as CSV text the sheet called `name`, or else the one with the `expected` names."""
    from python_calamine import CalamineError, CalamineWorkbook

    guard = translate_read_errors(path, CalamineError, remedy=". Save it again, or as CSV.")
    with guard, CalamineWorkbook.from_path(path) as workbook:
        get_sheet = partial(workbook.get_sheet_by_name, load_merged_cells=False)
        sheets = map(get_sheet, workbook.sheet_names)
        rows = {sheet.name: sheet.to_python(skip_empty_area=False) for sheet in sheets}

    def has_expected_name(key: str) -> bool:
        cells = (str(cell) for row in rows[key][: parsing.MAX_HEADER_ROW] for cell in row)
        return not set(map(normalize_name, expected)).isdisjoint(map(normalize_name, cells))

    candidates = [name] if name in rows else [key for key in rows if rows[key]]
    if not name:
        candidates = list(filter(has_expected_name, candidates)) or candidates
    if len(candidates) > 1:
        raise WidthwiseError(f"{path} has the sheets {candidates}. Pass one to --sheet.")
    return parsing.format_csv(map(_format_cell, row) for key in candidates for row in rows[key])


def _format_cell(cell: object) -> object:
    """Write the number 8.125 as 8.1250, whose point cannot be taken for digit grouping."""
    if isinstance(cell, float):
        return re.sub(r"\.\d{3}$", r"\g<0>0", repr(cell).removesuffix(".0"))
    return cell


def is_parquet(path: Path) -> bool:
    """Return whether `path` is a Parquet file, or a directory of Parquet parts or partitions."""
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        return True
    with translate_read_errors(path):
        return path.is_dir() and any(
            is_parquet(entry) if "=" in entry.name else entry.suffix.lower() in _PARQUET_SUFFIXES
            for entry in path.iterdir()
        )


def _read_parquet(path: Path) -> DataTable:
    from pyarrow import parquet

    with translate_read_errors(path, pa.ArrowException):
        content = parquet.read_table(path).flatten()
    columns = []
    for name, column in zip(map(clean_cell, content.column_names), content.columns, strict=True):
        is_list = re.match(r"\w*list<", str(column.type))
        lengths = pc.list_value_length(column).unique().to_pylist() if is_list else []
        if len(lengths) == 1 and lengths[0]:
            columns += [(f"{name}[{i}]", pc.list_element(column, i)) for i in range(lengths[0])]
        elif re.match(r"(dictionary<values=)?\w*string", str(column.type)):
            columns.append((name, column.cast(pa.string())))
        elif pa.types.is_duration(column.type):
            columns.append((name, pa.chunked_array([column.to_numpy() / np.timedelta64(1, "s")])))
        elif pa.types.is_boolean(column.type):
            columns.append((name, pc.utf8_capitalize(column.cast(pa.string()))))
        else:
            columns.append((name, column))
    rows = np.arange(content.num_rows) + 1
    return DataTable(path, _index_by_name(path, columns), rows, "parquet")


def _detect_libsvm(text: str, can_be_times: bool) -> bool:
    """Return whether `text` starts with rows of a target and `index:value` pairs.

    With `can_be_times`, pairs that all look like 14:35 do not count.
    """
    lines = [line.split("#")[0] for line in text[: 2**16].splitlines()[:20]]
    lines = [line for line in lines if len(line.split()) > 1]
    pairs = [word for line in lines for word in line.split() if ":" in word]
    has_only_times = can_be_times and all(map(_CLOCK_TIME.fullmatch, pairs))
    return bool(lines and _LIBSVM_LINE.match(lines[0]) and not has_only_times)


def _parse_libsvm(path: Path, text: str, expected: Names) -> DataTable:
    """Return the column "target", and each feature under its index in the file.

    Args:
        path: The file's name, for messages.
        text: Its content.
        expected: The training file's columns. Those that this file omits are zero.
    """
    from sklearn.datasets import load_svmlight_file

    try:
        x, y = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)
    except (ValueError, OverflowError) as error:
        raise WidthwiseError(f"{path} is not valid LIBSVM text: {error}") from None
    is_zero_based = 0 in x.indices
    if expected and is_zero_based and "0" not in expected:
        raise WidthwiseError(
            f"{path} counts its features from 0, but the training data have no feature 0. Write "
            "both files with the same first index."
        )
    width = max([x.shape[1], *(int(name) + 1 for name in expected if name.isdecimal())])
    require_memory(32 * (len(y) + 128) * width, f"{path} as a dense table", "Use fewer features.")
    x.resize(len(y), width)
    features = enumerate(x.toarray(order="F").T)
    arrays = {str(i): values for i, values in features if i or is_zero_based or "0" in expected}
    columns = {name: pa.chunked_array([array]) for name, array in (arrays | {"target": y}).items()}
    return DataTable(path, columns, np.arange(len(y)) + 1, "libsvm")
