"""The type and format of each column of a table, and its conversion to numbers."""

__lazy_modules__ = ["pyarrow", "pyarrow.compute"]

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from widthwise.core.errors import WidthwiseError
from widthwise.datasets import parsing
from widthwise.datasets.parsing import MISSING_NUMBER, MISSING_TEXT, SYNTAX, clean_cell
from widthwise.datasets.tables import DataTable, TableOptions

#: One value for each row: floats with NaN for missing values, or strings with "". It has no
#: jaxtyping shape, whose check for each column would dominate the tests of wide tables.
ColumnValues = np.ndarray

MAX_CATEGORIES = 1000
# A column's type is inferred from at most this many cells.
_MAX_SAMPLED_CELLS = 200
# A plain number can occur among amounts of a currency, but not among these units.
_REQUIRED_UNITS = ("%", "‰", "h:mm", "h:mm:ss")
_MISSING_CELL = f"^(?:{MISSING_NUMBER.pattern})$"
_NUMBER_WITH_UNIT = re.compile(r"[+-]?[\d.,]+ ?[^\d\s]{1,5}|[^\d\s]{1,3} \d+[.,]\d+")


@dataclass(frozen=True)
class Column:
    """What the training file determines about a column. A saved model stores these fields.

    Attributes:
        name: The column's name in the training file.
        kind: "number", "date", "text", or "verbatim" for text that is taken exactly as written.
        fill: The value that replaces a missing number or date.
        categories: The texts that have a one-hot feature.
        format: A number's decimal mark or the order of a date's fields, or None if undetermined.
        unit: Such as "$", "%" or "h:mm"; "" for plain numbers, or None if undetermined.
    """

    name: str
    kind: str
    fill: float = 0.0
    categories: tuple[str, ...] = ()
    format: str | None = None
    unit: str | None = None

    @property
    def is_text(self) -> bool:
        """Whether the column is categorical."""
        return self.kind in ("text", "verbatim")

    def fit(self, values: ColumnValues) -> "Column":
        """Return the column with the categories, or the mean, of the training rows' `values`."""
        if not self.is_text:
            known = values[~missing] if (missing := np.isnan(values)).any() else values
            with np.errstate(over="ignore"):
                return replace(self, fill=float(known.mean()) if len(known) else 0.0)
        if len(categories := tuple(sorted(set(values)))) > MAX_CATEGORIES:
            cause = f"has {len(categories):,} categories, and the limit is {MAX_CATEGORIES:,}"
            raise WidthwiseError(f"Column {self.name!r} {cause}. Pass it to --drop.")
        return replace(self, categories=categories)

    def encode(self, values: ColumnValues) -> np.ndarray:
        """Return the features, of shape (1 or categories, n). An unknown category gives zeros."""
        if not self.is_text:
            missing = np.isnan(values)
            return (np.where(missing, self.fill, values) if missing.any() else values)[None]
        codes = {category: code for code, category in enumerate(self.categories)}
        return np.arange(len(codes))[:, None] == [codes.get(value, -1) for value in values]


