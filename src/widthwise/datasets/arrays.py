"""Reading NumPy, IDX and CIFAR-10 files, and directories of images. Nothing is unpickled."""

# Python 3.15 defers this import until an image is read.
__lazy_modules__ = ["PIL"]

import gzip
import lzma
import math
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tokenize import TokenError

import numpy as np
from jaxtyping import Num, Shaped
from PIL import Image, ImageOps, UnidentifiedImageError

from widthwise.core.errors import WidthwiseError
from widthwise.core.resources import require_memory

#: The inputs "x", and optionally their "mask" and "adjacency", the targets "y" and the image paths
#: "rows". In a source that has its own split, each key ends in "_train" or "_test".
NamedArrays = dict[str, np.ndarray]

ARRAY_SUFFIXES = (".npy", ".npz", ".bin", ".tar.gz", ".tgz")
IDX_NAME = re.compile(r"idx\d-\w+(\.gz)?$|\.idx(\.gz)?$", re.IGNORECASE)
_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_CIFAR_RECORD_BYTES = 1 + 3 * 32 * 32
_CIFAR_BATCH_NAME = re.compile(r"data_batch_\d\.bin|test_batch\.bin")
_NPZ_KEYS = ("x", "y", "mask", "adjacency")
_NPZ_ALIASES = {
    f"{part}_{alias}": f"{key}_{part}"
    for part in ("train", "test")
    for alias, key in (*((key, key) for key in _NPZ_KEYS), ("images", "x"), ("labels", "y"))
} | {"images": "x", "labels": "y"}
# The image formats that are read, by their names in Pillow.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "TGA", "QOI")
# Image formats that Pillow does not register. Such a file is an error, and is not skipped.
_UNSUPPORTED_IMAGE_SUFFIX = re.compile(r"(?i)\.(hei[cf]|jxl|svg|dcm|exr|dng|cr2|nef|arw)")
_CORRUPT_FILE_ERRORS = (
    *(ValueError, EOFError, struct.error),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, tarfile.TarError),
    # NumPy's parser of array headers raises the first two, and zipfile the last for unknown flags.
    *(TokenError, SyntaxError, RuntimeError),
)


@contextmanager
def translate_read_errors(path: Path, *errors: type[Exception], remedy: str = "") -> Iterator[None]:
    """Convert I/O and parser errors inside the block to a `WidthwiseError` that names `path`.

    Args:
        path: The file that the block reads.
        errors: Further exceptions by which a parser reports a corrupt file.
        remedy: Text to append to the message for a corrupt file.
    """
    try:
        yield
    except WidthwiseError:
        raise
    except OSError as error:
        raise WidthwiseError(f"Cannot read {path}: {error.strerror or error}.") from None
    except _CORRUPT_FILE_ERRORS + errors as error:
        if "allow_pickle" in str(error):
            raise WidthwiseError(
                f"{path} contains pickled objects, which can run code and are never loaded. Save "
                "plain arrays of numbers or strings."
            ) from None
        raise WidthwiseError(f"{path} is corrupt, or in another format: {error}{remedy}") from None


def read_arrays(path: Path) -> NamedArrays:
    """Read a directory, or a file whose name matches `ARRAY_SUFFIXES` or `IDX_NAME`."""
    suffix = path.suffix.lower()
    with translate_read_errors(path):
        if path.is_dir():
            return _read_directory(path)
        if suffix == ".npy":
            with open(path, "rb") as file:
                return {"x": np.lib.format.read_array(file, allow_pickle=False)}
        if suffix == ".npz":
            return _read_npz(path)
        if suffix == ".bin":
            return _parse_cifar_records(path.read_bytes())
        return _read_idx_pair(path) if IDX_NAME.search(path.name) else _read_cifar_archive(path)


def _merge_parts(parts: Mapping[str, NamedArrays]) -> NamedArrays:
    """Return the arrays of the "train" and "test" parts, with the part as each key's suffix."""
    return {f"{key}_{part}": parts[part][key] for part in parts for key in parts[part]}


def _read_npz(path: Path) -> NamedArrays:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        require_memory(size, f"Decompressing {path}", "Save fewer points.")
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        for name, member in members.items():
            key = _NPZ_ALIASES.get(name.lower(), name.lower())
            if re.sub("_(train|test)$", "", key) in _NPZ_KEYS:
                with archive.open(member) as file:
                    arrays[key] = np.lib.format.read_array(file, allow_pickle=False)
                    # zipfile verifies the checksum only at the end of a member.
                    if file.read(1):
                        raise ValueError(f"the array {name} is longer than its header specifies.")
    if not any(key.startswith("x") for key in arrays):
        raise WidthwiseError(
            f"{path} contains the arrays {', '.join(members) or '(none)'}. Expected x and y, or "
            "x_train, y_train, x_test and y_test."
        )
    return arrays


