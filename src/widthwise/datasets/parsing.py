"""The syntax of delimited text: cell values, the separator, the header and the data rows."""

import csv
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice, pairwise
from typing import NamedTuple

#: Names of columns, or categories.
Names = Collection[str]
#: A value and its unit, or None if the cell is not valid in the given format.
ParsedCell = tuple[float, str] | None
#: A row's number, counted from 1 as in a spreadsheet, and its cells.
Record = tuple[int, list[str]]

MISSING_TEXT = re.compile(r"(?i)|na|n/a|#n/a|<na>|nan|null|\?")
MISSING_NUMBER = re.compile(rf"{MISSING_TEXT.pattern}|none|--?|[–—.]|nat")
# In order of precedence: commas and spaces are the most likely to occur inside cells.
SEPARATORS = "\t;|, "
SUMMARY_LABEL = r"((grand |sub)?(totals?|sum|summe|gesamt)|(?P<mean>average|mean)):?"

_UNIT = r"[A-Z]{0,2}[$¢-¥฿₠-₿%‰]|(?<!\d)[A-Z]{3}(?![-\d])|kr\.?|zł|Kč|Fr\.|R[sp]\.?|Ft|lei|[円元원]"
# For each decimal mark, the groups are: sign, unit, digits, grouping character and unit.
_NUMBERS = {
    mark: re.compile(
        rf"([+-]?) ?({_UNIT})? ?([+-]?(?=\{mark}?\d)"
        rf"(?:[1-9]\d{{0,2}}([{grouping} '’])(?:\d\d\4)*\d{{3}}(?:\4\d{{3}})*|\d*)"
        rf"(?:\{mark}\d*)?(?:[eE][+-]?\d+)?) ?({_UNIT})?"
    )
    for mark, grouping in (".,", ",.")
}
_TIME = re.compile(r"(?i)(?:(\d+) days?,? )?(\d+):([0-5]\d)(:[0-5]\d)?([.,]\d+)? ?([ap]m)?")
_DATE = re.compile(r"(\w{1,9}(?:[-/., ]+\w{1,9}){1,2}?)(?:[ T,]+(\d\d?:.*))?")
_DATE_FORMATS = ("%Y %m %d", "%Y %m", "%m %Y", "%d %b %Y", "%b %d %Y", "%b %Y", "%Y %b %d")
_DATE_FORMATS_BY_ORDER = {
    "dmy": ("%d %m %Y", "%d %m %y", "%d %b %y"),
    "mdy": ("%m %d %Y", "%m %d %y", "%b %d %y"),
    "ymd": ("%y %m %d", "%y %b %d"),
}
SECONDS_PER_DAY = 86_400
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {ord("−"): ord("-")}
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))
# Spreadsheet errors, such as #N/A and #DIV/0!, are cells.
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")
_INLINE_COMMENT = re.compile(r"^([-+\d.eE,;\s]*\d) *# .*")
#: The header is searched for among this many rows.
MAX_HEADER_ROW = 100
# A candidate for the header is compared with this many rows below it.
_SAMPLE_ROW_COUNT = 20