class ColumnReader:
    """Infers and converts the columns of one table.

    An ambiguous column takes its format from the others, so the results for each are cached.
    """

    def __init__(self, table: DataTable, options: TableOptions) -> None:
        self.table, self.options = table, options
        # The cached functions do not refer to `self`: a reference cycle would delay freeing them.
        self._convert = cache(partial(_cast_column, table))
        self._infer_kind = cache(partial(_infer_column_kind, table, self._convert))
        self._table_formats: dict[str, set[str]] = {}

    def infer_column(self, name: str) -> Column:
        """Return a column of the kind that most cells have. Reading its other cells fails."""
        kind = self._infer_kind(name)
        if kind == "text":
            sample = _sample_cells(self.table, name)
            cells = [cell for cell in sample if _NUMBER_WITH_UNIT.fullmatch(cell)]
            is_quantity = 2 * len(cells) >= len(sample) and len(set(sample)) > 10
            if is_quantity and self.table.file_type != "parquet":
                remedy = "Move the unit to the header, or pass the column to --categories or --drop"
                message = f"{cells[0]!r} looks like a number with a unit. {remedy}."
                raise self.table.create_error(name, cells[0], message)
        return Column(name, kind)

    def read_column(self, column: Column) -> tuple[Column, ColumnValues]:
        """Return `column` with the format and unit that it has in this table, and its values."""
        table, kind = self.table, column.kind
        name = table.require_column(column.name, "which the training data have")
        if column.is_text:
            cells, indices = table.factorize_column(name)
            if kind == "text":
                cells = self._unify_spellings(name, cells, np.bincount(indices), column.categories)
            return column, np.array(cells, object)[indices]
        cell_format = None
        if table.columns[name].type == pa.string():
            given = self.options.decimal if kind == "number" else self.options.date_order
            cell_format = given or self._choose_format(name, kind, column.format)
        values, unit = self._parse_cells(name, column, cell_format or SYNTAX[kind].formats[0])
        # A spreadsheet stores numbers without a decimal mark.
        if table.file_type == "spreadsheet" and cell_format == ".":
            cell_format = None
        return Column(column.name, kind, format=cell_format, unit=unit), values

    def _choose_format(self, name: str, kind: str, training_format: str | None) -> str | None:
        """Use the cells of the column, or else the training file, or else the other columns."""
        if kind == "date" and training_format:
            return training_format
        formats, ambiguous = self._find_formats(name, kind)
        if len(formats) == 1:
            return formats[0]
        others, has_semicolons = self._find_table_formats(kind), self.table.separator == ";"
        if training_format:
            # Semicolons suggest a decimal comma, unless another column has a decimal point.
            others = others or {"," if has_semicolons and "," in ambiguous else training_format}
            if training_format in others or not ambiguous:
                return training_format
        elif len(others) == 1 and min(others) in formats:
            return min(others)
        elif not ambiguous:
            return None
        elif kind == "number" and not (others or has_semicolons or "," in ambiguous):
            return "."
        parse, _, option = SYNTAX[kind]
        values = (parsed[0] for candidate in formats if (parsed := parse(ambiguous, candidate)))
        cause = "could be " + " or ".join(f"{value:g}" for value in values)
        if kind == "date":
            cause = "looks like a date of unknown order"
        remedy = "Pass " + " or ".join(f"{option} {candidate}" for candidate in formats)
        if training_format:
            remedy = f"Use the training file's mark {training_format!r}, or --model with {option}"
        raise self.table.create_error(name, ambiguous, f"{ambiguous!r} {cause}. {remedy}")

    def _find_formats(self, name: str, kind: str) -> tuple[list[str], str]:
        """Return the formats that the cells allow, and a cell whose value depends on the choice."""
        parse, formats, ambiguous, seen = SYNTAX[kind].parse, list(SYNTAX[kind].formats), "", set()
        chunks = self.table.columns[name].chunks
        if kind == "number":
            chunks = filter(_has_point_or_comma, chunks)
        elif self._convert(name, kind, formats[0]) is not None:
            chunks = []
        for cell in (clean_cell(scalar.as_py() or "") for chunk in chunks for scalar in chunk):
            if cell not in seen and (parsed := {f: v for f in formats if (v := parse(cell, f))}):
                if len(formats := list(parsed)) == 1:
                    break
                if not ambiguous and len(set(parsed.values())) > 1:
                    ambiguous = cell
            seen.add(cell)
        return formats, ambiguous

    def _find_table_formats(self, kind: str) -> set[str]:
        """Return the formats that some column of this kind is known to have."""
        if kind not in self._table_formats:
            allowed = (
                self._find_formats(name, kind)[0]
                for name, cells in self.table.columns.items()
                if cells.type == pa.string() and self._infer_kind(name) == kind
            )
            self._table_formats[kind] = {formats[0] for formats in allowed if len(formats) == 1}
        return self._table_formats[kind]

    def _parse_cells(self, name: str, column: Column, cell_format: str) -> tuple[ColumnValues, str]:
        """Return the numbers or dates of a column, and their unit."""
        values = self._convert(name, column.kind, cell_format)
        if values is not None and column.unit not in _REQUIRED_UNITS:
            return values, ""
        cells, indices = self.table.factorize_column(name)
        values, cell_by_unit = np.full(len(cells), np.nan), dict[str, str]()
        for index, cell in enumerate(cells):
            if MISSING_NUMBER.fullmatch(cell):
                continue
            if not (parsed := SYNTAX[column.kind].parse(cell, cell_format)):
                expected = f"number with the decimal mark {cell_format!r}"
                if column.kind == "date":
                    expected = "date in the format of the training rows"
                remedy = "Correct it, or pass the column to --categories or --drop."
                message = f"{cell[:60]!r} is not a {expected}. {remedy}"
                raise self.table.create_error(name, cell, message)
            values[index], unit = parsed
            cell_by_unit.setdefault(unit, cell)
        origin = f"the training data ({column.unit or 'none'})"
        sources = {} if column.unit is None else {column.unit: origin}
        for unit, cell in cell_by_unit.items():
            for other in sources.keys() - {unit}:
                if (unit and other) or (unit or other) in _REQUIRED_UNITS:
                    message = f"{cell!r} and {sources[other]} have different units. Use one unit."
                    raise self.table.create_error(name, cell, message)
            sources[unit] = repr(cell)
        return values[indices], max(sources, default="")

    def _unify_spellings(
        self, name: str, cells: list[str], counts: Int[np.ndarray, " _"], known: tuple[str, ...]
    ) -> list[str]:
        """Map each cell to the `known` or most frequent spelling: 1.0 is 1, and "Yes." is yes."""

        def simplify_text(text: str) -> str:
            return re.sub(r"(?<=\w)\.$", "", parsing.normalize_width(text))

        canonical = {simplify_text(category).casefold(): category for category in known}
        spellings = {}
        for cell in (cells[index] for index in np.argsort(-counts, kind="stable")):
            text = re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", cell)
            if text not in known and re.fullmatch(r"-?\d+\.(0{4,}|\d{4,}e[+-]\d+)", text):
                text = repr(float(text)).removesuffix(".0")
            is_category = text in known or self.table.file_type == "parquet"
            text = "" if MISSING_TEXT.fullmatch(text) and not is_category else text
            simplified = simplify_text(text)
            spellings[cell] = chosen = canonical.setdefault(simplified.casefold(), text)
            # In a short code, such as the genotypes Aa and aa, case can be significant.
            is_code = len(simplified) < 3 and simplified.lower() != "no"
            if is_code and simplify_text(chosen) != simplified:
                remedy = "Make them the same, or pass the column to --categories."
                message = f"{text!r} and {chosen!r} differ only in case. {remedy}"
                raise self.table.create_error(name, cell, message)
        return [spellings[cell] for cell in cells]


