"""The data sets that have a name: small built-in ones, and downloads that are cached."""

from pathlib import Path

import numpy as np

from widthwise.core.cache import get_cache_directory
from widthwise.core.errors import WidthwiseError
from widthwise.datasets.arrays import NamedArrays


def _load_digits() -> NamedArrays:
    """Return Alpaydin and Kaynak's handwritten digits, from scikit-learn."""
    from sklearn.datasets import load_digits

    data = load_digits()
    return {"x": data.images[..., None], "y": data.target}


def _load_diabetes() -> NamedArrays:
    """Return Efron, Hastie, Johnstone and Tibshirani's diabetes data, from scikit-learn."""
    from sklearn.datasets import load_diabetes

    x, y = load_diabetes(return_X_y=True, scaled=False)
    return {"x": x, "y": y}


def _generate_quadratic() -> NamedArrays:
    """Return y = xᵀAx, with A standard normal and x uniform on the sphere of radius √16."""
    generator, dimension, n, n_test = np.random.default_rng(0), 16, 110, 200
    matrix = generator.standard_normal((dimension, dimension))
    x = generator.standard_normal((n + n_test, dimension))
    x /= np.sqrt(np.mean(x**2, axis=1, keepdims=True))
    y = np.einsum("ni,ij,nj->n", x, matrix, x)
    return {"x_train": x[:n], "y_train": y[:n], "x_test": x[n:], "y_test": y[n:]}


BUILT_IN = {"digits": _load_digits, "diabetes": _load_diabetes, "quadratic": _generate_quadratic}

#: The URL of the directory that has the files of each downloaded data set.
BASE_URLS = {
    # LeCun, Cortes and Burges, in the format of Keras.
    "mnist": "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
    # Xiao, Rasul and Vollgraf.
    "fashion-mnist": "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    # Krizhevsky, Nair and Hinton.
    "cifar10": "https://www.cs.toronto.edu/~kriz/",
}
#: The name and the checksum of each file. Pooch's default algorithm is SHA-256.
DOWNLOADS = {
    "mnist": {"mnist.npz": "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"},
    "fashion-mnist": {
        "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
    },
    "cifar10": {
        "cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
    },
}


def download_dataset(name: str) -> Path:
    """Return the cached file of a data set in `DOWNLOADS`, or its directory if it has several."""
    import pooch

    base_url, checksums = BASE_URLS[name], DOWNLOADS[name]
    directory = get_cache_directory() / name
    for file_name, checksum in checksums.items():
        try:
            pooch.retrieve(base_url + file_name, checksum, fname=file_name, path=directory)
        except (OSError, ValueError) as error:
            cause = type(error).__name__ if isinstance(error, OSError) else "wrong checksum"
            raise WidthwiseError(
                f"Cannot download {base_url}{file_name} ({cause}). Copy {', '.join(checksums)} to "
                f"{directory}, or pass the path of a local copy."
            ) from None
    return directory if len(checksums) > 1 else directory / file_name
