"""From a data set's name or a path to training and test points."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.datasets.arrays import ARRAY_SUFFIXES, IDX_NAME, NamedArrays, read_arrays
from widthwise.datasets.catalog import BUILT_IN, DOWNLOADS, download_dataset
from widthwise.datasets.schema import Schema, read_training_table
from widthwise.datasets.splitting import TASKS, Samples, SplitOptions, convert_to_labels, infer_task
from widthwise.datasets.tables import TableOptions, is_parquet
from widthwise.layers.batches import STRUCTURE_FIELDS, import_batch, list_structure
from widthwise.layers.inputs import Inputs, validate_mask


@dataclass(frozen=True, eq=False)
class DataSplit:
    """Training and test points, in the user's units.

    Attributes:
        train: The training points, which all have targets.
        test: The test points. Empty if nothing is held out and no test data are given.
        notes: What was inferred while reading, for the user to check.
        schema: How a table's columns were read, or None for arrays and images.
    """

    train: Samples
    test: Samples
    notes: list[str] = field(default_factory=list)
    schema: Schema | None = None


def load_dataset(
    source: str,
    test: str | None = None,
    labels: Path | None = None,
    task: str | None = None,
    split: SplitOptions | None = None,
    table: TableOptions | None = None,
    allows_any_length: bool = False,
) -> DataSplit:
    """Read training and test points.

    Args:
        source: A file, a directory, or a name in `catalog`.
        test: The source of the test points. Default: the test part of `source`, or a holdout.
        labels: A .npy or IDX file with the targets of array inputs.
        task: "regression" or "classification". Default: inferred from the targets.
        split: How many points to use and to hold out.
        table: The roles of a table's columns, and its format.
        allows_any_length: Whether test sequences may differ in length from the training ones.
    """
    split, table = split or SplitOptions(), table or TableOptions()
    if task is not None:
        validation.validate_choice("--task", task, TASKS)
    if test is not None:
        if split.holdout:
            raise WidthwiseError("--test and --holdout both choose the test points. Pass only one.")
        split = replace(split, holdout=0)
    if _is_table(source):
        if labels is not None:
            raise WidthwiseError("--labels is for arrays. Name a table's column with --target.")
        data = DataSplit(*read_training_table(Path(source), table, task, split))
    elif table != TableOptions():
        raise WidthwiseError(f"{source} is not a table. Omit the options for tables.")
    else:
        data = _split_arrays(source, labels, task, split, allows_any_length)
    if test is None:
        return data
    task, shape = data.train.task, data.train.x.shape[1:]
    points, notes = load_test_points(test, task, shape, data.schema, table, allows_any_length)
    return replace(data, test=split.limit_test_points(points), notes=data.notes + notes)


def load_test_points(
    source: str,
    task: str,
    shape: tuple[int, ...],
    schema: Schema | None,
    table: TableOptions,
    allows_any_length: bool = False,
) -> tuple[Samples, list[str]]:
    """Read points to predict at, with the task, input shape and schema of the training data.

    Returns:
        The points, and notes on what was inferred while reading.
    """
    if _is_table(source) != (schema is not None):
        expected = "arrays or images" if schema is None else "a table"
        raise WidthwiseError(f"Expected {expected} in {source}, like the training data.")
    if schema is not None:
        return schema.read_test_table(Path(source), table)
    return _extract_test_points(source, _load_arrays(source), task, shape, allows_any_length), []


def _is_table(source: str) -> bool:
    # A data set's name takes precedence over a path of the same name, which ./name selects.
    if source in BUILT_IN or source in DOWNLOADS:
        return False
    if not os.path.exists(source):
        names = ", ".join([*BUILT_IN, *DOWNLOADS])
        raise WidthwiseError(f"There is no file {source}, and no such data set among {names}.")
    return not _has_arrays(Path(source))


def _has_arrays(path: Path) -> bool:
    has_array_name = path.name.lower().endswith(ARRAY_SUFFIXES) or IDX_NAME.search(path.name)
    return not is_parquet(path) and bool(has_array_name or path.is_dir())


def _load_arrays(source: str) -> NamedArrays:
    if source in BUILT_IN:
        return BUILT_IN[source]()
    return read_arrays(download_dataset(source) if source in DOWNLOADS else Path(source))


def _split_arrays(
    source: str, labels: Path | None, task: str | None, split: SplitOptions, allows_any_length: bool
) -> DataSplit:
    arrays = _load_arrays(source)
    suffix = "_train" if "x_train" in arrays else ""
    if labels is not None:
        label_arrays = read_arrays(labels) if _has_arrays(labels) else {}
        if list(label_arrays) != ["x"]:
            raise WidthwiseError(f"--labels takes a .npy or IDX file of one array; got {labels}.")
        arrays[f"y{suffix}"] = label_arrays["x"]
    samples = _extract_samples(source, arrays, suffix, task)
    if samples.y is None:
        raise WidthwiseError(
            f"{source} has no targets. Pass them with --labels FILE.npy, or put images in one "
            "subdirectory for each class."
        )
    if "x_test" not in arrays or split.holdout is not None:
        train, holdout = map(samples.take, split.split_indices(samples.y))
        return DataSplit(train, replace(holdout, is_aligned=False))
    train = samples.take(replace(split, holdout=0).split_indices(samples.y)[0])
    test = _extract_test_points(source, arrays, train.task, train.x.shape[1:], allows_any_length)
    if test.y is not None and test.y.shape[1:] != samples.y.shape[1:]:
        raise WidthwiseError(f"The training and test targets of {source} differ in shape.")
    return DataSplit(train, split.limit_test_points(test))


def _extract_samples(source: str, arrays: NamedArrays, suffix: str, task: str | None) -> Samples:
    """Validate and return the arrays whose keys end in `suffix`. Without `task`, infer it."""
    if f"x{suffix}" not in arrays:
        raise WidthwiseError(f"{source} has no training inputs. Name them x or x_train.")
    x: Any = arrays[f"x{suffix}"]
    y, paths = arrays.get(f"y{suffix}"), arrays.get(f"rows{suffix}")
    if isinstance(batch := import_batch(arrays, suffix=suffix), Inputs):
        x = _validate_structure(source, batch, suffix)
    # Integers are always finite, and stay in their compact dtype until a subset is selected.
    elif x.dtype.kind not in "biu" or not x.ndim or not x.size:
        x = validation.validate_array(f"x{suffix} of {source}", x)
    if suffix and (unused := [name for name in STRUCTURE_FIELDS if name in arrays]):
        raise WidthwiseError(
            f"{source} has x{suffix} and {unused[0]}. End that name with _train or _test too."
        )
    if y is not None:
        if y.dtype.kind not in "biuUS" or not y.ndim:
            y = validation.validate_array(f"y{suffix} of {source}", y)
        if len(y) != len(x):
            raise WidthwiseError(f"{source} has {len(x):,} inputs but {len(y):,} targets.")
        y = y.reshape(len(y), -1)
        y = y[:, 0] if y.shape[1] == 1 else y
        has_images = x.ndim > 2 and not isinstance(x, Inputs)
        if (task or infer_task(y, f"y of {source}", has_images=has_images)) == "classification":
            y = convert_to_labels(y)
        else:
            y = validation.validate_array(f"For a regression, y of {source}", y)
    x = x[:, None] if x.ndim == 1 else x
    # The files of a directory have no order that the user can see.
    return Samples(x, y, np.arange(len(x)) if paths is None else paths, is_aligned=paths is None)


def _validate_structure(source: str, inputs: Inputs, suffix: str) -> Inputs:
    """Return inputs whose mask and adjacency have the right shapes. Padding may hold NaN."""
    x, mask, edges = (inputs.x, inputs.mask, inputs.adjacency)
    x = validation.convert_array(f"x{suffix} of {source}", x)
    positions = x.shape[: max(x.ndim - 1, 2)]
    shapes = {"mask": {positions, x.shape}, "adjacency": {(*positions, *positions[1:])}}
    for name in list_structure(inputs):
        if x.ndim < 2 or getattr(inputs, name).shape not in shapes[name]:
            raise WidthwiseError(
                f"{source} has x{suffix} of shape {x.shape} and {name}{suffix} of shape "
                f"{getattr(inputs, name).shape}. For x of shape (n, length, channels) or "
                "(n, length), mask needs (n, length), and adjacency (n, length, length)."
            )
    mask = None if mask is None else validate_mask(f"mask{suffix} of {source}", mask)
    return Inputs(x, mask, edges)


def _extract_test_points(
    source: str, arrays: NamedArrays, task: str, shape: tuple[int, ...], allows_any_length: bool
) -> Samples:
    """Return the test part, or else the only part, with the training inputs' channels."""
    suffix = next((suffix for suffix in ("_test", "_train") if f"x{suffix}" in arrays), "")
    samples = _extract_samples(source, arrays, suffix, task)
    x = samples.x
    if isinstance(x, Inputs):
        # Its padded length may differ. The network's validation compares the rest.
        return samples
    if x.shape[1:] == (*shape, 1) or (*x.shape[1:], 1) == shape:
        x = x.reshape(len(x), *shape)
    elif x.shape[1:] == (*shape[:-1], 1) and shape[2:] == (3,):
        x = np.repeat(x, 3, axis=-1)
    is_sequence = allows_any_length and x.ndim <= 3 and x.shape[2:] in (shape[1:], ())
    if x.shape[1:] != shape and not is_sequence:
        raise WidthwiseError(f"{source} has test inputs of shape {x.shape[1:]}; expected {shape}.")
    return replace(samples, x=x)