def _read_idx(path: Path) -> Num[np.ndarray, "n ..."]:
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    with translate_read_errors(path), open_file(path, "rb") as file:
        magic, dtype_code, rank = struct.unpack(">HBB", file.read(4))
        if magic or dtype_code not in _IDX_DTYPES or not rank:
            raise ValueError("it has no IDX header.")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        size = math.prod(shape) * np.dtype(_IDX_DTYPES[dtype_code]).itemsize
        require_memory(size, f"The array of shape {shape} in {path}", "The file may be corrupt.")
        content = file.read(size + 1)
        if len(content) != size:
            raise ValueError(f"its length does not match the shape {shape} in its header.")
        return np.frombuffer(content, _IDX_DTYPES[dtype_code]).reshape(shape)


def _read_idx_pair(path: Path) -> NamedArrays:
    """Read an images file, and the labels file in its directory under MNIST's naming, if any."""
    labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
    targets = {"y": _read_idx(labels)} if labels != path and labels.exists() else {}
    return {"x": _read_idx(path)} | targets


def _parse_cifar_records(content: bytes) -> NamedArrays:
    if not content or len(content) % _CIFAR_RECORD_BYTES:
        raise ValueError(f"a CIFAR-10 batch consists of records of {_CIFAR_RECORD_BYTES:,} bytes.")
    records = np.frombuffer(content, np.uint8).reshape(-1, _CIFAR_RECORD_BYTES)
    if records[:, 0].max() > 9:
        raise ValueError("a CIFAR-10 batch has labels from 0 to 9.")
    return {"x": records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), "y": records[:, 0]}


def _parse_cifar_batches(files: Mapping[str, bytes]) -> NamedArrays:
    if not files:
        raise ValueError("it has no data_batch_1.bin. Use CIFAR-10's binary version.")
    parts = {}
    for part, prefix in (("train", "data"), ("test", "test")):
        if content := b"".join(files[name] for name in sorted(files) if name.startswith(prefix)):
            parts[part] = _parse_cifar_records(content)
    return _merge_parts(parts)


def _read_cifar_archive(path: Path) -> NamedArrays:
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = Path(member.name).name
            is_batch = member.isfile() and _CIFAR_BATCH_NAME.fullmatch(name)
            if is_batch and (file := archive.extractfile(member)):
                require_memory(member.size, f"Decompressing {name}", "The file may be corrupt.")
                files[name] = file.read()
    return _parse_cifar_batches(files)


def _read_directory(directory: Path) -> NamedArrays:
    """Read CIFAR-10 batches, or else IDX files, or else images."""
    entries = sorted(entry for entry in directory.iterdir() if not entry.name.startswith("."))
    if batches := [entry for entry in entries if _CIFAR_BATCH_NAME.fullmatch(entry.name)]:
        return _parse_cifar_batches({batch.name: batch.read_bytes() for batch in batches})
    if idx := [path for path in entries if IDX_NAME.search(path.name) and "images" in path.name]:
        files = {"test" if re.search("t10k|test", path.name) else "train": path for path in idx}
        if len({path.name.removesuffix(".gz") for path in idx}) > len(files):
            raise WidthwiseError(f"{directory} has several IDX data sets. Pass one images file.")
        return _merge_parts({part: _read_idx_pair(path) for part, path in files.items()})
    parts = {part: _read_images(path) for part, path in _find_split_directories(entries).items()}
    return _merge_parts(parts) if parts else _read_images(directory)


def _find_split_directories(entries: list[Path]) -> dict[str, Path]:
    """Return the directories of the "train" and "test" parts, or {} if the entries are classes."""
    directories = [entry for entry in entries if entry.is_dir() and entry.name[:2] != "__"]

    def find_directories(pattern: str) -> list[Path]:
        name = re.compile(rf"(?i)(^|[\W_])({pattern})(\b|_|set|data)")
        return [directory for directory in directories if name.search(directory.name)]

    train, test = find_directories("train|training"), find_directories("test|testing")
    validation = find_directories("val|valid|validation|dev")
    has_classes = any(child.is_dir() for directory in train for child in directory.iterdir())
    has_only_parts = train and test and len(train + test + validation) == len(directories)
    # Otherwise "train" is the name of a class.
    if not (has_classes or has_only_parts):
        return {}
    parts = {"train": train, "test": test or validation}
    if max(map(len, parts.values())) > 1:
        names = ", ".join(directory.name for directory in train + parts["test"])
        raise WidthwiseError(f"{train[0].parent} has {names}. Pass one as DATA and one to --test.")
    return {part: paths[0] for part, paths in parts.items() if paths}