def clean_cell(cell: str) -> str:
    """Return the text in Unicode's NFC form, without padding or invisible characters."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell.translate(_INVISIBLE))
    return " ".join(cell.split())


def normalize_width(cell: str) -> str:
    """Return the text with full-width forms as ASCII. NFKC would also turn 10² into 102."""
    return cell if cell.isascii() else cell.translate(_FULL_WIDTH)


def normalize_name(name: str) -> str:
    """Return the form in which column names are compared."""
    return clean_cell(name).casefold().lstrip("# ") or name


def parse_number(cell: str, decimal_mark: str) -> ParsedCell:
    """Parse a number with an optional unit, or a time as a count of its last field."""
    cell = normalize_width(cell)
    # Accounting notation puts negative numbers in parentheses.
    cell = f"-{cell[1:-1]}" if cell[:1] + cell[-1:] == "()" else cell
    if match := _TIME.fullmatch(cell):
        days, hours, minutes, seconds, fraction, period = match.groups("")
        hour = float(hours) % 12 + 12 * (period.lower() == "pm") if period else float(hours)
        value = 60 * (24 * float(days or 0) + hour) + int(minutes)
        value = 60 * value + int(seconds[1:]) if seconds else value
        return value + float(f"0.{fraction[1:]}"), "h:mm:ss" if seconds else "h:mm"
    if match := _NUMBERS[decimal_mark].fullmatch(cell):
        sign, prefix, digits, grouping, suffix = match.groups("")
        with suppress(ValueError):
            if math.isfinite(value := float(sign + digits.replace(grouping, "").replace(",", "."))):
                return value, prefix + suffix
    return None


def parse_date(cell: str, order: str) -> ParsedCell:
    """Parse a date as days since 1970. `order` applies where the syntax does not determine it."""
    with suppress(ValueError):
        if cell[4:5] in ("-", "/"):
            instant = datetime.fromisoformat(cell.replace("/", "-").removesuffix(" UTC"))
            return instant.replace(tzinfo=instant.tzinfo or UTC).timestamp() / SECONDS_PER_DAY, ""
    if not (match := _DATE.fullmatch(cell)) or re.fullmatch(r"\d+[., ]+\d+|\D+", match[1]):
        return None
    time, unit = parse_number(match[2] or "0:00", ".") or (0, "")
    if not unit:
        return None
    order = "dmy" if re.fullmatch(r"\d+\. ?\d+\. ?\d{4}", match[1]) else order
    fields = re.sub(r"[-/., ]+", " ", match[1])
    month_code = "%B" if re.search(r"[^\d ]{4}", fields) else "%b"
    for date_format in (*_DATE_FORMATS, *_DATE_FORMATS_BY_ORDER[order]):
        with suppress(ValueError):
            day = datetime.strptime(fields, date_format.replace("%b", month_code))
            seconds = day.replace(tzinfo=UTC).timestamp() + time * (60 if unit == "h:mm" else 1)
            return seconds / SECONDS_PER_DAY, ""
    return None


class CellSyntax(NamedTuple):
    """The parser of one kind of cell, the formats that it takes, and the option that gives one."""

    parse: Callable[[str, str], ParsedCell]
    formats: tuple[str, ...]
    option: str


SYNTAX = {
    "number": CellSyntax(parse_number, (".", ","), "--decimal"),
    "date": CellSyntax(parse_date, tuple(_DATE_FORMATS_BY_ORDER), "--date-order"),
}


def infer_cell_kind(cell: str) -> str:
    """Return "missing", "number", "date" or "text"."""
    if MISSING_NUMBER.fullmatch(cell):
        return "missing"
    for kind, (parse, formats, _) in SYNTAX.items():
        if any(parse(cell, cell_format) for cell_format in formats):
            return kind
    return "text"


class TextLayout(NamedTuple):
    """`names` has the cells of row number `first_row`, which are data unless `has_header`."""

    separator: str
    first_row: int
    names: list[str]
    has_header: bool


def split_records(text: str, separator: str) -> Iterator[Record]:
    """Yield the rows of `text`. A space as `separator` stands for any run of spaces and tabs."""
    csv.field_size_limit(2**31 - 1)
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    lines = (_INLINE_COMMENT.sub(r"\1", line) if "#" in line else line for line in lines)
    if separator == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    return enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True), 1)


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return the rows as comma-separated text."""
    csv.writer(output := io.StringIO(), lineterminator="\n").writerows(rows)
    return output.getvalue()


