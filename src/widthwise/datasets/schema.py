"""A table's targets and features: selected from the training file, and applied to test files."""

__lazy_modules__ = ["pyarrow", "pyarrow.compute"]

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Shaped

from widthwise.core.errors import WidthwiseError
from widthwise.core.resources import require_memory
from widthwise.datasets.columns import Column, ColumnReader, ColumnValues
from widthwise.datasets.parsing import normalize_name
from widthwise.datasets.splitting import Indices, Samples, SplitOptions, find_missing, infer_task
from widthwise.datasets.tables import DataTable, TableOptions, read_table

ValuesByName = dict[str, ColumnValues]

_IDENTIFIER_NAME = re.compile(
    r"(.* )?(id|uuid|guid|identifier)( .*)?|(sample|patient|subject|case|record|serial|row)"
    r" ?(id|no|nr|number|names?)|index level \d+|unnamed \d+|"
)
# These also name measurements, such as NO for nitric oxide.
_INDEX_NAME = re.compile(r"index|idx|row|no|nr")
_COORDINATE_NAME = re.compile(
    r"(.* )?(x\d?|t|time|year|month|week|day|hour|age|step|epoch)s?( .*)?"
)
# Text that can be a quantity, such as "1990Q1", "1h 30m" or "<5".
_QUANTITY_TEXT = re.compile(
    r"(?i)(\W*|\D{1,4}(?=\d+[.,]\d)|pt?|[qh]|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\D*)"
    r"\d[\W\d]*([^\W\d]{1,10}\b[\W\d]*|[^\W\d][\W\d]+){0,3}"
)


@dataclass(frozen=True)
class Schema:
    """How the training file was read, which applies to every test file. A saved model stores it.

    Attributes:
        features: The columns that become inputs.
        targets: The columns to predict.
        numbers: For a training file without a header, the names of all columns: "1", "2" and so on.
        is_libsvm: Whether the training file is LIBSVM text.
    """

    features: tuple[Column, ...]
    targets: tuple[Column, ...]
    numbers: Sequence[str] = ()
    is_libsvm: bool = False

    def describe(self) -> dict[str, Any]:
        """Return the schema as JSON values."""
        return asdict(self)

    @staticmethod
    def from_description(description: dict[str, Any]) -> "Schema":
        """Invert `describe`. Model format 1 has no formats or units, which stay undetermined."""
        features, targets = (
            tuple(Column(**entry | {"categories": tuple(entry["categories"])}) for entry in entries)
            for entries in (description["features"], description["targets"])
        )
        numbers = tuple(description.get("numbers", ()))
        return Schema(features, targets, numbers, description.get("is_libsvm", False))

    def read_test_table(self, path: Path, options: TableOptions) -> tuple[Samples, list[str]]:
        """Return one sample for each data row of the file `path`, and the notes."""
        names = [column.name for column in self.features + self.targets]
        labels = {normalize_name(text) for column in self.features for text in column.categories}
        if options.header is None:
            options = replace(options, header=not self.numbers)
        table = read_table(path, options, self.numbers or names, labels, self.is_libsvm)
        reader = ColumnReader(self._match_by_position(table) if self.numbers else table, options)
        values = {column.name: reader.read_column(column)[1] for column in self.features}
        if incomplete_count := _find_incomplete_rows(reader, values).sum():
            table.notes.append(f"filled in missing values in {incomplete_count:,} test rows")
        y = None
        if all(reader.table.find_column(column.name) for column in self.targets):
            y = _stack_targets([reader.read_column(column)[1] for column in self.targets])
        return Samples(self.encode_features(table, values, slice(None)), y, table.rows), table.notes

    def encode_features(
        self, table: DataTable, values: ValuesByName, test_rows: Indices | slice
    ) -> Float[np.ndarray, "n d"]:
        """Return the inputs, and add a note for each feature with a new category in `test_rows`."""
        for column in (column for column in self.features if column.is_text):
            if unseen := set(values[column.name][test_rows]) - set(column.categories):
                table.notes.append(
                    f"{column.name!r} has test values that no training row has, such as "
                    f"{min(unseen)!r}; they count as none of its categories"
                )
        width = sum(len(column.categories) or 1 for column in self.features)
        size = 16 * len(table.rows) * width
        require_memory(size, f"A table of {width:,} features", "Use --drop.")
        blocks = [column.encode(values[column.name]) for column in self.features]
        return np.concatenate(blocks, dtype=float).T

    def _match_by_position(self, table: DataTable) -> DataTable:
        targets = {column.name for column in self.targets}
        for names in (self.numbers, [name for name in self.numbers if name not in targets]):
            if len(names) == len(table.columns):
                return replace(table, columns=dict(zip(names, table.columns.values(), strict=True)))
        raise WidthwiseError(
            f"{table.path} has {len(table.columns)} columns. The training file has no header, so "
            f"give its {len(self.numbers)} columns in the same order, with or without the target."
        )