def _read_images(directory: Path) -> NamedArrays:
    """Read every image below a directory.

    Returns:
        "x" of shape (images, height, width, channels), with 1 channel if all images are grey and
        otherwise 3; "rows", the relative paths; and "y", the names of the class directories, if
        the images are in any.
    """
    names = sorted(path.relative_to(directory) for path in _find_images(directory, ()))
    if not names:
        raise WidthwiseError(
            f"{directory} has no images, IDX files or CIFAR-10 binary batches. Put images in one "
            "subdirectory for each class."
        )
    unlabeled = [directory / name for name in names if len(name.parts) == 1]
    if 0 < len(unlabeled) < len(names):
        raise WidthwiseError(f"{unlabeled[0]} is not in a class directory. Move or remove it.")
    first, is_first_32_bit = _read_image(directory / names[0])
    require_memory(first.size * 8 * len(names), f"Reading {len(names):,} images", "Resize them.")
    x = np.empty((len(names), *first.shape), np.float32)
    for index, name in enumerate(names):
        image, is_32_bit = _read_image(directory / name)
        if is_32_bit != is_first_32_bit:
            raise WidthwiseError(
                f"Of {directory / name} and {names[0]}, only one has 32-bit pixels, whose range is "
                "unknown. Save all images with one pixel type."
            )
        if image.shape != first.shape:
            raise WidthwiseError(
                f"{directory / name} is {image.shape[1]} × {image.shape[0]} pixels, but {names[0]} "
                f"is {first.shape[1]} × {first.shape[0]}. Resize all images to one size."
            )
        x[index] = image
    arrays = {"x": x[..., :1] if (x == x[..., :1]).all() else x, "rows": np.array(names, str)}
    return arrays if unlabeled else arrays | {"y": np.array([name.parts[0] for name in names])}


def _find_images(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Yield image files, following symbolic links and skipping hidden entries."""
    if (resolved := directory.resolve()) in ancestors:
        raise WidthwiseError(f"{directory} links to a directory that contains it. Remove the link.")
    for entry in directory.iterdir():
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "__pycache__"):
            continue
        if entry.is_dir():
            yield from _find_images(entry, (*ancestors, resolved))
        elif not entry.exists():
            raise WidthwiseError(f"{entry} is a broken symbolic link. Repair or remove it.")
        elif entry.is_file() and _is_image(entry):
            yield entry


def _is_image(path: Path) -> bool:
    """Return whether the suffix is an image's, or else the content is in a supported format."""
    format_name = Image.registered_extensions().get(path.suffix.lower())
    is_registered = format_name not in (None, "PDF", "HDF5", "MPEG")
    if is_registered or _UNSUPPORTED_IMAGE_SUFFIX.fullmatch(path.suffix):
        return True
    with suppress(UnidentifiedImageError), Image.open(path, formats=_FORMATS):
        return True
    return False


def _read_image(path: Path) -> tuple[Shaped[np.ndarray, "height width 3"], bool]:
    """Return RGB values, and whether they are 32-bit values as stored rather than 0 to 255."""
    try:
        with Image.open(path, formats=_FORMATS) as file:
            # The further frames of a camera's MPO file are previews.
            if getattr(file, "n_frames", 1) > 1 and file.format != "MPO":
                raise ValueError("it has several pages. Save each page as its own image")
            image = ImageOps.exif_transpose(file)
            has_alpha = image.has_transparency_data
            if has_alpha and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
                raise ValueError("it has transparent pixels. Flatten it onto a background")
            if not image.mode.startswith(("I", "F")):
                return np.asarray(image.convert("RGB")), False
            # Pillow's own conversion would clip these at 255.
            is_16_bit = image.mode.startswith("I;16") or (image.mode, file.format) == ("I", "PPM")
            gray = np.asarray(image) / (257 if is_16_bit else 1)
            if not np.isfinite(gray).all():
                raise ValueError("it has NaN or infinite pixels. Replace them")
            return np.repeat(gray[..., None], 3, axis=2), not is_16_bit
    except UnidentifiedImageError:
        cause = f"it is corrupt, or not one of {', '.join(_FORMATS)}. Convert or remove it"
    except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        cause = str(error)
    raise WidthwiseError(f"Cannot read the image {path}: {cause}.")