def find_layout(text: str, separators: str, expected: Names, has_header: bool | None) -> TextLayout:
    """Choose the separator and the first row, by the `expected` names and the rows below.

    Raises:
        csv.Error: There are no rows, or `has_header` is None and cannot be inferred.
    """
    # A small number can be a column's number, which does not identify the header.
    names = {normalize_name(name) for name in expected if not name.isdecimal() or int(name) > 99}
    # Fewer rows of a very wide table are parsed.
    max_rows = min(MAX_HEADER_ROW + _SAMPLE_ROW_COUNT, 4 + 2**19 // (text.find("\n") + 2))
    candidates = []
    for separator in separators:
        records = (record for record in split_records(text, separator) if any(record[1]))
        head = list(islice(records, max_rows))
        for index, (number, row) in enumerate(head[:MAX_HEADER_ROW]):
            sample = head[index + 1 : index + 1 + _SAMPLE_ROW_COUNT]
            below = [cells for _, cells in sample if cells[0][:1] != "#"]
            width = Counter(map(len, below or [row])).most_common(1)[0][0]
            # np.savetxt writes its header as a comment, with any separator.
            is_comment = bool(_COMMENT.match(row[0]))
            if is_comment and len(row) != width:
                row = re.split(r"[,;|\s]+", " ".join(row).strip("# "))
            matches = 0 if has_header is False else len(names & set(map(normalize_name, row)))
            can_be_header = matches or (row[0], separator) == ("#", ",")
            if is_comment and not (len(row) == width and can_be_header):
                continue
            # Spaces between numbers inside one cell show that tabs are not the only separator.
            is_merged = separator == "\t" and any(map(_is_number_list, (below or [row])[0][:20]))
            filled_count = sum(map(bool, row))
            # Scores compare lexicographically. A tie goes to the earlier separator and row.
            score = (
                matches,
                not is_comment or row[0] == "#",
                filled_count > 1 and separator != " " and not is_merged,
                0 <= width - len(row) <= 1 and not is_merged,
                filled_count + (not row[0]) if matches else width > 1,
                number if is_comment else 0,
            )
            candidates.append((score, separator, number, row, below, width))
    if not candidates:
        raise csv.Error("it has no data. Expected rows of cells")
    score, separator, first_row, row, below, width = max(candidates, key=lambda entry: entry[0])
    row = [clean_cell(cell) for cell in row]
    if has_header is None:
        has_header = bool(score[0]) or _is_header(row, below, expected)
    if has_header and width == len(row) + 1 and _has_row_names(text, separator, below):
        row.insert(0, "")
    return TextLayout(separator, first_row, row, has_header)


def _is_number_list(cell: str) -> bool:
    words = cell.split()[:2]
    return infer_cell_kind(cell) == "text" and set(map(infer_cell_kind, words)) == {"number"}


def _is_consecutive(cells: list[str]) -> bool:
    return all(a.isdecimal() and b == str(int(a) + 1) for a, b in pairwise(cells))


def _is_header(row: list[str], below: list[list[str]], expected: Names) -> bool:
    """Compare a row that has none of the `expected` names with the rows below it."""
    columns = [list(map(clean_cell, column)) for column in islice(zip(*below, strict=False), 100)]
    numbers = [cell for cell in row if infer_cell_kind(cell) in ("number", "date")]
    pairs = list(zip(row, columns, strict=False))
    has_name = any(
        infer_cell_kind(cell) == "text" and "text" not in map(infer_cell_kind, column)
        for cell, column in pairs
    )
    has_value = bool(numbers) or any(cell in column for cell, column in pairs)
    is_expected = any(name in numbers for name in expected)
    if _is_consecutive(numbers) and len(numbers) > 2 - is_expected:
        # pandas names columns 0, 1, 2 by default.
        if numbers[0] == "0" and is_expected and any("." in "".join(cells) for cells in below):
            return True
    elif has_name != has_value:
        return has_name
    if any(name.isdecimal() for name in expected):
        raise csv.Error("its first row can be a header or data. Pass --header or --no-header")
    return True


def _has_row_names(text: str, separator: str, rows: list[list[str]]) -> bool:
    """Return whether the first cells are row names, for which R's write.table has no header."""
    if not any(cells[-1] for cells in rows):
        return False
    names = [cells[0] for cells in rows]
    is_quoted = f'\n"{names[0]}"' in text
    # With commas, the extra cell could instead come from an unquoted decimal comma.
    is_index = "".join(names).isdecimal() and (separator != "," or _is_consecutive(["0", *names]))
    is_text = separator == "\t" and set(map(infer_cell_kind, names)) == {"text"}
    return len(set(names)) == len(names) and (is_quoted or is_index or is_text)


def select_records(
    text: str, layout: TextLayout, categories: Names | None, notes: list[str]
) -> list[Record]:
    """Return the data rows, each with one cell for each of `layout.names`.

    Args:
        text: The whole file.
        layout: The result of `find_layout`.
        categories: For a test file, the training categories. A row that starts with one is data,
            and so is a row of empty cells. None for a training file.
        notes: Receives the numbers of the skipped rows.

    Raises:
        csv.Error: A row has another length, or a quotation mark is not closed.
    """
    separator, first_row, names, has_header = layout
    can_header_repeat = any(
        infer_cell_kind(name) == "text" and normalize_name(name) not in (categories or ())
        for name in names
    )
    embedded_row = re.compile(rf"\n.*\S{re.escape(separator.replace(' ', ','))}-?\d")
    records = []
    for number, row in split_records(text, separator):
        if any("\n" in cell and embedded_row.search(cell) for cell in row):
            raise csv.Error(f"a quotation mark in row {number} is not closed")
        row = [clean_cell(cell) for cell in row] or [""]
        if has_header and (number <= first_row or (can_header_repeat and row == names)):
            continue
        if any(row) or (categories is not None and (len(row) > 1 or len(names) == 1)):
            records.append((number, row))
    return _align_records(_drop_annotations(records, layout, categories, notes), layout)


def _drop_annotations(
    records: list[Record], layout: TextLayout, categories: Names | None, notes: list[str]
) -> list[Record]:
    """Remove comments anywhere, and titles, totals and footnotes before and after the data."""
    width, is_test = len(layout.names), categories is not None
    first_cells = [row[0] for _, row in records[:200] if len(row) >= width]
    kinds = Counter(infer_cell_kind(cell) for cell in first_cells if cell[:1] != "#")
    is_first_column_numeric = kinds["number"] + kinds["date"] >= max(kinds["text"], 1)

    def is_annotation(row: list[str], is_outside_data: bool) -> bool:
        index, label = next(((i, cell) for i, cell in enumerate(row) if cell), (0, ""))
        is_single_cell = width > 1 and not any(row[1:])
        if label and normalize_name(label) in (categories or ()):
            return False
        if _COMMENT.match(row[0]):
            # Otherwise the cell can be a category, such as "#1".
            is_malformed = len(row) != width or (is_single_cell and not is_test)
            return is_first_column_numeric or row[0].split()[0] == "#" or is_malformed
        if not is_outside_data:
            return False
        if summary := re.fullmatch(SUMMARY_LABEL, label, re.IGNORECASE):
            column = ["".join(other[index : index + 1]) for _, other in records]
            # "Average" is also a category, but not among labels that never repeat.
            is_distinct = len(set(column)) == len(column) > 10
            return is_distinct if summary["mean"] else column.count(label) == 1
        if layout.separator == " " and label.endswith(":"):
            return True
        if not (is_single_cell and re.search(r"[^\W\d]\S* |[^\W\d]:", label)):
            return False
        # "New York," is a row with missing values, so a footnote needs more evidence than a space.
        is_prose = not is_test and (len(row) == 1 or label.count(" ") > 1)
        is_sentence = len(row) == 1 and label.count(" ") > 2
        return is_first_column_numeric or is_prose or is_sentence or ": " in label

    skipped = set()
    while len(records) > 1 and is_annotation(records[-1][1], True):
        skipped.add(records.pop()[0])
    skipped |= {number for number, row in records if is_annotation(row, number < layout.first_row)}
    if skipped:
        numbers = ", ".join(map(str, sorted(skipped)[:20])) + " and more" * (len(skipped) > 20)
        notes.append(f"skipped as comments or totals: row {numbers}")
    return [record for record in records if record[0] not in skipped]


def _align_records(records: list[Record], layout: TextLayout) -> list[Record]:
    """Validate the rows' lengths, and pad or trim their empty cells to the header's length."""
    width = len(layout.names)
    # Under a header that ends with a separator, an extra cell would shift its row undetected.
    length = max((index for index, name in enumerate(layout.names, 1) if name), default=width)
    if not layout.has_header or 2 * sum(any(row[length:]) for _, row in records) >= len(records):
        length = width
    for number, row in records:
        is_too_long = any(row[length:]) and not _COMMENT.match(row[length])
        if is_too_long or (len(row) < length and any(row)):
            raise csv.Error(
                f"row {number} has {len(row)} cells, but row {layout.first_row} has {length}. "
                "Quote any cell that contains the separator, and give each row every column"
            )
    return [(number, (row[:length] + [""] * width)[:width]) for number, row in records]