def _infer_column_kind(table: DataTable, convert: Callable[..., object], name: str) -> str:
    """Return "number", "date" or "text". `convert` is `_cast_column` for this table, cached."""
    cells = table.columns[name]
    is_string = cells.type == pa.string()
    is_declared_text = is_string and table.file_type == "parquet"
    # Text almost always shows in the first cell, which saves converting the whole column.
    is_word = is_declared_text or (is_string and cells[0].as_py()[:3].isalpha())
    if not is_word and any(convert(name, "number", mark) is not None for mark in ".,"):
        return "number"
    kinds = Counter(map(parsing.infer_cell_kind, _sample_cells(table, name)))
    for kind in ("date",) if is_declared_text else ("number", "date"):
        if 2 * kinds[kind] >= max(kinds.total(), is_declared_text):
            return kind
    return "text"


def _sample_cells(table: DataTable, name: str) -> list[str]:
    """Return cells of a column, evenly spaced among those that are not missing."""
    cells = pc.utf8_trim(table.get_strings(name), ' \t\xa0"')
    cells = cells.filter(pc.invert(pc.match_substring_regex(cells, _MISSING_CELL)))
    stride = len(cells) // _MAX_SAMPLED_CELLS + 1
    return [clean_cell(cells[index].as_py()) for index in range(0, len(cells), stride)]


def _cast_column(table: DataTable, name: str, kind: str, cell_format: str) -> ColumnValues | None:
    """Convert plain numbers or ISO dates in bulk. Return None if any cell has another syntax."""
    cells = table.columns[name]
    with suppress(pa.ArrowException):
        if kind == "date":
            microseconds = cells.cast(pa.timestamp("us")).cast(pa.int64())
            return np.from_dlpack(microseconds.combine_chunks()) / 1e6 / parsing.SECONDS_PER_DAY
        if cell_format == ",":
            # A point groups digits in this format, so it must fail the cast.
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "x"), ",", ".")
        try:
            numbers = cells.cast(pa.float64(), safe=False)
        except pa.ArrowInvalid:
            trimmed = pc.ascii_trim_whitespace(cells)
            numbers = pc.replace_substring_regex(trimmed, _MISSING_CELL, "nan").cast(pa.float64())
        numbers = numbers.fill_null(np.nan) if numbers.null_count else numbers
        if not np.isinf(values := np.from_dlpack(numbers.combine_chunks())).any():
            return values
    return None


def _has_point_or_comma(strings: "pa.Array") -> bool:
    content = strings.buffers()[2].to_pybytes()
    return b"." in content or b"," in content
