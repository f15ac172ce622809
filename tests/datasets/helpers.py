"""Sample data, and loading tables that a test gives as text or bytes."""

import gzip
import io
import struct

import numpy as np

from tests.helpers import draw_normal
from widthwise.datasets.loading import load_dataset
from widthwise.datasets.splitting import SplitOptions
from widthwise.datasets.tables import TableOptions

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8)
GRAY, LABELS = PIXELS[:, :5, :7, 0], np.array([3, 1, 3, 0, 1, 0], np.uint8)
MATRIX = draw_normal(6, 3)
MIDDLE_TARGET = MATRIX[:, [0, 2]].tolist(), MATRIX[:, 1].tolist()


def load_content(
    directory, content, test=None, name="table.csv", test_name="test.csv", task=None, **options
):
    """Load all of `content` as training rows, and `test` as test rows."""
    for file_name, data in ((name, content), (test_name, test or "")):
        (directory / file_name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_dataset(
        str(directory / name),
        test=test and str(directory / test_name),
        task=task,
        split=SplitOptions(holdout=0),
        table=TableOptions(**options),
    )


def get_values(samples):
    return samples.x.tolist(), samples.y.tolist()


def assert_samples_equal(samples, x, y=LABELS):
    np.testing.assert_array_equal(samples.x, x)
    assert samples.y.tolist() == list(map(str, y))


def encode_idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(directory):
    for part, rows in (("train", slice(6)), ("t10k", slice(2))):
        (directory / f"{part}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(encode_idx(GRAY[rows]))
        )
        (directory / f"{part}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(encode_idx(LABELS[rows]))
        )


def format_matrix(matrix=MATRIX, **options):
    np.savetxt(output := io.StringIO(), matrix, **options)
    return output.getvalue()
