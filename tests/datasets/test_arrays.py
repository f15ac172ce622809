"""NumPy, IDX and CIFAR-10 files, and directories of images."""

import gzip
import pickle
import struct
import tarfile

import numpy as np
import pytest
from PIL import Image

from tests.datasets.helpers import GRAY, LABELS, PIXELS, assert_samples_equal, encode_idx, write_idx
from widthwise import WidthwiseError
from widthwise.datasets.loading import load_dataset
from widthwise.datasets.splitting import SplitOptions

UNIFORM_IMAGE = np.full((8, 8), 100, np.uint8)


def load_training_points(path, **options):
    return load_dataset(str(path), split=SplitOptions(holdout=0), **options).train


def test_npy_and_npz_files_are_read(tmp_path):
    np.save(tmp_path / "x.npy", GRAY)
    np.save(tmp_path / "y.npy", LABELS[:, None])
    assert_samples_equal(load_training_points(tmp_path / "x.npy", labels=tmp_path / "y.npy"), GRAY)
    np.savez(tmp_path / "all.npz", X_train=GRAY, y_train=LABELS, X_test=GRAY[:2, ..., None])
    split = load_dataset(str(tmp_path / "all.npz"))
    assert_samples_equal(split.train, GRAY)
    assert split.test.y is None and np.array_equal(split.test.x, GRAY[:2])


def test_idx_files_are_read_with_their_labels(tmp_path):
    write_idx(tmp_path)
    assert_samples_equal(load_dataset(str(tmp_path)).test, GRAY[:2], LABELS[:2])
    assert_samples_equal(load_training_points(tmp_path / "train-images-idx3-ubyte.gz"), GRAY)
    (tmp_path / "a-images.idx3-ubyte").write_bytes(encode_idx(GRAY))
    (tmp_path / "a-labels.idx1-ubyte").write_bytes(encode_idx(LABELS))
    assert_samples_equal(load_training_points(tmp_path / "a-images.idx3-ubyte"), GRAY)


def test_cifar_batches_are_read_from_a_file_directory_or_archive(tmp_path):
    directory = tmp_path / "cifar-10-batches-bin"
    directory.mkdir()
    records = [
        bytes([label]) + b"".join(image[..., channel].tobytes() for channel in range(3))
        for image, label in zip(PIXELS, LABELS, strict=True)
    ]
    for name, rows in (("data_batch_1", [0, 1]), ("data_batch_2", [2, 3]), ("test_batch", [4, 5])):
        (directory / f"{name}.bin").write_bytes(b"".join(records[row] for row in rows))
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(directory, directory.name)
    for source in (directory, tmp_path / "cifar.tar.gz"):
        split = load_dataset(str(source))
        assert_samples_equal(split.train, PIXELS[:4], LABELS[:4])
        assert_samples_equal(split.test, PIXELS[4:], LABELS[4:])
    assert_samples_equal(
        load_training_points(directory / "data_batch_2.bin"), PIXELS[2:4], LABELS[2:4]
    )


def test_class_directories_give_labels(tmp_path):
    images = {
        "cat/a.png": Image.fromarray(GRAY[0]),
        "cat/b.PNG": Image.fromarray(GRAY[1]).convert("RGBA"),
        "dog/a.png": Image.fromarray(GRAY[2].astype(np.uint16) * 257),
        "dog/b.bmp": Image.fromarray(GRAY[3]).convert("P"),
        ".ipynb_checkpoints/a.png": Image.fromarray(GRAY[4]),
    }
    for name, image in images.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        image.save(tmp_path / name)
    (tmp_path / "cat" / "Thumbs.db").write_bytes(b"junk")
    assert_samples_equal(
        load_training_points(tmp_path), GRAY[:4, ..., None], ["cat", "cat", "dog", "dog"]
    )
    Image.fromarray(PIXELS[0]).save(tmp_path / "dog" / "c.png")
    with pytest.raises(WidthwiseError, match=r"c\.png is 32 × 32 pixels, but .* is 7 × 5"):
        load_training_points(tmp_path)


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pkl", "data_batch_1", "pickle.npy"])
def test_nothing_is_unpickled(tmp_path, name):
    objects, path = np.array([FileCreator(tmp_path / "created")]), tmp_path / name
    if name == "a.npy":
        np.save(path, objects)
    elif name == "a.npz":
        np.savez(path, x=objects, y=objects)
    else:
        path.write_bytes(pickle.dumps(objects))
    with pytest.raises(WidthwiseError):
        load_training_points(path)
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.npz", b"PK\x03\x04", "corrupt"),
        ("a.npy", b"", "corrupt"),
        ("a.bin", b"123", "3,073 bytes"),
        ("a.parquet", b"PAR1", "corrupt"),
        ("a-idx3-ubyte", encode_idx(GRAY)[:-1], "does not match the shape"),
        ("a-idx3-ubyte.gz", gzip.compress(encode_idx(GRAY))[:-9], "corrupt"),
        ("a-idx3-ubyte", struct.pack(">HBB3I", 0, 8, 3, *[2**20] * 3), "GB of memory"),
        ("a-idx3-ubyte", encode_idx(GRAY), "no targets"),
        ("a.xlsx", b"PK", "as CSV"),
    ],
    ids=range(9),
)
def test_an_error_names_the_cause_of_a_corrupt_file(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(WidthwiseError, match=cause):
        load_training_points(tmp_path / name)


def save_images(directory, names, pixels=UNIFORM_IMAGE, **options):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / name, **options)


