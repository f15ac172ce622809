"""A flipped bit in a stored file gives a WidthwiseError, or leaves the content as it was."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import widthwise as ww
from tests.cli.helpers import run_for_error
from tests.test_released_files import EXPECTED, RELEASED, X_TEST, X, Y
from widthwise.core import archive
from widthwise.datasets.arrays import read_arrays

pytestmark = [pytest.mark.optimised(False), pytest.mark.filterwarnings("error")]


@pytest.fixture(autouse=True)
def copy_released_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))


def flip_bits(path, bit_indices):
    """Yield once for each index, while the file has that one bit flipped."""
    original = Path(path).read_bytes()
    with open(path, "r+b", buffering=0) as file:
        for index in bit_indices:
            offset, bit = divmod(index, 8)
            file.seek(offset)
            file.write(bytes([original[offset] ^ 1 << bit]))
            yield index
            file.seek(offset)
            file.write(original[offset : offset + 1])


def count_rejections(path, bit_indices, read):
    """Return how many flips `read` rejects, and assert that the others change nothing."""
    expected, rejection_count = read(), 0
    for index in flip_bits(path, bit_indices):
        try:
            np.testing.assert_equal(read(), expected, err_msg=f"bit {index}")
        except ww.WidthwiseError:
            rejection_count += 1
    return rejection_count


def test_no_flipped_header_bit_changes_an_archives_content():
    # The large array exceeds zipfile's read-ahead, so a short read would not reach its checksum.
    path, large = Path("file.npz"), np.arange(1200.0).reshape(40, 30)
    archive.write_archive(path, "test", 1, {"a": 1}, {"large": large, "last": np.arange(2)})
    content = path.read_bytes()
    start = content.index(large.tobytes())
    bits = [*range(8 * (start + 1)), *range(8 * (start + large.nbytes - 1), 8 * len(content))]
    assert (
        count_rejections(path, bits, lambda: archive.read_archive(path, "test", 1)) > len(bits) / 2
    )


def test_no_flipped_header_bit_changes_a_data_files_content():
    path, x = Path("data.npz"), np.arange(1200.0).reshape(40, 30)
    np.savez(path, x=x)
    content = path.read_bytes()
    start = content.index(x.tobytes())
    bits = [*range(8 * start), *range(8 * (start + x.nbytes), 8 * len(content))]
    with warnings.catch_warnings(action="ignore"):
        assert count_rejections(path, bits, lambda: read_arrays(path)) > len(bits) / 2


def test_no_flipped_bit_changes_a_posterior():
    bits = range(0, 8 * Path("posterior.npz").stat().st_size, 37)
    rejection_count = count_rejections(
        "posterior.npz", bits, lambda: ww.load("posterior.npz").log_evidence
    )
    assert rejection_count > len(bits) / 2


def get_header_bits(path):
    """Return a bit of the first array's header, and one of the first entry's compression method."""
    content = Path(path).read_bytes()
    return 8 * content.index(b"{'descr'"), 8 * (content.index(b"PK\x01\x02\x2d") + 10)


def test_a_corrupt_model_is_rejected():
    for _ in flip_bits("model.npz", get_header_bits("model.npz")):
        assert "model.npz is corrupt" in run_for_error("predict", "new.csv", "--model", "model.npz")


@pytest.mark.parametrize("name", ["sample", "train"])
def test_a_corrupt_checkpoint_is_rejected_and_kept(name):
    path = Path(f"{name}-checkpoint.npz")
    for _ in flip_bits(path, get_header_bits(path)):
        content = path.read_bytes()
        with pytest.raises(ww.WidthwiseError, match="corrupt"):
            options = EXPECTED[name]["arguments"]
            getattr(ww, name)(ww.mlp(), X, Y, X_TEST, checkpoint=path, **options)
        assert path.read_bytes() == content


@pytest.mark.parametrize(
    "name", ["zarr.json", "train/zarr.json", "train_seals/zarr.json", "train_seals/c/0/0"]
)
def test_no_flipped_metadata_bit_changes_a_stores_content(name):
    path = Path("kernel.zarr", name)
    content = path.read_bytes()
    bits = [k for k in range(0, 8 * len(content), 7) if not content[k // 8 :][:1].isspace()]
    rejection_count = count_rejections(
        path, bits, lambda: np.asarray(ww.open_kernel("kernel.zarr"))
    )
    assert rejection_count > len(bits) / 2


@pytest.mark.parametrize(
    ("old", "new"), [("12", "10"), ('"/"', '"."'), ("float64", "float32"), ("little", "big")]
)
def test_resuming_a_store_with_a_corrupt_layout_overwrites_nothing(old, new):
    path, chunk = Path("kernel.zarr/train/zarr.json"), Path("kernel.zarr/train/c/0/0")
    path.write_text(path.read_text().replace(old, new))
    content, net = chunk.read_bytes(), ww.open_kernel("kernel.zarr").net
    with pytest.raises(ww.WidthwiseError, match=r"train/zarr\.json"):
        ww.store_kernel(net, X, X_TEST, path="kernel.zarr")
    assert chunk.read_bytes() == content