def read_training_table(
    path: Path, options: TableOptions, task: str | None, split: SplitOptions
) -> tuple[Samples, Samples, list[str], Schema]:
    """Read a training table, and infer its schema.

    Args:
        path: The table.
        options: The roles of its columns, and how to read them.
        task: "regression", "classification", or None to infer it.
        split: How many rows to use and to hold out.

    Returns:
        The training rows, the held-out rows, the notes on what was inferred, and the schema.
    """
    given = [*options.target, *options.drop, *options.keep, *options.categories]
    table = read_table(path, options, [part for name in given for part in (name, *name.split(","))])
    if table.file_type == "libsvm":
        if options.target:
            raise WidthwiseError(f"{path} is LIBSVM text, which has its target. Omit --target.")
        options = replace(options, target=["target"])
    if not options.target:
        raise WidthwiseError(f"Name a column of {path} with --target. {table.list_names()}")
    reader, notes = ColumnReader(table, options), table.notes
    targets, target_values = _read_targets(reader, task)
    features, values = _read_features(reader, set(target_values))
    is_incomplete = _find_incomplete_rows(reader, values)
    is_dropped = _find_incomplete_rows(reader, target_values)
    is_dropped |= is_incomplete & (options.missing == "drop")
    for mask, action in ((is_dropped, "dropped"), (is_incomplete & ~is_dropped, "filled in")):
        if mask.any():
            notes.append(f"{action} {mask.sum():,} rows with missing values")
    y, usable = _stack_targets(list(target_values.values())), np.flatnonzero(~is_dropped)
    train, holdout = (usable[part] for part in split.split_indices(y[usable]))
    schema = Schema(
        tuple(column.fit(values[column.name][train]) for column in features),
        tuple(column.fit(target_values[column.name][train]) for column in targets),
        () if table.has_header else tuple(table.columns),
        table.file_type == "libsvm",
    )
    for label, names in (
        ("categories", [column.name for column in features if column.is_text]),
        ("dates", [column.name for column in features if column.kind == "date"]),
        ("times", [column.name for column in features + targets if ":" in (column.unit or "")]),
    ):
        if names:
            notes.append(f"read as {label}: {', '.join(map(repr, names))}")
    samples = Samples(schema.encode_features(table, values, holdout), y, table.rows)
    return samples.take(train), replace(samples.take(holdout), is_aligned=False), notes, schema


def _resolve_names(reader: ColumnReader, option: str) -> dict[str, None]:
    """Return the columns that an option gives by name or by number, as an ordered set."""
    table = reader.table
    names, resolved = list(table.columns), list[str]()
    for given in getattr(reader.options, option):
        for part in [given] if table.find_column(given) else given.split(","):
            # A Parquet list is one column for each element: "name[0]", "name[1]" and so on.
            if elements := [name for name in names if name.startswith(f"{part}[")]:
                resolved += [part] if part in names else elements
            elif part.isdecimal() and 0 < int(part) <= len(names) and table.has_header:
                resolved.append(table.find_column(part) or names[int(part) - 1])
            else:
                resolved.append(table.require_column(part, f"given to --{option}"))
    return dict.fromkeys(resolved)


def _read_targets(reader: ColumnReader, task: str | None) -> tuple[list[Column], ValuesByName]:
    name, *others = names = _resolve_names(reader, "target")
    if others and task == "classification":
        raise WidthwiseError("Classification takes one --target column.")
    if others or task == "regression":
        kind = "number"
    elif name in _resolve_names(reader, "categories"):
        kind = "verbatim"
    else:
        kind = "text" if task or reader.infer_column(name).is_text else "number"
    results = [reader.read_column(Column(name, kind)) for name in names]
    column, y = results[0]
    if kind == "number" and not (task or others or column.unit):
        description = f"{reader.table.path}, column {name!r},"
        if infer_task(y[~np.isnan(y)], description, _split_words(name)) == "classification":
            results = [reader.read_column(Column(name, "text"))]
    return [column for column, _ in results], {column.name: y for column, y in results}


