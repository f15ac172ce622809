"""A pytest plugin that runs the code for accelerators, on virtual CPU devices if there is no GPU.

A test opts in with the fixture `accelerators`, and `pytest --accelerators` applies it to all tests.
"""

import jax
import pytest

# An odd number divides few sizes, which exposes missing padding.
VIRTUAL_DEVICE_COUNT = 3
jax.config.update("jax_num_cpu_devices", VIRTUAL_DEVICE_COUNT)


def pytest_addoption(parser):
    parser.addoption(
        "--accelerators", action="store_true", help="Treat JAX's devices as accelerators."
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("accelerators"):
        for item in items:
            item.fixturenames.insert(0, "accelerators")


@pytest.fixture
def accelerators(monkeypatch):
    """Make the library treat all of JAX's devices as accelerators, and return them."""
    devices = tuple(jax.local_devices())
    monkeypatch.setattr("widthwise.core.devices.get_accelerators", lambda: devices)
    return devices
