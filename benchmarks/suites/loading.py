"""Loading a CSV file as training and test points, against PyArrow's reader alone."""

import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
from harness import create_ratio_row, measure, select_fastest

# PyArrow's default, and a size that suits long rows.
BLOCK_SIZES = (2**20, 2**26)


def write_table(path, row_count, column_count):
    """Write standard normal columns x0, x1, ... as CSV, and return their sum of squares."""
    import pyarrow.csv

    columns = np.random.default_rng(0).standard_normal((column_count, row_count))
    table = pyarrow.table({f"x{index}": column for index, column in enumerate(columns)})
    pyarrow.csv.write_csv(table, path)
    return np.vdot(columns, columns)


def prepare_widthwise_reader(path):
    """The call returns the sum of squares of all cells. The loader has no public Python API."""
    # Imports are not timed, for either library.
    import pyarrow.compute
    import pyarrow.csv  # noqa: F401

    from widthwise.datasets.loading import load_dataset
    from widthwise.datasets.tables import TableOptions

    def call():
        split = load_dataset(path, table=TableOptions(target=["x0"]))
        arrays = (a.ravel("K") for part in (split.train, split.test) for a in (part.x, part.y))
        return sum(array @ array for array in arrays)

    return call


def prepare_pyarrow_reader(path, block_size):
    """The call returns the sum of squares of all cells."""
    from pyarrow import csv

    def call():
        table = csv.read_csv(path, csv.ReadOptions(block_size=block_size))
        chunks = (np.from_dlpack(chunk) for column in table.columns for chunk in column.chunks)
        return sum(chunk @ chunk for chunk in chunks)

    return call


def prepare_dry_run(row_count, column_count):
    """Load a table through `widthwise predict --dry-run`, which every version of widthwise has."""
    from widthwise.cli import main

    directory = tempfile.TemporaryDirectory()
    write_table(Path(directory.name, "table.csv"), row_count, column_count)
    options = "--target x0 --train-size 100 --test-size 10 --dry-run".split()  # noqa: SIM905

    def call():
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                main(["predict", str(Path(directory.name, "table.csv")), *options])
        except SystemExit as exit_request:
            if exit_request.code:
                raise
        return {}

    return call


def generate_table_rows(row_count, column_count):
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "table.csv"))
        expected = write_table(path, row_count, column_count)
        timing = measure(prepare_widthwise_reader, path=path)
        peer = select_fastest(
            measure(prepare_pyarrow_reader, path=path, block_size=size) for size in BLOCK_SIZES
        )
    np.testing.assert_allclose([timing.result, peer.result], expected, 1e-10)
    label, ratio = (
        f"CSV of {row_count:,} × {column_count:,}",
        timing.warm_seconds / peer.warm_seconds,
    )
    yield create_ratio_row(
        f"{label}: time over the peer's", timing, f"PyArrow {peer}", ratio, maximum=3
    )
    memory, ratio = (
        (f"{timing.peak_gb:.2f} GB", f"PyArrow {peer.peak_gb:.2f} GB"),
        timing.peak_gb / peer.peak_gb,
    )
    yield create_ratio_row(f"{label}: peak memory over the peer's", *memory, ratio, maximum=3)


def generate_rows(options):
    yield from generate_table_rows(1_000_000, 20)
    yield from generate_table_rows(200, 20_000)
