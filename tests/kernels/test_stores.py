"""Stored kernels in one process: their format, resuming, corruption, and inference from them."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import widthwise as ww
from tests.cli.helpers import run_for_error, run_for_summary, write_csv
from tests.helpers import draw_normal
from widthwise.kernels import matrix
from widthwise.kernels.store_format import ZarrStore

NET, X, Y, TESTS = (
    ww.mlp(),
    draw_normal(21, 3),
    draw_normal(21, 2, seed=1),
    draw_normal(11, 3, seed=2),
)
PATH = Path("k.zarr")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return ww.store_kernel(NET, X, TESTS, path=tmp_path_factory.mktemp("store") / PATH, chunk=8)


@pytest.fixture(autouse=True)
def stored(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ww.open_kernel(shutil.copytree(original.path, PATH))


@pytest.fixture
def written_tiles(monkeypatch):
    """The tiles that the test writes."""
    tiles, write = [], ZarrStore.write
    monkeypatch.setattr(ZarrStore, "write", lambda *call: (write(*call), tiles.append(call[1])))
    return tiles


def read_files(path=PATH):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def assert_holds_the_kernel(store, net=NET, **options):
    whole = ww.kernel(net, np.concatenate([X, TESTS]), **options)
    train, tolerance = np.asarray(store), 1e3 * np.finfo(whole.dtype).eps
    assert train.dtype == whole.dtype and np.array_equal(train, train.T)
    np.testing.assert_allclose(train, whole[:21, :21], tolerance)
    np.testing.assert_allclose(store.test_block(), whole[21:, :21], tolerance)
    np.testing.assert_allclose(store.test_diagonal(), whole.diagonal()[21:], tolerance)


def assert_same_posterior(first, second, tests):
    assert first.log_evidence == pytest.approx(second.log_evidence, rel=1e-10)
    for name in ("mean", "variance", "covariance"):
        values = (getattr(post.predict(tests, covariance=True), name) for post in (first, second))
        np.testing.assert_allclose(*values, atol=1e-10)


def test_a_store_holds_what_prediction_needs(stored):
    assert_holds_the_kernel(stored)
    assert stored.net == NET and all(map(np.array_equal, stored.inputs(), (X, TESTS)))
    options = {"kind": "ntk", "dtype": np.float32}
    assert_holds_the_kernel(ww.store_kernel(NET, X, TESTS, path="ntk.zarr", **options), **options)


def test_plain_zarr_reads_the_documented_layout(stored):
    group = zarr.open_group(PATH, mode="r")
    assert (group.attrs["format"], group.attrs["version"]) == ("widthwise kernel", 1)
    assert ww.from_description(group.attrs["layers"]) == NET
    assert np.array_equal(np.tril(group["train"][:]), np.tril(stored))
    assert np.isnan(group["train"][:8, 8:]).all()


def test_a_full_disk_leaves_an_unfinished_store_that_resumes(monkeypatch, written_tiles):
    replace = Path.replace

    def fills_up(*call):
        if len(written_tiles) == 9:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(*call)

    with monkeypatch.context() as patch, pytest.raises(ww.WidthwiseError, match="No space left"):
        patch.setattr(Path, "replace", fills_up)
        ww.store_kernel(NET, X, TESTS, path="new.zarr", chunk=8)
    with pytest.raises(ww.WidthwiseError, match="unfinished: it has 9 of its 19 tiles"):
        ww.open_kernel("new.zarr")
    assert_holds_the_kernel(ww.store_kernel(NET, X, TESTS, path="new.zarr", chunk=5))
    assert len(written_tiles) == len(set(written_tiles)) == 19


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[0] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "corrupt"),
    [
        ("train/c/1/0", flip_a_bit),
        ("train/c/2/2", lambda file: file.write_bytes(file.read_bytes()[:100])),
        ("test/c/1/1", Path.unlink),
        ("test_diagonal/c/1", lambda file: file.write_bytes(b"")),
        ("train_seals/c/0/0", flip_a_bit),
        ("x_train/c/1/0", flip_a_bit),
    ],
)
def test_corruption_is_an_error_until_a_rerun_recomputes_that_tile(
    file, corrupt, stored, written_tiles
):
    corrupt(PATH / file)
    with pytest.raises(ww.WidthwiseError, match="corrupt or missing"):
        ww.posterior(stored, X, Y, noise=0.1).predict(TESTS)
    assert_holds_the_kernel(ww.store_kernel(NET, X, TESTS, path=PATH))
    assert len(written_tiles) == 1


def test_a_misplaced_tile_fails_its_checksum(stored):
    ww.store_kernel(ww.mlp(bias_var=0.2), X, TESTS, path="other.zarr", chunk=8)
    for source in ("k.zarr/{}/c/2/0", "other.zarr/{}/c/1/0"):
        for array in ("train", "train_seals"):
            shutil.copy(source.format(array), PATH / array / "c/1/0")
        with pytest.raises(ww.WidthwiseError, match=r"Tile \[1, 0\] of train"):
            np.asarray(stored)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": X + 1e-9 * (np.arange(63) == 40).reshape(21, 3)}, "other inputs"),
        ({"x": X[::-1]}, "other inputs"),
        ({"x_test": -TESTS}, "other inputs"),
        ({"x_test": None}, "test size 11, not 0"),
        ({"net": ww.mlp(readout_var=1)}, "another network"),
        ({"kind": "ntk"}, "kind nngp"),
        ({"dtype": np.float32}, "dtype float64"),
        ({"path": PATH / "train"}, "not a widthwise kernel store"),
        ({"path": PATH / "zarr.json"}, "not a widthwise kernel store"),
        ({"path": PATH / "no/where"}, "not a directory"),
    ],
)
def test_a_store_for_anything_else_is_refused_and_unchanged(change, cause):
    before = read_files()
    with pytest.raises(ww.WidthwiseError, match=cause):
        ww.store_kernel(**{"net": NET, "x": X, "x_test": TESTS, "path": PATH} | change)
    assert read_files() == before


def test_inputs_scaled_on_another_machine_resume(written_tiles):
    (PATH / "test_seals/c/0/0").unlink()
    assert_holds_the_kernel(ww.store_kernel(NET, X * (1 + 1e-14), TESTS, path=PATH))
    assert len(written_tiles) == 1


@pytest.mark.parametrize(
    ("change", "cause"), [({"version": 3}, "format 3"), ({"chunk": 4}, "corrupt")]
)
def test_the_header_is_checked(change, cause):
    header = json.loads((PATH / "zarr.json").read_text())
    header["attributes"] |= change
    (PATH / "zarr.json").write_text(json.dumps(header))
    with pytest.raises(ww.WidthwiseError, match=cause):
        ww.open_kernel(PATH)


def test_inference_reads_the_store_with_any_noise_and_readout(stored, monkeypatch):
    net = ww.Sequential(*NET.layers[:-1], ww.Dense(weight_var=0.3, bias_var=2.0))
    rows = np.random.default_rng(0).permutation(21)[:15]
    tests = np.concatenate([TESTS[::-2], X[:2]])
    expected = ww.posterior(net, X[rows], Y[rows], noise=0.05).predict(tests)
    monkeypatch.setattr(matrix, "assemble_matrix", None)
    found = ww.posterior(net, X[rows], Y[rows], noise=0.05, kernel=stored).predict(tests)
    np.testing.assert_allclose(found.mean, expected.mean, atol=1e-10)
    np.testing.assert_allclose(found.variance, expected.variance, atol=1e-10)


def test_points_that_are_not_stored_are_computed(stored):
    posteriors = (ww.posterior(prior, X, Y, noise=0.1) for prior in (stored, NET))
    assert_same_posterior(*posteriors, np.concatenate([TESTS[:3], draw_normal(4, 3, seed=3)]))


def test_inference_refuses_another_network_or_other_data(stored):
    with pytest.raises(ww.WidthwiseError, match="another network"):
        ww.posterior(ww.mlp(weight_var=1), X, Y, noise=0.1, kernel=stored)
    with pytest.raises(ww.WidthwiseError, match="row 20 of x is not among"):
        ww.posterior(stored, np.concatenate([X[:20], TESTS[:1]]), Y, noise=0.1)
    with pytest.raises(ww.WidthwiseError, match="holds the ntk kernel"):
        ww.posterior(ww.store_kernel(NET, X, path="ntk.zarr", kind="ntk"), X, Y, noise=0.1)


class Kinked(ww.LeakyReLU):
    """A custom layer."""


def test_custom_code_is_identified_by_its_kernel():
    net, other = (ww.mlp(activation=Kinked(slope)) for slope in (0.1, 0.1001))
    store = ww.store_kernel(net, X, TESTS, path="own.zarr")
    posteriors = (ww.posterior(net, X, Y, noise=0.1, kernel=k) for k in (store, None))
    assert_same_posterior(*posteriors, TESTS)
    with pytest.raises(ww.WidthwiseError, match="another network"):
        ww.store_kernel(other, X, TESTS, path="own.zarr")
    with pytest.raises(ww.WidthwiseError, match="custom code"):
        ww.posterior(store, X, Y, noise=0.1)


def test_an_option_given_with_its_default_value_replaces_the_stores():
    write_csv("data.csv", a=["", *X[1:, 0]], b=X[:, 1], y=Y[:, 0])
    data, options = ("data.csv", "--target", "y"), ("--seed", 3, "--missing", "drop")
    run_for_summary("kernel", *data, *options, "--out", "table.zarr")
    command = "predict", *data, "--kernel", "table.zarr"
    assert run_for_summary(*command)["r2"] == pytest.approx(
        run_for_summary("predict", *data, *options)["r2"]
    )
    assert "not among" in run_for_error(*command, "--seed", 0)
    assert "--missing" in run_for_error(*command, "--missing", "error")