def test_every_format_and_link_is_read(tmp_path):
    save_images(tmp_path, ["data/a/1.avif", "data/a/2.jp2", "data/b/1.tga", "outside/1.png"])
    save_images(tmp_path, ["data/b/no_suffix"], format="PNG")
    (tmp_path / "data/b/linked").symlink_to(tmp_path / "outside")
    (tmp_path / "data/c").symlink_to(tmp_path / "outside")
    (tmp_path / "data/README.txt").write_text("Three classes")
    samples = load_training_points(tmp_path / "data")
    assert samples.y.tolist() == list("aabbbc")
    np.testing.assert_allclose(samples.x, 100, atol=1)


@pytest.mark.parametrize(
    ("train", "test"),
    [("training", "testing"), ("Train", "val"), ("seg_train", "seg_test"), ("trainset", "testset")],
)
def test_split_directories_are_not_classes(tmp_path, train, test):
    save_images(tmp_path, [f"{train}/a/1.png", f"{train}/b/1.png", f"{test}/b/1.png"])
    split = load_dataset(str(tmp_path))
    assert (split.train.y.tolist(), split.test.y.tolist()) == (["a", "b"], ["b"])
    assert not split.test.is_aligned


def test_train_can_be_a_class(tmp_path):
    save_images(tmp_path, ["train/1.png", "car/1.png"])
    assert load_training_points(tmp_path).y.tolist() == ["car", "train"]


def test_split_directories_without_classes_have_no_targets(tmp_path):
    save_images(tmp_path, ["training/1.png", "testing/1.png"])
    with pytest.raises(WidthwiseError, match="no targets"):
        load_training_points(tmp_path)


@pytest.mark.parametrize("value", [np.float32(0.25), np.float32(-1e3), np.int32(70_000)])
def test_32_bit_pixels_keep_their_values(tmp_path, value):
    save_images(tmp_path, ["a/1.tiff", "b/1.tiff"], np.full((8, 8), value))
    np.testing.assert_array_equal(load_training_points(tmp_path).x, np.full((2, 8, 8, 1), value))


@pytest.mark.parametrize(
    ("name", "pixels", "options", "cause"),
    [
        (
            "2.tiff",
            UNIFORM_IMAGE,
            {"append_images": [Image.fromarray(UNIFORM_IMAGE)]},
            "several pages",
        ),
        ("2.png", np.zeros((8, 8, 4), np.uint8), {}, "transparent"),
        ("2.png", UNIFORM_IMAGE, {"transparency": 100}, "transparent"),
        ("2.tiff", UNIFORM_IMAGE / np.float32(255), {}, "32-bit"),
        ("2.tiff", UNIFORM_IMAGE * np.float32("nan"), {}, "NaN"),
        ("2.heic", UNIFORM_IMAGE, {"format": "PCX"}, "Convert"),
    ],
)
def test_an_unreadable_image_is_named(tmp_path, name, pixels, options, cause):
    save_images(tmp_path, ["a/1.png", "b/1.png"])
    save_images(tmp_path / "b", [name], pixels, **options)
    with pytest.raises(WidthwiseError, match=f"{name}.*{cause}"):
        load_training_points(tmp_path)


@pytest.mark.parametrize(("target", "cause"), [(".", "contains it"), ("absent", "broken")])
def test_a_bad_link_is_named(tmp_path, target, cause):
    save_images(tmp_path, ["a/1.png", "b/1.png"])
    (tmp_path / "b/link").symlink_to(tmp_path / target)
    with pytest.raises(WidthwiseError, match=f"link .*{cause}"):
        load_training_points(tmp_path)