def _read_features(reader: ColumnReader, targets: set[str]) -> tuple[list[Column], ValuesByName]:
    """Read all columns except the targets, those of `--drop`, identifiers and empty ones."""
    table, notes = reader.table, reader.table.notes
    dropped, verbatim = _resolve_names(reader, "drop"), _resolve_names(reader, "categories")
    kept = _resolve_names(reader, "keep") | verbatim
    if conflicts := dropped.keys() & {*kept, *targets}:
        raise WidthwiseError(f"Column {min(conflicts)!r} is both dropped and used. Choose one.")
    names = [name for name in table.columns if name not in targets and name not in dropped]
    features, values_by_name, is_single = [], {}, len(names) == 1
    for name in names:
        is_kept = name in kept or table.file_type == "libsvm"
        if not is_kept and _has_identifier_name(table, name):
            notes.append(f"excluded {name!r}, which is named as an identifier (--keep uses it)")
            continue
        column = Column(name, "verbatim") if name in verbatim else reader.infer_column(name)
        column, values = reader.read_column(column)
        if find_missing(values).all():
            notes.append(f"excluded {name!r}, which has only missing values")
        elif not is_kept and (reason := _find_identifier_reason(table, column, values, is_single)):
            notes.append(f"excluded {name!r} as an identifier: {reason} (--keep uses it)")
        else:
            features.append(column)
            values_by_name[name] = values
    if not features:
        reasons = "".join(f"; {note}" for note in notes)
        raise WidthwiseError(f"{table.path} has no column to predict from{reasons}.")
    return features, values_by_name


def _split_words(name: str) -> str:
    """Return a name as lower-case words: "HouseID" gives "house id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name))).lower()


def _has_identifier_name(table: DataTable, name: str) -> bool:
    """Return whether a column has a name such as "id" and no fractions."""
    if not _IDENTIFIER_NAME.fullmatch(_split_words(name)):
        return False
    is_fraction = pc.match_substring_regex(table.get_strings(name), r"^-?\d*[.,]\d*[1-9]\d*$")
    return not pc.any(is_fraction).as_py()


def _find_identifier_reason(
    table: DataTable, column: Column, values: ColumnValues, is_only_feature: bool
) -> str | None:
    """Return why `values` identify rows, or None. Raise an error if that is ambiguous."""
    is_time = column.kind == "date" or ":" in (column.unit or "")
    if is_time or (not column.is_text and values[0] % 1 > 0):
        return None
    name, words = column.name, _split_words(column.name)
    known, has_index_name = values[~find_missing(values)], _INDEX_NAME.fullmatch(words)
    if column.is_text:
        if len(set(known)) < max(0.9 * len(known), 0 if has_index_name else 5):
            return None
        quantities = [cell for cell in known[:200] if _QUANTITY_TEXT.fullmatch(cell)]
        if has_index_name or len(quantities) < 0.9 * len(known[:200]):
            return "its text is almost always unique"
        raise WidthwiseError(
            f"{table.path}, column {name!r}: text such as {quantities[0]!r} can be an identifier "
            "or a quantity. Write plain numbers or dates, or pass it to --drop or --categories."
        )
    # Most columns fail on the first 1,000 values, which saves a pass over the rest.
    is_unique = all(
        not (part % 1).any() and len(set(part.tolist())) == len(part)
        for part in (known[:1000], known)
    )
    if not (has_index_name or (is_unique and len(known) >= 5)) or (known % 1).any():
        return None
    is_counter = is_unique and np.ptp(known) < 1.1 * len(values)
    # An index can be filtered, shuffled, or restarted by concatenation.
    steps = np.diff(known)
    is_index = (steps > 0).all() or np.mean(steps == 1) > 0.6 or (is_unique and words[:1] == "i")
    if has_index_name and (is_counter or is_index):
        return "it is named as an index and numbers the rows"
    if has_index_name:
        raise WidthwiseError(
            f"{table.path}, column {name!r}, is named like an identifier, but does not number the "
            "rows. Pass it to --keep or --drop."
        )
    if is_counter and not is_only_feature and not _COORDINATE_NAME.fullmatch(words):
        return "it numbers the rows"
    table.notes.append(f"using {name!r}, which never repeats (--drop it if it is an identifier)")
    return None


def _find_incomplete_rows(reader: ColumnReader, values: ValuesByName) -> Bool[np.ndarray, " n"]:
    """Return a mask of the rows with a missing value, or raise with `--missing error`."""
    table, is_missing = reader.table, np.array(list(map(find_missing, values.values())))
    if reader.options.missing == "error" and is_missing.any():
        row, position = np.argwhere(is_missing.T)[0].tolist()
        name = table.require_column(list(values)[position], "which was read")
        cells, indices = table.factorize_column(name)
        cell = cells[indices[row]]
        message = f"the value is missing ({cell!r})." if cell else "the value is missing."
        message += " Fill it in, or pass --missing drop or --missing fill."
        if cell.isalpha():
            message += " If it is a category's name, pass the column to --categories."
        raise table.create_error(name, cell, message)
    return np.asarray(is_missing.any(axis=0))


def _stack_targets(columns: list[ColumnValues]) -> Shaped[np.ndarray, "n ..."]:
    if columns[0].dtype == object:
        return columns[0].astype(str)
    return columns[0] if len(columns) == 1 else np.column_stack(columns)
