import pytest

from tests.experiments.helpers import write_images


@pytest.fixture(scope="session")
def image_paths(tmp_path_factory):
    """Synthetic files in the shapes of MNIST and CIFAR-10, by dataset name."""
    directory = tmp_path_factory.mktemp("images")
    shapes = {"mnist": (28, 28), "cifar10": (32, 32, 3)}
    return {name: write_images(directory / f"{name}.npz", shape) for name, shape in shapes.items()}
